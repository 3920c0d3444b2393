"""Estimating one device's memory and network traffic, from parameter counts and a traced pack."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from torch import nn

from lit_sft.memory.tracing import Trace
from lit_sft.models import anatomy
from lit_sft.models.anatomy import CacheSize
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.recompute import Recompute
from lit_sft.parallel.base import ParallelDims
from lit_sft.parallel.deepspeed.config import LARGEST_BUCKET


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes and parameter counts."""

    frozen: int
    trained: int
    width: int = 2  # bytes per parameter
    layers: int = 1
    layer: int = 0  # base parameters in the largest layer, frozen or not
    embedding: int = 0
    hidden: int = 0
    query_width: int = 0  # over all heads
    key_width: int = 0
    saved_bytes: int = 0  # by the weights that are kept in four bits
    unpacked: bool = False  # whether each sequence needs a row of its own
    short_length: int | None = None  # longer sequences get another rotation
    cache: CacheSize = CacheSize(1)  # noqa: RUF009  (CacheSize is frozen)
    can_tile_mlp: bool = False
    added: int = 0  # trained parameters that are not part of the base model
    trained_in_layers: int = 0  # trained base parameters in the layers
    trains_head: bool = False
    trains_embedding: bool = False
    forward_only_layers: int = 0  # layers below all trained parameters, which no gradient reaches
    gradient_width: int = 2  # bytes per gradient element when it is sent; 2 in the ZeRO paper

    @classmethod
    def of(cls, lm: CausalLM) -> "ModelShape":
        sizes, width = anatomy.sizes_of(lm.model), lm.dtype.itemsize
        added = set(lm.added.values())
        embedding = lm.model.get_input_embeddings()
        below = takewhile(_is_frozen, lm.layers) if _is_frozen(embedding) else ()
        return cls(
            frozen=lm.frozen_size,
            trained=lm.trainable_size,
            width=width,
            layers=len(lm.layers),
            layer=max(_size(layer, added) for layer in lm.layers),
            embedding=sizes.vocabulary * sizes.hidden,
            hidden=sizes.hidden,
            query_width=sizes.heads * sizes.head_width,
            key_width=sizes.key_heads * sizes.head_width,
            saved_bytes=sum(f.shape.numel() * width - f.nbytes for f in lm.four_bit.values()),
            unpacked=bool(lm.why_unpacked),
            short_length=lm.short_length,
            cache=CacheSize.of(lm),
            can_tile_mlp=lm.can_tile_mlp,
            added=sum(parameter.numel() for parameter in added),
            trained_in_layers=sum(
                p.numel() for p in lm.layers.parameters() if p.requires_grad and p not in added
            ),
            trains_head=lm.head.weight.requires_grad,
            trains_embedding=embedding.weight.requires_grad,
            forward_only_layers=len(list(below)),
            gradient_width=4,
        )

    def without_training(self) -> "ModelShape":
        """For an evaluation whose base weights are loaded as trainable ones are, in fp32."""
        in_fp32 = (self.trained - self.added) * 4 // self.width
        return replace(
            self,
            frozen=self.frozen + in_fp32,
            trained=self.added,
            trained_in_layers=0,
            trains_head=False,
            trains_embedding=False,
        )


