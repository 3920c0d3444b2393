"""The strategies that configs name. The rest of lit_sft uses them as a `Parallelism`."""

from lit_sft.parallel.base import SFTStrategy
from lit_sft.parallel.ddp import DDP, SingleDevice
from lit_sft.parallel.deepspeed.strategy import DeepSpeed
from lit_sft.parallel.mesh.strategy import FSDP, ModelParallel
from lit_sft.parallel.parameter_server import ParameterServer

__all__ = [
    "DDP",
    "FSDP",
    "DeepSpeed",
    "ModelParallel",
    "ParameterServer",
    "SFTStrategy",
    "SingleDevice",
]
