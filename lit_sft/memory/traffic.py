"""The bytes that one device sends in a step, and to which devices.

On a ring of n devices, each sends (n - 1) / n of a tensor to gather or to reduce-scatter it, and
twice that to all-reduce it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lit_sft.memory.estimate import ModelShape
from lit_sft.models.nn.recompute import Recompute
from lit_sft.models.nn.split_tokens import exchanged_heads
from lit_sft.parallel.dims import Axis, ParallelDims


@dataclass(frozen=True)
class RankLoad:
    """What a data-parallel rank computes in one step."""

    packs: int = 1
    tokens: float = 0  # in all its packs, with any padding
    answer_tokens: float = 0
    attention_scores: float = 0  # for one head of one layer
    recompute: Recompute = "none"

    @property
    def forward_passes(self) -> int:
        """How often attention and its collectives run forward."""
        return 2 if self.recompute in ("full", "offload") else 1


@dataclass(frozen=True)
class Transfer:
    sent: float  # bytes
    axes: tuple[Axis, ...]  # the devices that take part differ along these
    # In a ring a device sends to one neighbour. In a star, only the centre sends, to all others.
    pattern: Literal["ring", "all-to-all", "star"] = "ring"


def transfers(shape: ModelShape, dims: ParallelDims, load: RankLoad) -> list[Transfer]:
    """The transfers of the device that sends the most, since a pipeline's stages differ."""
    counts = map(len, np.array_split(range(shape.layers), dims.pipeline))
    stages = (
        _Stage(shape, dims, load, layers, index == 0, index == dims.pipeline - 1)
        for index, layers in enumerate(counts)
    )
    return max(([each for each in stage.transfers() if each.sent] for stage in stages), key=total)


def total(sent: list[Transfer]) -> float:
    return sum(each.sent for each in sent)


@dataclass(frozen=True)
class _Stage:
    """One stage of a pipeline, or the entire model if there is no pipeline."""

    shape: ModelShape
    dims: ParallelDims
    load: RankLoad
    layers: int
    is_first: bool
    is_last: bool

    def transfers(self) -> Iterator[Transfer]:
        shape, dims = self.shape, self.dims
        if dims.parameter_server:
            yield Transfer((dims.data - 1) * 4 * shape.trained, ("replicate",), "star")
        elif dims.deepspeed:
            yield self._under_zero()
        else:
            yield from self._weights_and_gradients()
            yield self._tensor_parallel()
            yield self._context_parallel()
            yield from self._pipeline_parallel()

    def _on_ring(self, size: float, *axes: Axis) -> Transfer:
        return Transfer(size * (1 - 1 / self.dims.size(*axes)), axes)

    def _under_zero(self) -> Transfer:
        shape, stage, packs = self.shape, self.dims.stage, self.load.packs
        gradients = shape.trained * shape.gradient_width * (packs if stage > 1 else 1)
        if stage < 3:  # DeepSpeed all-reduces here, where the ZeRO paper has a reduce-scatter
            return self._on_ring(2 * gradients + shape.trained * shape.width, "shard")
        adapter = shape.added * shape.width  # its matrices are small, and stay gathered
        gathered = 2 * packs * (shape.weight_bytes - adapter) + adapter
        return self._on_ring(gradients + gathered, "shard")

    def _weights_and_gradients(self) -> Iterator[Transfer]:
        shape, dims, width = self.shape, self.dims, self.shape.gradient_width
        yield self._on_ring(2 * shape.added * width, *dims.axes)  # every device has the adapter
        has_embedding = self.is_first and shape.trains_embedding
        has_head = self.is_last and shape.trains_head
        # A tied weight is sharded twice, but is one tensor otherwise.
        is_one = shape.is_tied and has_embedding and has_head and not dims.stage
        trained = shape.trained_in_layers * self.layers / shape.layers
        trained = (trained + shape.embedding * (has_embedding + has_head - is_one)) / dims.tensor
        yield self._on_ring(2 * trained * width / dims.shards, *dims.replicated_axes)
        if dims.stage:
            once = dims.gathers_once(shape.trained, shape.frozen)
            size = (self._gathered_bytes(once) + trained * width) * (1 if once else self.load.packs)
            yield self._on_ring(size, *dims.sharded_axes)

    def _gathered_bytes(self, once: bool) -> float:
        """Unless weights are gathered `once`, the backward pass gathers those that it needs."""
        shape = self.shape
        outer = shape.embedding * shape.width
        all_layers = shape.weight_bytes - shape.added * shape.width - outer * (2 - shape.is_tied)
        layers = all_layers * self.layers / shape.layers
        forward = layers + outer * (self.is_first + self.is_last)
        if shape.is_tied and not shape.trains_head and self.dims.pipeline == 1:
            forward = layers  # the one weight stays unsharded
        backward = layers * (1 - shape.forward_only_layers / shape.layers)
        backward += outer * (self.is_last and shape.trains_head)
        return (forward if once else forward + backward) / self.dims.tensor

    @property
    def _tokens(self) -> float:
        return self.load.tokens / self.dims.context

    @property
    def _answers(self) -> float:
        return self.load.answer_tokens / self.dims.context

    @property
    def _unread(self) -> float:
        """The tokens that the model's last layer skips, once it has their keys and values."""
        return self._tokens - self._answers if self.is_last and not self.dims.sequence else 0

    def _tensor_parallel(self) -> Transfer:
        """Attention and the MLP each have an all-reduce forward, and one backward."""
        shape, forwards = self.shape, self.load.forward_passes
        reduced = (3 + forwards) * self.layers * self._tokens - (2 + forwards) * self._unread
        if self.is_first and not shape.trains_embedding:  # so the first input needs no gradient
            reduced -= self._tokens
        gathered = self.is_first * self._tokens + self.is_last * self._answers
        if self.dims.sequence:  # the stage's output is gathered, and its input's gradient
            gathered += 2 * self._tokens
        # The head is split by its inputs, so the ranks add up their logits.
        logits = self.is_last * self._answers * shape.embedding / max(1, shape.hidden)
        elements = (2 * reduced + gathered) * shape.hidden + 2 * logits
        return self._on_ring(elements * shape.width, "tensor")

    def _context_parallel(self) -> Transfer:
        """Queries, keys, values and outputs are exchanged, and then their gradients."""
        shape, tensor, context = self.shape, self.dims.tensor, self.dims.context
        if context == 1:
            return Transfer(0, ("context",))
        heads, key_heads = exchanged_heads(
            shape.heads // tensor, shape.key_heads // tensor, context
        )
        vectors = 2 * (heads + key_heads) * self.layers * self._tokens - 2 * heads * self._unread
        size = vectors * shape.head_width * shape.width * (1 + self.load.forward_passes)
        return Transfer(size * (1 - 1 / context), ("context",), "all-to-all")

    def _pipeline_parallel(self) -> Iterator[Transfer]:
        shape, neighbours = self.shape, 2 - self.is_first - self.is_last
        yield Transfer(neighbours * self._tokens * shape.hidden * shape.width, ("pipeline",))
        if shape.is_tied and shape.trains_head and neighbours == 1:  # the two ends share a weight
            own = shape.embedding / self.dims.tensor / self.dims.shards
            yield Transfer(own * shape.gradient_width, ("pipeline",))
