"""The strategies that configs name. The rest of the package sees them as a `Parallelism`."""

from lit_sft.parallel.ddp import DDP, SingleDevice
from lit_sft.parallel.deepspeed import DeepSpeed
from lit_sft.parallel.fsdp import FSDP
from lit_sft.parallel.model_parallel import ModelParallel
from lit_sft.parallel.strategy import SFTStrategy

Engine = SFTStrategy  # its name in release 0.1

__all__ = ["DDP", "FSDP", "DeepSpeed", "Engine", "ModelParallel", "SFTStrategy", "SingleDevice"]
