"""An adapter's matrices in half precision, cast once for all packs of a step.

Casting each matrix where it is used, and its gradient back, would be a fifth of a pack's ops.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class AdapterCopies:
    """A model's LoRA layers share one of these. Outside `using`, they read the parameters."""

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self._stacks: dict[tuple[int, ...], Tensor] = {}
        self._is_queued = False  # whether the running backward pass will pass its gradients on

    def of(self, parameter: Tensor) -> Tensor:
        return self._copies.get(parameter, parameter)

    def stacked(self, parameters: Sequence[Tensor]) -> Tensor:
        """A stack keeps nothing for the backward pass, so one serves all packs too."""
        if parameters[0] not in self._copies or not torch.is_grad_enabled():
            return torch.stack(list(map(self.of, parameters)))
        key = tuple(map(id, parameters))
        if key not in self._stacks:
            self._stacks[key] = torch.stack(list(map(self.of, parameters)))
        return self._stacks[key]

    @contextmanager
    def using(self, parameters: Iterable[nn.Parameter], dtype: torch.dtype) -> Iterator[None]:
        """The parameters must not change meanwhile. Each backward pass ends by adding the copies'
        gradients to theirs, in fp32."""
        originals = [p for p in parameters if p.dtype != dtype and p.requires_grad]
        copies = _cast([parameter.detach() for parameter in originals], dtype)
        self._copies = {p: copy.requires_grad_() for p, copy in zip(originals, copies, strict=True)}
        self._is_queued = False
        for copy in copies:
            copy.register_post_accumulate_grad_hook(self._queue_passing_on)
        try:
            yield
        finally:
            self._copies, self._stacks = {}, {}

    def _queue_passing_on(self, _copy: Tensor) -> None:
        if not self._is_queued:
            self._is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(self._pass_on_gradients)

    def _pass_on_gradients(self) -> None:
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
    """In two ops, however many tensors there are."""
    if not (given := list(tensors)):
        return []
    flat = torch.cat([tensor.flatten() for tensor in given]).to(dtype)
    parts = flat.split([tensor.numel() for tensor in given])
    return [part.view(x.shape).detach() for part, x in zip(parts, given, strict=True)]
