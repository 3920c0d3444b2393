"""How much a device works on at once, and what it recomputes, given its free memory."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lit_sft.data.batches.balance import DataShard, PackLimit, SortedSequences, balance_step
from lit_sft.device_memory import USABLE
from lit_sft.inference.engine.base import Capacity
from lit_sft.memory.estimate import Estimate, ModelShape, cache_bytes, estimate, unsharded_bytes
from lit_sft.memory.replica import PackShape
from lit_sft.memory.tracing import Trace, Tracer
from lit_sft.models.generation import Generation
from lit_sft.models.nn.recompute import MODES, TILE, Recompute
from lit_sft.parallel.base import ParallelDims

_MARGIN = 1.25  # on activations that are sized to fill the memory, for the allocator's fragments

# Tokens in a pack. On a CPU, a larger one costs much memory for little speed. The GPU's bounds are
# estimates: below the least, it is expected to wait for Python longer than recomputing would take.
_MOST_ON_CPU = 640
_MOST_ON_GPU = 16384
_LEAST_ON_GPU = 1024
_PREFIXES_PER_PACK = 16  # each pack computes a shared prefix anew, so it should be this much longer
_PACKS_PER_STAGE = 4  # keeps a pipeline's stages idle for under a fifth of a step
_SEQUENCES_TRACED = 8  # attention's memory is linear, so a few long ones can stand for many short
_LEAST_ROWS_BESIDE_WEIGHTS = 8  # to generate on gathered weights, the cache must hold so many

# Gathering a number of a key and of a value, and summing their gradients in fp32, moves about so
# many bytes. A device does about so many operations in the time that it takes to move one.
_BYTES_TO_GATHER = 68
_OPERATIONS_PER_BYTE_ON_GPU, _OPERATIONS_PER_BYTE_ON_CPU = 300, 10  # the first is an H100's
_MOST_GATHER_COST = 1 / 8  # a tiny model's time goes to Python, and not to those bytes


def gather_cost(shape: ModelShape, on_gpu: bool) -> float:
    """What gathering one key costs, as a share of computing one token."""
    per_byte = _OPERATIONS_PER_BYTE_ON_GPU if on_gpu else _OPERATIONS_PER_BYTE_ON_CPU
    cost = _BYTES_TO_GATHER * shape.key_width * per_byte / (4 * max(1, shape.layer))
    return min(cost, _MOST_GATHER_COST)


@dataclass(frozen=True)
class Workload:
    """What a job asks of memory, under any strategy."""

    steps: list[SortedSequences]  # some of its training steps, or none if it only evaluates
    longest: int  # tokens in the longest training sequence
    max_length: int
    micro_batch_size: int | Literal["auto"]
    recompute: Recompute | Literal["auto"]
    generation: Generation
    answer_share: float = 1.0  # the most that answers make up of a record's own tokens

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
    tiles: int = 1  # in which an MLP is recomputed
    generation: Capacity = Capacity(0, 0, 0)  # noqa: RUF009  (it is frozen)
    gathers_to_generate: bool = False  # whether sharded weights are gathered once, and kept

    def __str__(self) -> str:
        size = "one sequence" if self.limit.sequences == 1 else f"up to {self.tokens:,} tokens"
        return f"micro-batches of {size}, and model.recompute {self.recompute}"


def smallest(budgets: Sequence[Budget]) -> Budget:
    """One that asks no more of memory than any of these."""

    def least(field: str) -> int | None:
        return min(filter(None, (getattr(each.limit, field) for each in budgets)), default=None)

    limit = PackLimit(least("records"), least("tokens"), least("sequences"))
    mode = max((each.recompute for each in budgets), key=MODES.index)
    return replace(min(budgets, key=lambda each: each.tokens), limit=limit, recompute=mode)


@dataclass(frozen=True)
class BudgetPlanner:
    shape: ModelShape
    tracer: Tracer
    dims: ParallelDims
    workload: Workload
    room: float  # bytes on a device

    @property
    def on_gpu(self) -> bool:
        return self.tracer.device.type == "cuda"

    @property
    def _traced_dims(self) -> ParallelDims:
        """Sharding changes a training pass only if the model's own weights train. Otherwise one
        trace serves all such strategies."""
        if self.shape.trained > self.shape.added:
            return self.dims
        return ParallelDims(tensor=self.dims.tensor, sequence=self.dims.sequence)

    def budget(self) -> Budget:
        training = self._training() if self.workload.steps else Budget(PackLimit())
        gathers = self._can_gather_weights()
        capacity = self._generation(unsharded_bytes(self.shape) if gathers else 0)
        return replace(training, generation=capacity, gathers_to_generate=gathers)

    def needs(self, budget: Budget) -> Estimate:
        trace = Trace()
        if budget.tokens:
            pack = self.largest_pack(budget)
            if not self.shape.unpacked:
                pack = replace(pack, length=max(pack.length, pack.keys // _SEQUENCES_TRACED))
            trace = self.tracer.trace(self._traced_dims, pack, budget.recompute, budget.tiles)
        training = estimate(
            self.shape, self.dims, budget.tokens, budget.packs, budget.recompute, trace
        )
        gathered = unsharded_bytes(self.shape) if budget.gathers_to_generate else 0
        return replace(training, generation=gathered + self._generation_bytes(budget.generation))

    def fits(self, budget: Budget, margin: float = 1.0) -> bool:
        if self._spare < 0:  # which takes no trace to see
            return False
        needs = self.needs(budget)
        return needs.memory + (margin - 1) * needs.activations <= USABLE * self.room

    def largest_pack(self, budget: Budget) -> PackShape:
        workload = self.workload
        length = min(workload.longest, budget.tokens)
        return PackShape(budget.tokens, budget.keys, length, workload.answer_share)

    def after_failure(
        self, budget: Budget, tokens: int, is_one_sequence: bool, longest: int
    ) -> Budget | None:
        """What to try once a pack of `tokens` has run out of memory, in a step whose longest
        sequence has `longest`. Smaller packs come before recomputing. None if nothing is left."""
        mode, limit = budget.recompute, budget.limit
        if not is_one_sequence and tokens > longest:
            limit = replace(limit, tokens=tokens * 2 // 3)
        elif not is_one_sequence:  # a limit in tokens is never below the longest sequence
            limit = replace(limit, tokens=min(tokens, limit.tokens or tokens), sequences=1)
        elif more := self._modes[MODES.index(mode) + 1 :]:
            mode = more[0]
        else:
            return None
        size = budget if limit == budget.limit else self._of_tokens(limit.tokens or tokens)
        keys = size.tokens if limit.sequences == 1 else size.keys
        return replace(
            budget, limit=limit, recompute=mode, tokens=size.tokens, keys=keys, packs=size.packs
        )

    def longest_that_fits(self, most: int) -> int:
        """About the length of the longest sequence, of up to `most` tokens, that can train."""

        def share_of_room(length: int) -> float:
            planner = replace(self, workload=replace(self.workload, longest=length))
            alone = Budget(PackLimit(sequences=1), self._modes[-1], length, length)
            alone = replace(alone, packs=self.dims.pipeline, tiles=planner._tiles)
            return max(1, planner.needs(alone).activations) / self._spare

        if self._spare <= 0:
            return 0
        # Memory is nearly proportional to the length, so a few traces come close.
        length = min(most, 2 * TILE)
        for _ in range(4):
            length = max(1, min(most, int(length / share_of_room(length))))
        while length and share_of_room(length) > 1:
            length = length * 19 // 20
        return length

    # Training

    @property
    def _modes(self) -> tuple[Recompute, ...]:
        return MODES if self.on_gpu else MODES[:-1]  # a CPU has nowhere to offload to

    @property
    def _tiles(self) -> int:
        return math.ceil(self.workload.longest / TILE) if self.shape.can_tile_mlp else 1

    def _training(self) -> Budget:
        """The fastest choice that fits: smaller packs come before recomputing."""
        micro, recompute = self.workload.micro_batch_size, self.workload.recompute
        modes = self._modes if recompute == "auto" else (recompute,)
        one_sequence = self._by_count(PackLimit(sequences=1))
        if self.shape.unpacked:  # a second sequence in a micro-batch would need padding
            sizes, last_resort = [one_sequence], one_sequence
        elif micro == "auto":
            sizes, last_resort = list(self._by_tokens()), self._of_tokens(self.workload.longest)
        else:
            last_resort = self._by_count(PackLimit(records=micro))
            sizes = [last_resort]
        margin = _MARGIN if micro == "auto" or self.shape.unpacked else 1.0
        found = (self._largest_fitting(sizes, mode, margin) for mode in modes)
        budget = next(filter(None, found), replace(last_resort, recompute=modes[-1]))
        if self.tracer.model_problem:  # recovery will recompute more, if that is needed
            return replace(one_sequence, recompute=modes[0])
        return budget

    def _largest_fitting(
        self, sizes: list[Budget], mode: Recompute, margin: float
    ) -> Budget | None:
        """`sizes` descend. The two ends are tried first, since each size takes a trace."""
        budgets = [replace(size, recompute=mode) for size in sizes]
        if self.fits(budgets[0], margin):
            return budgets[0]
        if not self.fits(budgets[-1], margin):
            return None
        return budgets[bisect_left(budgets, True, key=lambda each: self.fits(each, margin))]

    def _by_count(self, limit: PackLimit) -> Budget:
        tokens = keys = self.workload.longest
        shard = DataShard(0, self.dims.data, min_packs=self.dims.pipeline)
        if limit.sequences == 1:
            most = max(len(forest.sequences) for forest in self.workload.steps)
            packs = shard.packs(most, 1)
            return Budget(limit, tokens=tokens, keys=keys, packs=packs, tiles=self._tiles)
        packs = 1
        for forest in self.workload.steps:
            for groups in balance_step(forest, limit, shard):
                tokens = max(tokens, *map(forest.tokens, groups))
                keys = max(keys, *map(forest.keys, groups))
                packs = max(packs, len(groups))
        return Budget(limit, tokens=tokens, keys=keys, packs=packs, tiles=self._tiles)

    def _by_tokens(self) -> Iterator[Budget]:
        """From the size that is fastest down to the least that is worth running."""
        # Where weights are gathered for each pack, fewer packs are faster on a CPU too.
        if self.on_gpu or self.dims.stage == 3:
            tokens = _MOST_ON_GPU
        else:
            tokens = min(_MOST_ON_GPU, max(_MOST_ON_CPU, _PREFIXES_PER_PACK * self.workload.prefix))
        enough_for_most_steps = math.ceil(_MARGIN * self._rank_tokens)
        tokens = min(tokens, enough_for_most_steps)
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
        limit = PackLimit(tokens=tokens)
        return Budget(limit, tokens=largest, keys=keys, packs=packs, tiles=self._tiles)

    @property
    def _rank_tokens(self) -> float:
        """A rank's part of a large step. Each rank computes the shared prefix."""
        ranks, workload = self.dims.data, self.workload
        return (workload.step_tokens + (ranks - 1) * workload.prefix) / ranks

    # Generation

    @property
    def _spare(self) -> float:
        return USABLE * self.room - estimate(self.shape, self.dims).memory

    def _can_gather_weights(self) -> bool:
        """Otherwise each token that is generated gathers all sharded weights again."""
        if self.dims.stage < 3:
            return False
        beside = self._generation(unsharded_bytes(self.shape))
        enough = min(beside.rows, _LEAST_ROWS_BESIDE_WEIGHTS) * self._row_tokens
        needs = unsharded_bytes(self.shape) + self._generation_bytes(beside)
        return beside.cache_tokens >= enough and needs <= self._spare

    @property
    def _row_tokens(self) -> int:
        generation = self.workload.generation
        return generation.num_beams * (self.workload.max_length + generation.token_limit)

    def _generation(self, gathered: int) -> Capacity:
        workload, generation = self.workload, self.workload.generation
        spare = self._spare - gathered
        rows = None if workload.micro_batch_size == "auto" else workload.micro_batch_size
        fitting = Capacity.within(spare, cache_bytes(self.shape, self.dims), self.on_gpu, rows)
        # The engine takes one record at least, and what that needs depends on its real length.
        longest = workload.longest or workload.max_length
        least = generation.num_beams * (longest + generation.token_limit)
        cache_tokens = max(least, min(fitting.cache_tokens, fitting.rows * self._row_tokens))
        pass_tokens = max(longest, min(fitting.pass_tokens, cache_tokens))
        capacity = Capacity(fitting.rows, cache_tokens, pass_tokens)
        while capacity.pass_tokens > longest and self._generation_bytes(capacity) > spare:
            capacity = replace(capacity, pass_tokens=max(longest, capacity.pass_tokens // 2))
        return capacity

    def _generation_bytes(self, capacity: Capacity) -> int:
        """A full cache, and a pass over new prompts with their reference answers."""
        if not (tokens := capacity.pass_tokens):
            return 0
        length = self.workload.longest or self.workload.max_length
        if not self.shape.unpacked:
            length = max(length, tokens // _SEQUENCES_TRACED)
        trace = self.tracer.trace(self.dims, PackShape(tokens, tokens, length), mode=None)
        return round(capacity.cache_tokens * cache_bytes(self.shape, self.dims)) + trace.peak
