"""Which tensors an export has, and in what dtype."""

from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from huggingface_hub.constants import SAFETENSORS_INDEX_FILE
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from lit_sft import files, lazy
from lit_sft.errors import UserError, require
from lit_sft.export import llama
from lit_sft.lazy import NamedTensors
from lit_sft.models.build import load_added, load_model
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import quantization
from lit_sft.models.pretrained.loader import Loader, materialize
from lit_sft.models.pretrained.multimodal import embedding_and_head
from lit_sft.models.tuning.trainable import token_rows_of


def write_as_base(
    weights: lazy.LazyTensors, loader: Loader, dtype: torch.dtype, keeps_fp32: bool, out: Path
) -> None:
    """Tensors that the language model does not use are copied as they are."""
    files, others = loader.stored.files, loader.stored.others
    layout = _cast(_as_stored(weights.layout, loader), dtype)
    halves = (torch.bfloat16, torch.float16)
    is_stored_in_half = any(stored.dtype in halves for stored in files.layout.values())
    if keeps_fp32 and is_stored_in_half:  # some models in half precision need a few such tensors
        exact = {name for name, stored in files.layout.items() if stored.dtype == torch.float32}
        layout = {name: x.float() if name in exact else x for name, x in layout.items()}
    layout |= {name: files.layout[name] for name in others}
    copies = ((name, files.read(name)) for name in others)
    write_shards(layout, chain(_as_stored(weights, loader), copies), out, copied=set(others))


def write_as_llama(weights: lazy.LazyTensors, dtype: torch.dtype, out: Path) -> None:
    layout = _cast(llama.tensors(weights.layout.items()), dtype)
    write_shards(layout, llama.tensors(weights.items()), out)


def _as_stored(weights: lazy.Tensors, loader: Loader) -> NamedTensors:
    """In the names and forms of the base's files."""
    yield from loader.stored.as_stored(weights)
    if loader.untied:  # the files may hold only one of the two
        yield from ((name, weights[name]) for name in weights if name not in loader.stored)


def _cast(layout: NamedTensors, dtype: torch.dtype) -> dict[str, Tensor]:
    # Copies, or the shards' planner would take tensors that share their memory for one.
    return {
        name: x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for name, x in layout
    }


_CPU = torch.device("cpu")


def merged(lm: CausalLM, trained: lazy.Tensors) -> lazy.LazyTensors:
    """An unloaded fp32 model's weights under its class's names, with peft's merge of an adapter."""
    load_added(lm, _CPU, trained)
    loader = lm.loader
    parameters = {name: parameter for parameter, name in loader.names.items()}
    new_rows = {
        module.weight: token_rows_of(module) for module in embedding_and_head(lm.model).values()
    }
    adapted = {_base_weight(m): m for m in lm.modules() if isinstance(m, LoraLayer)}
    linear = quantization.linear_layers(lm.layers).values() if lm.quantization else ()
    quantized = {layer.weight for layer in linear}

    def read(name: str) -> Tensor:
        if name in loader.buffers:
            return loader.read(name)
        parameter = parameters[name]
        tensor = loader.read_tuned(name).to(torch.float32, copy=True)
        if rows := new_rows.get(parameter):
            tensor[rows.ids] = rows.weight.detach()
        if parameter in quantized:  # the adapter has learned to suit the rounded weights
            tensor = quantization.rounded(tensor)
        if layer := adapted.get(parameter):
            materialize(parameter, tensor)
            layer.merge()
            tensor = parameter.data
            materialize(parameter, tensor.to("meta"))
        return tensor

    return lazy.LazyTensors(loader.layout(), read)


def _base_weight(layer: Any) -> Tensor:
    return layer.get_param() if isinstance(layer, ParamWrapper) else layer.base_layer.weight


@torch.no_grad()
def logits(lm: CausalLM, ids: list[int], trained: lazy.Tensors) -> Tensor:
    """Of an unloaded model, with one layer in memory at a time. It cannot be called again."""
    names = lm.loader.names
    # Hidden from the loader, these stay empty until their layer runs. Four bits can all be loaded.
    layered = () if lm.quantization else lm.layers.parameters()
    later = {parameter: names.pop(parameter) for parameter in layered if parameter in names}
    load_model(lm, _CPU, trained)

    def fill(layer: nn.Module, _: Any) -> None:
        names.update((p, later[p]) for p in layer.parameters() if p in later)
        lm.loader.fill(layer, _CPU)

    def empty(layer: nn.Module, *_: Any) -> None:
        for parameter in layer.parameters():
            if parameter in later:  # some models run a layer more than once
                materialize(parameter, parameter.detach().to("meta"))

    for layer in lm.layers:
        layer.register_forward_pre_hook(fill)
        layer.register_forward_hook(empty)
    result = lm.eval().model(torch.tensor([ids]), use_cache=False).logits[0]
    lm.to_empty(device="meta")  # which frees its embedding and its head
    return result


SHARD_BYTES = 2_000_000_000


class Overflow(UserError):
    """A weight is too large for the dtype."""


def write_shards(
    layout: dict[str, Tensor], tensors: NamedTensors, folder: Path, copied: Collection[str] = ()
) -> None:
    """`layout` has the names, shapes and dtypes for `tensors`, which come one at a time.

    Only those `copied` from the base may be infinite, as the bounds in some towers are.
    """
    split = split_torch_state_dict_into_shards(layout, max_shard_size=SHARD_BYTES)
    unfinished: dict[str, dict[str, Tensor]] = {}
    for name, exact in tensors:
        tensor = exact.to(layout[name].dtype, copy=True)
        if name not in copied:
            require_finite(name, exact, tensor.dtype)
        file = split.tensor_to_filename[name]
        unfinished.setdefault(file, {})[name] = tensor.contiguous()
        if len(unfinished[file]) == len(split.filename_to_tensors[file]):
            _write(unfinished.pop(file), folder / file)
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


def _write(shard: dict[str, Tensor], path: Path) -> None:
    try:
        save_file(shard, path, {"format": "pt"})
    except SafetensorError as error:
        raise UserError(f"Could not write to {path.parent}: {error}. Free some space.") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private
