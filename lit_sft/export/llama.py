"""Baichuan2-7B as a plain Llama, for tools that do not know Baichuan."""

from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from torch.nn.functional import normalize
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from lit_sft.errors import require
from lit_sft.lazy import NamedTensors

_SHARED_KEYS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
]


def config(source: Any) -> dict[str, Any]:
    require(
        source.model_type == "baichuan",
        f"--format llama is for Baichuan2-7B, not {source.model_type}. Use --format merged.",
    )
    require(
        not source.uses_alibi,
        "Baichuan2-13B encodes positions with ALiBi, and Llama with RoPE, so it cannot be "
        "converted. Use --format gguf or merged.",
    )
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **{key: getattr(source, key) for key in _SHARED_KEYS},
        "num_key_value_heads": source.num_attention_heads,
        "rope_theta": source.rope_parameters["rope_theta"],
    }


def tensors(merged: NamedTensors) -> NamedTensors:
    for name, tensor in merged:
        if ".W_pack." in name:
            for part, rows in zip("qkv", tensor.chunk(3), strict=True):
                yield name.replace("W_pack", f"{part}_proj"), rows
        elif name == "lm_head.weight":
            yield name, normalize(tensor, out=tensor)
        else:
            yield name, tensor


def tokenizer(source: Any, chat_template: str) -> Any:
    """The same BPE, built with the tokenizers library. LlamaTokenizer would add a leading space."""
    pieces = ModelProto.FromString(source.sp_model.serialized_model_proto()).pieces
    kind = ModelProto.SentencePiece
    vocabulary = {piece.piece: index for index, piece in enumerate(pieces)}
    scores = {piece.piece: piece.score for piece in pieces if piece.type == kind.NORMAL}
    merges = generate_merges({piece: vocabulary[piece] for piece in scores}, scores)
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    symbols = source.user_defined_symbols()
    backend.add_tokens([AddedToken(symbol, normalized=True) for symbol in symbols])
    backend.add_tokens([token for _, token in sorted(source.tokens_beyond_sentencepiece().items())])
    special = ("bos_token", "eos_token", "unk_token", "pad_token")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=chat_template,
        model_max_length=source.model_max_length,
        clean_up_tokenization_spaces=False,
        **{name: str(getattr(source, name)) for name in special},
    )
