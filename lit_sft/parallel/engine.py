"""What differs between strategies, behind one interface.

The defaults suit every strategy that keeps a whole fp32 adapter in each process, which is all but
DeepSpeed: the adapter is a two-thousandth of the model, so only the base is worth splitting.
"""

import ctypes
import platform
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import Strategy
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.optim import Optimizer

from lit_sft.checkpoint import MOMENTS, OptimizerState
from lit_sft.data.batching import Step
from lit_sft.data.dealing import Share
from lit_sft.data.packing import Pack
from lit_sft.errors import require
from lit_sft.models.causal_lm import CausalLM
from lit_sft.parallel.estimate import Spread

INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_WINDOW = 1000


def _give_freed_blocks_back() -> None:
    """glibc would keep the room of each gathered layer, until the whole model is in its heap."""
    if platform.libc_ver()[0] == "glibc":
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 1 << 17)


class Engine(Strategy):
    """Mixed into a Lightning strategy, in front of it."""

    label: str
    global_rank: Any
    world_size: Any
    lm: CausalLM
    max_grad_norm = 0.0
    # Whether data-parallel ranks share weights, and so must call the model equally often.
    in_lockstep = False
    takes_quantized = False

    # Before any process is started

    def check(self, module: Any, data: Any, training: bool) -> None:
        """Refuse what this strategy cannot do."""
        require(
            self.takes_quantized or not module.quantization,
            f"QLoRA does not work with {self.label}, only on one device or with DDP. Pass "
            "--config ddp, or leave --config qlora out.",
        )

    @property
    def spread(self) -> Spread:
        return Spread(self.world_size)

    # Loading

    def connect(self, model: Any) -> None:
        super().connect(model)
        # DeepSpeed and device meshes make groups of their own, which take torch's default
        # timeout and not that of the first group.
        if timeout := getattr(self, "_timeout", None):
            distributed_c10d.default_pg_timeout = timeout
            distributed_c10d.default_pg_nccl_timeout = timeout

    def load(self, lm: CausalLM, adapter: dict[str, Tensor]) -> None:
        self.lm = lm
        if self.in_lockstep and self.root_device.type == "cpu":
            _give_freed_blocks_back()
        self.split()
        lm.load(self.root_device, adapter)
        self.scaler = torch.amp.GradScaler(
            self.root_device.type,
            INITIAL_LOSS_SCALE,
            growth_interval=LOSS_SCALE_WINDOW,
            enabled=lm.dtype == torch.float16,
        )

    def split(self) -> None:
        """Load this process's share of the weights that it does not hold whole."""

    # Training

    @property
    def share(self) -> Share:
        return Share(self.global_rank, self.world_size)

    def accumulate(self, step: Step) -> float:
        """Leave the gradient of the step's mean loss in place, and return that loss."""
        weight = self.share.ranks / step.answer_tokens  # ranks' gradients are averaged
        total = torch.zeros((), device=self.root_device)
        # All are sent first. From the first pack to the last, the host never waits for the device.
        packs = [pack.to(self.root_device) for pack in step.packs]
        for number, pack in enumerate(packs, 1):
            total += self.backpropagate(pack, weight, last=number == len(packs))
        return float(self.reduce(total, reduce_op="mean")) * weight

    def backpropagate(self, pack: Pack, weight: float, last: bool) -> Tensor:
        assert self.model is not None
        loss = self.model(pack)
        self.scaler.scale(loss * weight).backward()
        return loss.detach()

    def sync_gradients(self) -> None:
        """One all-reduce a step. A process adds zeros for parts that it did not compute."""
        parameters = list(self.lm.adapter.values())
        flat = torch.cat(
            [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        )
        dist.all_reduce(flat)
        parts = flat.div_(self.share.ranks).split([p.numel() for p in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)

    def optimizer_step(self, optimizer: Optimizer, *_: Any, **__: Any) -> float:
        """Clip and update. Returns the gradient's norm, which is not finite if fp16 skipped."""
        self.sync_gradients()
        self.scaler.unscale_(optimizer)
        limit = self.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(list(self.lm.adapter.values()), limit)
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()
        return float(norm)

    # Evaluation

    def highest(self, value: int) -> int:
        return int(self.reduce(torch.tensor(value, device=self.root_device), reduce_op="max"))

    def any_rank(self, value: bool) -> bool:
        return bool(self.highest(int(value)))

    def gather_all(self, value: Any) -> list[Any]:
        """One value from each process."""
        if self.world_size == 1:
            return [value]
        gathered: list[Any] = [None] * self.world_size
        dist.all_gather_object(gathered, value)
        return gathered

    def gather(self, value: Any) -> list[Any]:
        """One value from each data-parallel rank."""
        return list(dict(self.gather_all((self.share.rank, value))).values())

    # Checkpoints: whole fp32 tensors on the host. Every rank must take part.

    def adapter_tensors(self) -> dict[str, Tensor]:
        return {name: p.detach().to("cpu", copy=True) for name, p in self.lm.adapter.items()}

    def save_optimizer(self) -> OptimizerState:
        state, scaler = self.optimizers[0].state, self.scaler.state_dict()
        updated = {name: state[p] for name, p in self.lm.adapter.items() if state.get(p)}
        return OptimizerState(
            max((int(entry["step"]) for entry in updated.values()), default=0),
            {
                kind: {name: entry[kind].cpu() for name, entry in updated.items()}
                for kind in MOMENTS
            },
            scaler.get("scale"),
            scaler.get("_growth_tracker", 0),
        )

    def restore_optimizer(self, saved: OptimizerState) -> None:
        for kind, tensors in saved.moments.items():
            for name, tensor in tensors.items():
                entry = self.optimizers[0].state[self.lm.adapter[name]]
                entry[kind] = tensor.to(self.root_device, copy=True)
                entry["step"] = torch.tensor(float(saved.updates))
        if saved.loss_scale:
            changes = {"scale": saved.loss_scale, "_growth_tracker": saved.clean_steps}
            self.scaler.load_state_dict(self.scaler.state_dict() | changes)

    # Where Lightning's defaults would do harm

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Not through the wrapper: that is entered once for each pack, not once for the step."""
        assert self.lightning_module is not None
        return self.lightning_module.training_step(*args, **kwargs)

    def batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        """Packs are sent where they are used, once a strategy has padded them."""
        return batch

    def model_to_device(self) -> None:
        """`load` has put each tensor where it belongs."""

    def tensor_init_context(self, *_: Any, **__: Any) -> Any:
        """Lightning would make the GPU the default device while the model loads."""
        return nullcontext()

    def model_sharded_context(self) -> Any:
        return nullcontext()

    def teardown(self) -> None:
        """The process is about to end. Lightning would first copy the model to host memory."""
