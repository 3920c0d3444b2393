"""Choosing how much a device works on at once, and what it recomputes, to fit its free memory."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lit_sft.data.batches.balance import Group, PackLimit, SortedSequences, balance_step
from lit_sft.device_memory import USABLE
from lit_sft.inference.engine.base import Capacity
from lit_sft.memory.estimate import Estimate, ModelShape, cache_bytes, estimate, unsharded_bytes
from lit_sft.memory.replica import PackShape
from lit_sft.memory.tracing import Trace, Tracer
from lit_sft.memory.traffic import RankLoad
from lit_sft.models.generation import Generation
from lit_sft.models.nn.recompute import MODES, TILE, Recompute
from lit_sft.parallel.dims import ParallelDims

_MARGIN = 1.25  # allows for fragmentation when activations are sized to fill the memory

# Bounds on a pack's tokens. On a CPU, a larger pack costs much memory for little speed. The GPU's
# bounds are estimates: below the minimum, Python's overhead should cost more than recomputing.
_MAX_TOKENS_ON_CPU = 640
_MAX_TOKENS_ON_GPU = 16384
_MIN_TOKENS_ON_GPU = 1024
_PREFIXES_PER_PACK = 16  # every pack recomputes a shared prefix, so make packs this much longer
_PACKS_PER_STAGE = 4  # keeps a pipeline's stages idle for under a fifth of a step
_SEQUENCES_TRACED = 8  # attention's memory is linear, so few long sequences can model many short
_MIN_ROWS_TO_GATHER = 8  # generate on gathered weights only if the cache still fits this many rows

# Gathering one element of a key and of a value, and summing their gradients in fp32, moves about
# _BYTES_TO_GATHER bytes. In the time it takes to move a byte, a device does this many operations.
_BYTES_TO_GATHER = 68
_OPERATIONS_PER_BYTE_ON_GPU, _OPERATIONS_PER_BYTE_ON_CPU = 300, 10  # the first is an H100's
_MAX_GATHER_COST = 1 / 8  # a tiny model is limited by Python, not by memory traffic


def gather_cost(shape: ModelShape, on_gpu: bool) -> float:
    """The cost of gathering one key, as a fraction of the cost of computing one token."""
    per_byte = _OPERATIONS_PER_BYTE_ON_GPU if on_gpu else _OPERATIONS_PER_BYTE_ON_CPU
    key_width = shape.key_heads * shape.head_width
    cost = _BYTES_TO_GATHER * key_width * per_byte / (4 * max(1, shape.layer))
    return min(cost, _MAX_GATHER_COST)


@dataclass(frozen=True)
class TeacherMemory:
    """A teacher, of which each device holds an unsharded copy."""

    shape: ModelShape
    tracer: Tracer
    vocabulary: int

    def peak(self, pack: PackShape) -> int:
        """The activations of the teacher's pass. An unpacked model runs one sequence at a time."""
        if self.shape.unpacked:
            pack = replace(pack, tokens=pack.length, keys=pack.length)
        return self.tracer.trace(ParallelDims(), pack, mode=None).peak


