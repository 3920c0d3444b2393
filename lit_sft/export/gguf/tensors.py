"""Writing a GGUF file a tensor at a time, and reading its weights back."""

from collections.abc import Iterator
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import LlamaFileType
from torch import Tensor

from lit_sft import lazy
from lit_sft.data.chat.format import ChatFormat
from lit_sft.errors import UserError
from lit_sft.export import llama
from lit_sft.export.gguf import metadata
from lit_sft.export.weights import require_finite
from lit_sft.lazy import NamedTensors
from lit_sft.storage.run.settings import RunSettings

_ARCHITECTURE = gguf.MODEL_ARCH.BAICHUAN
_KINDS = {
    "float32": (Kind.F32, LlamaFileType.ALL_F32),
    "float16": (Kind.F16, LlamaFileType.MOSTLY_F16),
    "bfloat16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_name_map = cache(gguf.get_tensor_name_map)  # it lists the names of all layers of all families


def write(
    weights: lazy.LazyTensors,
    config: Any,
    form: ChatFormat,
    settings: RunSettings,
    dtype: str,
    path: Path,
) -> None:
    """`weights` are the merged ones, in fp32."""
    kind, file_type = _KINDS[dtype]
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])) as writer:
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        metadata.add_sizes(writer, config)
        metadata.add_tokenizer(writer, form, config.vocab_size, settings)
        metadata.add_decoding(writer, settings.generation)
        for name, empty in _converted(weights.layout.items(), config):
            own_kind = _kind_for(empty, kind)
            size = int(np.prod(gguf.quant_shape_to_byte_shape(empty.shape, own_kind)))
            writer.add_tensor_info(name, empty.shape, np.dtype(np.float32), size, own_kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in _converted(weights.items(), config):
                writer.write_tensor_data(_encoded(name, tensor, _kind_for(tensor, kind)))
        except OSError as error:  # numpy does not say that the disk is full
            raise UserError(f"Could not write {path.name}: {error}. Free some space.") from error


def _converted(weights: NamedTensors, config: Any) -> Iterator[tuple[str, Tensor]]:
    """As a Llama's: q, k and v apart, and the head normalised, which llama.cpp would not do."""
    names = _name_map(_ARCHITECTURE, config.num_hidden_layers)
    for llama_name, tensor in llama.tensors(weights):
        name = names.get_name(llama_name, [".weight"]) or llama_name
        if _is_rotated(name, config):
            # transformers rotates a head's first half with its second, and llama.cpp neighbours.
            tensor = _interleaved(tensor, config.num_attention_heads, parts=2)
        yield name, tensor


def _is_rotated(name: str, config: Any) -> bool:
    return name.endswith(("attn_q.weight", "attn_k.weight")) and not config.uses_alibi


def _interleaved(rows: Tensor, heads: int, parts: int) -> Tensor:
    """Cuts each head's rows into `parts`, and takes a row of each in turn."""
    return rows.unflatten(0, (heads, parts, -1)).transpose(1, 2).reshape(rows.shape)


def _kind_for(tensor: Tensor, wanted: Kind) -> Kind:
    if tensor.dim() == 1:  # llama.cpp takes norms in fp32 only
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Kind.F16 if tensor.size(1) % block else wanted


def _encoded(name: str, tensor: Tensor, kind: Kind) -> np.ndarray:
    dtype = torch.float16 if kind in (Kind.F16, Kind.Q8_0) else torch.float32
    require_finite(name, tensor, dtype)
    return gguf.quantize(tensor.detach().contiguous().numpy(), kind)


def read(path: Path, layout: lazy.Tensors, config: Any) -> lazy.LazyTensors:
    """The file's weights in fp32, under the names and in the shapes of `layout`."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def part(name: str) -> Tensor:
        tensor = torch.tensor(gguf.dequantize(stored[name].data, stored[name].tensor_type))
        if _is_rotated(name, config):
            return _interleaved(tensor, config.num_attention_heads, parts=config.head_dim // 2)
        return tensor

    def whole(name: str) -> Tensor:
        return torch.cat([part(own) for own, _ in _converted([(name, layout[name])], config)])

    return lazy.LazyTensors(layout, whole)
