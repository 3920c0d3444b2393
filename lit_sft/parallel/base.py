"""What SFTModule asks of a strategy, beyond what Lightning's Strategy offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import pytorch as pl
from lightning.pytorch.plugins import DeepSpeedPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import ParallelStrategy, Strategy
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.optim import Optimizer

from lit_sft.data.batches.balance import DataShard
from lit_sft.data.batches.packing import Pack
from lit_sft.errors import at_least, require
from lit_sft.lazy import LazyTensors, Tensors, in_fp32
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel import collectives, gradients, optimizer_state
from lit_sft.parallel.parts import Parts, gather, take
from lit_sft.storage import full_run
from lit_sft.storage.checkpoint import OptimizerState, finetuning_of

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000  # steps without overflow after which the scale doubles
PRECISION_NAMES: dict[torch.dtype, Any] = {
    torch.float32: "32-true",
    torch.bfloat16: "bf16-mixed",
    torch.float16: "16-mixed",
}


class HalfWeights(MixedPrecision):
    def forward_context(self) -> Any:
        """Lightning would run all of `training_step` under autocast, the backward passes too."""
        return nullcontext()


class DeepSpeedWeights(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        """A batch holds integers only."""
        return data


def plugin(dtype: torch.dtype, device_type: str) -> Precision:
    if dtype == torch.float32:
        return Precision()
    scaler = None
    if dtype == torch.float16:
        scaler = torch.amp.GradScaler(
            device_type, INITIAL_LOSS_SCALE, growth_interval=LOSS_SCALE_WINDOW
        )
    return HalfWeights(PRECISION_NAMES[dtype], device_type, scaler)


@dataclass(frozen=True)
class ParallelDims:
    """`data`, `tensor` and `pipeline` multiply to the number of devices."""

    data: int = 1
    stage: int = 0  # ZeRO's, over the data dimension; FSDP splits what stage 3 does
    tensor: int = 1
    pipeline: int = 1
    sequence: bool = False  # whether the tensor dimension also splits tokens between blocks
    deepspeed: bool = False  # which keeps more copies than the ZeRO paper counts
    offload_optimizer: bool = False
    offload_parameters: bool = False

    @property
    def casts_weights(self) -> bool:
        """Whether weights that train are in the model's precision already when a pack begins."""
        return self.deepspeed or self.stage > 0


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
    """The methods are in the order of a run.

    As written here they are plain data parallelism, which averages the gradients once a step. A
    strategy that splits trainable parameters says so in `parts`. Clipping and checkpoints follow.
    """

    label: str  # for the log
    # Whether each process holds all weights unchanged, so that another stage can use them too.
    is_unsharded = False
    # Whether each data-parallel rank holds a slice of the weights. All must then call the model
    # equally often, also when they generate answers of different lengths.
    in_lockstep = False
    parts: Parts = {}  # noqa: RUF012  (replaced by `parallelize`, and never changed in place)

    @property
    @abstractmethod
    def strategy(self) -> Strategy:
        """Lightning's side: the processes, the devices and the optimizer."""

    @property
    def device(self) -> torch.device:
        return self.strategy.root_device

    @property
    def dims(self) -> ParallelDims:
        return ParallelDims(data=collectives.world_size(self.strategy))

    @property
    def shard(self) -> DataShard:
        """Which part of each batch this process gets."""
        return DataShard(getattr(self.strategy, "global_rank", 0), self.dims.data)

    @property
    def generates_alone(self) -> bool:
        """Whether a process can run the model with no help from another."""
        return not self.in_lockstep and self.dims.tensor == self.dims.pipeline == 1

    @property
    def hooks_gradients(self) -> bool:
        """Whether an engine or a wrapper takes each gradient as the backward pass makes it."""
        return False

    @property
    def can_repeat_passes(self) -> bool:
        """Whether a step's passes have no collective, so that one rank can run them again."""
        return self.generates_alone and not self.hooks_gradients

    # Before the weights are fetched

    def check(self, lm: CausalLM, recipe: TrainingSettings | None) -> None:
        """Refuse what this strategy cannot do. There is no recipe when it only evaluates."""
        require(
            self.is_unsharded or not lm.quantization,
            f"QLoRA does not work with {self.label}, only on one device or with DDP. Pass "
            "--config ddp, or leave --config qlora out.",
        )

    def micro_batch_size(self, recipe: TrainingSettings) -> int | Literal["auto"]:
        return recipe.micro_batch_size

    # Loading

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:  # noqa: B027
        """Split the empty model, and load this process's part of each weight that is split.

        `values` are those of the trainable parameters. Whatever stays empty is loaded whole.
        For each trainable one that it splits, it puts this process's part in `lm.trainable`.
        """

    # A step

    def step_context(self, lm: CausalLM) -> AbstractContextManager[Any]:
        """Surrounds all passes of a step."""
        return nullcontext() if self.hooks_gradients else lm.adapter_cast_once()

    def accumulate(self, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds a pack's forward and backward pass. torch's DDP wrapper stays silent, unless
        it must call a communication hook during the last one."""
        if (is_last and self.hooks_gradients) or not isinstance(self.strategy, ParallelStrategy):
            return nullcontext()
        return self.strategy.block_backward_sync()

    def forward(self, pack: Pack) -> Tensor:
        """Calls the module, through the strategy's wrapper if that must see every pack."""
        assert self.strategy.lightning_module is not None
        return self.strategy.lightning_module(pack)

    def run_pipeline(
        self, lm: CausalLM, packs: list[Pack], loss_of: Callable[..., Tensor], weight: float
    ) -> Tensor:
        """With `dims.pipeline` above 1, this runs all packs in place of the two methods above."""
        raise NotImplementedError

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Average the data-parallel ranks' gradients, and sum those of a split model's parts."""
        if collectives.world_size(self.strategy) > 1:
            gradients.all_reduce(parameters, self.dims.data)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        """Clip, step and clear the gradients. Returns their norm before clipping."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.reduce_gradients(parameters)
        # An unused parameter gets a gradient of zero, so that every strategy steps it.
        for parameter in parameters:
            if parameter.requires_grad:
                gradients.of(parameter)
        norm = gradients.clip(parameters, self.parts, max_norm, self._scaler)
        optimizer.step()
        optimizer.zero_grad()
        # `optimizer` is Lightning's wrapper, whose name would mean nothing in the message.
        optimizer_state.check_storable(self.strategy.optimizers[0], self.parts)
        return float(norm)

    # Generation

    def keep_gathered(self, lm: CausalLM, keep: bool) -> None:  # noqa: B027
        """While `keep` is set, a sharded weight is gathered at its first use only."""

    # Checkpoints hold whole fp32 tensors by name. Every process must make these calls, and ask
    # for the same lazy tensors in the same order.

    def read_trainable(self, lm: CausalLM) -> Tensors:
        def read(name: str) -> Tensor:
            parameter = lm.trainable[name]
            return gather(parameter, self.parts.get(parameter))

        return LazyTensors(in_fp32(lm.trainable_shapes), read)

    @torch.no_grad()
    def write_trainable(self, lm: CausalLM, values: Tensors) -> None:
        for name, parameter in lm.trainable.items():
            parameter.copy_(take(values[name], parameter, self.parts.get(parameter)))

    def read_optimizer(self, lm: CausalLM) -> OptimizerState | None:
        """None if this model has no optimizer."""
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
        """Let go of the model, which is about to be dropped."""
        self.parts = {}
        self.strategy.optimizers = []
        self.strategy.lr_scheduler_configs = []

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        """fp16's loss scaler."""
        return getattr(self.strategy.precision_plugin, "scaler", None)


class SFTStrategy(Parallelism, Strategy):
    """Use as `class Mine(SFTStrategy, SomeLightningStrategy)`.

    Lightning's strategies each wrap, cast, move and save a model in a way of their own. Here the
    model is loaded where it belongs and all checkpoints are alike, so this class turns that off.
    """

    global_rank: int
    world_size: int

    # The plain Strategy's way to save and load: the module's state dict, in one file.
    restore_checkpoint_after_setup = False
    load_model_state_dict = Strategy.load_model_state_dict
    load_checkpoint = Strategy.load_checkpoint

    @property
    def strategy(self) -> Strategy:
        return self

    def make_precision_plugin(self, dtype: torch.dtype, device_type: str) -> Precision:
        return plugin(dtype, device_type)

    def connect(self, model: pl.LightningModule) -> None:
        super().connect(model)
        # DeepSpeed and device meshes make process groups of their own. Those take torch's default
        # timeout, and not that of the first group.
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
        """A split model stays as it was loaded. The module's other parts are metrics and such."""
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
        """A full run's tensors are gathered one by one, as the first process writes them."""
        Strategy.save_checkpoint(self, checkpoint, filepath, storage_options)
        is_lazy = not finetuning_of(checkpoint).fits_in_memory
        if is_lazy and not self.is_global_zero and not self.is_unsharded:
            full_run.read_every_tensor(checkpoint)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The module fills this in from `read_optimizer`."""
        return {}

    def teardown(self) -> None:
        """The model stays on its device. Lightning would copy all of it to host memory."""
        self.checkpoint_io.teardown()
