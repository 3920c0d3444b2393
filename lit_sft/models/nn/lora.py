"""peft's LoRA layer with its forward pass on lit_sft's op, and that layer's dropout."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor, nn

from lit_sft.models.nn.token_context import TokenContext
from lit_sft.ops.kernels import Kernels
from lit_sft.ops.lora import Mask, Projection, dropout


class AdapterCopies:
    """Half-precision copies of a model's LoRA matrices, cast once for all packs of a step.

    Casting each matrix where it is used, and its gradient back, would be a fifth of a pack's ops.
    Outside `using` there are no copies, and the layers read the parameters.
    """

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._stacks: dict[tuple[int, ...], Tensor] = {}
        self._is_queued = False  # whether this backward pass has queued `_move_gradients`

    def of(self, parameter: Tensor) -> Tensor:
        return self._copies.get(parameter, parameter)

    def stacked(self, parameters: Sequence[Tensor]) -> Tensor:
        """Stacking saves no tensor for the backward pass, so one stack can serve all packs."""
        if parameters[0] not in self._copies or not torch.is_grad_enabled():
            return torch.stack(list(map(self.of, parameters)))
        key = tuple(map(id, parameters))
        if key not in self._stacks:
            self._stacks[key] = torch.stack(list(map(self.of, parameters)))
        return self._stacks[key]

    @contextmanager
    def using(self, parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
        """The parameters must not change inside this context. Each backward pass ends by adding
        the copies' gradients to the parameters' gradients, in fp32."""
        originals = [p for p in parameters if p.dtype != dtype and p.requires_grad]
        copies = _cast([parameter.detach() for parameter in originals], dtype)
        self._copies = {p: copy.requires_grad_() for p, copy in zip(originals, copies, strict=True)}
        self._is_queued = False
        for copy in copies:
            copy.register_post_accumulate_grad_hook(self._queue_moving_gradients)
        try:
            yield
        finally:
            self._copies, self._stacks = {}, {}

    def _queue_moving_gradients(self, _copy: Tensor) -> None:
        if not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._move_gradients)

    def _move_gradients(self) -> None:
        self._is_queued = False
        found = {p: copy.grad for p, copy in self._copies.items() if copy.grad is not None}
        totals, terms = [], []
        for parameter, gradient in zip(found, _cast(found.values(), torch.float32), strict=True):
            self._copies[parameter].grad = None
            if parameter.grad is None:
                parameter.grad = gradient
            else:
                totals.append(parameter.grad)
                terms.append(gradient)
        if totals:
            torch._foreach_add_(totals, terms)


def _cast(tensors: Iterable[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Cast any number of tensors with only two ops."""
    if not (given := list(tensors)):
        return []
    flat = torch.cat([tensor.flatten() for tensor in given]).to(dtype)
    parts = flat.split([tensor.numel() for tensor in given])
    return [part.view(x.shape).detach() for part, x in zip(parts, given, strict=True)]


class KeyedDropout(nn.Module):
    """Dropout whose masks depend on the tokens, and not on the process that holds them."""

    def __init__(self, rate: float, features: int, name: str, context: TokenContext) -> None:
        super().__init__()
        self.rate, self.context = rate, context
        random = np.random.RandomState(zlib.crc32(name.encode()))
        # Odd, so that each product is as uniform as the token's key.
        keys = random.randint(-(2**31), 2**31, features, dtype=np.int32) | 1
        self.feature_keys: Tensor = nn.Buffer(torch.from_numpy(keys), persistent=False)

    def mask(self, x: Tensor) -> Mask | None:
        keys, tokens = self.context.dropout_keys, x.shape[:-1].numel()
        if keys is None:
            return None
        if keys.numel() != tokens:  # an expert gets an unknown subset of the tokens
            keys = torch.randint(-(2**31), 2**31, (tokens,), dtype=torch.int32, device=x.device)
        return Mask(keys.flatten(), self.feature_keys, self.rate)

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.mask(x))


class LoraLinear(lora.Linear):
    """Only the forward pass is replaced. The parameters, their names and merging are peft's."""

    kernels: Kernels
    copies: AdapterCopies
    has_run = False

    @classmethod
    def adopt(cls, layer: Any, kernels: Kernels, copies: AdapterCopies) -> None:
        """Change a peft layer to this class in place, unless it is a variant such as DoRA."""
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
        """Matrix A or B in the step's precision. Under tensor parallelism, this rank's shard."""
        holder = a_or_b["default"]
        matrix = self.copies.of(holder.weight)
        return holder.cut(matrix) if hasattr(holder, "cut") else matrix


def fusable(layers: Sequence[nn.Module]) -> list[LoraLinear]:
    """Among layers that read the same input, the LoRA layers that can run in one call."""
    adapted = [layer for layer in layers if isinstance(layer, LoraLinear)]
    return [layer for layer in adapted if layer.r == adapted[0].r]


def project(x: Tensor, *layers: nn.Module) -> list[Tensor]:
    """Apply each linear layer, with or without LoRA, to `x`."""
    together = fusable(layers)
    outputs: dict[nn.Module, Tensor] = {}
    # Under ZeRO-3, a rank that decodes must call the same modules as a rank that prefills, but the
    # last layer of a prefill groups its projections differently. So only training fuses layers.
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
