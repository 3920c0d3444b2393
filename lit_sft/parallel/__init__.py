"""The strategies that configs name. The rest of lit_sft uses them as a `Parallelism`."""

from lit_sft.parallel.base import SFTStrategy
from lit_sft.parallel.ddp import DDP, SingleDevice
from lit_sft.parallel.deepspeed.strategy import DeepSpeed
from lit_sft.parallel.fsdp import FSDP
from lit_sft.parallel.model_parallel.strategy import ModelParallel

__all__ = ["DDP", "FSDP", "DeepSpeed", "ModelParallel", "SFTStrategy", "SingleDevice"]
