"""How much a device works on at once, and what it recomputes, given its free memory."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lit_sft.data.dealing import DataShard, Forest, PackLimit, deal_step
from lit_sft.inference.capacity import Capacity
from lit_sft.memory import USABLE
from lit_sft.models.generation import Generation
from lit_sft.models.recompute import MODES, Recompute
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.estimate import Estimate, ModelShape, cache_bytes, estimate, generation_bytes

_MARGIN = 1.25  # on the estimate of anything that is sized to fill the memory

# Tokens in a pack. On a CPU, a larger one costs much memory for little speed. The GPU's bounds are
# estimates: below the least, it is expected to wait for Python longer than recomputing would take.
_MOST_ON_CPU = 640
_MOST_ON_GPU = 16384
_LEAST_ON_GPU = 1024
_PREFIXES_PER_PACK = 16  # each pack computes a shared prefix anew, so it should be this much longer
_PACKS_PER_STAGE = 4  # keeps a pipeline's stages idle for under a fifth of a step


@dataclass(frozen=True)
class Workload:
    """What a job asks of memory, under any strategy."""

    steps: list[Forest]  # some of its training steps, or none if it only evaluates
    longest: int  # tokens in the longest training sequence
    max_length: int
    micro_batch_size: int | Literal["auto"]
    recompute: Recompute | Literal["auto"]
    generation: Generation

    @cached_property
    def step_tokens(self) -> float:
        """The work of the largest step, if it were one pack."""
        return max(step.cost(step.everything) for step in self.steps)

    @cached_property
    def prefix(self) -> int:
        """How many tokens a record shares with another, on average."""
        return round(statistics.mean(n for step in self.steps for n in step.shared))

    @cached_property
    def keys_per_token(self) -> float:
        return max(step.keys(step.everything) / step.cost(step.everything) for step in self.steps)


@dataclass(frozen=True)
class Budget:
    limit: PackLimit
    recompute: Recompute = "none"
    tokens: int = 0  # in the largest pack
    keys: int = 0  # that attention gathers for it
    packs: int = 1  # in a step, on each rank
    generation: Capacity = Capacity(0, 0, 0)  # noqa: RUF009  (it is frozen)


@dataclass(frozen=True)
class BudgetPlanner:
    shape: ModelShape
    dims: ParallelDims
    workload: Workload
    room: float  # bytes on a device
    on_gpu: bool

    def budget(self) -> Budget:
        training = self._training() if self.workload.steps else Budget(PackLimit())
        return replace(training, generation=self._generation())

    def needs(self, budget: Budget) -> Estimate:
        training = estimate(
            self.shape, self.dims, budget.tokens, budget.packs, budget.recompute, budget.keys
        )
        generation = generation_bytes(self.shape, self.dims, budget.generation)
        return replace(training, generation=generation)

    def fits(self, budget: Budget, margin: float = 1.0) -> bool:
        needs = self.needs(budget)
        return needs.memory + (margin - 1) * needs.activations <= USABLE * self.room

    def _training(self) -> Budget:
        """The fastest choice that fits: smaller packs come before recomputing."""
        recompute = self.workload.recompute
        # Unless a model packs, a second sequence in a micro-batch would need padding.
        micro = 1 if self.shape.unpacked else self.workload.micro_batch_size
        sizes = list(self._by_tokens()) if micro == "auto" else [self._by_records(micro)]
        margin = _MARGIN if micro == "auto" or self.shape.unpacked else 1.0
        for mode in MODES if recompute == "auto" else (recompute,):
            for size in sizes:
                budget = replace(size, recompute=mode)
                if self.fits(budget, margin):
                    return budget
        smallest = self._of_tokens(self.workload.longest) if micro == "auto" else sizes[0]
        return replace(smallest, recompute="full" if recompute == "auto" else recompute)

    @property
    def _shard(self) -> DataShard:
        return DataShard(0, self.dims.data, min_packs=self.dims.pipeline)

    def _by_records(self, records: int) -> Budget:
        limit, longest = PackLimit(records=records), self.workload.longest
        tokens = keys = longest
        packs = 1
        for forest in self.workload.steps:
            for groups in deal_step(forest, limit, self._shard):
                tokens = max(tokens, *map(forest.tokens, groups))
                keys = max(keys, *map(forest.keys, groups))
                packs = max(packs, len(groups))
        return Budget(limit, tokens=tokens, keys=keys, packs=packs)

    def _by_tokens(self) -> Iterator[Budget]:
        """From the size that is fastest down to the least that is worth running."""
        # Where weights are gathered for each pack, fewer packs are faster on a CPU too.
        if self.on_gpu or self.dims.stage == 3:
            tokens = _MOST_ON_GPU
        else:
            tokens = min(_MOST_ON_GPU, max(_MOST_ON_CPU, _PREFIXES_PER_PACK * self.workload.prefix))
        tokens = min(
            tokens, math.ceil(_MARGIN * self._rank_tokens)
        )  # enough for most steps at once
        least = _LEAST_ON_GPU if self.on_gpu else 1
        if self.dims.pipeline > 1:
            packs = _PACKS_PER_STAGE * self.dims.pipeline
            tokens = min(tokens, max(least, math.ceil(self._rank_tokens / packs)))
        least = min(tokens, max(least, self.workload.longest))
        while tokens > least:
            yield self._of_tokens(tokens)
            tokens = tokens * 3 // 4  # coarse, so that a little more free memory changes nothing
        yield self._of_tokens(least)

    def _of_tokens(self, tokens: int) -> Budget:
        largest = max(tokens, self.workload.longest)
        packs = max(self.dims.pipeline, math.ceil(self._rank_tokens / largest))
        keys = math.ceil(largest * self.workload.keys_per_token)
        return Budget(PackLimit(tokens=tokens), tokens=largest, keys=keys, packs=packs)

    @property
    def _rank_tokens(self) -> float:
        """A rank's part of a large step. Each rank computes the shared prefix."""
        ranks, workload = self.dims.data, self.workload
        return (workload.step_tokens + (ranks - 1) * workload.prefix) / ranks

    def _generation(self) -> Capacity:
        workload, generation = self.workload, self.workload.generation
        spare = USABLE * self.room - estimate(self.shape, self.dims).memory
        rows = None if workload.micro_batch_size == "auto" else workload.micro_batch_size
        fitting = Capacity.within(spare, cache_bytes(self.shape, self.dims), self.on_gpu, rows)
        row = generation.num_beams * (workload.max_length + generation.max_new_tokens)
        # The engine takes one record at least, and what that needs depends on its real length.
        longest = workload.longest or workload.max_length
        least = generation.num_beams * (longest + generation.max_new_tokens)
        cache_tokens = max(least, min(fitting.cache_tokens, fitting.rows * row))
        pass_tokens = max(longest, min(fitting.pass_tokens, cache_tokens))
        return Capacity(fitting.rows, cache_tokens, pass_tokens)
