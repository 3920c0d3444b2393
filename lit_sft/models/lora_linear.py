"""peft's LoRA layer, with its forward pass on lit_sft's op."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from lit_sft.models.adapter_copies import AdapterCopies
from lit_sft.models.dropout import KeyedDropout
from lit_sft.ops.kernels import Kernels
from lit_sft.ops.lora import Projection


class LoraLinear(lora.Linear):
    """Its parameters, their names and merging are all peft's."""

    kernels: Kernels
    copies: AdapterCopies
    has_run = False

    @classmethod
    def adopt(cls, layer: Any, kernels: Kernels, copies: AdapterCopies) -> None:
        """Make a layer one of these in place, unless it is a variant such as DoRA."""
        if type(layer) is lora.Linear and not layer.lora_variant:
            layer.__class__ = cls
            layer.kernels, layer.copies = kernels, copies

    def forward(self, x: Tensor) -> Tensor:
        return _run_together(x, [self])[0]

    def projection(self, rows: Tensor) -> Projection:
        self.has_run = True
        dropout = self.lora_dropout["default"]
        mask = dropout.mask(rows) if isinstance(dropout, KeyedDropout) else None
        return Projection(self.base_layer, self.matrix(self.lora_B), self.scaling["default"], mask)

    def matrix(self, a_or_b: Any) -> Tensor:
        """In the step's precision, and as much of it as tensor parallelism leaves this rank."""
        holder = a_or_b["default"]
        matrix = self.copies.of(holder.weight)
        return holder.cut(matrix) if hasattr(holder, "cut") else matrix


def sharing_work(layers: Sequence[nn.Module]) -> list[LoraLinear]:
    """Of some layers that read one input, those that the op can take together."""
    adapted = [layer for layer in layers if isinstance(layer, LoraLinear)]
    return [layer for layer in adapted if layer.r == adapted[0].r]


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """The output of each of some linear layers, with or without LoRA, that all read `x`."""
    together = sharing_work(layers)
    outputs: dict[nn.Module, Tensor] = {}
    # Under ZeRO-3, a rank that decodes must call the same modules as one that reads a prompt,
    # whose last layer has other groups. So only training takes layers together.
    if len(together) > 1 and torch.is_grad_enabled():
        outputs.update(zip(together, _run_together(x, together), strict=True))
    return [outputs[layer] if layer in outputs else layer(x) for layer in layers]


def _run_together(x: Tensor, layers: Sequence[Any]) -> list[Tensor]:
    rows = x.flatten(0, -2)
    first, *others = layers
    if others:
        a = first.copies.stacked([layer.lora_A["default"].weight for layer in layers])
    else:
        a = first.matrix(first.lora_A)[None]
    results = first.kernels.lora(rows, a, [layer.projection(rows) for layer in layers])
    return [result.unflatten(0, x.shape[:-1]) for result in results]
