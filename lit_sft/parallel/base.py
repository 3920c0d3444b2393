"""What a strategy must provide beyond Lightning's `Strategy`, and the base of our own strategies.

`Parallelism` is the interface that training calls. `SFTStrategy` combines that interface with one
of Lightning's strategies.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from lightning import pytorch as pl
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed import ProcessGroup, distributed_c10d
from torch.optim import Optimizer

from lit_sft.data.batches.balance import DataShard
from lit_sft.data.batches.packing import Pack
from lit_sft.errors import at_least
from lit_sft.lazy import LazyTensors, ShardedTensors, Tensors, in_fp32
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel import collectives, gradients, optimizer_state
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.parts import Parts, gather, take
from lit_sft.storage.checkpoint import OptimizerState

T = TypeVar("T")

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000  # the loss scale doubles after this many steps without an overflow
PRECISION_NAMES: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}


# Runs a pack's forward pass. Returns its result, and a term for the loss that comes from inside the
# layers that have run, such as an MoE's balancing loss.
WithPenalty = Callable[[Pack, Callable[[], Tensor]], tuple[Tensor, Tensor]]


def without_penalty(pack: Pack, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    return forward(), torch.zeros((), device=pack.ids.device)


class _MixedPrecisionWithoutAutocast(MixedPrecision):
    def forward_context(self) -> Any:
        """The model has its own autocast. Lightning's would also cover the backward passes."""
        return nullcontext()


@dataclass(frozen=True)
class TrainingSettings:
    """The training settings that a strategy's own options could contradict."""

    global_batch_size: int
    micro_batch_size: int | Literal["auto"]
    optimizer: str
    learning_rate: float
    weight_decay: float
    lr_schedule: str
    warmup_steps: float
    max_grad_norm: float


