"""An export's weights: merging the adapter in, and writing shards, one tensor at a time."""

from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from huggingface_hub.constants import SAFETENSORS_INDEX_FILE
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from lit_sft import files, lazy
from lit_sft.errors import UserError, require
from lit_sft.export import llama
from lit_sft.lazy import NamedTensors
from lit_sft.models import quantization
from lit_sft.models.build import load_added
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.loader import Loader, materialize
from lit_sft.models.pretrained.multimodal import embedding_and_head
from lit_sft.models.tuning.trainable import token_rows_of
from lit_sft.storage.tensor_file import SafetensorsWriter

SHARD_BYTES = 2_000_000_000


class Overflow(UserError):
    """A weight is too large for the dtype."""


def merged(lm: CausalLM, trained: lazy.Tensors) -> lazy.LazyTensors:
    """The weights of an unloaded fp32 model, with any adapter merged in by peft."""
    load_added(lm, torch.device("cpu"), trained)
    loader = lm.loader
    parameters = {name: parameter for parameter, name in loader.names.items()}
    new_rows = {m.weight: token_rows_of(m) for m in embedding_and_head(lm.model).values()}
    adapted = {_base_weight(m): m for m in lm.modules() if isinstance(m, LoraLayer)}

    def read(name: str) -> Tensor:
        if name in loader.buffers:
            return loader.read(name)
        parameter = parameters[name]
        tensor = quantization.read_as_computed(lm, name)
        if rows := new_rows.get(parameter):
            tensor[rows.ids] = rows.weight.detach()
        if layer := adapted.get(parameter):
            materialize(parameter, tensor)
            layer.merge()
            tensor = parameter.data
            materialize(parameter, tensor.to("meta"))
        return tensor

    return lazy.LazyTensors(loader.layout(), read)


def _base_weight(layer: Any) -> Tensor:
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.base_layer.weight


def write_as_base(
    weights: lazy.LazyTensors, loader: Loader, dtype: torch.dtype, keeps_fp32: bool, out: Path
) -> None:
    """Write in the base model's layout. Tensors outside the language model are copied unchanged."""
    base, others = loader.stored.files, loader.stored.others
    layout = _cast(_as_stored(weights.layout, loader), dtype)
    halves = (torch.bfloat16, torch.float16)
    is_stored_in_half = any(stored.dtype in halves for stored in base.layout.values())
    if keeps_fp32 and is_stored_in_half:  # some half-precision models need a few fp32 tensors
        exact = {name for name, stored in base.layout.items() if stored.dtype == torch.float32}
        layout = {name: x.float() if name in exact else x for name, x in layout.items()}
    layout |= {name: base.layout[name] for name in others}
    copies = ((name, base.read(name)) for name in others)
    write_shards(layout, chain(_as_stored(weights, loader), copies), out, copied=set(others))


def write_as_llama(weights: lazy.LazyTensors, dtype: torch.dtype, out: Path) -> None:
    layout = _cast(llama.tensors(weights.layout.items()), dtype)
    write_shards(layout, llama.tensors(weights.items()), out)


def _as_stored(weights: lazy.Tensors, loader: Loader) -> NamedTensors:
    """With the names and shapes that the base model's files have."""
    yield from loader.stored.as_stored(weights)
    if loader.untied:  # the base's files may hold only one of the two tied weights
        yield from ((name, weights[name]) for name in weights if name not in loader.stored)


def _cast(layout: NamedTensors, dtype: torch.dtype) -> dict[str, Tensor]:
    # Copy, because huggingface_hub would count tensors that share memory as one.
    return {
        name: x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for name, x in layout
    }


def write_shards(
    layout: dict[str, Tensor], tensors: NamedTensors, folder: Path, copied: Collection[str] = ()
) -> None:
    """`layout` gives the names, shapes and dtypes of the `tensors`, which come one at a time.

    Only tensors `copied` from the base may be infinite: some vision encoders store such bounds.
    """
    split = split_torch_state_dict_into_shards(layout, max_shard_size=SHARD_BYTES)
    try:
        writers = {
            file: SafetensorsWriter(folder / file, {name: layout[name] for name in names})
            for file, names in split.filename_to_tensors.items()
        }
        for name, tensor in tensors:
            if name not in copied:
                require_finite(name, tensor, layout[name].dtype)
            writers[split.tensor_to_filename[name]].write(name, tensor.to(layout[name].dtype))
    except OSError as error:
        raise UserError(f"Could not write to {folder}: {error}. Free some space.") from error
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.write_json(folder / SAFETENSORS_INDEX_FILE, index)


def require_finite(name: str, exact: Tensor, dtype: torch.dtype) -> None:
    extremes = torch.stack(exact.aminmax()) if exact.numel() else exact
    require(
        extremes.isfinite().all(),
        f"{name} is not finite. Check the base model, or export an earlier --ckpt_path.",
    )
    if not extremes.to(dtype).isfinite().all():
        raise Overflow(f"{name} does not fit in {dtype}. Leave --dtype out.")
