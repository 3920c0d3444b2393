"""Continuous batching: a request joins as soon as another has left room."""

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

# A pass costs much the same for one prompt as for a few. So prompts wait until all of them
# fit, or at least one for every so many running requests.
_RUNNING_PER_JOINER = 8


class ContinuousEngine(Engine):
    """A step is one pass of the model: over new prompts, or else over a token of each running
    request. `running[i]` has row i of the cache."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.lm.config
        self._transform = FAMILIES[config.model_type].logit_transform(config)
        self._cache = KVCache(self.capacity)
        self._must_decode = False
        self._prompt_tokens = 0  # in the latest pass, if that had several prompts

    def _step(self) -> list[Request]:
        fitting, self._prompt_tokens = self._fitting(), 0
        is_enough = len(fitting) >= min(len(self.waiting), len(self.running) / _RUNNING_PER_JOINER)
        prefills = self.any_rank(bool(fitting) and is_enough and not self._must_decode)
        if prefills:
            self._prefill(self._in_one_pass(fitting))
        elif self.any_rank(bool(self.running)):
            self._decode()
        finished = self._retire()
        # Otherwise a stream of requests that end at their first token would starve the others.
        self._must_decode = prefills and bool(finished) and bool(self.running)
        return finished

    def _lowered_capacity(self, running: int) -> Capacity:
        """Fewer prompts in a pass cost far less speed than fewer rows do, so they come first."""
        if self._prompt_tokens:
            return replace(self.capacity, pass_tokens=self._prompt_tokens // 2)
        return super()._lowered_capacity(running)

    def _put_back(self) -> None:
        super()._put_back()
        self._cache, self._must_decode = KVCache(self.capacity), False

    def _holds_cache(self) -> bool:
        return bool(self._cache.lengths)

    def _fitting(self) -> list[Request]:
        """The next waiting requests for which the cache has room, however long all answers get."""
        fitting: list[Request] = []
        longest = max((request.most_length for request in self.running), default=0)
        for rows, request in enumerate(self.waiting, start=len(self.running) + 1):
            longest = max(longest, request.most_length)
            fits = rows <= self.capacity.rows and rows * longest <= self.capacity.cache_tokens
            if rows > 1 and not fits:
                break
            fitting.append(request)
        return fitting

    def _in_one_pass(self, requests: list[Request]) -> list[Request]:
        tokens = 0
        for count, request in enumerate(requests):
            tokens += len(_to_prefill(request).ids)
            if count and tokens > self.capacity.pass_tokens:
                return requests[:count]
        return requests

    def _prefill(self, joining: list[Request]) -> None:
        """One pass over prompts and answers gives the losses, and each request's first token."""
        cache, first_row = self._cache, len(self.running)
        for _ in joining:
            self.running.append(self.waiting.popleft())
        samples = list(map(_to_prefill, joining))
        if len(samples) > 1:
            self._prompt_tokens = sum(len(sample.ids) for sample in samples)
        if joining:
            lengths = [*cache.lengths[:first_row], *(sample.prompt_length for sample in samples)]
            cache.reserve(len(self.running), max(lengths))
        known = [cache.longest_match(_unread_start(sample)) for sample in samples]

        prompts = pack(samples, known=[length for _, length in known]).to(self.device)
        prefill = Prefill(cache, prompts, first_row, known) if joining else None
        hidden = self.lm.hidden_where_read(prompts, prefill)
        for row, request in enumerate(joining, start=first_row):
            cache.note(row, 0, request.so_far)
        losses = self.lm.head(hidden[prompts.answer_rows], prompts.targets)
        assign_losses(losses, prompts, joining)
        self._next_tokens(hidden[prompts.prompt_rows], joining)

    def _decode(self) -> None:
        if not self.running:  # only a sharded rank gets here with none, so it runs a dummy
            self._next_tokens(self.lm.hidden_where_read(pack([]).to(self.device)), [])
            return
        cache, rows = self._cache, len(self.running)
        cache.reserve(rows, max(cache.lengths[:rows]) + 1)
        layout = Decode(cache, rows, self.device)
        latest = [request.tokens[-1:] for request in self.running]
        ids = torch.tensor(latest).to(self.device, non_blocking=True)
        hidden = self.lm.decode(layout.positions, layout, input_ids=ids)
        for row, token in enumerate(latest):
            cache.note(row, cache.lengths[row], token)
        self._next_tokens(hidden[:, 0], self.running)

    def _next_tokens(self, hidden: Tensor, requests: list[Request]) -> None:
        self._choose(self._transform(self.lm.head(hidden)), requests)

    def _retire(self) -> list[Request]:
        """The last running request takes the row of each that has finished."""
        running, finished = list(self.running), []  # a copy, since a swap can run out of memory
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
    """A request that was put back has its losses already, and goes on from its last token."""
    return Sample.of_prompt(request.so_far) if request.tokens else request.sample


def _unread_start(sample: Sample) -> list[int]:
    """The tokens before the first at which the head reads. Only these can come from the cache."""
    learned = (place for place, label in enumerate(sample.labels) if place and label != IGNORE)
    return sample.ids[: min(next(learned, sample.prompt_length), sample.prompt_length) - 1]
