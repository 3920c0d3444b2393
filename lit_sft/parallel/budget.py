"""How much a device works on at once, and what it recomputes, given its free memory."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import psutil
import torch

from lit_sft.data.dealing import DataShard, Forest, PackLimit, deal_step
from lit_sft.models.generation import Generation
from lit_sft.models.recompute import MODES, Recompute
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.estimate import Estimate, ModelShape, estimate, generation_bytes

USABLE = 0.9  # of a device's memory; the rest is for its driver and for fragments
_MARGIN = 1.25  # on the estimate of anything that is sized to fill the memory

# Tokens in a pack. On a CPU, a larger one costs much memory for little speed. The GPU's bounds are
# estimates: below the least, it is expected to wait for Python longer than recomputing would take.
_MOST_ON_CPU = 640
_MOST_ON_GPU = 16384
_LEAST_ON_GPU = 1024
_PREFIXES_PER_PACK = 16  # each pack computes a shared prefix anew, so it should be this much longer
_PACKS_PER_STAGE = 4  # keeps a pipeline's stages idle for under a fifth of a step

# A batch to generate holds as many tokens as this many of the longest prompts and answers.
_ROWS = 8
_GREEDY_ROWS_ON_GPU = 64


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
    generation_tokens: int = 0  # in a batch to generate, over all its beams


@dataclass(frozen=True)
class BudgetPlanner:
    shape: ModelShape
    dims: ParallelDims
    workload: Workload
    room: float  # bytes on a device
    on_gpu: bool

    def budget(self) -> Budget:
        training = self._training() if self.workload.steps else Budget(PackLimit())
        return replace(training, generation_tokens=self._generation_tokens())

    def needs(self, budget: Budget) -> Estimate:
        work = (budget.tokens, budget.packs, budget.recompute, budget.keys)
        generation = generation_bytes(self.shape, self.dims, budget.generation_tokens)
        return replace(estimate(self.shape, self.dims, *work), generation=generation)

    def fits(self, budget: Budget, margin: float = 1.0) -> bool:
        needs = self.needs(budget)
        return needs.memory + (margin - 1) * needs.activations <= USABLE * self.room

    def _training(self) -> Budget:
        """The fastest choice that fits: smaller packs come before recomputing."""
        recompute = self.workload.recompute
        # Unless a model packs, a second sequence in a micro-batch would need padding.
        micro = 1 if self.shape.unpacked else self.workload.micro_batch_size
        if micro == "auto":
            sizes, margin = list(self._by_tokens()), _MARGIN
        else:
            sizes, margin = [self._by_records(micro)], _MARGIN if self.shape.unpacked else 1.0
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

    def _generation_tokens(self) -> int:
        workload, generation = self.workload, self.workload.generation
        if workload.micro_batch_size != "auto":
            rows = workload.micro_batch_size
        elif self.on_gpu and generation.is_greedy and not self.shape.unpacked:
            rows = _GREEDY_ROWS_ON_GPU
        else:
            rows = _ROWS  # on every device alike, since a sampled text depends on its batch
        row = workload.max_length + generation.max_new_tokens
        spare = USABLE * self.room - estimate(self.shape, self.dims).memory
        fitting = int(spare / (_MARGIN * generation_bytes(self.shape, self.dims, row)))
        if fitting > 0:
            return row * min(rows, fitting)
        # Records then go nearly one by one, and what they need depends on their real length.
        return (workload.longest or workload.max_length) + generation.max_new_tokens


def capacity(device: torch.device, processes: int) -> int:
    """A GPU's memory, or one process's part of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total, limit = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // processes


def free_memory(device: torch.device, processes: int) -> int:
    """The part of `capacity` that nothing is using."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min(capacity(device, processes), psutil.virtual_memory().available // processes)
