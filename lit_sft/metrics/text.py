"""ROUGE and BLEU for Chinese and English, as torchmetrics classes. Nothing is downloaded."""

import logging
from collections.abc import Sequence
from typing import Any

import jieba
from torchmetrics.functional.text import rouge_score
from torchmetrics.text import SacreBLEUScore

from lit_sft.metrics.mean import MeanOverRecords
from lit_sft.metrics.subsequence import lcs_length

jieba.setLogLevel(logging.ERROR)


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
        predicted, referred = (_words(rouge.cut_sent(text)) for text in words)
        return [bleu, *rouge_n, _rouge_l(predicted, referred, epsilon=1e-8)]  # rouge-chinese's


class CharacterRouge(MeanOverRecords):
    """torchmetrics' ROUGE on characters, the unit of papers on LCSTS."""

    names = ("char-rouge-1", "char-rouge-2", "char-rouge-l")

    def of_record(self, prediction: str, reference: str) -> list[float]:
        scores = rouge_score(
            prediction,
            reference,
            normalizer=_without_spaces,  # the default one deletes all but a-z and digits
            tokenizer=list,
            rouge_keys=("rouge1", "rouge2"),
        )
        rouge_n = [float(scores[f"rouge{n}_fmeasure"]) for n in (1, 2)]
        return [*rouge_n, _rouge_l(_without_spaces(prediction), _without_spaces(reference))]


def _rouge_l(prediction: Sequence[str], reference: Sequence[str], epsilon: float = 0.0) -> float:
    common = lcs_length(prediction, reference)
    if not common:
        return 0.0
    precision, recall = common / len(prediction), common / len(reference)
    return 2 * precision * recall / (precision + recall + epsilon)


def _words(sentences: list[str]) -> list[str]:
    """As rouge-chinese counts them: a sentence of only white space is one empty word."""
    return [word for sentence in sentences if sentence for word in sentence.split() or [""]]


def _without_spaces(text: str) -> str:
    return "".join(text.lower().split())


class CorpusBleu(SacreBLEUScore):
    """SacreBLEU with its Chinese tokenizer, times 100."""

    names = ("sacrebleu",)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(tokenize="zh", **kwargs)

    def compute(self) -> Any:
        return {"sacrebleu": 100 * super().compute()}
