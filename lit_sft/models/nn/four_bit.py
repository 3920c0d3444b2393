"""A frozen weight in four bits, in bitsandbytes' formats, and the linear layer that holds one.

bitsandbytes keeps a weight's codes in one tensor, and its scales in several others beside it. Here
all of them are *packed* into one parameter of bytes. A strategy shards and gathers that like any
other parameter, and needs to know nothing of quantisation.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.hub import offline

_ALIGNMENT = 64  # bytes, since the kernels read several numbers at once
_SCALES_PER_BLOCK = 256  # with nesting, the scales are themselves quantised to 8 bits, in blocks


@dataclass(frozen=True)
class FourBit:
    """How one weight is quantised. The defaults are QLoRA's."""

    shape: torch.Size
    kind: str = "nf4"  # or fp4
    block: int = 64  # weights that share a scale
    is_nested: bool = True

    @cached_property
    def _sections(self) -> list[tuple[slice, torch.dtype]]:
        """Where each of the tensors that `pack` lists lies among the bytes."""
        count = self.shape.numel()
        blocks = math.ceil(count / self.block)
        sizes = [(math.ceil(count / 2), torch.uint8), (16, torch.float32)]
        sizes.append((blocks, torch.uint8 if self.is_nested else torch.float32))
        if self.is_nested:
            sizes += [(n, torch.float32) for n in (math.ceil(blocks / _SCALES_PER_BLOCK), 256, 1)]
        sections, start = [], 0
        for size, dtype in sizes:
            sections.append((slice(start, start + size * dtype.itemsize), dtype))
            start += math.ceil(size * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
        return sections

    @property
    def nbytes(self) -> int:
        return self._sections[-1][0].stop

    def pack(self, codes: Tensor, state: Any) -> Tensor:
        """`state` is the QuantState that bitsandbytes has made for `codes`."""
        parts = [codes.flatten().view(torch.uint8), state.code, state.absmax]
        if self.is_nested:
            parts += [state.state2.absmax, state.state2.code, state.offset]
        packed = codes.new_zeros(self.nbytes, dtype=torch.uint8)
        for (place, dtype), part in zip(self._sections, parts, strict=True):
            packed[place].view(dtype).copy_(part.flatten())
        return packed

    def quantize(self, weight: Tensor) -> Tensor:
        """The packed bytes. `weight` must be entire, since its blocks' scales share an offset."""
        with offline():  # as it is imported, bitsandbytes asks the hub for a kernel
            from bitsandbytes.functional import quantize_4bit

        options = {"blocksize": self.block, "compress_statistics": self.is_nested}
        return self.pack(*quantize_4bit(weight.contiguous(), quant_type=self.kind, **options))

    def unpack(self, packed: Tensor, dtype: torch.dtype) -> tuple[Tensor, Any]:
        """The codes and a QuantState, as views of `packed`."""
        from bitsandbytes.functional import QuantState

        codes, values, scales, *nested = (packed[at].view(kind) for at, kind in self._sections)
        state = QuantState(scales, self.shape, values, self.block, self.kind, dtype)
        if nested:
            scales, values, offset = nested
            state.state2 = QuantState(scales, None, values, _SCALES_PER_BLOCK, None, torch.float32)
            state.offset, state.nested = offset[0], True
        return codes[:, None], state

    def dequantize(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        if packed.is_meta:  # a memory trace, which must not need bitsandbytes
            return packed.new_empty(self.shape, dtype=dtype)
        from bitsandbytes.functional import dequantize_4bit

        # With AVX-512, bitsandbytes takes the wrong scales for a block that spans two rows. So it
        # gets a row for each block, or else a single row.
        codes, state = self.unpack(packed, dtype)
        blocks, rest = divmod(self.shape.numel(), self.block)
        state.shape = torch.Size((1, self.shape.numel()) if rest else (blocks, self.block))
        return dequantize_4bit(codes, state).view(self.shape)


class FourBitLinear(nn.Module):
    def __init__(self, original: nn.Linear, packed: nn.Parameter, format: FourBit) -> None:
        super().__init__()
        self.packed, self.format, self.dtype = packed, format, original.weight.dtype
        self.bias = original.bias

    @property
    def weight(self) -> Tensor:
        """For code that reads a layer's weight, as DoRA does."""
        return self.format.dequantize(self.packed, self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return _Linear.apply(x.to(self.dtype), self.packed, self.bias, self.format)


class _Linear(torch.autograd.Function):
    """Saves the parameter itself, which a strategy gathers again for the backward pass.
    bitsandbytes' own function keeps a view, which would hold on to every gathered weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, bias: Tensor | None, format: FourBit
    ) -> Tensor:
        ctx.format = format
        ctx.save_for_backward(packed)
        bias = None if bias is None else bias.to(x.dtype)
        if not x.is_cuda:
            return F.linear(x, format.dequantize(packed, x.dtype), bias)
        from bitsandbytes import matmul_4bit  # for a few rows, it multiplies by the codes directly

        return matmul_4bit(x, *format.unpack(packed, x.dtype), bias=bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = upstream @ ctx.format.dequantize(*ctx.saved_tensors, upstream.dtype)
        if ctx.needs_input_grad[2]:
            grad_bias = upstream.flatten(0, -2).sum(0)
        return grad_x, None, grad_bias, None
