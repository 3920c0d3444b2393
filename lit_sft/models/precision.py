"""Choosing the frozen weights' dtype, given Lightning's name for a precision."""

import torch

from lit_sft.console import warn_once
from lit_sft.errors import require
from lit_sft.models.families import overflows_in_fp16
from lit_sft.models.pretrained.source import load_config

_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def default_device() -> str:
    """Never Apple's MPS, which has no distributed backend."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def dtype_of(precision: str | int | None, device: str) -> torch.dtype:
    if precision is None:
        if device == "cpu" or not torch.cuda.is_available():
            return torch.float32
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    name = str(precision).removesuffix("-true").removesuffix("-mixed")
    require(name in _DTYPES, f"The precision is {precision}. Use 32-true, bf16-mixed or 16-mixed.")
    return _DTYPES[name]


def dtype_for_model(source: str, precision: str | int | None, device: str) -> torch.dtype:
    """Like `dtype_of`, but never fp16 by default for a model that overflows in it.

    This needs the model's config, and not its weights.
    """
    dtype = dtype_of(precision, device)
    if precision is None and dtype == torch.float16 and overflows_in_fp16(load_config(source)):
        warn_once(
            f"This GPU has no bf16, and models like {source} overflow in fp16, so it runs in fp32. "
            "That is slower and takes twice the memory. To try fp16, set the precision to 16-mixed."
        )
        return torch.float32
    return dtype


def precision_without_overflow(device: str) -> str:
    """The precision to advise on this device, when fp16 has overflowed."""
    return "bf16-mixed" if dtype_of(None, device) == torch.bfloat16 else "32-true"
