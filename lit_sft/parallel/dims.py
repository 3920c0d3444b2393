"""The dimensions along which a job is split."""

from dataclasses import dataclass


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
