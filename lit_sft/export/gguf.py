"""Baichuan2 for llama.cpp and Ollama: a GGUF file, and the Modelfile that goes with it."""

import json
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType, TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from torch import Tensor

from lit_sft import files, lazy
from lit_sft.console import log
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.records.record import Message, Role
from lit_sft.errors import UserError, require
from lit_sft.export import llama
from lit_sft.export.weights import require_finite
from lit_sft.lazy import NamedTensors
from lit_sft.models.chat_format import for_export
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.source import context_length
from lit_sft.storage.run.settings import RunSettings

MODEL_FILE = "model.gguf"
_ARCHITECTURE = gguf.MODEL_ARCH.BAICHUAN
_TYPES = {
    "float32": (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    "float16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_name_map = cache(gguf.get_tensor_name_map)  # slow: it lists every layer of every family
# Stands for a message's text, so that the template's text around it can be found
_MARK = "LitSftText"
_GO_TEMPLATE = Template(
    "{{ if .System }}$before_system{{ .System }}$after_system{{ else }}$start{{ end }}"
    "{{ range .Messages }}"
    '{{ if eq .Role "user" }}{{ .Content }}'
    '{{ else if eq .Role "assistant" }}$after_question{{ .Content }}$after_answer{{ end }}'
    "{{ end }}$end"
)


def check_supported(config: Any) -> None:
    require(
        config.model_type == "baichuan",
        f"--format gguf is for Baichuan2, not {config.model_type}. llama.cpp's own converter takes "
        "other models:\n  lit_sft export --out merged\n  python llama.cpp/convert_hf_to_gguf.py "
        "merged --outfile model.gguf",
    )
    kind, layers = ("ALiBi", 40) if config.uses_alibi else ("RoPE", 32)
    require(
        config.num_hidden_layers == layers,
        f"llama.cpp uses {kind} for a Baichuan only if it has {layers} layers, and this model has "
        f"{config.num_hidden_layers}. It would answer wrongly. Use --format merged.",
    )


def write(
    weights: lazy.LazyTensors,
    config: Any,
    chat_format: ChatFormat,
    settings: RunSettings,
    dtype: str,
    path: Path,
) -> None:
    """Write the merged fp32 `weights`, one tensor at a time."""
    wanted, file_type = _TYPES[dtype]
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_sizes(writer, config)
        _add_tokenizer(writer, chat_format, config.vocab_size, settings)
        _add_decoding(writer, settings.generation)
        for name, empty in _converted(weights.layout.items(), config):
            kind = _type_for(empty, wanted)
            size = int(np.prod(gguf.quant_shape_to_byte_shape(empty.shape, kind)))
            writer.add_tensor_info(name, empty.shape, np.dtype(np.float32), size, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in _converted(weights.items(), config):
                writer.write_tensor_data(_encoded(name, tensor, _type_for(tensor, wanted)))
        except OSError as error:  # numpy's error does not say that the disk is full
            raise UserError(f"Could not write {path.name}: {error}. Free some space.") from error


def _converted(weights: NamedTensors, config: Any) -> Iterator[tuple[str, Tensor]]:
    """Like a Llama's weights: separate q, k and v, and a head that is already normalised."""
    names = _name_map(_ARCHITECTURE, config.num_hidden_layers)
    for llama_name, tensor in llama.tensors(weights):
        name = names.get_name(llama_name, [".weight"]) or llama_name
        if _is_rotated(name, config):
            # RoPE pairs a head's two halves in transformers, but adjacent rows in llama.cpp.
            tensor = _interleaved(tensor, config.num_attention_heads, parts=2)
        yield name, tensor


def _is_rotated(name: str, config: Any) -> bool:
    return name.endswith(("attn_q.weight", "attn_k.weight")) and not config.uses_alibi


def _interleaved(rows: Tensor, heads: int, parts: int) -> Tensor:
    """Split each head's rows into `parts`, and take a row from each part in turn."""
    return rows.unflatten(0, (heads, parts, -1)).transpose(1, 2).reshape(rows.shape)


def _type_for(tensor: Tensor, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if tensor.dim() == 1:  # llama.cpp takes norms in fp32 only
        return GGMLQuantizationType.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return GGMLQuantizationType.F16 if tensor.size(1) % block else wanted


def _encoded(name: str, tensor: Tensor, kind: GGMLQuantizationType) -> np.ndarray:
    has_fp16_range = kind in (GGMLQuantizationType.F16, GGMLQuantizationType.Q8_0)
    require_finite(name, tensor, torch.float16 if has_fp16_range else torch.float32)
    return gguf.quantize(tensor.detach().contiguous().numpy(), kind)


def read(path: Path, layout: lazy.Tensors, config: Any) -> lazy.LazyTensors:
    """The file's weights in fp32, under the names and in the shapes of `layout`."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def part(name: str) -> Tensor:
        tensor = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
        if _is_rotated(name, config):
            return _interleaved(tensor, config.num_attention_heads, parts=config.head_dim // 2)
        return tensor

    def joined(name: str) -> Tensor:
        return torch.cat([part(own) for own, _ in _converted([(name, layout[name])], config)])

    return lazy.LazyTensors(layout, joined)


def _add_sizes(writer: GGUFWriter, config: Any) -> None:
    writer.add_context_length(context_length(config))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)  # llama.cpp checks it even under ALiBi
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(
    writer: GGUFWriter, chat_format: ChatFormat, size: int, settings: RunSettings
) -> None:
    """SentencePiece's pieces, then any new tokens, then padding up to the model's `size`."""
    tokenizer = chat_format.tokenizer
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
    if chat_format.eos_id != tokenizer.eos_token_id:  # a custom template may end with a new token
        writer.add_eot_token_id(chat_format.eos_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(for_export(chat_format, settings.thinks, settings.instruction))


def _add_decoding(writer: GGUFWriter, settings: Generation) -> None:
    """Store the run's decoding settings, because llama.cpp samples by default."""
    if settings.num_beams > 1 or settings.no_repeat_ngram_size:
        log.warning("llama.cpp lacks num_beams and no_repeat_ngram_size, so its answers differ.")
    if settings.json_schema is not None or settings.choices:
        log.warning("GGUF cannot hold json_schema or choices. Give them with each request.")
    writer.add_sampling_temp(settings.temperature if settings.do_sample else 0.0)
    writer.add_sampling_top_k(settings.top_k)
    writer.add_sampling_top_p(settings.top_p)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_penalty_repeat(settings.repetition_penalty)
    writer.add_sampling_penalty_last_n(-1)  # all tokens so far


def write_modelfile(
    chat_format: ChatFormat, settings: RunSettings, context: int, out: Path
) -> None:
    generation = settings.generation
    # Set every parameter, because Ollama samples and penalises repetition by default.
    parameters = {
        "temperature": generation.temperature if generation.do_sample else 0,
        "top_k": generation.top_k,
        "top_p": generation.top_p,
        "repeat_penalty": generation.repetition_penalty,
        "repeat_last_n": -1,
        "num_predict": generation.token_limit,
        "num_ctx": context,
    }
    lines = [f"FROM ./{MODEL_FILE}", f'TEMPLATE """{_go_template(chat_format, settings.thinks)}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    files.write(out / "Modelfile", "\n".join(lines) + "\n")


def _go_template(chat_format: ChatFormat, thinks: bool) -> str:
    """Translate the chat template into a Go template, which is what Ollama uses."""

    def around(*roles: Role) -> list[str]:
        """The template's text before, between and after messages of these roles."""
        text = chat_format.template.render([Message(r, _MARK) for r in roles], thinking=thinks)
        return [_literal(part) for part in text.split(_MARK)]

    before_system, after_system, _ = around("system", "user")
    start, after_question, after_answer, end = around("user", "assistant", "user")
    return _GO_TEMPLATE.substitute(
        before_system=before_system,
        after_system=after_system,
        start=start,
        after_question=after_question,
        after_answer=after_answer,
        end=end,
    )


def _literal(text: str) -> str:
    """Quote text as a Go string, so that it cannot end the template or be read as its syntax."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""
