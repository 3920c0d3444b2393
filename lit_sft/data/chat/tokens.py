"""From text to token ids and back, such that a user's text never turns into a special token.

*Guarded* text has a BREAK inside every spelling of a special token. It can safely be joined with a
template's text, because the pieces between the breaks are tokenised separately.
"""

import json
import re
from collections.abc import Collection, Iterable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from lit_sft.data.records.record import BadRecord

BREAK = "\U0010fffe"  # a Unicode noncharacter
_MAX_CHARACTER_BYTES = 4  # in UTF-8
# A template that prints a tool's arguments as JSON or as Python may escape the BREAK.
_ESCAPED_BREAKS = (r"\U0010fffe", r"\udbff\udffe")
_ANY_BREAK = re.compile("|".join(map(re.escape, (BREAK, *_ESCAPED_BREAKS))))


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the texts, preferring the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


class Tokens:
    """A tokenizer that reads and writes guarded text."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.special_ids = {i for i, token in added.items() if token.special}
        self.special_ids.update(tokenizer.all_special_ids)
        special = tokenizer.convert_ids_to_tokens(list(self.special_ids))
        self.special = any_of(special)
        # The stop tokens that a template can write: added or special tokens
        writable = {*stop_ids, tokenizer.eos_token_id} & (added.keys() | self.special_ids)
        self.stops = {tokenizer.convert_ids_to_tokens(index): index for index in writable}
        self._protect({*special, *self.stops})
        self.boundary = any_of(self._boundaries())

    def _protect(self, texts: Iterable[str]) -> None:
        """Make `guard` break these texts. Only first characters match, as texts may overlap."""
        longer = sorted(text for text in (*texts, *_ESCAPED_BREAKS) if len(text) > 1)
        patterns = []
        for first, group in groupby(longer, key=lambda text: text[0]):
            rests = any_of(text[1:] for text in group).pattern
            patterns.append(f"{re.escape(first)}(?={rests})")
        self._protected = re.compile("|".join(patterns))

    def _boundaries(self) -> list[str]:
        """The tokens before which a text can be split without changing its ids."""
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
        """Everything about the tokenizer that decides the ids."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        return json.dumps([rules, self.tokenizer.special_tokens_map])

    def guard(self, value: Any) -> Any:
        """Guard a text, or all the texts in a JSON value."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.guard, value))
        if not isinstance(value, str):
            return value
        if BREAK in value:
            raise BadRecord("it holds U+10FFFE, which is not a character. Remove it")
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
        """Returns guarded text, so real special tokens differ from text that spells them."""
        pieces = []
        for is_special, run in groupby(ids, key=self.special_ids.__contains__):
            if is_special:
                pieces += self.tokenizer.convert_ids_to_tokens(list(run))
            else:
                pieces.append(self._with_breaks(self._text_of(list(run))))
        return "".join(pieces)

    def _text_of(self, ids: list[int]) -> str:
        """Some tokenizers garble an entire run of byte tokens if its last character is cut off."""
        decode = partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        text = decode(ids)
        if text.endswith("\ufffd" * 3):  # a garbled run is at least a character and one byte long
            for cut in range(1, _MAX_CHARACTER_BYTES):
                if not (shorter := decode(ids[:-cut])).endswith("\ufffd"):
                    return shorter + "\ufffd"
        return text

    def unguard(self, guarded: str) -> str:
        """The plain text, without special tokens and breaks."""
        return _ANY_BREAK.sub("", self.special.sub("", guarded))


class BaichuanTokens(Tokens):
    """Calls SentencePiece as Baichuan's code does: once for each text between two role tokens."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int]) -> None:
        super().__init__(tokenizer, stop_ids)
        controls = [str(tokenizer.bos_token), str(tokenizer.eos_token)]
        self.stops = {controls[1]: tokenizer.eos_token_id}
        self._added = {t.content: i for i, t in tokenizer.tokens_beyond_sentencepiece().items()}
        special = [text for text, index in self._added.items() if index in self.special_ids]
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
                # SentencePiece never reads a control token from text, so it needs no break.
                text = self._guarded_control.sub(lambda match: match[0].replace(BREAK, ""), part)
                ids += super().ids(text)
        return ids

    def _tokenize(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._around_added.split(text)):
            ids += [self._added[part]] if index % 2 else self.tokenizer.sp_model.encode(part)
        return ids


class _Boundary(NamedTuple):
    """A token in the previous text from which tokenising can restart."""

    start: int
    end: int
    ids_before: int


class Retokenizer:
    """Tokenises a series of texts with common prefixes, reusing the ids of the shared part."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._text = ""
        self._ids: list[int] = []
        self._boundaries = [_Boundary(0, 0, 0)]

    def ids(self, text: str) -> list[int]:
        while not text.startswith(self._text[: self._boundaries[-1].end]):
            self._boundaries.pop()
        start, end, ids_before = self._boundaries[-1]
        ids = self._ids[:ids_before]
        if found := list(self._tokens.boundary.finditer(text, end)):
            last = found[-1]
            ids += self._tokens.ids(text[start : last.start()])
            self._boundaries.append(_Boundary(*last.span(), len(ids)))
            start = last.start()
        ids += self._tokens.ids(text[start:])
        self._text, self._ids = text, ids
        return ids
