"""What an engine's callers see: they add requests, and step until those come back."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from lit_sft.data.packing import Pack
from lit_sft.inference.capacity import Capacity
from lit_sft.inference.request import Request
from lit_sft.inference.sampling import Sampler
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.source import context_length

AnyRank = Callable[[bool], bool]  # whether a value is true on any rank


class Engine(ABC):
    """Ranks that each hold a slice of the weights give `any_rank`, and must all make the same
    calls. One that has no work then runs the model on a dummy, for the sake of the others."""

    def __init__(
        self,
        lm: CausalLM,
        device: torch.device,
        stop: list[int],
        capacity: Capacity,
        any_rank: AnyRank | None = None,
    ) -> None:
        self.lm, self.device, self.stop, self.capacity = lm, device, stop, capacity
        self.in_lockstep = any_rank is not None
        self.any_rank: AnyRank = any_rank or bool
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._sampler = Sampler()

    def add(self, request: Request) -> None:
        left = context_length(self.lm.config) - request.sample.prompt_length
        request.room = min(request.settings.max_new_tokens, left)
        self.waiting.append(request)

    def is_busy(self) -> bool:
        return self.any_rank(bool(self.waiting or self.running))

    def is_full(self) -> bool:
        """Whether a further request would have to wait."""
        return self.any_rank(bool(self.waiting) or len(self.running) >= self.capacity.rows)

    def run(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.add(request)
            # The queue is kept short, since each step searches it for cancelled requests.
            while len(self.waiting) >= self.capacity.rows:
                self.step()
        while self.is_busy():
            self.step()

    @torch.inference_mode(False)  # or the cache could not be written to outside that mode
    @torch.no_grad()
    def step(self) -> list[Request]:
        """Do a little work. Returns the requests that have finished or were cancelled."""
        cancelled = [request for request in self.waiting if request.finish_reason]
        for request in cancelled:
            self.waiting.remove(request)
        return cancelled + self._step()

    @abstractmethod
    def _step(self) -> list[Request]: ...

    def _choose(self, logits: Tensor, requests: Sequence[Request]) -> list[int]:
        tokens = self._sampler.choose(logits, requests)
        for request, token in zip(requests, tokens, strict=False):  # a dummy row has no request
            request.take(token, self.stop)
        return tokens


def assign_losses(losses: Tensor, pack: Pack, requests: Sequence[Request]) -> None:
    """Give each request the losses of its own answer tokens."""
    for request, own in zip(requests, losses.cpu().split(pack.answer_lengths), strict=False):
        request.losses = own
