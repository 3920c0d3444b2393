"""Which of a model's frozen weights are kept in four bits, and giving the model that form.

QLoRA quantises every frozen linear layer and the experts, one entire weight at a time. A weight
that the model's files hold in bitsandbytes' four bits keeps its codes, with or without QLoRA.
"""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Literal

import torch
from torch import Tensor, nn

from lit_sft.console import warn_once
from lit_sft.errors import require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe
from lit_sft.models.nn.four_bit import FourBit, FourBitLinear

Quantization = Literal["nf4"]
_MOST_ELEMENTS = 2**31 - 1  # bitsandbytes' CUDA kernels count in int32


def _frozen_weights(lm: CausalLM) -> Iterator[tuple[str, nn.Module, str, nn.Parameter]]:
    """Yield (module path, module, attribute name, weight) for each weight that can be quantised.

    A custom router is left out, because it has a forward pass of its own.
    """
    routers, experts = moe.custom_routers(lm.layers), moe.find(lm.layers)
    for path, module in list(lm.layers.named_modules()):
        is_linear = isinstance(module, nn.Linear) and module not in routers
        if not is_linear and path not in experts:
            continue
        for name in moe.WEIGHTS if path in experts else ["weight"]:
            if not (weight := getattr(module, name)).requires_grad:
                yield path, module, name, weight


def choose(
    lm: CausalLM, quantization: Quantization | None, with_experts: bool, preview: bool
) -> dict[str, FourBit]:
    """The format of each weight that is to be in four bits, by its name in `lm.loader`.

    With `preview`, the weight files are not opened, and the config tells what they hold.
    """
    formats = {}
    for _, module, _, weight in _frozen_weights(lm):
        if (name := lm.loader.names.get(weight)) is None:  # a matrix of an adapter
            continue
        is_linear = isinstance(module, nn.Linear)
        if is_linear and (stored := lm.loader.stored_four_bit(name, preview)):
            formats[name] = stored
        elif quantization and (is_linear or with_experts):
            formats[name] = FourBit(weight.shape)
    return formats


def check(lm: CausalLM, with_experts: bool) -> None:
    """Refuse a model on which QLoRA cannot work."""
    require(find_spec("bitsandbytes"), "QLoRA needs bitsandbytes: pip install 'lit_sft[qlora]'.")
    require(
        lm.four_bit,
        "QLoRA quantises nn.Linear layers, and this model has none. Leave --config qlora out.",
    )
    for name, format in lm.four_bit.items():
        require(
            format.shape.numel() <= _MOST_ELEMENTS,
            f"{name} has {format.shape.numel():,} elements, and bitsandbytes quantises at most "
            f"{_MOST_ELEMENTS:,}. Leave --config qlora out, and shard with --config fsdp.",
        )
    if moe.find(lm) and not with_experts:
        warn_once(
            "This adapter was made by another tool or an earlier release, whose QLoRA leaves the "
            "experts unquantised. So they stay unquantised here, and QLoRA saves little memory. To "
            "quantise them, merge the adapter with `lit_sft export`, and use the result as the "
            "model."
        )


def install(lm: CausalLM) -> None:
    """Replace each weight of `lm.four_bit` by its empty bytes, which the loader will fill."""
    for path, module, attribute, weight in _frozen_weights(lm):
        if (format := lm.four_bit.get(lm.loader.names.get(weight, ""))) is None:
            continue
        packed = nn.Parameter(weight.new_empty(format.nbytes, dtype=torch.uint8), False)
        lm.loader.expect_packed(weight, packed, format)
        if isinstance(module, nn.Linear):
            lm.layers.set_submodule(path, FourBitLinear(module, packed, format))
        else:
            moe.keep_packed(module, attribute, packed, format)


def read_as_computed(lm: CausalLM, name: str) -> Tensor:
    """A copy of a weight in fp32. A weight that is kept in four bits has its dequantised values."""
    if format := lm.four_bit.get(name):
        packed = lm.loader.read_packed(name, format, torch.device("cpu"))
        return format.dequantize(packed, torch.float32)
    return lm.loader.read_tuned(name).to(torch.float32, copy=True)
