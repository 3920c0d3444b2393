"""The quantisation schemes in which a model's files may be: bitsandbytes' 4 bits, FP8 and MXFP4.

Such files hold a weight as several tensors, its codes and their scales. The libraries' own routines
compute the weight from those.
"""

from abc import ABC, abstractmethod
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_sft.errors import UserError, require
from lit_sft.hub import offline
from lit_sft.models.nn.four_bit import FourBit

CONFIG_KEY = "quantization_config"
Parts = dict[str, Tensor]  # one weight's stored tensors, by the suffix after the weight's name


class Scheme(ABC):
    codes = ""  # the suffix of the tensor that holds a weight's codes

    @abstractmethod
    def split(self, stored: str) -> tuple[str, str] | None:
        """Split the name of a weight's scales or state into the weight's name and a suffix.

        Returns None for any other tensor.
        """

    @abstractmethod
    def dequantize(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        """Compute the weight from its codes and scales."""

    @abstractmethod
    def shape(self, parts: Parts) -> torch.Size:
        """The weight's shape. The parts are mapped, so this reads next to nothing."""


class BitsAndBytes(Scheme):
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def split(self, stored: str) -> tuple[str, str] | None:
        module, _, rest = stored.rpartition(".weight.")
        is_state = rest.removeprefix("nested_").startswith(("absmax", "quant_"))
        return (f"{module}.weight", f".{rest}") if module and is_state else None

    def format(self, parts: Parts) -> FourBit:
        state = self._state(parts)
        return FourBit(state.shape, state.quant_type, state.blocksize, state.nested)

    def format_by_config(self, name: str, shape: torch.Size) -> FourBit | None:
        """What the files should hold for a linear layer's weight."""
        from transformers.quantizers.quantizers_utils import should_convert_module

        settings, module = self._settings, name.removesuffix(".weight")
        if not should_convert_module(module, settings.get("llm_int8_skip_modules")):
            return None
        is_nested = bool(settings.get("bnb_4bit_use_double_quant"))
        return FourBit(shape, settings.get("bnb_4bit_quant_type", "fp4"), is_nested=is_nested)

    def packed(self, parts: Parts) -> Tensor:
        return self.format(parts).pack(parts[""], self._state(parts))

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        return self.format(parts).dequantize(self.packed(parts), dtype)

    def shape(self, parts: Parts) -> torch.Size:
        return self.format(parts).shape

    def _state(self, parts: Parts) -> Any:
        with offline():  # as it is imported, bitsandbytes asks the hub for a kernel
            from bitsandbytes.functional import QuantState

        statistics = {name: tensor for name, tensor in parts.items() if name}
        return QuantState.from_dict(statistics, torch.device("cpu"))


class BlockScaledFP8(Scheme):
    """Only the weights are in FP8. lit_sft's activations keep the run's precision."""

    def __init__(self, block: list[int]) -> None:
        self._block = block

    def split(self, stored: str) -> tuple[str, str] | None:
        name = stored.removesuffix("_scale_inv")
        return (name, "_scale_inv") if name != stored else None

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        (rows, columns), codes = self.shape(parts)[-2:], parts[""]
        # The routine takes the blocks' size from the shapes, so a last, partial block is filled up.
        padding = (0, -columns % self._block[1], 0, -rows % self._block[0])
        padded = F.pad(codes.view(torch.uint8), padding).view(codes.dtype)
        weight = Fp8Dequantize(None)._dequantize_one(padded, parts["_scale_inv"], dtype)
        return weight[..., :rows, :columns].contiguous()

    def shape(self, parts: Parts) -> torch.Size:
        codes, scales = parts[""], parts["_scale_inv"]
        if codes.dtype != torch.float8_e4m3fn:
            raise ValueError(f"it is stored as {codes.dtype}, and not in FP8")
        sizes = zip(codes.shape[-2:], self._block, strict=True)
        if list(scales.shape[-2:]) != [-(-size // block) for size, block in sizes]:
            raise ValueError(f"its scales are not for blocks of {self._block}")
        return codes.shape


class MXFP4(Scheme):
    """gpt-oss's experts. Their codes are [experts, outputs, blocks, 16 bytes]."""

    codes = "_blocks"

    def split(self, stored: str) -> tuple[str, str] | None:
        name = stored.removesuffix("_scales")
        return (name, "_scales") if name != stored else None

    def dequantize(self, parts: Parts, dtype: torch.dtype) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        # bf16 holds every value exactly. Going expert by expert keeps the routine's copies small.
        weight = torch.empty(self.shape(parts), dtype=dtype)
        by_expert = (x.split(1) for x in (weight, parts["_blocks"], parts["_scales"]))
        for own, codes, scales in zip(*by_expert, strict=True):
            own.copy_(convert_moe_packed_tensors(codes, scales, dtype=torch.bfloat16))
        return weight

    def shape(self, parts: Parts) -> torch.Size:
        experts, outputs, blocks, size = parts["_blocks"].shape
        if parts["_scales"].shape != (experts, outputs, blocks):
            raise ValueError("it does not have one scale for each block")
        return torch.Size([experts, 2 * blocks * size, outputs])


def scheme_of(config: Any, source: str) -> Scheme | None:
    """None for a model that is not stored quantised. Refuses a scheme that lit_sft cannot read."""
    found = (getattr(part, CONFIG_KEY, None) for part in (config, config.get_text_config()))
    if not (settings := next(filter(None, found), None)):
        return None
    method = settings.get("quant_method") or "an unnamed scheme"
    if config.model_type == "baichuan":  # its own code pickles bitsandbytes' objects
        method = "Baichuan's own format"
    elif settings.get("load_in_4bit"):
        require(
            find_spec("bitsandbytes"),
            f"{source} is stored in bitsandbytes' 4 bits. Run pip install 'lit_sft[qlora]'.",
        )
        return BitsAndBytes(settings)
    elif settings.get("load_in_8bit"):
        method = "bitsandbytes' 8 bits"
    elif method == "fp8":
        if block := settings.get("weight_block_size"):
            return BlockScaledFP8(block)
        method = "fp8 with one scale for each tensor"
    elif method == "mxfp4" and config.model_type == "gpt_oss":
        return MXFP4()
    raise UserError(
        f"{source} is stored quantised, in {method}. lit_sft reads only bitsandbytes' 4 bits, "
        "block-scaled FP8 and gpt-oss's MXFP4. Use the original weights, with --config qlora if "
        "memory is short."
    )
