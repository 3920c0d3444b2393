"""Estimating one device's memory, from parameter counts and a traced pack."""

import math
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from torch import nn

from lit_sft.memory.tracing import Trace
from lit_sft.models import anatomy
from lit_sft.models.anatomy import CacheSize
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn import moe
from lit_sft.parallel.deepspeed.config import LARGEST_BUCKET
from lit_sft.parallel.dims import ParallelDims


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
    is_tied: bool = False  # whether the head's weight is the embedding's
    heads: int = 1
    key_heads: int = 1
    head_width: int = 0
    active_share: float = 1.0  # the share of a layer's parameters that one token uses
    saved_bytes: int = 0  # the bytes saved by keeping weights in four bits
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
        largest = max(lm.layers, key=lambda layer: _size(layer, added))
        return cls(
            frozen=lm.frozen_size,
            trained=lm.trainable_size,
            width=width,
            layers=len(lm.layers),
            layer=_size(largest, added),
            embedding=sizes.vocabulary * sizes.hidden,
            hidden=sizes.hidden,
            is_tied=embedding.weight is lm.head.weight,
            heads=sizes.heads,
            key_heads=sizes.key_heads,
            head_width=sizes.head_width,
            active_share=1 - _idle_experts(largest, added) / _size(largest, added),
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

    @property
    def weight_bytes(self) -> int:
        return (self.frozen + self.trained) * self.width - self.saved_bytes

    @property
    def head_operations(self) -> int:
        """The arithmetic of the head's forward and backward pass for one answer token."""
        return (6 if self.trains_head else 4) * self.embedding

    def operations(self, tokens: float, answer_tokens: float, attention_scores: float) -> float:
        """The arithmetic of the forward and backward passes, if nothing is recomputed."""
        # A frozen weight takes a multiplication and an addition forward, and again for the gradient
        # of its input. A trained one takes two more for its own gradient.
        with_backward = self.layers - self.forward_only_layers
        layer = 4 * self.layer + 2 * self.trained_in_layers // max(1, with_backward)
        below_last = (with_backward - 1) * layer + 2 * self.forward_only_layers * self.layer
        per_token = (below_last + 6 * self.added) * self.active_share
        # The last layer, like the head, is counted at the answers only.
        per_answer = layer * self.active_share + self.head_operations
        # Attention is two products forward and four backward.
        per_score = 12 * (self.layers - 1) * self.heads * self.head_width
        return per_token * tokens + per_answer * answer_tokens + per_score * attention_scores

    def without_training(self) -> "ModelShape":
        """The shape for an evaluation, in which trained base weights are frozen but still fp32."""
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


def _idle_experts(layer: nn.Module, added: set[nn.Parameter]) -> float:
    """The parameters of the experts to which one token is not sent."""
    found = moe.find(layer).values()
    return sum(_size(each, added) * (1 - moe.per_token(each) / each.num_experts) for each in found)


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


@dataclass(frozen=True)
class Estimate:
    """The bytes held by the fullest device."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    generation: int = 0  # replaces the activations during sampling, validation and testing
    teacher: int = 0  # the teacher's weights, and its hidden states for a step's answer tokens

    @property
    def memory(self) -> int:
        model_state = self.weights + self.gradients + self.optimizer + self.teacher
        return model_state + max(self.activations, self.generation)


def estimate(
    shape: ModelShape,
    dims: ParallelDims,
    tokens: int = 0,
    packs: int = 1,
    trace: Trace = Trace(),  # noqa: B008
) -> Estimate:
    """Estimate a step of `packs` micro-batches per data-parallel rank, each of `tokens` tokens.

    `trace` is the trace of one such micro-batch.
    """
    trained = _local_trained_parameters(shape, dims)
    # With Adam, a trained parameter takes 16 bytes in all, in both fp32 and mixed precision.
    # DeepSpeed keeps a master copy of each weight even in fp32.
    optimizer = _own_shard(shape, dims, trained) * (12 if dims.deepspeed else 16 - 2 * shape.width)
    return Estimate(
        weights=round(_weights(shape, dims)),
        gradients=round(_gradients(shape, dims, trained)),
        optimizer=0 if dims.offload_optimizer else round(optimizer),
        activations=round(_activations(shape, dims, tokens, packs, trace)),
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


def _own_shard(shape: ModelShape, dims: ParallelDims, parameters: float) -> float:
    """One device's share of this many parameters. FSDP leaves the adapter's unsharded."""
    unsharded = 0 if dims.deepspeed else shape.added
    return unsharded + (parameters - unsharded) / dims.shards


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
    part = _own_shard(shape, dims, trained)
    if dims.offload_optimizer:
        return transient
    if not dims.deepspeed:
        unreduced = 4 * trained if dims.gathers_once(shape.trained, shape.frozen) else 0
        return transient + part * shape.width + unreduced
    # DeepSpeed accumulates its shard in fp32. Its step copies the shard, or in stage 3 one bucket.
    return 4 * part + max(transient, 4 * (part if dims.stage == 2 else min(part, LARGEST_BUCKET)))


def _weights(shape: ModelShape, dims: ParallelDims) -> float:
    local = _local_weight_bytes(shape, dims)
    if dims.stage < 3:
        return local
    own = (
        0 if dims.offload_parameters else _own_shard(shape, dims, local / shape.width) * shape.width
    )
    if dims.gathers_once(shape.trained, shape.frozen):
        return own + local
    # Add the weights that are gathered at once (the head, or two layers), and a gather buffer.
    layer = shape.layer * shape.width - shape.saved_bytes / shape.layers
    return own + max(2 * shape.embedding * shape.width, 3 * layer) / dims.tensor


def _local_weight_bytes(shape: ModelShape, dims: ParallelDims) -> float:
    """The bytes of one device's weights under tensor and pipeline parallelism, before sharding."""
    saved = math.ceil(shape.layers / dims.pipeline) * shape.saved_bytes / shape.layers
    return (_local_base_parameters(shape, dims) + shape.added) * shape.width - saved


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
    return max(by_stage) + received / dims.context


def cache_bytes(shape: ModelShape, dims: ParallelDims) -> float:
    """The bytes of one token's keys and values in the KV cache."""
    share_of_layers = math.ceil(shape.layers / dims.pipeline) / shape.layers
    return share_of_layers * shape.cache.token_bytes / dims.tensor


def unsharded_bytes(shape: ModelShape, dims: ParallelDims) -> int:
    """The bytes of a gathered copy of a device's base weights, in addition to the shards."""
    return round(_local_weight_bytes(shape, dims)) - shape.added * shape.width
