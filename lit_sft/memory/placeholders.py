"""Running a model without computing its values, and counting the memory that it would take.

A placeholder wraps a tensor on the meta device, but reports the CPU as its device. That is needed
because autocast and the selection of an attention kernel depend on the device, and ignore meta.

Small tensors that depend on no placeholder, such as positions and masks, stay real. So a model that
checks whether its mask is all ones gets the true answer.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as meta_config
from torch.utils._python_dispatch import TorchDispatchMode

from lit_sft.ops.fused import Function

aten = torch.ops.aten

_CPU = torch.device("cpu")
_MAX_REAL_ELEMENTS = 1 << 16  # larger tensors are replaced by placeholders
_MAX_CACHED_RESULTS = 1 << 16
# Cached, because most meta functions are slow Python, and a model repeats the same calls often.
_meta_results: dict[Hashable, Any] = {}


class TriedToCommunicate(Exception):
    """Raised in place of a collective, which would hang if the other processes are not tracing."""


class Placeholder(Tensor):
    meta: Tensor
    is_meta = True  # tells code that checks this flag not to read the values
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, meta: Tensor) -> "Placeholder":
        placeholder = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=_CPU
        )
        placeholder.meta = meta
        return placeholder

    @classmethod
    def like(cls, tensor: Tensor) -> "Placeholder":
        return cls(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _run(op, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Placeholder({list(self.shape)}, {self.dtype})"


class MemoryCounter(TorchDispatchMode):
    """Counts the bytes of the live tensors that were created in this context, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.is_fusing = False  # true inside a compiled op, which allocates only its outputs

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in op.namespace:
            raise TriedToCommunicate(f"it calls {op}")
        if op.overloadpacket is aten.to:  # called by another mode; it may be a view or a copy
            with self:
                return op.decompose(*args, **kwargs or {})
        result = _run(op, args, kwargs or {})
        if op.is_view or op._schema.is_mutable or op is aten._unsafe_view.default:
            return result
        for tensor in _tensors(result):
            storage = getattr(tensor, "meta", tensor).untyped_storage()
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        if not self.is_fusing:
            self.peak = max(self.peak, self.live + _workspace(op, args))
        return result

    def _free(self, size: int) -> None:
        self.live -= size

    def fused(self, function: Function) -> Function:
        """Stand in for torch.compile: count the function's outputs, but not its intermediates."""

        def run(*arguments: Any) -> Any:
            self.is_fusing = True
            try:
                return function(*arguments)
            finally:
                self.is_fusing = False
                self.peak = max(self.peak, self.live)

        return run


def _workspace(op: Any, args: Sequence[Any]) -> int:
    """A kernel's temporary memory, if it is large. FlashAttention's backward pass accumulates the
    queries' gradient in fp32, and keeps key and value gradients for every query head."""
    if op.name() != "torch_attn::_varlen_attn_backward":
        return 0
    query, key = args[1:3]
    groups = query.size(1) // key.size(1)
    return 4 * query.numel() + (2 * groups * key.nbytes if groups > 1 else 0)


def _run(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_real = not any(tensor.is_meta for tensor in _tensors((args, tuple(kwargs.values()))))
    if is_real and (op.is_view or op._schema.is_mutable or _is_small(op, args, kwargs)):
        return op(*args, **kwargs)
    if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
        return kwargs.get("out", args[0]) if op._schema.returns else None
    if op.is_view or op is aten._unsafe_view.default:
        return _map(Placeholder, op(*_map(_meta, args), **kwargs))
    return _map(Placeholder, _on_meta(op, args, kwargs))


def _is_small(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    try:
        result = _on_meta(op, args, kwargs)
    except (RuntimeError, NotImplementedError):  # it reads a value
        return True
    return all(tensor.numel() <= _MAX_REAL_ELEMENTS for tensor in _tensors(result))


def _on_meta(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    key = (op, _cache_key(args), _cache_key(tuple(kwargs.items())))
    if key not in _meta_results:
        if len(_meta_results) > _MAX_CACHED_RESULTS:
            _meta_results.clear()
        kwargs = {name: _map(_meta, value) for name, value in kwargs.items()}
        if "device" in kwargs:
            kwargs |= {"device": "meta"}
        # If an output's shape depends on the data, assume that every element is selected.
        with meta_config.patch(meta_nonzero_assume_all_nonzero=True):  # type: ignore[attr-defined]
            function = _grouped_mm if op is aten._grouped_mm.default else op
            _meta_results[key] = function(*_map(_meta, args), **kwargs)
    return _map(_meta_like, _meta_results[key])


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor, *_: Any, **__: Any) -> Tensor:
    """Replaces torch's meta function, which accepts only the dtypes of the CUDA kernel."""
    groups = [len(ends)] if left.dim() == right.dim() == 2 else []
    return left.new_empty(*groups, left.size(-2), right.size(-1))


def _meta_like(meta: Tensor) -> Tensor:
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device="meta")


def _meta(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, Placeholder) else _meta_like(tensor)


def _cache_key(value: Any) -> tuple[Any, ...]:
    """A hashable summary of everything that a meta function's result depends on."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_cache_key, value))
    return type(value), value


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