def _size(module: nn.Module, added: set[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter not in added)


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


@dataclass(frozen=True)
class Estimate:
    """The bytes held by the fullest device, and the bytes that it sends in a step."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    traffic: int
    idle: float  # the share of a step that a pipeline stage waits
    generation: int = 0  # replaces the activations during validation and testing

    @property
    def memory(self) -> int:
        model_state = self.weights + self.gradients + self.optimizer
        return model_state + max(self.activations, self.generation)


def estimate(
    shape: ModelShape,
    dims: ParallelDims,
    tokens: int = 0,
    packs: int = 1,
    recompute: Recompute = "none",
    trace: Trace = Trace(),  # noqa: B008
) -> Estimate:
    """Estimate a step of `packs` micro-batches per data-parallel rank, each of `tokens` tokens.

    `trace` is the trace of one such micro-batch.
    """
    trained = _local_trained_parameters(shape, dims)
    # With Adam, a trained parameter takes 16 bytes in all, in both fp32 and mixed precision.
    # DeepSpeed keeps a master copy of each weight even in fp32.
    optimizer = trained * (12 if dims.deepspeed else 16 - 2 * shape.width)
    if dims.stage >= 1:
        optimizer = 0 if dims.offload_optimizer else optimizer / dims.data
    return Estimate(
        weights=round(_weights(shape, dims)),
        gradients=round(_gradients(shape, dims, trained)),
        optimizer=round(optimizer),
        activations=round(_activations(shape, dims, tokens, packs, trace)),
        traffic=round(_traffic(shape, dims, tokens, packs, recompute)),
        idle=(dims.pipeline - 1) / (packs + dims.pipeline - 1),
    )


def _local_base_parameters(shape: ModelShape, dims: ParallelDims) -> float:
    """The base model's parameters on one device under tensor and pipeline parallelism."""
    own = shape.frozen + shape.trained - shape.added
    if dims.pipeline > 1:
        own = math.ceil(shape.layers / dims.pipeline) * shape.layer + shape.embedding
    return own / dims.tensor


def _local_trained_parameters(shape: ModelShape, dims: ParallelDims) -> float:
    own = (shape.trained - shape.added) / dims.tensor
    return shape.added + min(own, _local_base_parameters(shape, dims))


def _gradients(shape: ModelShape, dims: ParallelDims, trained: float) -> float:
    # The trace includes each weight's new gradient. If gradients are reduce-scattered, the largest
    # layer, embedding or head also has temporary copies in fp32.
    embedding_or_head = shape.embedding if shape.trains_head or shape.trains_embedding else 0
    largest = max(embedding_or_head, min(shape.layer, shape.trained_in_layers)) / dims.tensor
    transient = 8 * largest if dims.stage or dims.deepspeed else 0
    if shape.width < 4 and not dims.deepspeed:
        transient += shape.added * (3 * shape.width + 4)  # AdapterCopies, with their gradients
    if dims.stage < 2:
        return transient + trained * shape.width
    part = trained / dims.data
    if dims.offload_optimizer:
        return transient
    if not dims.deepspeed:
        return transient + part * shape.width
    # DeepSpeed accumulates its shard in fp32. Its step copies the shard, or in stage 3 one bucket.
    return 4 * part + max(transient, 4 * (part if dims.stage == 2 else min(part, LARGEST_BUCKET)))


def _weights(shape: ModelShape, dims: ParallelDims) -> float:
    saved_in_layer = shape.saved_bytes / shape.layers
    if dims.stage == 3:
        own = 0 if dims.offload_parameters else _weight_bytes(shape) / dims.data
        # Add the weights that are gathered at once (the head, or two layers), and a gather buffer.
        layer = shape.layer * shape.width - saved_in_layer
        return own + max(2 * shape.embedding * shape.width, 3 * layer)
    saved = math.ceil(shape.layers / dims.pipeline) * saved_in_layer
    return (_local_base_parameters(shape, dims) + shape.added) * shape.width - saved


def _weight_bytes(shape: ModelShape) -> int:
    return (shape.frozen + shape.trained) * shape.width - shape.saved_bytes


def _activations(
    shape: ModelShape, dims: ParallelDims, tokens: int, packs: int, trace: Trace
) -> float:
    if dims.pipeline == 1 or not trace.kept:
        return trace.peak
    by_stage = []
    for stage, own in enumerate(np.array_split(trace.kept, dims.pipeline)):
        in_flight = min(dims.pipeline - stage, packs)  # one pack for this and each later stage
        peak = trace.peak if stage == dims.pipeline - 1 else trace.peak_without_head
        by_stage.append(in_flight * int(own.sum()) + peak - sum(trace.kept))
    # torch's pipeline keeps a receive buffer for every pack of the step, in each direction.
    received = min(2, dims.pipeline - 1) * packs * tokens * shape.hidden * shape.width
    return max(by_stage) + received


def cache_bytes(shape: ModelShape, dims: ParallelDims) -> float:
    """The bytes of one token's keys and values in the KV cache."""
    share_of_layers = math.ceil(shape.layers / dims.pipeline) / shape.layers
    return share_of_layers * shape.cache.token_bytes / dims.tensor


def unsharded_bytes(shape: ModelShape) -> int:
    """The bytes of a gathered copy of all base weights, in addition to the shards."""
    return _weight_bytes(shape) - shape.added * shape.width


def _traffic(
    shape: ModelShape, dims: ParallelDims, tokens: int, packs: int, recompute: Recompute
) -> float:
    """A ring sends (n - 1) / n of the data to gather or scatter, and twice that to all-reduce."""
    devices = dims.data * dims.tensor * dims.pipeline
    # An adapter's gradient is summed over all devices, and a weight's over those that hold it.
    own = _local_trained_parameters(shape, dims) - shape.added
    trained = shape.added * (devices - 1) / devices + own * (dims.data - 1) / dims.data
    scattered = trained * (packs if dims.stage >= 2 else 1) * shape.gradient_width
    gathered = trained * (shape.width if dims.stage else shape.gradient_width)
    if dims.stage == 3:
        gathered = 2 * packs * _weight_bytes(shape) * (1 - 1 / devices)
    # Two all-reduces forward and two backward in each layer, and one more to recompute it.
    reduces = (5 if recompute in ("full", "offload") else 4) * shape.layers / dims.pipeline
    hops = 2 * reduces * (dims.tensor - 1) / dims.tensor + min(2, dims.pipeline - 1)
    return scattered + gathered + hops * packs * tokens * shape.hidden * shape.width