@dataclass(frozen=True)
class Workload:
    """The properties of a job that decide its memory use, under any strategy."""

    steps: list[SortedSequences]  # a sample of its training steps; empty if it only evaluates
    longest: int  # tokens in the longest training sequence
    max_length: int
    micro_batch_size: int | Literal["auto"]
    recompute: Recompute | Literal["auto"]
    generation: Generation
    answer_share: float = 1.0  # the largest share of answer tokens among a record's unshared ones
    sequence_answers: float | None = None  # a sequence's answer tokens on average; None is all
    group_tokens: int = 0  # the most tokens in one prompt with all its sampled answers
    teacher: TeacherMemory | None = None

    @cached_property
    def step_tokens(self) -> float:
        """The cost of the largest step in tokens, if the step were a single pack."""
        return max(step.cost(step.everything) for step in self.steps)

    @cached_property
    def typical_step(self) -> SortedSequences:
        return sorted(self.steps, key=lambda step: sum(step.lengths))[len(self.steps) // 2]

    @cached_property
    def prefix(self) -> int:
        """How many tokens a record shares with another, on average."""
        return round(statistics.mean(n for step in self.steps for n in step.shared))

    @cached_property
    def keys_per_token(self) -> float:
        return max(step.keys(step.everything) / step.cost(step.everything) for step in self.steps)


@dataclass(frozen=True)
class Budget:
    """How a job uses a device's memory: its pack size, recomputation and generation capacity."""

    limit: PackLimit
    recompute: Recompute = "none"
    tokens: int = 0  # in the largest pack
    keys: int = 0  # the keys that attention gathers for the largest pack
    packs: int = 1  # per step and rank
    tiles: int = 1  # the number of tiles in which an MLP is recomputed
    generation: Capacity = Capacity(0, 0, 0)  # noqa: RUF009  (Capacity is frozen)
    gathers_to_generate: bool = False  # whether sharded weights are gathered once, and kept

    def __str__(self) -> str:
        size = "one sequence" if self.limit.sequences == 1 else f"up to {self.tokens:,} tokens"
        return f"micro-batches of {size}, and model.recompute {self.recompute}"


def smallest(budgets: Sequence[Budget]) -> Budget:
    """A budget that needs no more memory than any of `budgets`."""

    def least(field: str) -> int | None:
        return min(filter(None, (getattr(each.limit, field) for each in budgets)), default=None)

    limit = PackLimit(least("records"), least("tokens"), least("sequences"))
    if all(each.limit.group_tokens for each in budgets):
        limit = replace(limit, group_tokens=least("group_tokens"))
    mode = max((each.recompute for each in budgets), key=MODES.index)
    return replace(min(budgets, key=lambda each: each.tokens), limit=limit, recompute=mode)


@dataclass(frozen=True)
class BudgetPlanner:
    """Finds the fastest budget that fits a device, for one model, strategy and workload."""

    shape: ModelShape
    tracer: Tracer
    dims: ParallelDims
    workload: Workload
    room: float  # the device's memory, in bytes

    @property
    def on_gpu(self) -> bool:
        return self.tracer.device.type == "cuda"

    @property
    def _traced_dims(self) -> ParallelDims:
        """Sharding changes a pass only if base weights train. If not, strategies share a trace."""
        if self.shape.trained > self.shape.added:
            return self.dims
        return replace(self.dims, stage=0, deepspeed=False)

    def budget(self) -> Budget:
        training = self._training_budget() if self.workload.steps else Budget(PackLimit())
        gathers = self._can_gather_weights()
        capacity = self._generation_capacity(
            unsharded_bytes(self.shape, self.dims) if gathers else 0
        )
        return replace(training, generation=capacity, gathers_to_generate=gathers)

    def needs(self, budget: Budget) -> Estimate:
        trace, of_teacher = Trace(), 0
        if budget.tokens:
            pack = self.largest_pack(budget)
            if teacher := self.workload.teacher:  # its pass ends before the student's begins
                of_teacher = teacher.peak(pack)
            if not self.shape.unpacked:
                pack = replace(pack, length=max(pack.length, pack.keys // _SEQUENCES_TRACED))
            trace = self.tracer.trace(self._traced_dims, pack, budget.recompute, budget.tiles)
        training = estimate(self.shape, self.dims, budget.tokens, budget.packs, trace)
        gathered = unsharded_bytes(self.shape, self.dims) if budget.gathers_to_generate else 0
        return replace(
            training,
            activations=max(training.activations, of_teacher),
            generation=gathered + self._generation_bytes(budget.generation),
            teacher=self._teacher_bytes,
        )

    @property
    def _teacher_bytes(self) -> int:
        if not (teacher := self.workload.teacher):
            return 0
        shape, rows = teacher.shape, self._rank_tokens * self.workload.answer_share
        return round(shape.weight_bytes + rows * shape.hidden * shape.width)

    def load(self, budget: Budget) -> RankLoad:
        """What the busiest rank computes in a typical step."""
        step, shard = self.workload.typical_step, self.dims.train_shard()

        def tokens(groups: list[Group]) -> int:
            sizes = list(map(step.tokens, groups))
            return len(sizes) * max(sizes) if shard.equal_packs else sum(sizes)

        groups = max(balance_step(step, budget.limit, shard), key=tokens)
        answers: float = sum(map(step.tokens, groups))
        if self.workload.sequence_answers is not None:
            answers = min(answers, self.workload.sequence_answers * sum(map(len, groups)))
        scores = sum(map(step.scores, groups))
        return RankLoad(len(groups), tokens(groups), answers, scores, budget.recompute)

    @property
    def has_room_for_model(self) -> bool:
        """Whether the weights, the gradients and the optimizer state fit."""
        return self._spare_bytes >= 0

    def preferred_budget(self) -> Budget:
        """The training budget of a device with ample memory. Computing it needs no trace."""
        mode = self.workload.recompute
        return replace(self._sizes()[0], recompute="none" if mode == "auto" else mode)

    def fits(self, budget: Budget, margin: float = 1.0) -> bool:
        if not self.has_room_for_model:  # so the trace can be skipped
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
        """The budget to try after a pack of `tokens` ran out of memory, or None if there is none.

        Smaller packs are tried before recomputing. `longest` is the step's longest sequence.
        """
        mode, limit = budget.recompute, budget.limit
        if not is_one_sequence and tokens > longest:
            limit = replace(limit, tokens=tokens * 2 // 3, group_tokens=None)
        elif not is_one_sequence:  # a token limit cannot go below the longest sequence
            limit = replace(limit, tokens=min(tokens, limit.tokens or tokens), sequences=1)
        elif more := self._modes[MODES.index(mode) + 1 :]:
            mode = more[0]
        else:
            return None
        size = budget if limit == budget.limit else self._budget_for_tokens(limit.tokens or tokens)
        keys = size.tokens if limit.sequences == 1 else size.keys
        return replace(
            budget, limit=limit, recompute=mode, tokens=size.tokens, keys=keys, packs=size.packs
        )

    def longest_that_fits(self, most: int) -> int:
        """Estimate the length of the longest sequence that can be trained on, up to `most`."""

        def share_of_room(length: int) -> float:
            planner = replace(self, workload=replace(self.workload, longest=length))
            alone = Budget(PackLimit(sequences=1), self._modes[-1], length, length)
            alone = replace(alone, packs=self.dims.pipeline, tiles=planner._tiles)
            return max(1, planner.needs(alone).activations) / self._spare_bytes

        if self._spare_bytes <= 0:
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
        tokens = self.workload.longest / self.dims.context
        return math.ceil(tokens / TILE) if self.shape.can_tile_mlp else 1

    def _training_budget(self) -> Budget:
        """The fastest budget that fits. Smaller packs are preferred to recomputing."""
        micro, recompute = self.workload.micro_batch_size, self.workload.recompute
        modes = self._modes if recompute == "auto" else (recompute,)
        one_sequence = self._budget_for_count(PackLimit(sequences=1))
        sizes = self._sizes()
        last_resort = sizes[-1]
        if micro == "auto" and not self.shape.unpacked:
            last_resort = self._budget_for_tokens(self.workload.longest)
        margin = _MARGIN if micro == "auto" or self.shape.unpacked else 1.0
        found = (self._largest_fitting(sizes, mode, margin) for mode in modes)
        budget = next(filter(None, found), replace(last_resort, recompute=modes[-1]))
        if self.tracer.model_problem:  # without a trace, start small and rely on recovery
            return replace(one_sequence, recompute=modes[0])
        return budget

    def _sizes(self) -> list[Budget]:
        """The pack sizes to choose from, the fastest first."""
        micro = self.workload.micro_batch_size
        if self.shape.unpacked:  # a second sequence in a micro-batch would need padding
            return [self._budget_for_count(PackLimit(sequences=1))]
        if micro == "auto":
            return list(self._candidate_budgets())
        return [self._budget_for_count(PackLimit(records=micro))]

    def _largest_fitting(
        self, sizes: list[Budget], mode: Recompute, margin: float
    ) -> Budget | None:
        """Search `sizes`, which descend. Try both ends first, because every size needs a trace."""
        budgets = [replace(size, recompute=mode) for size in sizes]
        if self.fits(budgets[0], margin):
            return budgets[0]
        if not self.fits(budgets[-1], margin):
            return None
        return budgets[bisect_left(budgets, True, key=lambda each: self.fits(each, margin))]

    def _budget_for_count(self, limit: PackLimit) -> Budget:
        tokens = keys = self.workload.longest
        shard = self.dims.train_shard()
        if limit.sequences == 1:
            most = max(len(step.sequences) for step in self.workload.steps)
            packs = shard.packs(most, 1)
            return Budget(limit, tokens=tokens, keys=keys, packs=packs, tiles=self._tiles)
        packs = 1
        for step in self.workload.steps:
            for groups in balance_step(step, limit, shard):
                tokens = max(tokens, *map(step.tokens, groups))
                keys = max(keys, *map(step.keys, groups))
                packs = max(packs, len(groups))
        return Budget(limit, tokens=tokens, keys=keys, packs=packs, tiles=self._tiles)

    def _candidate_budgets(self) -> Iterator[Budget]:
        """Budgets from the fastest pack size down to the smallest that is worth running."""
        context = self.dims.context  # the bounds are on the tokens of one device
        tokens = _MAX_TOKENS_ON_GPU * context
        # If every pack gathers the weights, fewer packs are faster on a CPU too.
        if not self.on_gpu and self.dims.stage < 3:
            for_prefix = _PREFIXES_PER_PACK * self.workload.prefix
            tokens = min(tokens, max(_MAX_TOKENS_ON_CPU * context, for_prefix))
        enough_for_most_steps = math.ceil(_MARGIN * self._rank_tokens)
        tokens = min(tokens, enough_for_most_steps)
        group = min(self.workload.group_tokens, _MAX_TOKENS_ON_GPU * context)
        least = _MIN_TOKENS_ON_GPU * context if self.on_gpu else 1
        if self.dims.pipeline > 1:
            packs = _PACKS_PER_STAGE * self.dims.pipeline
            tokens = min(tokens, max(least, math.ceil(self._rank_tokens / packs)))
        least = min(tokens, max(least, self.workload.longest))
        while group > tokens:  # a pack is this large only if that keeps a prompt's answers together
            limit = PackLimit(tokens=tokens, group_tokens=group)
            yield replace(self._budget_for_tokens(group), limit=limit, packs=self._packs_of(tokens))
            group = group * 3 // 4
        while tokens > least:
            yield self._budget_for_tokens(tokens)
            tokens = tokens * 3 // 4  # coarse steps keep the result stable as free memory varies
        yield self._budget_for_tokens(least)

    def _budget_for_tokens(self, tokens: int) -> Budget:
        largest = max(tokens, self.workload.longest)
        keys = math.ceil(largest * self.workload.keys_per_token)
        limit, packs = PackLimit(tokens=tokens), self._packs_of(tokens)
        return Budget(limit, tokens=largest, keys=keys, packs=packs, tiles=self._tiles)

    def _packs_of(self, tokens: int) -> int:
        largest = max(tokens, self.workload.longest)
        return max(self.dims.pipeline, math.ceil(self._rank_tokens / largest))

    @property
    def _rank_tokens(self) -> float:
        """One rank's tokens in a large step. Every rank computes the shared prefix again."""
        ranks, workload = self.dims.data, self.workload
        return (workload.step_tokens + (ranks - 1) * workload.prefix) / ranks

    # Generation

    @property
    def _spare_bytes(self) -> float:
        return USABLE * self.room - estimate(self.shape, self.dims).memory - self._teacher_bytes

    def _can_gather_weights(self) -> bool:
        """Whether the unsharded weights fit. If not, every generated token gathers them again."""
        if self.dims.stage < 3:
            return False
        beside = self._generation_capacity(unsharded_bytes(self.shape, self.dims))
        enough = min(beside.rows, _MIN_ROWS_TO_GATHER) * self._row_tokens
        needs = unsharded_bytes(self.shape, self.dims) + self._generation_bytes(beside)
        return beside.cache_tokens >= enough and needs <= self._spare_bytes

    @property
    def _row_tokens(self) -> int:
        return self._cache_tokens_for(self.workload.max_length)

    def _cache_tokens_for(self, prompt_length: int) -> int:
        generation = self.workload.generation
        tokens = prompt_length + generation.token_limit + self.shape.cache.state_tokens
        return generation.num_beams * tokens

    def _generation_capacity(self, gathered: int) -> Capacity:
        workload = self.workload
        spare = self._spare_bytes - gathered
        rows = None if workload.micro_batch_size == "auto" else workload.micro_batch_size
        fitting = Capacity.within(spare, cache_bytes(self.shape, self.dims), self.on_gpu, rows)
        # The engine runs at least one record, so the capacity must cover the longest one.
        longest = workload.longest or workload.max_length
        least = self._cache_tokens_for(longest)
        cache_tokens = max(least, min(fitting.cache_tokens, fitting.rows * self._row_tokens))
        pass_tokens = max(longest, min(fitting.pass_tokens, cache_tokens))
        capacity = Capacity(fitting.rows, cache_tokens, pass_tokens)
        while capacity.pass_tokens > longest and self._generation_bytes(capacity) > spare:
            capacity = replace(capacity, pass_tokens=max(longest, capacity.pass_tokens // 2))
        # The shortest pass may still need more than the cache leaves to it.
        excess = max(0.0, self._generation_bytes(capacity) - spare)
        fewer = math.ceil(excess / cache_bytes(self.shape, self.dims))
        return replace(capacity, cache_tokens=max(least, cache_tokens - fewer))

    def _generation_bytes(self, capacity: Capacity) -> int:
        """The memory of a full KV cache, plus a prefill of prompts with their reference answers."""
        if not (tokens := capacity.pass_tokens):
            return 0
        length = self.workload.longest or self.workload.max_length
        if not self.shape.unpacked:
            length = max(length, tokens // _SEQUENCES_TRACED)
        trace = self.tracer.trace(self.dims, PackShape(tokens, tokens, length), mode=None)
        return round(capacity.cache_tokens * cache_bytes(self.shape, self.dims)) + trace.peak
