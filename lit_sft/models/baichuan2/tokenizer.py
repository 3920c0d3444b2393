"""Baichuan2's SentencePiece tokenizer."""

from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from transformers.tokenization_utils_sentencepiece import SentencePieceBackend

CHAT_TEMPLATE = (
    "{% for m in messages %}"
    "{% if m['role'] == 'user' %}{{ '<reserved_106>' + m['content'] + '<reserved_107>' }}"
    "{% elif m['role'] == 'assistant' and loop.last %}{{ m['content'] + '</s>' }}"
    "{% else %}{{ m['content'] }}{% endif %}{% endfor %}"
)


class BaichuanTokenizer(SentencePieceBackend):
    role_tokens = ("<reserved_106>", "<reserved_107>")  # the user's and the assistant's

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        defaults = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>"}
        defaults |= {"eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
        super().__init__(vocab_file=vocab_file, **defaults | kwargs | {"legacy": True})

    def tokens_beyond_sentencepiece(self) -> dict[int, Any]:
        """The added tokens that the SentencePiece model lacks, by their ids."""
        pieces = self.sp_model.get_piece_size()
        return {i: token for i, token in self.added_tokens_decoder.items() if i >= pieces}

    def user_defined_symbols(self) -> list[str]:
        """The symbols that SentencePiece never splits, such as <reserved_1>."""
        pieces = ModelProto.FromString(self.sp_model.serialized_model_proto()).pieces
        return [p.piece for p in pieces if p.type == ModelProto.SentencePiece.USER_DEFINED]

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """SentencePiece's own decoding, which joins byte tokens and keeps leading spaces."""
        added = self.tokens_beyond_sentencepiece().values()
        verbatim = {*self.all_special_tokens, *(token.content for token in added)}
        text = ""
        run: list[str] = []
        for token in tokens:
            if token in verbatim:
                text += self.sp_model.decode_pieces(run) + token
                run = []
            else:
                run.append(token)
        return text + self.sp_model.decode_pieces(run)
