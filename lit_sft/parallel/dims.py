"""How a job's devices are divided. The strategies, the memory estimate and `plan` all read this."""

import math
from dataclasses import dataclass
from typing import Literal

from lit_sft.data.batches.balance import DataShard

Axis = Literal["pipeline", "replicate", "shard", "context", "tensor"]


@dataclass(frozen=True)
class ParallelDims:
    """`data` × `context` × `tensor` × `pipeline` is the number of devices.

    A *data-parallel rank* is all the devices that train on the same records.
    """

    data: int = 1
    stage: int = 0  # the ZeRO stage across the data-parallel ranks; FSDP counts as stage 3
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    sharded_copies: int = 1  # under hybrid sharding, the groups of ranks that each shard one copy
    sequence: bool = False  # whether tensor parallelism also splits the tokens between blocks
    deepspeed: bool = False  # it keeps more copies of the weights than the ZeRO paper counts
    offload_optimizer: bool = False
    offload_parameters: bool = False
    parameter_server: bool = False  # whether the first rank exchanges all gradients and weights

    @property
    def shard(self) -> int:
        """How many data-parallel ranks share one copy of what is sharded."""
        return self.data // self.sharded_copies if self.stage else 1

    @property
    def axes(self) -> dict[Axis, int]:
        """The mesh's shape. Ranks count along the last axis first, so the axes that send the most
        stay within a node."""
        return {
            "pipeline": self.pipeline,
            "replicate": self.data // self.shard,
            "shard": self.shard,
            "context": self.context,
            "tensor": self.tensor,
        }

    @property
    def devices(self) -> int:
        return math.prod(self.axes.values())

    @property
    def sharded_axes(self) -> tuple[Axis, ...]:
        """Context-parallel ranks need the same weights, so they take part in any sharding."""
        return ("shard", "context") if self.stage else ()

    @property
    def replicated_axes(self) -> tuple[Axis, ...]:
        """The devices along these axes hold the same values."""
        return ("replicate",) if self.stage else ("replicate", "context")

    def size(self, *axes: Axis) -> int:
        return math.prod(self.axes[axis] for axis in axes)

    @property
    def shards(self) -> int:
        """Into how many shards a weight, or a tensor-parallel slice of it, is divided."""
        return self.size(*self.sharded_axes)

    @property
    def casts_weights(self) -> bool:
        """Whether the strategy casts trainable weights to the model's dtype before a pack runs."""
        return self.deepspeed or self.stage > 0

    def gathers_once(self, trained: int, frozen: int) -> bool:
        """Whether sharded weights stay gathered for a step, given the counts of parameters.

        A pipeline needs many small packs, and gathering for each would multiply its traffic. If
        most weights train, sharding their optimizer state saves the most memory anyway, as in
        ZeRO-1. If most are frozen, only the weights themselves can be saved.
        """
        return self.stage == 3 and self.pipeline > 1 and trained > frozen

    def train_shard(self, rank: int = 0) -> DataShard:
        """The part of a step that the device with this global rank gets."""
        return DataShard(
            rank=rank // (self.context * self.tensor) % self.data,
            ranks=self.data,
            min_packs=self.pipeline,
            equal_packs=self.pipeline > 1,  # a pipeline stage is built for one input shape
            token_multiple=self.context * (self.tensor if self.sequence else 1),
            context_rank=rank // self.tensor % self.context,
            context_ranks=self.context,
        )

    def eval_shard(self, rank: int) -> DataShard:
        """In an evaluation, each context-parallel rank has records of its own."""
        ranks = self.data * self.context
        return DataShard(rank // self.tensor % ranks, ranks)
