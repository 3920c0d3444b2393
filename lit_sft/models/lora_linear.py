"""peft's LoRA layer, with its forward pass on lit_sft's op."""

from typing import Any

from peft.tuners import lora
from torch import Tensor

from lit_sft.models.dropout import KeyedDropout
from lit_sft.ops.kernels import Kernels


class LoraLinear(lora.Linear):
    """Its parameters, their names and merging are all peft's."""

    kernels: Kernels
    has_run = False

    @classmethod
    def adopt(cls, layer: Any, kernels: Kernels) -> None:
        """Make a layer one of these in place, unless it is a variant such as DoRA."""
        if type(layer) is lora.Linear and not layer.lora_variant:
            layer.__class__ = cls
            layer.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        self.has_run = True
        rows = x.flatten(0, -2)
        dropout = self.lora_dropout["default"]
        result = self.kernels.lora(
            self.base_layer(rows),
            rows,
            self.lora_A["default"].weight,
            self.lora_B["default"].weight,
            self.scaling["default"],
            dropout.mask(rows) if isinstance(dropout, KeyedDropout) else None,
        )
        return result.unflatten(0, x.shape[:-1])
