"""What an engine's callers see: they add requests, and step until those come back."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from lit_sft.console import log
from lit_sft.data.batches.packing import Pack, pack
from lit_sft.data.sample import Sample
from lit_sft.device_memory import NeedsSmallerBudget, release_cached_memory
from lit_sft.errors import UserError, is_out_of_memory
from lit_sft.inference.engine.sampling import Sampler
from lit_sft.inference.request import Request, RequestTooLarge
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.source import context_length
from lit_sft.ops import cpu_matmul

_CACHE_SHARE = 0.7  # of the spare memory; the rest is for a pass and its logits
# Beyond these, more rows or a longer pass are hardly faster. The GPU's are estimates.
_ROWS_ON_CPU, _ROWS_ON_GPU = 32, 256
_PASS_ON_CPU, _PASS_ON_GPU = 2048, 8192
_CACHE_PER_PASS = 8  # where memory is short, a pass has an eighth of the cache's tokens


@dataclass(frozen=True)
class Capacity:
    """A request that is alone may exceed it."""

    rows: int  # requests that are generated together
    cache_tokens: int  # their number, times the longest that one of them can grow
    pass_tokens: int  # of the prompts in one pass

    @classmethod
    def within(
        cls, spare: float, token_bytes: float, on_gpu: bool, rows: int | None = None
    ) -> "Capacity":
        """`spare` is in bytes, and a token's keys and values take `token_bytes`."""
        cache_tokens = max(0, int(_CACHE_SHARE * spare / token_bytes))
        longest_pass = _PASS_ON_GPU if on_gpu else _PASS_ON_CPU
        return cls(
            rows or (_ROWS_ON_GPU if on_gpu else _ROWS_ON_CPU),
            cache_tokens,
            min(longest_pass, cache_tokens // _CACHE_PER_PASS),
        )


T = TypeVar("T")
AnyRank = Callable[[bool], bool]  # whether a value is true on any rank


class Engine(ABC):
    """Ranks that each hold a slice of the weights give `any_rank`, and must all make the same
    calls. One that has no work then runs the model on a dummy, for the sake of the others.

    If memory runs out, the running requests wait again, and go on with fewer at once. That needs
    an engine that `is_alone`: one whose passes have no collective.
    """

    def __init__(
        self,
        lm: CausalLM,
        device: torch.device,
        stop: list[int],
        capacity: Capacity,
        any_rank: AnyRank | None = None,
        is_alone: bool = True,
    ) -> None:
        self.lm, self.device, self.stop, self.capacity = lm, device, stop, capacity
        self.in_lockstep = any_rank is not None
        self.any_rank: AnyRank = any_rank or bool
        self.is_alone = is_alone
        self._full_capacity = capacity
        self._failed_alone: Request | None = None
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._sampler = Sampler()

    def add(self, request: Request) -> None:
        left = context_length(self.lm.config) - request.sample.prompt_length
        request.room = min(request.settings.token_limit, left)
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
        finished = self._unless_memory_runs_out(self._step, lambda: len(self.running))
        if finished is None:
            self.waiting.extend(cancelled)  # for the next step, as this one may end in an error
            return self._make_room()
        return cancelled + finished

    @torch.no_grad()
    def losses(self, samples: Sequence[Sample]) -> list[Tensor]:
        """The cross-entropies of each sample's answer tokens, in one pass if that fits."""
        packed = pack(samples)
        losses = self._unless_memory_runs_out(
            lambda: self.lm(packed.to(self.device)).cpu(), lambda: len(samples)
        )
        if losses is not None:
            return list(losses.split(packed.answer_lengths))
        if self._holds_cache():
            self._put_back()
            return self.losses(samples)
        if len(samples) <= 1:
            raise UserError(
                f"Memory ran out for one sequence of {len(packed.ids):,} tokens. Lower "
                "--data.max_length, or split its memory over devices with --config tp."
            )
        half = len(samples) // 2
        return self.losses(samples[:half]) + self.losses(samples[half:])

    def _unless_memory_runs_out(self, work: Callable[[], T], rows: Callable[[], int]) -> T | None:
        try:
            with cpu_matmul.at_full_speed(self.device, self.lm.dtype, generates=True):
                return work()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not self.is_alone:
                raise _needs_fewer_rows(rows()) from error
        # Only outside the handler has the traceback let go of the failed pass's tensors.
        release_cached_memory(self.device)
        return None

    def _make_room(self) -> list[Request]:
        """After a failed step. Returns the requests that had finished in it."""
        failed = self.running
        self.running = [request for request in failed if not request.finish_reason]
        finished = [request for request in failed if request not in self.running]
        # A request that is alone gets one more try, without what others have left in the cache.
        is_too_large = self.running == [self._failed_alone] and not finished
        self._failed_alone = failed[0] if len(failed) == 1 else None
        if is_too_large:
            self.capacity = self._full_capacity  # the other requests were not the cause
        elif len(failed) > 1:
            self.capacity = self._lowered_capacity(len(failed))
            log.warning(
                f"Memory ran out, so generation goes on with up to {self.capacity.rows} request(s) "
                f"at once, and {self.capacity.pass_tokens:,} tokens of prompts in a pass."
            )
        self._put_back()
        if is_too_large:
            raise RequestTooLarge(self.waiting.popleft())
        return finished

    def _lowered_capacity(self, running: int) -> Capacity:
        """What to try after so many requests have run out of memory together."""
        return replace(self.capacity, rows=running // 2)

    def _put_back(self) -> None:
        """The running requests go to the front of the queue, and their memory is freed."""
        self.waiting.extendleft(reversed(self.running))
        self.running = []

    def _holds_cache(self) -> bool:
        """Whether `_put_back` would free any memory."""
        return False

    @abstractmethod
    def _step(self) -> list[Request]: ...

    def _choose(self, logits: Tensor, requests: Sequence[Request]) -> list[int]:
        tokens = self._sampler.choose(logits, requests)
        for request, token in zip(requests, tokens, strict=False):  # a dummy row has no request
            request.take(token, self.stop)
        return tokens


def _needs_fewer_rows(rows: int) -> NeedsSmallerBudget:
    reason = "Memory ran out while generating, and a model on several devices cannot repeat a pass."
    if rows > 1:
        return NeedsSmallerBudget(reason, {"data.micro_batch_size": rows // 2})
    return NeedsSmallerBudget(f"{reason} Lower --data.max_length, or add devices.", {})


def assign_losses(losses: Tensor, pack: Pack, requests: Sequence[Request]) -> None:
    """Give each request the losses of its own answer tokens."""
    for request, own in zip(requests, losses.cpu().split(pack.answer_lengths), strict=False):
        if not request.tokens:  # otherwise it was put back, and has them
            request.losses = own
