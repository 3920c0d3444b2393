"""Adding new tokens to a model's tokenizer, and rows for them to its embedding and head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tokenizers import AddedToken
from torch import Tensor

from lit_sft.errors import require
from lit_sft.models.pretrained.source import (
    load_config,
    load_tokenizer,
    own_stop_tokens,
    vocabulary_size,
)
from lit_sft.models.trained import TunedWeights, TuningConfig


class NewToken(NamedTuple):
    content: str
    # Tokens from `model.new_tokens` are not special: records may use them, and answers show them.
    special: bool = False


def parse_new_tokens(given: Any) -> tuple[NewToken, ...]:
    """Parse the value of `model.new_tokens`."""
    texts = given or []
    require(
        isinstance(texts, list | tuple) and all(isinstance(t, str) and t.strip() for t in texts),
        f"""model.new_tokens is {given!r}. Give a list of texts, such as '["<a>", "<b>"]'.""",
    )
    require(len(set(texts)) == len(texts), "model.new_tokens has a token twice. Remove one.")
    return tuple(map(NewToken, texts))


def new_tokens_of(config: TuningConfig) -> tuple[NewToken, ...]:
    return tuple(NewToken(**token) for token in config.get("new_tokens") or ())


def tokenizer_with(name_or_path: str, tokens: Sequence[NewToken]) -> Any:
    """The model's tokenizer, with these tokens added."""
    tokenizer = load_tokenizer(name_or_path)
    if not tokens:
        return tokenizer
    known = tokenizer.get_vocab()
    new = [token for token in tokens if token.content not in known]
    for token in tokens:
        if token.content in known:
            _make_ordinary(token.content, tokenizer, name_or_path)
    tokenizer.add_tokens([AddedToken(t.content, special=t.special, normalized=False) for t in new])
    return tokenizer


def _make_ordinary(text: str, tokenizer: Any, name_or_path: str) -> None:
    """Turn a reserved token into an ordinary token, which records and answers may contain."""
    problem = f"model.new_tokens has {text!r}"
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    symbols: list[str] = getattr(tokenizer, "user_defined_symbols", list)()  # Baichuan2's
    require(
        text in added or text in symbols,
        f"{problem}, which {name_or_path} has already, as an ordinary token. Remove it.",
    )
    is_special = text in tokenizer.all_special_tokens or (text in added and added[text].special)
    structural = [
        *(getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "unk", "pad")),
        *getattr(tokenizer, "role_tokens", ()),
    ]
    require(
        text not in structural
        and tokenizer.convert_tokens_to_ids(text) not in own_stop_tokens(name_or_path)
        and not (is_special and text in str(tokenizer.chat_template)),
        f"{problem}, with which {name_or_path} marks turns or the end of a text. Records must not "
        "be able to write that. Choose a reserved token, or a spelling that the model lacks.",
    )
    if not is_special:
        return
    has_role = text in tokenizer.special_tokens_map.values()  # such as a mask or an image
    require(
        hasattr(tokenizer, "backend_tokenizer") and not has_role,
        f"{problem}, which this tokenizer cannot make an ordinary token. Spell it differently.",
    )
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False)])
    tokenizer.extra_special_tokens = [t for t in tokenizer.extra_special_tokens if str(t) != text]


def _check_spelling(text: str, index: int, tokenizer: Any) -> None:
    problem = f"model.new_tokens has {text!r}"
    roles = getattr(tokenizer, "role_tokens", ())  # Baichuan2's, which are not marked as special
    for special in (*tokenizer.all_special_tokens, *roles):
        require(
            special not in text and not (special in roles and text in special),
            f"{problem}, which overlaps the special token {special}. Spell it differently.",
        )
    # A byte-level tokenizer mistakes letters such as é and ü in a token for single bytes.
    decoded = tokenizer.decode([index], clean_up_tokenization_spaces=False)
    require(
        decoded.strip() == text.strip(),
        f"{problem}, which this tokenizer would write as {decoded!r}. Spell it differently.",
    )


@dataclass(frozen=True)
class Vocabulary:
    """Many models have more rows than their tokenizer has tokens. New tokens take those first."""

    stored_size: int  # rows in the base model's files
    size: int
    tokens: tuple[NewToken, ...] = ()
    ids: tuple[int, ...] = ()
    old_tokens: int = 0  # the base tokenizer's size. A new token with a lower id was reserved.

    @classmethod
    def of(
        cls, name_or_path: str, tokens: Sequence[NewToken], start: TunedWeights | None
    ) -> "Vocabulary":
        """If there are tuned weights to `start` from, their tokens are used."""
        stored_size = size = vocabulary_size(load_config(name_or_path))
        if start:
            stored = new_tokens_of(start.config)
            wanted = [token.content for token in tokens]
            found = [token.content for token in stored]
            require(
                not wanted or wanted == found,
                f"model.new_tokens is {wanted}, but {start.label} has {found or 'none'}. Leave the "
                "setting out, or export that run and add tokens to the export.",
            )
            tokens = stored
            size = start.config.get("vocab_size") or size
        if not tokens:
            return cls(stored_size, size)
        tokenizer = tokenizer_with(name_or_path, tokens)
        ids = tokenizer.convert_tokens_to_ids([token.content for token in tokens])
        if not start:
            for token, index in zip(tokens, ids, strict=True):
                _check_spelling(token.content, index, tokenizer)
        old_tokens = len(load_tokenizer(name_or_path))
        return cls(stored_size, max(size, max(ids) + 1), tuple(tokens), tuple(ids), old_tokens)

    def config(self) -> TuningConfig:
        if self.size == self.stored_size and not self.tokens:
            return {}
        return {"new_tokens": [token._asdict() for token in self.tokens], "vocab_size": self.size}

    def grown(self, stored: Tensor) -> Tensor:
        """Add rows to an embedding or a head. Each new row is the mean of the old tokens' rows.

        A reserved token keeps its row.
        """
        if not self.config() or len(stored) != self.stored_size:
            return stored
        rows = stored.new_empty((self.size, *stored.shape[1:]), dtype=torch.float32)
        rows[: len(stored)] = stored
        new_ids = [index for index in self.ids if index >= self.old_tokens]
        mean = rows[: min((self.stored_size, *new_ids))].mean(0)
        rows[len(stored) :] = mean
        rows[new_ids] = mean
        return rows