class Parallelism(ABC):
    """How a model is loaded, trained and saved across processes, in the order of a run.

    The default methods implement plain data parallelism, which averages the gradients once per
    step. A strategy that splits trainable parameters describes the split in `parts`, and gradient
    clipping and checkpoints then work without further changes.
    """

    label: str  # the strategy's name in the log
    # Whether every process holds all the weights unchanged, so that a later stage, such as `test`
    # after `fit`, can reuse the loaded model.
    is_unsharded = False
    # Whether each data-parallel rank holds a shard of the weights. All ranks must then call the
    # model equally often, even when their generated answers differ in length.
    in_lockstep = False
    parts: Parts = {}  # noqa: RUF012  (replaced by `parallelize`, and never changed in place)

    @property
    @abstractmethod
    def strategy(self) -> Strategy:
        """The Lightning strategy, which owns the processes, the devices and the optimizer."""

    @property
    def device(self) -> torch.device:
        return self.strategy.root_device

    @property
    def processes_per_node(self) -> int:
        return len(getattr(self.strategy, "parallel_devices", None) or [self.device])

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(data=collectives.world_size(self.strategy))

    @property
    def train_shard(self) -> DataShard:
        """Which part of each step this process gets."""
        return self.dims.train_shard(getattr(self.strategy, "global_rank", 0))

    @property
    def eval_shard(self) -> DataShard:
        """Which records this process gets for passes without gradients."""
        return self.dims.eval_shard(getattr(self.strategy, "global_rank", 0))

    @property
    def model_group(self) -> ProcessGroup | None:
        """The processes that train on the same records as this one, if there are others."""
        return None

    @property
    def generates_alone(self) -> bool:
        """Whether a process can evaluate the model without communicating with the others."""
        return not self.in_lockstep and self.dims.tensor == self.dims.pipeline == 1

    @property
    def hooks_gradients(self) -> bool:
        """Whether gradients are reduced during the backward pass, by DeepSpeed or a DDP hook."""
        return False

    @property
    def can_repeat_passes(self) -> bool:
        """Whether a step's passes have no collectives, so that one rank can repeat them alone."""
        return self.generates_alone and self.dims.context == 1 and not self.hooks_gradients

    def gather_by_data_rank(self, value: T) -> list[T]:
        """A collective. Processes that split one model have the same value, which counts once."""
        by_rank = dict(collectives.all_gather(self.strategy, (self.eval_shard.rank, value)))
        return list(by_rank.values())

    def merge_by_data_rank(self, own: dict[int, T]) -> dict[int, T]:
        """A collective, which joins the dictionaries of all ranks."""
        return {key: value for each in self.gather_by_data_rank(own) for key, value in each.items()}

    # Before the weights are fetched

    def check(self, lm: CausalLM, settings: TrainingSettings | None) -> None:  # noqa: B027
        """Refuse what this strategy cannot do. `settings` is None for a job that only evaluates."""

    def micro_batch_size(self, settings: TrainingSettings) -> int | Literal["auto"]:
        return settings.micro_batch_size

    # Loading

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:  # noqa: B027
        """Split the empty model, and load this process's part of each split weight.

        `values` holds the values of the trainable parameters. Weights that are left empty here are
        loaded unsharded afterwards. If a trainable parameter is split, put this process's part of
        it into `lm.trainable`.
        """

    # A step

    def step_context(self, lm: CausalLM) -> AbstractContextManager[Any]:
        """A context around all the forward and backward passes of a step."""
        return nullcontext() if self.hooks_gradients else lm.adapter_cast_once()

    def accumulate(self, is_last: bool) -> AbstractContextManager[Any]:
        """A context around one pack's forward and backward pass.

        It turns off the all-reduce of torch's DDP wrapper, except in a step's last pass when a
        communication hook has to run.
        """
        if (is_last and self.hooks_gradients) or not isinstance(self.strategy, ParallelStrategy):
            return nullcontext()
        return self.strategy.block_backward_sync()

    def forward(self, pack: Pack, pack_loss: Callable[[Pack], Tensor]) -> Tensor:
        """Compute a pack's loss, through the strategy's wrapper if that must see every pack."""
        return pack_loss(pack)

    def run_pipeline(
        self,
        lm: CausalLM,
        packs: list[Pack],
        pack_loss: Callable[..., Tensor],
        with_penalty: WithPenalty,
        weight: float,
    ) -> Tensor:
        """Run all of a step's packs. In a pipeline, this replaces the loop over `forward`."""
        raise NotImplementedError

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Average gradients over data-parallel ranks, and sum them over a split model's parts."""
        if collectives.world_size(self.strategy) > 1 and not self.hooks_gradients:
            gradients.all_reduce(parameters, self.dims.data)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        """Clip the gradients, step the optimizer and zero them. Return the norm before clipping."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.reduce_gradients(parameters)
        # Give unused parameters a zero gradient, so that all strategies update them alike.
        for parameter in parameters:
            if parameter.requires_grad:
                gradients.ensure(parameter)
        norm = gradients.clip(parameters, self.parts, max_norm, self._scaler)
        optimizer.step()
        optimizer.zero_grad()
        # Lightning wraps the optimizer, and an error should name the real optimizer's class.
        optimizer_state.check_storable(getattr(optimizer, "optimizer", optimizer), self.parts)
        return float(norm)

    # Generation

    def keep_gathered(self, lm: CausalLM, keep: bool) -> None:  # noqa: B027
        """While `keep` is true, gather each sharded weight once and keep it in memory."""

    # Checkpoints hold unsharded fp32 tensors by name. Every process must call these methods. If
    # the tensors are split, the two that read return `ShardedTensors`.

    def read_trainable(self, lm: CausalLM) -> Tensors:
        def read(name: str) -> Tensor:
            parameter = lm.trainable[name]
            return gather(parameter, self.parts.get(parameter))

        return (ShardedTensors if self.parts else LazyTensors)(in_fp32(lm.trainable_shapes), read)

    @torch.no_grad()
    def write_trainable(self, lm: CausalLM, values: Tensors) -> None:
        for name, parameter in lm.trainable.items():
            parameter.copy_(take(values[name], parameter, self.parts.get(parameter)))

    def read_optimizer(self, lm: CausalLM) -> OptimizerState | None:
        """Return None if the model has no optimizer."""
        if not self.strategy.optimizers:
            return None
        return optimizer_state.read(
            self.strategy.optimizers[0], lm.trainable, self.parts, self._scaler
        )

    def write_optimizer(self, lm: CausalLM, state: OptimizerState) -> None:
        optimizer_state.write(
            self.strategy.optimizers[0], lm.trainable, self.parts, self._scaler, state
        )

    def release(self) -> None:
        """Drop all references to the model, so that its memory can be freed."""
        self.parts = {}
        self.strategy.optimizers = []
        self.strategy.lr_scheduler_configs = []

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        """The loss scaler, which exists only in fp16."""
        return getattr(self.strategy.precision_plugin, "scaler", None)


class SFTStrategy(Parallelism, Strategy):
    """The base of lit_sft's strategies. Use it as `class Mine(SFTStrategy, SomeLightningStrategy)`.

    Each of Lightning's strategies wraps, casts, moves and saves a model in its own way. This class
    turns all that off, because lit_sft loads each weight straight onto its device, and writes the
    same checkpoint under every strategy.
    """

    global_rank: int
    world_size: int

    # Load checkpoints as the base `Strategy` does: the module's state dict, from one file.
    restore_checkpoint_after_setup = False
    load_model_state_dict = Strategy.load_model_state_dict
    load_checkpoint = Strategy.load_checkpoint

    @property
    def strategy(self) -> Strategy:
        return self

    def make_precision_plugin(self, dtype: torch.dtype, device_type: str) -> Precision:
        if dtype == torch.float32:
            return Precision()
        scaler = None
        if dtype == torch.float16:
            scaler = torch.amp.GradScaler(
                device_type, INITIAL_LOSS_SCALE, growth_interval=LOSS_SCALE_WINDOW
            )
        return _MixedPrecisionWithoutAutocast(PRECISION_NAMES[dtype], device_type, scaler)

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        # DeepSpeed and device meshes create their own process groups, which use torch's default
        # timeout instead of the main group's.
        timeout = getattr(self, "_timeout", None)
        if timeout is not None:
            at_least(1, "trainer.strategy", timeout=timeout.total_seconds())
            distributed_c10d.default_pg_timeout = timeout
            distributed_c10d.default_pg_nccl_timeout = timeout

    def tensor_init_context(self, empty_init: bool | None = None) -> Any:
        return nullcontext()

    def model_sharded_context(self) -> Any:
        return nullcontext()

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.model_to_device()
        if trainer.training:
            Strategy.setup_optimizers(self, trainer)

    def model_to_device(self) -> None:
        """Move the module's children, such as metrics. A split model is already in place."""
        assert self.lightning_module is not None
        for part in self.lightning_module.children():
            if self.is_unsharded or not isinstance(part, CausalLM):
                part.to(self.root_device)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        module: Any = self.lightning_module
        return module.state_for_checkpoint()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        """A full run's tensors are gathered one at a time, while the first process writes them."""
        save = self.checkpoint_io.save_checkpoint
        collectives.read_on_first_rank(
            self, checkpoint, lambda content: save(content, filepath, storage_options)
        )

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """Empty, because the checkpoint's optimizer state comes from `read_optimizer`."""
        return {}

    def teardown(self) -> None:
        """Leave the model on its device, where Lightning would copy it to host memory."""
        self.checkpoint_io.teardown()
