"""DeepSpeed's ZeRO, which splits the optimizer state (1), the gradients (2) and the weights (3)."""

import argparse
import math
import os
from datetime import timedelta
from importlib.util import find_spec
from typing import Any, Literal

import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_sft.checkpoint import MOMENTS, OptimizerState
from lit_sft.data.packing import Pack, pack
from lit_sft.errors import UserError, require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.loading import put
from lit_sft.models.lora_linear import LoraLinear
from lit_sft.parallel import deepspeed_config
from lit_sft.parallel.deepspeed_config import ZERO
from lit_sft.parallel.engine import Engine
from lit_sft.parallel.estimate import Spread


class DeepSpeed(Engine, DeepSpeedStrategy):
    """ZeRO.

    Args:
        stage: 1, 2 or 3. By default that of `config`, or 2.
        offload_optimizer: Keep the optimizer state in host memory.
        offload_parameters: Keep the weights in host memory, or on `nvme_path`. Stage 3 only.
        nvme_path: A folder on a fast local disk.
        config: A DeepSpeed JSON file of your own. It may use "auto".
        timeout: Seconds to wait for another process before giving up.
    """

    model: Any  # DeepSpeed's engine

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
        self._user = deepspeed_config.read(config or {})
        self.stage = stage or self._user.get(f"{ZERO}.stage", 2)
        require(self.stage in (1, 2, 3), f"ZeRO stage {self.stage} is not run. Use --config ddp.")
        require(
            self.stage == 3 or not (offload_parameters or nvme_path),
            "Only ZeRO-3 can offload weights. Use --config zero3_offload.",
        )
        self.label, self.in_lockstep = f"ZeRO-{self.stage}", self.stage == 3
        self._ours: dict[str, Any] = {f"{ZERO}.stage": self.stage}
        if offload_optimizer:
            self._ours[f"{ZERO}.offload_optimizer.device"] = "cpu"
        if offload_parameters or nvme_path:
            self._ours[f"{ZERO}.offload_param.device"] = "nvme" if nvme_path else "cpu"
            self._ours[f"{ZERO}.offload_param.nvme_path"] = nvme_path
        super().__init__(config={}, timeout=timedelta(seconds=timeout))

    def check(self, module: Any, data: Any, training: bool) -> None:
        import deepspeed

        super().check(module, data, training)
        lm = module.lm
        accelerator, device = deepspeed.get_accelerator(), self.root_device.type
        require(
            accelerator.device_name() == device,
            f"DeepSpeed has chosen another device than {device}. Set DS_ACCELERATOR={device}.",
        )
        require(
            all(d.index in (None, n) for n, d in enumerate(self.parallel_devices or [])),
            "DeepSpeed counts GPUs from 0. Choose them with CUDA_VISIBLE_DEVICES, and give "
            "--trainer.devices as a number.",
        )
        require(
            self.stage < 3 or not lm.adapter_config.get("use_dora"),
            "DoRA reads weights that ZeRO-3 has not gathered. Use --config fsdp or zero2.",
        )
        if device == "cpu":
            # Gloo does the same without a 40 s compile, and torch has fp16 on any CPU.
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            accelerator.is_fp16_supported = lambda: True
        if training:
            deepspeed_config.adopt_micro_batch_size(self._user, data, self.world_size)
            deepspeed_config.refuse_contradictions(self._user, self, module, data)
        given = self._ours | self._user
        self.config = deepspeed_config.build(lm, self.max_grad_norm, self.world_size, given)
        try:
            deepspeed.DeepSpeedConfig(self.config)
        except (ValueError, AssertionError, TypeError) as error:
            raise UserError(f"DeepSpeed refuses its config. Correct this:\n{error}") from error

    @property
    def spread(self) -> Spread:
        settings = self._ours | self._user
        optimizer, parameters = (
            settings.get(f"{ZERO}.offload_{what}.device", "none") != "none"
            and self.root_device.type != "cpu"
            for what in ("optimizer", "param")
        )
        return Spread(
            self.world_size, self.stage, offload_optimizer=optimizer, offload_parameters=parameters
        )

    def setup_environment(self) -> None:
        DDPStrategy.setup_environment(self)  # past the check for CUDA

    def setup_distributed(self) -> None:
        import deepspeed

        DDPStrategy.setup_distributed(self)
        ranks = {
            "RANK": self.global_rank,
            "LOCAL_RANK": self.local_rank,
            "WORLD_SIZE": self.world_size,
        }
        os.environ.update({name: str(value) for name, value in ranks.items()})
        deepspeed.init_distributed(self.process_group_backend, dist_init_required=False)

    def load(self, lm: CausalLM, adapter: dict[str, Tensor]) -> None:
        self._start = adapter
        super().load(lm, adapter)

    def split(self) -> None:
        if self.stage < 3:
            return
        import deepspeed

        lm, device = self.lm, self.root_device
        partitioning = deepspeed.zero.Init(config_dict_or_path=self.config, dtype=lm.dtype)
        adapter = {parameter: self._start[name] for name, parameter in lm.adapter.items()}
        for parameter in lm.parameters():
            if parameter in adapter:
                put(parameter, adapter[parameter].to(device, lm.dtype, copy=True))
            else:
                put(parameter, lm.loader.value(parameter, device))
            with partitioning:  # it splits the parameters of any module made under it
                nn.ParameterList([parameter])
        # ZeRO-3 gathers a weight when its own module is called. LoraLinear only reads these.
        for layer in lm.modules():
            if isinstance(layer, LoraLinear):
                for matrix in (layer.lora_A["default"], layer.lora_B["default"]):
                    deepspeed.zero.register_external_parameter(layer, matrix.weight)

    def setup(self, trainer: Any) -> None:
        if not trainer.training and self.stage < 3:
            return  # these stages split nothing that evaluation uses
        import deepspeed

        optimizer = self.model.configure_optimizers() if trainer.training else None
        self.model, optimizer, _, _ = deepspeed.initialize(
            args=argparse.Namespace(device_rank=self.local_rank),
            model=self.model,
            optimizer=optimizer,
            config=self.config,
            dist_init_required=False,
        )
        if trainer.training:
            self.optimizers = [optimizer]
            # The fp32 master weights were made from half-precision copies.
            for name, parameter in self.lm.adapter.items():
                self._set(parameter, self._start[name])

    def _set(self, parameter: Tensor, value: Tensor, *moment: str) -> None:
        """Set a parameter's master weights, or one of its moments, from the whole tensor."""
        import deepspeed

        value, scope = value.to(self.root_device), "full"
        if self.stage == 3:  # its own slicing fails where the ranks do not divide the size
            padded = nn.functional.pad(value.flatten(), (0, -value.numel() % self.world_size))
            value, scope = padded.view(self.world_size, -1)[self.global_rank], "local"
        what = "optimizer_state" if moment else "fp32_param"
        getattr(deepspeed.utils, f"safe_set_{scope}_{what}")(parameter, value, *moment)

    def backpropagate(self, pack: Pack, weight: float, last: bool) -> Tensor:
        self.model.set_gradient_accumulation_boundary(last)
        loss = self.model(pack)
        self.model.backward(loss * weight)
        return loss.detach()

    def optimizer_step(self, optimizer: Optimizer, *_: Any, **__: Any) -> float:
        self.model.step()
        return (
            float(self.model.get_global_grad_norm()) if self.model.was_step_applied() else math.inf
        )

    def adapter_tensors(self) -> dict[str, Tensor]:
        from deepspeed.utils import safe_get_full_fp32_param

        return {
            name: safe_get_full_fp32_param(p).cpu().clone() for name, p in self.lm.adapter.items()
        }

    def save_optimizer(self) -> OptimizerState:
        from deepspeed.utils import safe_get_full_optimizer_state as get

        entries = self.model.basic_optimizer.state.values()
        saved = OptimizerState(max((int(entry.get("step", 0)) for entry in entries), default=0))
        named = self.lm.adapter.items() if saved.updates else ()
        saved.moments = {
            kind: {name: get(p, kind).cpu().clone() for name, p in named} for kind in MOMENTS
        }
        if (scaler := self._dynamic_scaler()) is not None:
            saved.loss_scale = float(scaler.cur_scale)
            saved.clean_steps = (
                scaler.cur_iter - scaler.last_overflow_iter - 1
            ) % scaler.scale_window
        return saved

    def restore_optimizer(self, saved: OptimizerState) -> None:
        if saved.updates:
            # DeepSpeed lays its state out at the first step, so take one that changes nothing.
            self.optimizers[0].param_groups[0]["lr"] = 0.0
            self.backpropagate(pack([]).to(self.root_device), 0.0, last=True)
            self.model.step()
            for entry in self.model.basic_optimizer.state.values():
                entry["step"].fill_(saved.updates)
        for kind, tensors in saved.moments.items():
            for name, tensor in tensors.items():
                self._set(self.lm.adapter[name], tensor, kind)
        if saved.loss_scale and (scaler := self._dynamic_scaler()) is not None:
            scaler.cur_scale = saved.loss_scale
            scaler.cur_iter, scaler.last_overflow_iter = saved.clean_steps, -1

    def _dynamic_scaler(self) -> Any:
        scaler = getattr(self.optimizers[0], "loss_scaler", None)
        return scaler if self.lm.dtype == torch.float16 and scaler and scaler.dynamic else None
