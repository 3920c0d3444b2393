"""The bytes that each token stands for. A token may hold only a part of a character."""

import re
from typing import Any

from llguidance import hf

from lit_sft.errors import UserError, first_line

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def token_bytes(tokenizer: Any, size: int) -> list[bytes]:
    """The bytes of each of a model's `size` token ids. An id that the tokenizer lacks has none."""
    ids = list(range(min(size, len(tokenizer))))
    if hasattr(tokenizer, "backend_tokenizer"):
        try:
            decoder = hf.from_tokenizer(tokenizer, slices=[])
        except ValueError as error:
            raise _unreadable(first_line(error)) from error
        spelled = [decoder.decode_bytes([index]) for index in ids]
    elif hasattr(tokenizer, "sp_model"):
        spelled = list(map(_piece_bytes, tokenizer.convert_ids_to_tokens(ids)))
    else:
        raise _unreadable("it has neither a tokenizer.json nor a SentencePiece model")
    return spelled + [b""] * (size - len(spelled))


def token_text(spelled: bytes) -> str:
    """A token as text. One that holds a part of a character is written as OpenAI writes it."""
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


def _piece_bytes(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("▁", " ").encode()


def _unreadable(reason: str) -> UserError:
    return UserError(
        f"The bytes of this tokenizer's tokens cannot be read: {reason}. Generate without a "
        "schema, choices or log-probabilities."
    )
