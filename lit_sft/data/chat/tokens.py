"""From text to ids and back, so that a user's text never turns into a special token.

*Guarded* text has a BREAK inside each spelling of a special token. It may then be joined with a
template's text, and the pieces between the breaks are tokenised apart.
"""

import json
import re
from collections.abc import Collection, Iterable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from lit_sft.data.records.record import BadRecord

BREAK = "\U0010fffe"  # a noncharacter
_MOST_BYTES = 4  # of a character
# A template that prints a tool's arguments as JSON or as Python may escape it.
_ESCAPED_BREAKS = (r"\U0010fffe", r"\udbff\udffe")
_ANY_BREAK = re.compile("|".join(map(re.escape, (BREAK, *_ESCAPED_BREAKS))))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Tokens:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self._special_ids = {i for i, token in added.items() if token.special}
        self._special_ids.update(tokenizer.all_special_ids)
        self.special = any_of(tokenizer.convert_ids_to_tokens(list(self._special_ids)))
        # Of the tokens that stop the model, those that a template can write
        own = {*stop_ids, tokenizer.eos_token_id} & (added.keys() | self._special_ids)
        self.stops = {tokenizer.convert_ids_to_tokens(index): index for index in own}
        self._protect({*tokenizer.convert_ids_to_tokens(list(self._special_ids)), *self.stops})
        self.boundary = any_of(self._boundaries())

    def _protect(self, texts: Iterable[str]) -> None:
        """The pattern matches the first character of each, since they may overlap."""
        longer = sorted(text for text in (*texts, *_ESCAPED_BREAKS) if len(text) > 1)
        patterns = []
        for first, group in groupby(longer, key=lambda text: text[0]):
            rests = any_of(text[1:] for text in group).pattern
            patterns.append(f"{re.escape(first)}(?={rests})")
        self._protected = re.compile("|".join(patterns))

    def _boundaries(self) -> list[str]:
        """The tokens before which a text can be cut in two with no change to its ids."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None:
            return []
        return [
            token.content
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.special
            and not (token.lstrip or token.single_word)
            and not (token.normalized and backend.normalizer)
        ]

    def definition(self) -> str:
        """All that decides the ids."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        return json.dumps([rules, self.tokenizer.special_tokens_map])

    def guard(self, value: Any) -> Any:
        """A text, or all the texts in a JSON value."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.guard, value))
        if not isinstance(value, str):
            return value
        if BREAK in value:
            raise BadRecord("it holds U+10FFFE, which is no character. Remove it")
        return self._with_breaks(value)

    def _with_breaks(self, text: str) -> str:
        return self._protected.sub(lambda match: match[0] + BREAK, text)

    def ids(self, guarded: str) -> list[int]:
        ids = []
        for piece in filter(None, _ANY_BREAK.split(guarded)):
            ids += self._tokenize(piece)
        return ids

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: Iterable[int]) -> str:
        """Guarded text, in which special tokens can be told from text that spells them."""
        pieces = []
        for is_special, run in groupby(ids, key=self._special_ids.__contains__):
            if is_special:
                pieces += self.tokenizer.convert_ids_to_tokens(list(run))
            else:
                pieces.append(self._with_breaks(self._text_of(list(run))))
        return "".join(pieces)

    def _text_of(self, ids: list[int]) -> str:
        """Some tokenizers spoil a whole run of byte tokens if its last character is cut off."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = decode(ids)
        if text.endswith("\ufffd" * 3):  # a spoiled run has a whole character and a byte more
            for cut in range(1, _MOST_BYTES):
                if not (whole := decode(ids[:-cut])).endswith("\ufffd"):
                    return whole + "\ufffd"
        return text

    def unguard(self, guarded: str) -> str:
        """The text alone, without the special tokens."""
        return _ANY_BREAK.sub("", self.special.sub("", guarded))


class BaichuanTokens(Tokens):
    """SentencePiece itself, as Baichuan's code calls it: once for each text between two tokens."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        super().__init__(tokenizer, stop_ids)
        controls = [str(tokenizer.bos_token), str(tokenizer.eos_token)]
        self.stops = {controls[1]: tokenizer.eos_token_id}
        self._added = {t.content: i for i, t in tokenizer.tokens_beyond_sentencepiece().items()}
        special = [text for text, index in self._added.items() if index in self._special_ids]
        self._protect([*tokenizer.role_tokens, *controls, *special])
        self._around_added = re.compile(f"({any_of(self._added).pattern})")
        self.boundary = any_of([*tokenizer.role_tokens, *controls])
        self._around_tokens = re.compile(f"({self.boundary.pattern})")
        self._guarded_control = any_of(map(self._with_breaks, controls))

    def definition(self) -> str:
        return self.tokenizer.sp_model.serialized_model_proto().hex() + repr(self._added)

    def ids(self, guarded: str) -> list[int]:
        ids = []
        for index, part in enumerate(self._around_tokens.split(guarded)):
            if index % 2:
                ids.append(self.tokenizer.sp_model.piece_to_id(part))
            elif part:
                # SentencePiece never reads a control token from text, so that may stay whole.
                text = self._guarded_control.sub(lambda match: match[0].replace(BREAK, ""), part)
                ids += super().ids(text)
        return ids

    def _tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._around_added.split(text)):
            ids += [self._added[part]] if index % 2 else self.tokenizer.sp_model.encode(part)
        return ids


class _Cut(NamedTuple):
    start: int  # of a boundary token in the text
    end: int
    ids_before: int


class Retokenizer:
    """Tokenises a series of texts that begin alike, each only from where it differs."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._text = ""
        self._ids: list[int] = []
        self._cuts = [_Cut(0, 0, 0)]

    def ids(self, text: str) -> list[int]:
        while not text.startswith(self._text[: self._cuts[-1].end]):
            self._cuts.pop()
        start, end, ids_before = self._cuts[-1]
        ids = self._ids[:ids_before]
        if boundaries := list(self._tokens.boundary.finditer(text, end)):
            last = boundaries[-1]
            ids += self._tokens.ids(text[start : last.start()])
            self._cuts.append(_Cut(*last.span(), len(ids)))
            start = last.start()
        ids += self._tokens.ids(text[start:])
        self._text, self._ids = text, ids
        return ids
