"""Merged weights, made one tensor at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from lit_sft import lazy
from lit_sft.models import quantization
from lit_sft.models.beside_lora import ends_of
from lit_sft.models.building import initial_values, load_added, load_model
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.loading import put
from lit_sft.models.trainable import rows_of

Tensors = Iterable[tuple[str, Tensor]]
_CPU = torch.device("cpu")


def layout(lm: CausalLM) -> Tensors:
    """What `merged` will give, as tensors without values."""
    named = [(name, parameter) for parameter, name in lm.loader.names.items()]
    named += lm.loader.buffers.items()
    return [(name, torch.empty_like(tensor, device="meta")) for name, tensor in named]


def merged(lm: CausalLM, trained: lazy.Tensors) -> Tensors:
    """An unloaded fp32 model's weights under their own names, with peft's merge of the adapter."""
    load_added(lm, _CPU, trained)
    new_rows = {module.weight: rows_of(module) for module in ends_of(lm.model).values()}
    modules: Iterator[Any] = lm.modules()
    adapted = {m.base_layer.weight: m for m in modules if isinstance(m, LoraLayer)}
    linear = quantization.linear_layers(lm.layers).values() if lm.quantization else ()
    quantized = {layer.weight for layer in linear}
    for parameter, name in lm.loader.names.items():
        tensor = lm.loader.read_tuned(name).to(torch.float32, copy=True)
        if rows := new_rows.get(parameter):
            tensor[rows.ids] = rows.weight.detach()
        if parameter in quantized:  # the adapter has learned to suit the rounded weights
            tensor = quantization.rounded(tensor)
        if layer := adapted.get(parameter):
            put(parameter, tensor)
            layer.merge()
            tensor = parameter.data
            put(parameter, tensor.to("meta"))
        yield name, tensor
    yield from ((name, lm.loader.read(name)) for name in lm.loader.buffers)


@torch.no_grad()
def logits(lm: CausalLM, ids: list[int], trained: lazy.Tensors | None = None) -> Tensor:
    """Of an unloaded model, with one layer in memory at a time. It cannot be called again."""
    names = lm.loader.names
    # Hidden from the loader, these stay empty until their layer runs. Four bits can all be loaded.
    layered = () if lm.quantization else lm.layers.parameters()
    later = {parameter: names.pop(parameter) for parameter in layered if parameter in names}
    load_model(lm, _CPU, trained or initial_values(lm, seed=0))
    names.update(later.items())
    for layer in lm.layers:
        layer.register_forward_pre_hook(lambda layer, _: lm.loader.fill(layer, _CPU))
        layer.register_forward_hook(lambda layer, *_: _empty(layer))
    return lm.eval().model(torch.tensor([ids]), use_cache=False).logits[0]


def _empty(layer: torch.nn.Module) -> None:
    for parameter in layer.parameters():
        parameter.data = parameter.new_empty(0)
