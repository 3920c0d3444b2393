"""DeepSpeed's ZeRO. Stage 1 shards the optimizer state, 2 also gradients, and 3 also weights."""

import argparse
import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from lightning import pytorch as pl
from lightning.pytorch.plugins import DeepSpeedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_sft.console import warn_once
from lit_sft.data.batches.packing import Pack
from lit_sft.device_memory import free_temporary_weights
from lit_sft.errors import UserError, first_line, require
from lit_sft.lazy import Tensors
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.loader import materialize
from lit_sft.models.trained import FULL
from lit_sft.models.tuning import trainable
from lit_sft.parallel.base import PRECISION_NAMES, SFTStrategy, TrainingSettings
from lit_sft.parallel.deepspeed import config as deepspeed_config
from lit_sft.parallel.deepspeed import state as deepspeed_state
from lit_sft.parallel.deepspeed.config import ZERO
from lit_sft.parallel.dims import ParallelDims
from lit_sft.storage.checkpoint import OptimizerState

_GENERATION_MODULE_ID = -1  # DeepSpeed gives this id to no real module


class _PrecisionWithoutInputCast(DeepSpeedPrecision):
    def convert_input(self, data: Any) -> Any:
        """A batch holds only integers, so there is nothing to cast."""
        return data


class DeepSpeed(SFTStrategy, DeepSpeedStrategy):
    """ZeRO.

    Args:
        stage: 1, 2 or 3. By default the stage in `config`, or else 2.
        offload_optimizer: Keep the optimizer state in host memory.
        offload_parameters: Keep the weights in host memory, or on `nvme_path`. Stage 3 only.
        nvme_path: A folder on a fast local disk.
        config: A DeepSpeed JSON file of your own. It may use "auto".
        timeout: Seconds to wait for another process before giving up.
    """

    def __init__(
        self,
        stage: Literal[1, 2, 3] | None = None,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        nvme_path: str | None = None,
        config: str | dict[str, Any] | None = None,
        timeout: int = 1800,
    ) -> None:
        require(find_spec("deepspeed"), "DeepSpeed runs on Linux only. Use --config ddp or fsdp.")
        self._user_config = deepspeed_config.read(config or {})
        self.stage = stage or self._user_config.get(f"{ZERO}.stage", 2)
        require(
            self.stage in (1, 2, 3), f"ZeRO stage {self.stage} is not supported. Use --config ddp."
        )
        self.label = f"ZeRO-{self.stage}"
        self.in_lockstep = self.stage == 3
        options: dict[str, Any] = {f"{ZERO}.stage": self.stage}
        if offload_optimizer:
            options[f"{ZERO}.offload_optimizer.device"] = "cpu"
        if offload_parameters or nvme_path:
            options[f"{ZERO}.offload_param.device"] = "nvme" if nvme_path else "cpu"
            options[f"{ZERO}.offload_param.nvme_path"] = nvme_path
        self._options = options | self._user_config
        for key in options:
            if key.endswith(".device") and self._options[key] == "none":
                warn_once(
                    f"The DeepSpeed config sets {key} to none, so that part is not offloaded."
                )
        require(
            self.stage == 3 or not self._offloads("param"),
            "Only ZeRO-3 can offload weights. Use --config zero3_offload.",
        )
        self._zero: deepspeed_state.DeepSpeedEngine = None
        self._trains = False
        # The fp32 values of the trainable parameters. During training, the optimizer holds them.
        self._values: Tensors = {}
        self._parameters: dict[str, nn.Parameter] = {}
        super().__init__(config={}, timeout=timedelta(seconds=timeout))

    def _offloads(self, what: Literal["optimizer", "param"]) -> bool:
        return self._options.get(f"{ZERO}.offload_{what}.device", "none") != "none"

    @property
    def dims(self) -> ParallelDims:
        on_gpu = self.device.type != "cpu"  # a CPU has nowhere to offload to
        return ParallelDims(
            self.world_size,
            self.stage,
            deepspeed=True,
            offload_optimizer=on_gpu and self._offloads("optimizer"),
            offload_parameters=on_gpu and self._offloads("param"),
        )

    @property
    def hooks_gradients(self) -> bool:
        return True

    def connect(self, model: Any) -> None:
        super().connect(model)
        # Stages 1 and 2 gather nothing, but they copy the trainable weights.
        if self.stage == 3 or model.finetuning == FULL.name:
            free_temporary_weights(self.device)

    def make_precision_plugin(self, dtype: torch.dtype, device_type: str) -> Precision:
        return _PrecisionWithoutInputCast(PRECISION_NAMES[dtype])

    def check(self, lm: CausalLM, settings: TrainingSettings | None) -> None:
        import deepspeed
        from deepspeed.runtime.config import DeepSpeedConfigError

        accelerator, device = deepspeed.get_accelerator(), self.device.type
        require(
            accelerator.device_name() == device,
            f"DeepSpeed has chosen a device other than {device}. Set DS_ACCELERATOR={device}.",
        )
        require(
            all(d.index in (None, n) for n, d in enumerate(self.parallel_devices or [])),
            "DeepSpeed counts GPUs from 0. Choose them with CUDA_VISIBLE_DEVICES, and give "
            "--trainer.devices as a number.",
        )
        method = trainable.needs_unsharded_weights(lm)
        require(
            self.stage < 3 or not method,
            f"{method} reads weights that ZeRO-3 has not gathered. Use --config fsdp or zero2.",
        )
        self._adapt_to_cpu()
        if lm.four_bit and self.stage == 3:
            deepspeed_config.check_supports_four_bits(self._options)
        if settings:
            deepspeed_config.check_supported(self._options, self.device)
            settings = replace(settings, micro_batch_size=self.micro_batch_size(settings))
            deepspeed_config.check_matches_settings(
                self._user_config, settings, self.dims, lm.dtype
            )
        max_grad_norm = settings.max_grad_norm if settings else 0.0
        self.config = deepspeed_config.build(lm, max_grad_norm, self.world_size, self._options)
        try:
            deepspeed.DeepSpeedConfig(self.config)
        except (ValueError, AssertionError, TypeError, DeepSpeedConfigError) as error:
            raise UserError(f"DeepSpeed refuses its config. Correct this:\n{error}") from error

    def _adapt_to_cpu(self) -> None:
        import deepspeed

        if self.device.type == "cpu":
            # Gloo replaces this op, which takes 40 s to compile. torch supports fp16 on every CPU.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            deepspeed.get_accelerator().is_fp16_supported = lambda: True

    def micro_batch_size(self, settings: TrainingSettings) -> int | Literal["auto"]:
        """If lit_sft's size is `auto`, use the size that the user's DeepSpeed config implies."""
        if settings.micro_batch_size != "auto":
            return settings.micro_batch_size
        records = self._user_config.get("train_micro_batch_size_per_gpu")
        packs = self._user_config.get("gradient_accumulation_steps")
        if isinstance(records, int) and records > 0:
            return records
        if isinstance(packs, int) and packs > 0:
            return math.ceil(settings.global_batch_size / (self.world_size * packs))
        return "auto"

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # DeepSpeedStrategy's version refuses a CPU

    def setup_distributed(self) -> None:
        import deepspeed

        self._adapt_to_cpu()
        DDPStrategy.setup_distributed(self)
        os.environ["RANK"] = str(self.global_rank)
        os.environ["LOCAL_RANK"] = str(self.local_rank)
        os.environ["WORLD_SIZE"] = str(self.world_size)
        deepspeed.init_distributed(self.process_group_backend, dist_init_required=False)

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:
        import deepspeed

        self._parameters, self._values = lm.trainable, values
        for name, parameter in lm.trainable.items():
            if name not in lm.added:  # DeepSpeed keeps and shards the fp32 master weights
                materialize(parameter, torch.empty_like(parameter, dtype=lm.dtype))
        if self.stage < 3:
            return
        lm.calls_are_collective = True
        given = {parameter: values[name] for name, parameter in lm.added.items()}

        def load(parameter: nn.Parameter) -> None:
            if parameter in given:
                materialize(parameter, given[parameter].to(self.device, lm.dtype, copy=True))
            else:
                materialize(parameter, lm.loader.value(parameter, self.device))

        # Entering zero.Init is slow, because it patches every module class. Use it for the first
        # parameter only, which then has a method to shard the others.
        first, *others = lm.parameters()
        load(first)
        with deepspeed.zero.Init(config_dict_or_path=self.config, dtype=lm.dtype):
            nn.ParameterList([first])  # zero.Init shards the parameters of each new module
        for parameter in others:
            load(parameter)
            first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]
        # ZeRO-3 gathers a parameter only for its own module, so declare the other modules' uses.
        for module, parameter in trainable.borrowed_parameters(lm):
            deepspeed.zero.register_external_parameter(module, parameter)
        for layer in lm.layers:
            layer.register_forward_pre_hook(partial(_gather_on_access, True))
            layer.register_forward_hook(partial(_gather_on_access, False), always_call=True)

    def setup(self, trainer: pl.Trainer) -> None:
        import deepspeed

        super().setup(trainer)
        self._trains = trainer.training
        if not self._trains and self.stage < 3:
            return  # stages 1 and 2 shard nothing that evaluation uses
        try:
            self._zero, *_ = deepspeed.initialize(
                args=argparse.Namespace(device_rank=self.local_rank),
                model=self.model,
                optimizer=self.optimizers[0] if self._trains else None,
                config=self.config,
                dist_init_required=False,
            )
        except (ValueError, AssertionError, TypeError) as error:  # raised for a bad config
            if not self._user_config:
                raise
            raise UserError(
                f"DeepSpeed cannot start with your config: {first_line(error)}\nRemove that "
                "setting, or leave the config out."
            ) from error
        self.model = self._zero
        if self._trains:  # DeepSpeed made its master weights from half-precision copies
            deepspeed_state.write_masters(self._zero, self._parameters, self._values)
            self._values = {}

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Bypass DeepSpeed's wrapper, which must be called for each pack, not for the step."""
        assert self.lightning_module is not None
        return self.lightning_module.training_step(*args, **kwargs)

    def accumulate(self, is_last: bool) -> AbstractContextManager[Any]:
        self._zero.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def forward(self, pack: Pack, pack_loss: Callable[[Pack], Tensor]) -> Tensor:
        """The engine wraps the module, whose `forward` is the same function as `pack_loss`."""
        return self._zero(pack)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        optimizer.step()  # DeepSpeed's step also clips and zeroes the gradients
        deepspeed_state.check_storable(self._zero)
        if not self._zero.was_step_applied():
            return math.inf
        return float(self._zero.get_global_grad_norm())

    def keep_gathered(self, lm: CausalLM, keep: bool) -> None:
        """ZeRO-3 releases a parameter when no module uses it, so add a fake module as a user."""
        if self._options.get(f"{ZERO}.offload_param.device") == "nvme":
            return  # each gathered weight would occupy one of the few NVMe buffers
        parameters: list[Any] = list(lm.parameters())
        for parameter in parameters:
            if keep:
                parameter.ds_active_sub_modules.add(_GENERATION_MODULE_ID)
                continue
            parameter.ds_active_sub_modules.discard(_GENERATION_MODULE_ID)
            if parameter.ds_status.name == "AVAILABLE" and not parameter.ds_persist:
                parameter.partition()

    def read_trainable(self, lm: CausalLM) -> Tensors:
        return deepspeed_state.read_masters(lm) if self._trains else self._values

    @torch.no_grad()
    def write_trainable(self, lm: CausalLM, values: Tensors) -> None:
        import deepspeed

        for name, parameter in lm.trainable.items():
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(values[name])
        if self._trains:
            deepspeed_state.write_masters(self._zero, lm.trainable, values)
        else:
            self._values = values

    def read_optimizer(self, lm: CausalLM) -> OptimizerState | None:
        return deepspeed_state.read_optimizer(self._zero, lm) if self._trains else None

    def write_optimizer(self, lm: CausalLM, state: OptimizerState) -> None:
        deepspeed_state.write_optimizer(self._zero, lm.trainable, state)

    def release(self) -> None:
        super().release()
        if self._zero is not None:
            self._zero.destroy()
        self.model = self.lightning_module
        self._zero = None
        self._trains = False
        self._parameters, self._values = {}, {}


def _gather_on_access(is_on: bool, layer: nn.Module, *_: Any) -> None:
    """Make ZeRO-3 gather a weight that a layer reads without calling the weight's module.

    Mamba's layers read their convolution's weight in this way. ZeRO-3 handles such reads only
    inside DeepSpeed's own forward pass, which evaluation bypasses.
    """
    if torch.is_grad_enabled():
        return
    for module in layer.modules():
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = is_on
