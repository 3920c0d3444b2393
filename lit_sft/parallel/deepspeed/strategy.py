"""DeepSpeed's ZeRO, which splits the optimizer state (1), the gradients (2) and the weights (3)."""

import argparse
import math
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import torch
from lightning import pytorch as pl
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_sft.console import warn_once
from lit_sft.data.batches.packing import Pack
from lit_sft.device_memory import free_gathered_layers
from lit_sft.errors import UserError, first_line, require
from lit_sft.lazy import Tensors
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.pretrained.loader import materialize
from lit_sft.models.tuning import trainable
from lit_sft.parallel.base import (
    PRECISION_NAMES,
    DeepSpeedWeights,
    ParallelDims,
    SFTStrategy,
    TrainingSettings,
)
from lit_sft.parallel.deepspeed import config as deepspeed_config
from lit_sft.parallel.deepspeed import state as deepspeed_state
from lit_sft.parallel.deepspeed.config import ZERO
from lit_sft.storage.checkpoint import OptimizerState

_GENERATION = -1  # an id that DeepSpeed gives to no module


class DeepSpeed(SFTStrategy, DeepSpeedStrategy):
    """ZeRO.

    Args:
        stage: 1, 2 or 3. By default that of `config`, or 2.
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
        self._from_file = deepspeed_config.read(config or {})
        self.stage = stage or self._from_file.get(f"{ZERO}.stage", 2)
        require(self.stage in (1, 2, 3), f"ZeRO stage {self.stage} is not run. Use --config ddp.")
        self.label = f"ZeRO-{self.stage}"
        self.in_lockstep = self.stage == 3
        settings: dict[str, Any] = {f"{ZERO}.stage": self.stage}
        if offload_optimizer:
            settings[f"{ZERO}.offload_optimizer.device"] = "cpu"
        if offload_parameters or nvme_path:
            settings[f"{ZERO}.offload_param.device"] = "nvme" if nvme_path else "cpu"
            settings[f"{ZERO}.offload_param.nvme_path"] = nvme_path
        self._settings = settings | self._from_file
        for key in settings:
            if key.endswith(".device") and self._settings[key] == "none":
                warn_once(f"The DeepSpeed config sets {key} to none, so that is not offloaded.")
        require(
            self.stage == 3 or not self._offloads("param"),
            "Only ZeRO-3 can offload weights. Use --config zero3_offload.",
        )
        self._engine: deepspeed_state.Engine = None
        self._trains = False
        # The fp32 values of the trainable parameters. While it trains, its optimizer holds them.
        self._values: Tensors = {}
        self._parameters: dict[str, nn.Parameter] = {}
        super().__init__(config={}, timeout=timedelta(seconds=timeout))

    def _offloads(self, what: Literal["optimizer", "param"]) -> bool:
        return self._settings.get(f"{ZERO}.offload_{what}.device", "none") != "none"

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
        if self.stage == 3 or model.is_full:  # the other stages copy the weights that train
            free_gathered_layers(self.device)

    def make_precision_plugin(self, dtype: torch.dtype, device_type: str) -> Precision:
        return DeepSpeedWeights(PRECISION_NAMES[dtype])

    def check(self, lm: CausalLM, recipe: TrainingSettings | None) -> None:
        import deepspeed
        from deepspeed.runtime.config import DeepSpeedConfigError

        super().check(lm, recipe)
        accelerator, device = deepspeed.get_accelerator(), self.device.type
        require(
            accelerator.device_name() == device,
            f"DeepSpeed has chosen another device than {device}. Set DS_ACCELERATOR={device}.",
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
        if recipe:
            deepspeed_config.refuse_unsupported(self._settings, self.device)
            recipe = replace(recipe, micro_batch_size=self.micro_batch_size(recipe))
            deepspeed_config.refuse_contradictions(self._from_file, recipe, self.dims, lm.dtype)
        max_grad_norm = recipe.max_grad_norm if recipe else 0.0
        self.config = deepspeed_config.build(lm, max_grad_norm, self.world_size, self._settings)
        try:
            deepspeed.DeepSpeedConfig(self.config)
        except (ValueError, AssertionError, TypeError, DeepSpeedConfigError) as error:
            raise UserError(f"DeepSpeed refuses its config. Correct this:\n{error}") from error

    def _adapt_to_cpu(self) -> None:
        import deepspeed

        if self.device.type == "cpu":
            # Gloo does this op's job without a 40 s compile, and torch has fp16 on any CPU.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            deepspeed.get_accelerator().is_fp16_supported = lambda: True

    def micro_batch_size(self, recipe: TrainingSettings) -> int | Literal["auto"]:
        return deepspeed_config.micro_batch_size(self._from_file, recipe, self.world_size)

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # DeepSpeedStrategy's refuses a CPU

    def setup_distributed(self) -> None:
        import deepspeed

        self._adapt_to_cpu()
        DDPStrategy.setup_distributed(self)
        ranks = {
            "RANK": self.global_rank,
            "LOCAL_RANK": self.local_rank,
            "WORLD_SIZE": self.world_size,
        }
        os.environ.update({name: str(value) for name, value in ranks.items()})
        deepspeed.init_distributed(self.process_group_backend, dist_init_required=False)

    def parallelize(self, lm: CausalLM, values: Tensors) -> None:
        import deepspeed

        self._parameters, self._values = lm.trainable, values
        for name, parameter in lm.trainable.items():
            if name not in lm.added:  # the engine keeps the fp32 masters, and splits them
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

        # zero.Init is slow to enter, as it patches every module class. So it splits the first
        # parameter only, which can then split the others.
        first, *others = lm.parameters()
        load(first)
        with deepspeed.zero.Init(config_dict_or_path=self.config, dtype=lm.dtype):
            nn.ParameterList([first])  # it splits those of any new module
        for parameter in others:
            load(parameter)
            first.convert_to_zero_parameters([parameter])  # type: ignore[attr-defined]
        # ZeRO-3 gathers a parameter when its own module is called, unless it is told of others.
        for module, parameter in trainable.borrowed_parameters(lm):
            deepspeed.zero.register_external_parameter(module, parameter)
        for layer in lm.layers:
            layer.register_forward_pre_hook(partial(_gather_on_access, True))
            layer.register_forward_hook(partial(_gather_on_access, False), always_call=True)

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        self._trains = trainer.training
        if not self._trains and self.stage < 3:
            return  # these stages split nothing that evaluation uses
        try:
            self._engine = self._make_engine()
        except (ValueError, AssertionError, TypeError) as error:  # how it checks its config
            if not self._from_file:
                raise
            raise UserError(
                f"DeepSpeed cannot start with your config: {first_line(error)}\nRemove that "
                "setting, or leave the config out."
            ) from error
        self.model = self._engine
        if self._trains:  # DeepSpeed has made its master weights from half-precision copies
            deepspeed_state.write_masters(self._engine, self._parameters, self._values)
            self._values = {}

    def _make_engine(self) -> deepspeed_state.Engine:
        import deepspeed

        engine, *_ = deepspeed.initialize(
            args=argparse.Namespace(device_rank=self.local_rank),
            model=self.model,
            optimizer=self.optimizers[0] if self._trains else None,
            config=self.config,
            dist_init_required=False,
        )
        return engine

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning would enter the engine once for the step. It must see each pack instead."""
        assert self.lightning_module is not None
        return self.lightning_module.training_step(*args, **kwargs)

    def accumulate(self, is_last: bool) -> AbstractContextManager[Any]:
        self._engine.set_gradient_accumulation_boundary(is_last)
        return nullcontext()

    def forward(self, pack: Pack) -> Tensor:
        return self._engine(pack)

    def update(self, optimizer: Optimizer, max_norm: float | None) -> float:
        optimizer.step()  # the engine's, which clips as its config says and clears the gradients
        deepspeed_state.check_storable(self._engine)
        if not self._engine.was_step_applied():
            return math.inf
        return float(self._engine.get_global_grad_norm())

    def keep_gathered(self, lm: CausalLM, keep: bool) -> None:
        """ZeRO-3 releases a parameter once no module uses it, so generation poses as a module."""
        if self._settings.get(f"{ZERO}.offload_param.device") == "nvme":
            return  # each gathered weight would hold one of its few buffers
        parameters: list[Any] = list(lm.parameters())
        for parameter in parameters:
            if keep:
                parameter.ds_active_sub_modules.add(_GENERATION)
                continue
            parameter.ds_active_sub_modules.discard(_GENERATION)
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
            deepspeed_state.write_masters(self._engine, lm.trainable, values)
        else:
            self._values = values

    def read_optimizer(self, lm: CausalLM) -> OptimizerState | None:
        return deepspeed_state.read_optimizer(self._engine, lm) if self._trains else None

    def write_optimizer(self, lm: CausalLM, state: OptimizerState) -> None:
        deepspeed_state.write_optimizer(self._engine, lm.trainable, state)

    def release(self) -> None:
        super().release()
        if self._engine is not None:
            self._engine.destroy()
        self.model = self.lightning_module
        self._engine = None
        self._trains = False
        self._parameters, self._values = {}, {}


def _gather_on_access(is_on: bool, layer: nn.Module, *_: Any) -> None:
    """Some layers read a child's weight without calling it, as Qwen3.5's do their convolution's.

    ZeRO-3 notices that only inside its engine's forward pass, which evaluation does not go through.
    """
    if torch.is_grad_enabled():
        return
    for module in layer.modules():
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = is_on
