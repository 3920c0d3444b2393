"""Estimating each strategy, and searching the meshes for the fastest ones that fit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product

from lit_sft.memory.budget import Budget, BudgetPlanner, Workload
from lit_sft.memory.estimate import Estimate, ModelShape
from lit_sft.memory.step_time import Cluster, StepTime, step_time
from lit_sft.memory.tracing import Tracer
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.tuning import trainable
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.mesh.layout import ShardChoice, divisors, mesh_dims, why_cannot_split

_ZERO = partial(ParallelDims, deepspeed=True)
_DATA_PARALLEL = {
    "ddp": ParallelDims(),
    "zero1": _ZERO(stage=1),
    "zero2": _ZERO(stage=2),
    "zero2_offload": _ZERO(stage=2, offload_optimizer=True),
    "zero3": _ZERO(stage=3),
    "zero3_offload": _ZERO(stage=3, offload_optimizer=True, offload_parameters=True),
    "fsdp": ParallelDims(stage=3),
    "parameter_server": ParallelDims(parameter_server=True),
}
_SPLITS = {"cp": "context", "tp": "tensor", "pp": "pipeline"}  # each config's axis
CHOICES = (*_DATA_PARALLEL, *_SPLITS, "hsdp", "zero3_nvme", "qlora")
BEST_FEW = 3
_MOST_STAGES = 16
_MOST_TRACED = 64  # the search ends after this many meshes, if any of them fits
# Each split has costs that the step's time leaves out. So it must gain this much to be preferred.
_MARGIN_PER_SPLIT = 1.03


@dataclass(frozen=True)
class Option:
    """One way to run the job."""

    name: str
    dims: ParallelDims
    is_qlora: bool
    budget: Budget
    needs: Estimate
    fits: bool
    time: StepTime

    @property
    def label(self) -> str:
        """Without a strategy of its own, the qlora recipe runs under DDP."""
        if not self.is_qlora:
            return self.name
        return "qlora" if self.name == "ddp" else f"qlora+{self.name}"

    @property
    def cost(self) -> float:
        return _cost(self.dims, self.time)

    @property
    def arguments(self) -> list[str]:
        configs = {self.name: None} if self.name in _DATA_PARALLEL else _configs_of(self.dims)
        names = ["qlora"] * self.is_qlora + [n for n in configs if n != "ddp" or not self.is_qlora]
        words = [word for name in names for word in ("--config", name)]
        for name, size in configs.items():
            if size:
                words += [f"--trainer.strategy.{_SPLITS.get(name, 'shard')}", str(size)]
        return words + ["--trainer.strategy.sequence", "true"] * self.dims.sequence


def _configs_of(dims: ParallelDims) -> dict[str, int | None]:
    """The configs that make a mesh, each with the size of its axis if that must be given."""
    configs: dict[str, int | None] = {}
    if dims.stage:
        configs = {"hsdp": dims.shard} if dims.sharded_copies > 1 else {"fsdp": None}
    sizes = {name: getattr(dims, axis) for name, axis in _SPLITS.items()}
    return configs | {name: size for name, size in sizes.items() if size > 1}


def _cost(dims: ParallelDims, time: StepTime) -> float:
    splits = sum(getattr(dims, axis) > 1 for axis in _SPLITS.values())
    return time.seconds * _MARGIN_PER_SPLIT**splits


@dataclass
class Planner:
    """Plans for one model, in its own precision or in four bits."""

    lm: CausalLM
    workload: Workload
    cluster: Cluster
    room: float  # the bytes of one device
    tracer: Tracer
    is_qlora: bool
    options: dict[ParallelDims, Option] = field(default_factory=dict)  # those estimated so far

    def add_each_strategy(self) -> None:
        """Estimate each strategy alone, whether it fits or not."""
        for name, dims in _DATA_PARALLEL.items():
            if self._is_worth_a_row(name, dims):
                self._add(replace(dims, data=self.cluster.devices), name)
        within_node = self._dims("node")
        if within_node.sharded_copies > 1 and not why_cannot_split(self.lm, within_node):
            self._add(within_node, "hsdp")
        for name in ("tp", "pp"):
            self._add_fewest_ways(name)

    def add_mesh(self, dims: ParallelDims) -> None:
        if dims not in self.options and not why_cannot_split(self.lm, dims):
            parts = [f"{config}{size or ''}" for config, size in _configs_of(dims).items()]
            self._add(dims, "+".join(parts + ["sequence"] * dims.sequence))

    def add_best_meshes(self) -> None:
        """Estimate the most promising meshes, because tracing all of them would take too long.

        A mesh's time with unlimited memory is a lower bound. The meshes are traced in that order,
        until no other mesh can beat the best few.
        """
        least_costs = {
            dims: _cost(dims, self._time(planner, planner.preferred_budget()))
            for dims in self._meshes()
            if (planner := self._budget_planner(dims)).has_room_for_model
        }
        for traced, dims in enumerate(sorted(least_costs, key=least_costs.__getitem__)):
            on_device = (o for o in self.options.values() if not o.dims.offload_optimizer)
            best = sorted(option.cost for option in on_device if option.fits)[:BEST_FEW]
            cannot_win = len(best) == BEST_FEW and least_costs[dims] >= best[-1]
            if cannot_win or (best and traced >= _MOST_TRACED):
                return
            self.add_mesh(dims)

    @cached_property
    def shape(self) -> ModelShape:
        return ModelShape.of(self.lm)

    def _dims(self, shard: ShardChoice, **sizes: int) -> ParallelDims:
        return mesh_dims(
            self.cluster.devices, self.cluster.per_node, shard, sequence=False, **sizes
        )

    def _budget_planner(self, dims: ParallelDims) -> BudgetPlanner:
        return BudgetPlanner(self.shape, self.tracer, dims, self.workload, self.room)

    def _time(self, planner: BudgetPlanner, budget: Budget) -> StepTime:
        return step_time(self.shape, planner.dims, planner.load(budget), self.cluster)

    def _add(self, dims: ParallelDims, name: str) -> None:
        planner = self._budget_planner(dims)
        budget = planner.budget()
        needs, fits, time = planner.needs(budget), planner.fits(budget), self._time(planner, budget)
        self.options[dims] = Option(name, dims, self.is_qlora, budget, needs, fits, time)

    def _is_worth_a_row(self, name: str, dims: ParallelDims) -> bool:
        if name.startswith("zero3") and trainable.needs_unsharded_weights(self.lm):
            return False
        if name == "fsdp" and why_cannot_split(self.lm, dims):
            return False
        if dims.offload_optimizer and self.tracer.device.type == "cpu":
            return False
        has_several = self.cluster.devices > 1
        if self.is_qlora:  # only sharding the weights saves more than a little
            return name == "ddp" or (name in ("zero3", "fsdp") and has_several)
        return has_several or name != "parameter_server"

    def _add_fewest_ways(self, name: str) -> None:
        """The smallest split that fits, or else the largest possible one."""
        splits = (
            self._dims(None, **{_SPLITS[name]: n}) for n in divisors(self.cluster.devices)[1:]
        )
        possible = [dims for dims in splits if not why_cannot_split(self.lm, dims)]
        for dims in possible:
            if dims is possible[-1] or self._budget_planner(dims).has_room_for_model:
                self._add(dims, name)
                if self.options[dims].fits or dims is possible[-1]:
                    return
                del self.options[dims]

    def _meshes(self) -> Iterator[ParallelDims]:
        """Tensor parallelism stays within a node, and sharding spans at least one entire node."""
        devices = self.cluster.devices
        stages = [n for n in divisors(devices) if n <= _MOST_STAGES]
        for context, tensor, pipeline in product(
            divisors(devices), divisors(self.cluster.per_node), stages
        ):
            if devices % (context * tensor * pipeline):
                continue
            make = partial(self._dims, context=context, tensor=tensor, pipeline=pipeline)
            if why_cannot_split(self.lm, make(None)):
                continue
            yield make(None)
            if (widest := make("all")).shards > 1 and not why_cannot_split(self.lm, widest):
                least = make("node").shard
                yield from (make(n) for n in divisors(widest.data) if n % least == 0)
