"""What a GGUF file says beside its tensors: the model's sizes, its tokenizer and its decoding."""

from typing import Any

from gguf import GGUFWriter, TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.errors import require
from lit_sft.models import chat_format
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.source import context_length
from lit_sft.storage.run.settings import RunSettings


def check(config: Any) -> None:
    require(
        config.model_type == "baichuan",
        f"--format gguf is for Baichuan2, not {config.model_type}. llama.cpp's own converter takes "
        "other models:\n  lit_sft export --out merged\n  python llama.cpp/convert_hf_to_gguf.py "
        "merged --outfile model.gguf",
    )
    kind, layers = ("ALiBi", 40) if config.uses_alibi else ("RoPE", 32)
    require(
        config.num_hidden_layers == layers,
        f"llama.cpp gives a Baichuan {kind} only if it has {layers} layers, and this one has "
        f"{config.num_hidden_layers}. It would answer wrongly. Use --format merged.",
    )


def add_sizes(writer: GGUFWriter, config: Any) -> None:
    writer.add_context_length(context_length(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)  # llama.cpp checks it even under ALiBi
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def add_tokenizer(writer: GGUFWriter, form: ChatFormat, size: int, settings: RunSettings) -> None:
    """SentencePiece's own pieces, then any new tokens. The model has rows for `size`."""
    tokenizer = form.tokenizer
    pieces = ModelProto.FromString(tokenizer.sp_model.serialized_model_proto()).pieces
    # GGUF numbers the kinds of tokens as SentencePiece does.
    tokens = {index: (p.piece, p.score, p.type) for index, p in enumerate(pieces)}
    for index, token in tokenizer.tokens_beyond_sentencepiece().items():
        kind = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
        tokens[index] = (token.content, 0.0, kind)
    rows = [tokens.get(index, (f"[PAD{index}]", 0.0, TokenType.UNUSED)) for index in range(size)]
    texts, scores, kinds = zip(*rows, strict=True)

    writer.add_tokenizer_model("llama")
    writer.add_token_list(texts)
    writer.add_token_scores(scores)
    writer.add_token_types(list(map(int, kinds)))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if form.eos_id != tokenizer.eos_token_id:  # a template of the user's may end on a new token
        writer.add_eot_token_id(form.eos_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(chat_format.for_export(form, settings.thinks, settings.instruction))


def add_decoding(writer: GGUFWriter, settings: Generation) -> None:
    """The run's, in place of llama.cpp's own defaults, which sample."""
    if settings.num_beams > 1 or settings.no_repeat_ngram_size:
        log.warning("llama.cpp has no beams and no no_repeat_ngram_size, so its answers differ.")
    writer.add_sampling_temp(settings.temperature if settings.do_sample else 0.0)
    writer.add_sampling_top_k(settings.top_k)
    writer.add_sampling_top_p(settings.top_p)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_penalty_repeat(settings.repetition_penalty)
    writer.add_sampling_penalty_last_n(-1)  # all tokens so far
