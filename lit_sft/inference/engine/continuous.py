"""Continuous batching: a waiting request joins the batch as soon as there is room for it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lit_sft.data.batches.packing import pack
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.inference.engine.base import Capacity, Engine, assign_losses
from lit_sft.inference.engine.kv_cache import Decode, KVCache, Prefill
from lit_sft.inference.request import Request
from lit_sft.models.families import FAMILIES

# A pass costs about the same for one prompt as for a few. So prompts wait until all of them fit, or
# until one fits for every this many running requests.
_RUNNING_PER_JOINING = 8


class ContinuousEngine(Engine):
    """Each step is one pass: a prefill of new prompts, or a decode of one token per request.

    `running[i]` uses row i of the KV cache.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.lm.config
        self._transform = FAMILIES[config.model_type].logit_transform(config)
        self._cache = KVCache(self.capacity)
        self._must_decode = False
        self._prompt_tokens = 0  # in the latest pass, if it prefilled several prompts

    def _step(self) -> list[Request]:
        fitting, self._prompt_tokens = self._requests_that_fit(), 0
        is_enough = len(fitting) >= min(len(self.waiting), len(self.running) / _RUNNING_PER_JOINING)
        prefills = self.any_rank(bool(fitting) and is_enough and not self._must_decode)
        if prefills:
            self._prefill(self._limit_to_one_pass(fitting))
        elif self.any_rank(bool(self.running)):
            self._decode()
        finished = self._remove_finished()
        # Without this, a stream of requests that end at their first token would starve the others.
        self._must_decode = prefills and bool(finished) and bool(self.running)
        return finished

    def _lowered_capacity(self, running: int) -> Capacity:
        """Shrink the prefill pass first, because that costs far less speed than fewer rows do."""
        if self._prompt_tokens:
            return replace(self.capacity, pass_tokens=self._prompt_tokens // 2)
        return super()._lowered_capacity(running)

    def _requeue_running(self) -> None:
        super()._requeue_running()
        self._cache, self._must_decode = KVCache(self.capacity), False

    def _holds_cache(self) -> bool:
        return bool(self._cache.lengths)

    def _requests_that_fit(self) -> list[Request]:
        """The next waiting requests that fit the cache, even if all answers reach their limit."""
        fitting: list[Request] = []
        longest = max((request.max_length for request in self.running), default=0)
        for rows, request in enumerate(self.waiting, start=len(self.running) + 1):
            longest = max(longest, request.max_length)
            fits = rows <= self.capacity.rows and rows * longest <= self.capacity.cache_tokens
            if rows > 1 and not fits:
                break
            fitting.append(request)
        return fitting

    def _limit_to_one_pass(self, requests: list[Request]) -> list[Request]:
        tokens = 0
        for count, request in enumerate(requests):
            tokens += len(_to_prefill(request).ids)
            if count and tokens > self.capacity.pass_tokens:
                return requests[:count]
        return requests

    def _prefill(self, joining: list[Request]) -> None:
        """Compute each request's first token, and the losses of its reference, in one pass."""
        cache, first_row = self._cache, len(self.running)
        for _ in joining:
            self.running.append(self.waiting.popleft())
        samples = list(map(_to_prefill, joining))
        if len(samples) > 1:
            self._prompt_tokens = sum(len(sample.ids) for sample in samples)
        if joining:
            lengths = [*cache.lengths[:first_row], *(sample.prompt_length for sample in samples)]
            cache.reserve(len(self.running), max(lengths))
        known = [cache.longest_match(_cacheable_prefix(sample)) for sample in samples]

        prompts = pack(samples, known=[length for _, length in known]).to(self.device)
        prefill = Prefill(cache, prompts, first_row, known) if joining else None
        hidden = self.lm.hidden_where_read(prompts, prefill)
        for row, request in enumerate(joining, start=first_row):
            cache.record(row, 0, request.all_tokens)
        losses = self.lm.head(hidden[prompts.answer_rows], prompts.targets)
        assign_losses(losses, prompts, joining)
        self._next_tokens(hidden[prompts.prompt_rows], joining)

    def _decode(self) -> None:
        if not self.running:  # a sharded rank with no requests must still run the model
            self._next_tokens(self.lm.hidden_where_read(pack([]).to(self.device)), [])
            return
        cache, rows = self._cache, len(self.running)
        cache.reserve(rows, max(cache.lengths[:rows]) + 1)
        attention = Decode(cache, rows, self.device)
        latest = [request.tokens[-1:] for request in self.running]
        ids = torch.tensor(latest).to(self.device, non_blocking=True)
        hidden = self.lm.decode(attention.positions, attention, input_ids=ids)
        for row, token in enumerate(latest):
            cache.record(row, cache.lengths[row], token)
        self._next_tokens(hidden[:, 0], self.running)

    def _next_tokens(self, hidden: Tensor, requests: list[Request]) -> None:
        self._choose_tokens(self._transform(self.lm.head(hidden)), requests)

    def _remove_finished(self) -> list[Request]:
        """Return the finished requests, and fill their rows so the running ones stay contiguous."""
        running, finished = list(self.running), []  # a copy, as a swap can run out of memory
        for row in reversed(range(len(running))):
            if running[row].finish_reason:
                finished.append(running[row])
                last = running.pop()
                if row < len(running):
                    running[row] = last
                    self._cache.swap(row, len(running))
        self.running = running
        return finished


def _to_prefill(request: Request) -> Sample:
    """A requeued request has its losses already, and continues from its last token."""
    return Sample.of_prompt(request.all_tokens) if request.tokens else request.sample


def _cacheable_prefix(sample: Sample) -> list[int]:
    """The leading tokens that need no logits. Only these may be taken from the cache."""
    learned = (
        position for position, label in enumerate(sample.labels) if position and label != IGNORE
    )
    return sample.ids[: min(next(learned, sample.prompt_length), sample.prompt_length) - 1]
