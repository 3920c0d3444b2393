"""QLoRA: the frozen linear layers in four bits, through bitsandbytes."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lit_sft.console import warn_once
from lit_sft.errors import require
from lit_sft.models.nn import moe

Quantization = Literal["nf4"]
# 4 bits, a scale per block, and a second-level scale
BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / 64 / 256


def linear_layers(layers: nn.Module) -> dict[str, nn.Linear]:
    """The layers that QLoRA quantises: every frozen nn.Linear except custom routers."""
    routers = moe.custom_routers(layers)
    found = ((name, m) for name, m in layers.named_modules() if m not in routers)
    return {name: m for name, m in found if isinstance(m, nn.Linear) and not m.weight.requires_grad}


def size(layers: nn.Module) -> int:
    return sum(linear.weight.numel() for linear in linear_layers(layers).values())


def check(layers: nn.Module) -> None:
    require(find_spec("bitsandbytes"), "QLoRA needs bitsandbytes: pip install 'lit_sft[qlora]'.")
    require(
        linear_layers(layers),
        "QLoRA quantises nn.Linear layers, and this model has none. Leave --config qlora out.",
    )
    if moe.find(layers):
        warn_once("bitsandbytes cannot quantise experts, so QLoRA saves little on this model.")


def _quantized(weight: Tensor, device: torch.device) -> Any:
    from bitsandbytes.nn import Params4bit

    return Params4bit(weight, False, compress_statistics=True, quant_type="nf4").to(device)


def rounded(weight: Tensor) -> Tensor:
    """`weight` after quantising and dequantising it."""
    from bitsandbytes.functional import dequantize_4bit

    packed = _quantized(weight, weight.device)
    return dequantize_4bit(packed.data, packed.quant_state)


def load(
    layers: nn.Module, value_of: Callable[[Tensor, torch.device], Tensor], device: torch.device
) -> None:
    """Load and quantise one matrix at a time, so that the unquantised model is never in memory."""
    from bitsandbytes.nn import Linear4bit

    for name, plain in linear_layers(layers).items():
        linear = Linear4bit(
            plain.in_features, plain.out_features, False, plain.weight.dtype, device="meta"
        )
        linear.weight = _quantized(value_of(plain.weight, torch.device("cpu")), device)
        linear.bias = plain.bias
        # Otherwise, on some CPUs, evaluation repacks the weight into a format that cannot train.
        linear.support_avx512bf16_for_cpu = False
        layers.set_submodule(name, linear)
