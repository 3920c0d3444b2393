"""Half-precision matrix products on a CPU that has no instructions for them.

On such a CPU, torch's half-precision products are 3 to 200 times slower than its fp32 products. So
we multiply fp32 copies and round once, which is also what those instructions compute.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_HALF = (torch.bfloat16, torch.float16)
_PRODUCTS = {
    aten.mm.default,
    aten.bmm.default,
    aten.addmm.default,
    aten.baddbmm.default,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}
_LEAST_ROWS = 8  # with fewer, as in decoding, copying the weights takes longer than it saves


def is_slow(device: torch.device, dtype: torch.dtype, generates: bool = False) -> bool:
    if device.type != "cpu" or dtype not in _HALF:
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    if dtype == torch.float16:
        return not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # With AVX-512 alone, oneDNN claims bf16 and emulates it at a third of the speed. That is still
    # the faster way to decode a few rows, where a dispatch mode costs more than it saves.
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported() or (is_emulated and not generates)


def at_full_speed(
    device: torch.device, dtype: torch.dtype, generates: bool = False
) -> AbstractContextManager[Any]:
    """A context for forward and backward passes. It does nothing if torch's products are fast."""
    return InFp32() if is_slow(device, dtype, generates) else nullcontext()


class InFp32(TorchDispatchMode):
    """This is a dispatch mode so that it also covers transformers' layers and autograd."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled ops would run eagerly."""
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in _PRODUCTS and _is_worth_copying(op, args):
            result, dtype = _in_fp32(op, args, kwargs), args[0].dtype
            return result.to(dtype) if torch.is_tensor(result) else [x.to(dtype) for x in result]
        if op is aten._scaled_dot_product_flash_attention_for_cpu.default:
            if args[0].dtype in _HALF and args[0].size(-2) >= _LEAST_ROWS:
                output, log_sum = _in_fp32(op, args, kwargs)
                return output.to(args[0].dtype), log_sum
        elif op is aten.addmm_.default and args[0].dtype in _HALF:
            return args[0].copy_(_in_fp32(op, args, kwargs))
        elif op is aten.mm.out and _is_worth_copying(op, args):
            return kwargs["out"].copy_(_in_fp32(aten.mm.default, args, {}))
        return op(*args, **kwargs)


def _is_worth_copying(op: Any, args: tuple[Any, ...]) -> bool:
    if args[0].dtype not in _HALF:
        return False
    if op not in (aten.mm.default, aten.mm.out, aten.addmm.default):
        return True
    left, right = args[-2:]
    is_linear_layer = right.stride(0) == 1  # torch's product is tolerable only with these strides
    return len(left) >= _LEAST_ROWS or not is_linear_layer


def _in_fp32(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def exact(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) else value

    return op(*map(exact, args), **{name: exact(value) for name, value in kwargs.items()})
