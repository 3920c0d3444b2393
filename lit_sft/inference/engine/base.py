"""The engine's interface: callers add requests, and call `step` until those have finished."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from lit_sft.console import log
from lit_sft.data.sample import Sample
from lit_sft.device_memory import NeedsSmallerBudget, release_cached_memory
from lit_sft.errors import UserError, is_out_of_memory
from lit_sft.inference.engine.sampling import Sampler
from lit_sft.inference.engine.scoring import most_alternatives, score
from lit_sft.inference.request import Request, RequestTooLarge, ScoredToken
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.source import context_length
from lit_sft.ops import cpu_matmul

_CACHE_SHARE = 0.7  # the cache's share of the spare memory; the rest is for a pass and its logits
# More rows or a longer pass than these are hardly faster. The values for a GPU are estimates.
_ROWS_ON_CPU, _ROWS_ON_GPU = 32, 256
_PASS_TOKENS_ON_CPU, _PASS_TOKENS_ON_GPU = 2048, 8192
_CACHE_TOKENS_PER_PASS_TOKEN = 8  # keeps a pass small if memory is short


@dataclass(frozen=True)
class Capacity:
    """How much an engine works on at once. A single request may exceed these limits."""

    rows: int  # requests that are generated together
    cache_tokens: int  # tokens that all those requests together hold in the KV cache
    pass_tokens: int  # prompt tokens in one prefill pass

    @classmethod
    def within(
        cls, spare: float, token_bytes: float, on_gpu: bool, rows: int | None = None
    ) -> "Capacity":
        """What fits into `spare` bytes, if one token's keys and values take `token_bytes`."""
        cache_tokens = max(0, int(_CACHE_SHARE * spare / token_bytes))
        longest_pass = _PASS_TOKENS_ON_GPU if on_gpu else _PASS_TOKENS_ON_CPU
        return cls(
            rows or (_ROWS_ON_GPU if on_gpu else _ROWS_ON_CPU),
            cache_tokens,
            min(longest_pass, cache_tokens // _CACHE_TOKENS_PER_PASS_TOKEN),
        )


T = TypeVar("T")
AnyRank = Callable[[bool], bool]  # whether a value is true on any rank


class Engine(ABC):
    """Generates the answers to requests, several at a time.

    If the weights are sharded, pass `any_rank`, and make the same calls on every rank. A rank with
    no work then runs the model on a dummy input, because the other ranks need its shard.

    If memory runs out, the running requests return to the queue, and continue in smaller batches.
    That is possible only if `is_alone`, which means that a pass has no collectives.
    """

    def __init__(
        self,
        lm: CausalLM,
        device: torch.device,
        capacity: Capacity,
        any_rank: AnyRank | None = None,
        is_alone: bool = True,
    ) -> None:
        self.lm, self.device, self.capacity = lm, device, capacity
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
        request.max_tokens = 1 if request.only_scores else min(request.settings.token_limit, left)
        self.waiting.append(request)

    def expect(self, cache_tokens: int) -> None:  # noqa: B027
        """A hint that the requests to come may need this many tokens of the cache."""

    def is_busy(self) -> bool:
        return self.any_rank(bool(self.waiting or self.running))

    def is_full(self) -> bool:
        """Whether a further request would have to wait."""
        return self.any_rank(bool(self.waiting) or len(self.running) >= self.capacity.rows)

    def run(self, requests: Iterable[Request]) -> None:
        """Generate until all the requests have finished."""
        for request in requests:
            self.add(request)
            # Keep the queue short, because each step searches it for cancelled requests.
            while len(self.waiting) >= self.capacity.rows:
                self.step()
        while self.is_busy():
            self.step()

    @torch.inference_mode(False)  # a cache made in inference mode is read-only outside it
    @torch.no_grad()
    def step(self) -> list[Request]:
        """Do one unit of work, and return the requests that have finished or were cancelled."""
        cancelled = [request for request in self.waiting if request.finish_reason]
        for request in cancelled:
            self.waiting.remove(request)
        finished = self._run_or_catch_oom(self._step, lambda: len(self.running))
        if finished is None:
            self.waiting.extend(cancelled)  # return them from the next step, as this one may raise
            return self._recover_from_oom()
        return cancelled + finished

    @torch.no_grad()
    def losses(self, samples: Sequence[Sample]) -> list[Tensor]:
        """The cross-entropy of each sample's answer tokens, computed in one pass if it fits."""
        packed = self.lm.pack(samples)
        losses = self._run_or_catch_oom(
            lambda: self.lm(packed.to(self.device)).cpu(), lambda: len(samples)
        )
        if losses is not None:
            return list(losses.split(packed.answer_lengths))
        if self._holds_cache():
            self._requeue_running()
            return self.losses(samples)
        if len(samples) <= 1:
            raise UserError(
                f"Memory ran out for one sequence of {len(packed.ids):,} tokens. Lower "
                "--data.max_length, or split its memory over devices with --config tp."
            )
        half = len(samples) // 2
        return self.losses(samples[:half]) + self.losses(samples[half:])

    def _run_or_catch_oom(self, work: Callable[[], T], rows: Callable[[], int]) -> T | None:
        """Return the result of `work`, or None if memory ran out."""
        try:
            with cpu_matmul.at_full_speed(self.device, self.lm.dtype, generates=True):
                return work()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not self.is_alone:
                raise _distributed_oom_error(rows()) from error
        # This must follow the handler, whose traceback still holds the failed pass's tensors.
        release_cached_memory(self.device)
        return None

    def _recover_from_oom(self) -> list[Request]:
        """Lower the capacity after a failed step. Return the requests that finished in it."""
        failed = self.running
        self.running = [request for request in failed if not request.finish_reason]
        finished = [request for request in failed if request not in self.running]
        lowered = self._lowered_capacity(len(failed))
        # If nothing can be lowered, the one request gets another try, with an empty cache.
        is_too_large = not (lowered or finished) and self.running == [self._failed_alone]
        self._failed_alone = failed[0] if failed and not lowered else None
        if is_too_large:
            self.capacity = self._full_capacity  # the other requests were not the cause
        elif lowered:
            self.capacity = lowered
            log.warning(
                f"Memory ran out, so generation continues with up to {self.capacity.rows} "
                f"request(s) at once, and {self.capacity.pass_tokens:,} tokens of prompts in a "
                "pass."
            )
        self._requeue_running()
        if is_too_large:
            raise RequestTooLarge(self.waiting.popleft())
        return finished

    def _lowered_capacity(self, running: int) -> Capacity | None:
        """The capacity to try after `running` requests have run out of memory, if there is one."""
        return replace(self.capacity, rows=running // 2) if running > 1 else None

    def _requeue_running(self) -> None:
        """Move the running requests to the front of the queue, and free their memory."""
        self.waiting.extendleft(reversed(self.running))
        self.running = []

    def _holds_cache(self) -> bool:
        """Whether `_requeue_running` would free any memory."""
        return False

    @abstractmethod
    def _step(self) -> list[Request]: ...

    def _choose_tokens(self, logits: Tensor, requests: Sequence[Request]) -> list[int]:
        tokens = self._sampler.choose(logits, requests)
        scores: Sequence[ScoredToken | None] = [None] * len(tokens)
        if (top := most_alternatives(requests)) is not None:
            scores = score(logits, torch.tensor(tokens).to(logits.device), top)
        # A dummy row has no request.
        for request, token, own in zip(requests, tokens, scores, strict=False):
            request.add_token(token, own)
        return tokens

    def _adapter_of(self, requests: Sequence[Request]) -> AbstractContextManager[None]:
        """A context for a pass over requests that all have the same adapter."""
        adapter = torch.tensor([requests[0].adapter if requests else 0])
        return self.lm.context.with_adapters(adapter.to(self.device, non_blocking=True))


def _distributed_oom_error(rows: int) -> NeedsSmallerBudget:
    reason = "Memory ran out while generating, and a model on several devices cannot repeat a pass."
    if rows > 1:
        return NeedsSmallerBudget(reason, {"data.micro_batch_size": rows // 2})
    return NeedsSmallerBudget(f"{reason} Lower --data.max_length, or add devices.", {})
