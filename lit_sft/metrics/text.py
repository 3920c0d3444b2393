"""ROUGE and BLEU for text in any script, as torchmetrics classes. Nothing is downloaded."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jieba
import regex
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.text import rouge_score
from torchmetrics.text import SacreBLEUScore

jieba.setLogLevel(logging.ERROR)

# These scripts put no spaces between words, so each of their characters counts as a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_SPACED_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
# A combining mark, such as an accent or a Hindi vowel, stays with the letter before it.
_WORD = regex.compile(rf"(?:{_SPACED_LETTER}\p{{M}}*)+|[\p{{L}}\p{{N}}]\p{{M}}*", regex.VERSION1)
_HAN = regex.compile(r"\p{Han}")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")


class MeanOverRecords(Metric):
    """Means of per-record scores, times 100. The state is sums, so ranks may differ in records."""

    names: tuple[str, ...]
    sums: Tensor
    count: Tensor
    higher_is_better = True
    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("sums", torch.zeros(len(self.names), dtype=torch.float64), "sum")
        self.add_state("count", torch.tensor(0), "sum")

    def of_record(self, prediction: str, reference: str) -> list[float]:
        """One value from 0 to 1 for each of `names`."""
        raise NotImplementedError

    def update(self, predictions: Sequence[str], references: Sequence[str]) -> None:
        for prediction, reference in zip(predictions, references, strict=True):
            self.sums += self.sums.new_tensor(self.of_record(prediction, reference))
            self.count += 1

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(self.names, 100 * self.sums / self.count, strict=True))


def main_rouge(references: Iterable[str]) -> str:
    """The name of the ROUGE-L that suits these references. Only jieba finds Chinese words."""
    # Japanese has Chinese characters too, but its kana tell it apart.
    has_chinese = any(_HAN.search(text) and not _KANA.search(text) for text in references)
    return "rouge-l" if has_chinese else "word-rouge-l"


class ReferenceScores(MeanOverRecords):
    """The reference experiment's scores: ROUGE on jieba's words, sentence BLEU on characters."""

    names = ("bleu-4", "rouge-1", "rouge-2", "rouge-l")

    def of_record(self, prediction: str, reference: str) -> list[float]:
        # Imported late: nltk takes a second, and most ranks never score.
        from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
        from rouge_chinese import Rouge

        smoothing = SmoothingFunction().method3
        bleu = sentence_bleu([list(reference)], list(prediction), smoothing_function=smoothing)
        words = [" ".join(jieba.cut(text)) for text in (prediction, reference)]
        if not all(text.split() for text in words):
            return [bleu, 0, 0, 0]
        rouge = Rouge(metrics=["rouge-1", "rouge-2"])
        rouge_n = [scores["f"] for scores in rouge.get_scores(*words)[0].values()]
        predicted, expected = (_words(rouge.cut_sent(text)) for text in words)
        return [bleu, *rouge_n, _rouge_l(predicted, expected, epsilon=1e-8)]  # as rouge-chinese


class CharacterRouge(MeanOverRecords):
    """torchmetrics' ROUGE on characters, the unit of papers on LCSTS."""

    names = ("char-rouge-1", "char-rouge-2", "char-rouge-l")

    def of_record(self, prediction: str, reference: str) -> list[float]:
        return _rouge(prediction, reference, _characters)


class WordRouge(MeanOverRecords):
    """torchmetrics' ROUGE on words in lower case, without punctuation, as in papers on English."""

    names = ("word-rouge-1", "word-rouge-2", "word-rouge-l")

    def of_record(self, prediction: str, reference: str) -> list[float]:
        return _rouge(prediction, reference, _words_of_any_script)


def _rouge(prediction: str, reference: str, split: Callable[[str], list[str]]) -> list[float]:
    """ROUGE-1, ROUGE-2 and ROUGE-L of the units that `split` finds."""
    keys = ("rouge1", "rouge2")
    # The default normalizer would delete everything except a-z and digits.
    scores = rouge_score(prediction, reference, normalizer=str, tokenizer=split, rouge_keys=keys)
    rouge_n = [float(scores[f"{key}_fmeasure"]) for key in keys]
    return [*rouge_n, _rouge_l(split(prediction), split(reference))]


def _rouge_l(prediction: Sequence[str], reference: Sequence[str], epsilon: float = 0.0) -> float:
    common = lcs_length(prediction, reference)
    if not common:
        return 0.0
    precision, recall = common / len(prediction), common / len(reference)
    return 2 * precision * recall / (precision + recall + epsilon)


def _words(sentences: list[str]) -> list[str]:
    """As rouge-chinese counts them: a sentence of only white space is one empty word."""
    return [word for sentence in sentences if sentence for word in sentence.split() or [""]]


def _characters(text: str) -> list[str]:
    return list("".join(text.lower().split()))


def _words_of_any_script(text: str) -> list[str]:
    """On ASCII text these are the words of torchmetrics' default normaliser."""
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))


class CorpusBleu(SacreBLEUScore):
    """SacreBLEU with its Chinese tokenizer, times 100."""

    names = ("sacrebleu",)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(tokenize="zh", **kwargs)

    def compute(self) -> Any:
        return {"sacrebleu": 100 * super().compute()}


def lcs_length(one: Sequence[str], other: Sequence[str]) -> int:
    """The length of the longest common subsequence, by Hyyrö's bit-parallel algorithm.

    The usual table would take a gigabyte for two long texts. Here one integer holds a row of that
    table: bit i is 0 where the row increases at `one[i]`.
    """
    positions: defaultdict[str, int] = defaultdict(int)
    for position, token in enumerate(one):
        positions[token] |= 1 << position
    ones = (1 << len(one)) - 1
    row = ones
    for token in other:
        matches = row & positions[token]
        row = ((row + matches) | (row - matches)) & ones
    return len(one) - row.bit_count()
