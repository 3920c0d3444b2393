"""Memory and traffic for one device, from a model's shape alone."""

import math
from dataclasses import dataclass

from lit_sft.models import anatomy, quantization, trainable
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.head import CHUNK_LOGITS
from lit_sft.models.recompute import Recompute
from lit_sft.ops.attention import MOST_KEYS_KEPT
from lit_sft.parallel.dims import ParallelDims


@dataclass(frozen=True)
class ModelShape:
    """Parameters as counts, and what a token keeps for the backward pass in bytes."""

    frozen: int
    trained: int
    width: int = 2  # bytes in a number
    layers: int = 1
    layer: int = 0
    embedding: int = 0
    hidden: int = 0
    query_width: int = 0  # over all heads
    key_width: int = 0
    quantized: int = 0
    padded: bool = False  # whether it takes the padded path, which holds all its logits
    kept_whole: int = 0  # by a layer's parts that tensor parallelism does not split
    kept_attention: int = 0
    kept_mlp: int = 0

    @classmethod
    def of(cls, lm: CausalLM) -> "ModelShape":
        sizes, width = anatomy.sizes_of(lm.model), lm.dtype.itemsize
        query_width, key_width = sizes.heads * sizes.head_width, sizes.key_heads * sizes.head_width
        # A plain norm keeps its input in fp32, and a plain SwiGLU keeps silu(gate) too.
        norm = width if lm.has_own_layers and lm.kernels.is_fast("rms_norm") else 4
        mlp_tensors = 2 if lm.has_own_layers and lm.kernels.is_fast("swiglu") else 3
        attention = 2 * (query_width + key_width) * width  # its three inputs and its output
        if not getattr(lm.config, "uses_alibi", True):
            attention += 2 * query_width * width  # the 7B keeps W_pack's output beside q and k
        if any(name.endswith("q_norm") for name, _ in lm.layers[0].named_modules()):
            attention += (query_width + key_width) * norm
        return cls(
            frozen=lm.frozen_size,
            trained=lm.trainable_size,
            width=width,
            layers=len(lm.layers),
            layer=sum(p.numel() for p in lm.layers[0].parameters() if not p.requires_grad),
            embedding=sizes.vocabulary * sizes.hidden,
            hidden=sizes.hidden,
            query_width=query_width,
            key_width=key_width,
            quantized=quantization.size(lm.layers) if lm.quantization else 0,
            padded=bool(lm.why_padded),
            kept_whole=2 * sizes.hidden * norm + trainable.bytes_kept(lm, in_mlp=False),
            kept_attention=attention,
            kept_mlp=mlp_tensors * sizes.intermediate * width
            + trainable.bytes_kept(lm, in_mlp=True),
        )


@dataclass(frozen=True)
class Estimate:
    """Bytes on the fullest device, and bytes that it sends in a step."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    traffic: int
    idle: float  # the share of a step that a pipeline stage waits
    generation: int = 0  # in place of the activations, while it validates or tests

    @property
    def memory(self) -> int:
        return (
            self.weights + self.gradients + self.optimizer + max(self.activations, self.generation)
        )


def estimate(
    shape: ModelShape,
    dims: ParallelDims,
    tokens: int = 0,
    packs: int = 1,
    recompute: Recompute = "none",
    keys: int = 0,
) -> Estimate:
    """For a step of `packs` micro-batches on each data-parallel rank, of `tokens` each.

    Where records share a prefix, attention gathers more `keys` than there are tokens.
    """

    def split_from(stage: int) -> int:
        return dims.data if dims.stage >= stage else 1

    # Adam takes 16 bytes for a trained number, in fp32 and in mixed precision alike.
    optimizer = 0 if dims.offload_optimizer else shape.trained * (16 - 2 * shape.width)
    return Estimate(
        weights=round(_weights(shape, dims)),
        gradients=shape.trained * shape.width // split_from(2),
        optimizer=optimizer // split_from(1),
        activations=round(_activations(shape, dims, tokens, packs, recompute, keys)),
        traffic=round(_traffic(shape, dims, tokens, packs, recompute)),
        idle=(dims.pipeline - 1) / (packs + dims.pipeline - 1),
    )


def _weights(shape: ModelShape, dims: ParallelDims) -> float:
    if dims.stage == 3:
        own = 0 if dims.offload_parameters else (shape.frozen + shape.trained) / dims.data
        # The head, or a layer and the next, gathered for the moment; and a buffer to gather in.
        return (own + max(2 * shape.embedding, 3 * shape.layer)) * shape.width
    frozen = shape.frozen
    if dims.pipeline > 1:
        frozen = math.ceil(shape.layers / dims.pipeline) * shape.layer + shape.embedding
    saved = shape.quantized * (shape.width - quantization.BYTES_PER_WEIGHT)
    return (frozen / dims.tensor + shape.trained) * shape.width - saved


def _activations(
    shape: ModelShape, dims: ParallelDims, tokens: int, packs: int, recompute: Recompute, keys: int
) -> float:
    along = dims.tensor if dims.sequence else 1
    mlp, entry = shape.kept_mlp / dims.tensor, shape.hidden * shape.width / along
    key_and_value = 2 * shape.key_width * shape.width / dims.tensor
    keys_per_token = max(1, keys / max(tokens, 1))
    layer = shape.kept_whole / along + shape.kept_attention / dims.tensor + mlp
    layer += (min(keys_per_token, MOST_KEYS_KEPT) - 1) * key_and_value
    kept = {"none": layer, "selective": layer - mlp + entry, "full": entry, "offload": 0}[recompute]
    # The first stage of a pipeline has a pack in flight for each stage.
    layers = math.ceil(shape.layers / dims.pipeline) * min(dims.pipeline, packs)
    # What exists for a moment in a layer's backward pass: what it recomputes, and the gradients
    # of its MLP or of its gathered keys, which are summed in fp32.
    backward = {"none": 0, "selective": mlp}.get(recompute, layer)
    backward += max(1.5 * mlp, 3 * keys_per_token * key_and_value)
    # torch's pipeline keeps a buffer for what each pack of the step receives, in each direction.
    received = min(2, dims.pipeline - 1) * packs * shape.hidden * shape.width
    return tokens * (layers * kept + received) + max(tokens * backward, _logits(shape, tokens))


def _logits(shape: ModelShape, tokens: int) -> float:
    """They are held in the model's precision and in fp32, and so is their gradient if padded."""
    logits = tokens * shape.embedding / max(shape.hidden, 1)
    return (2 * logits if shape.padded else min(CHUNK_LOGITS, logits)) * (4 + shape.width)


def generation_bytes(shape: ModelShape, dims: ParallelDims, tokens: int) -> int:
    """For a batch whose prompts and answers are `tokens`: its cache, and one layer's pass."""
    cache = math.ceil(shape.layers / dims.pipeline) * 2 * shape.key_width * shape.width
    block = max(2 * shape.kept_attention, 1.5 * shape.kept_mlp) / dims.tensor
    passing = max(tokens * (block + shape.kept_whole), _logits(shape, tokens))
    return round(tokens * cache / dims.tensor + passing)


def _traffic(
    shape: ModelShape, dims: ParallelDims, tokens: int, packs: int, recompute: Recompute
) -> float:
    """A ring sends (n - 1) / n of what it gathers or scatters, and twice that to all-reduce."""
    devices = dims.data * dims.tensor * dims.pipeline
    scattered = shape.trained * (packs if dims.stage >= 2 else 1)
    gathered = 2 * packs * (shape.frozen + shape.trained) if dims.stage == 3 else shape.trained
    numbers = (scattered + gathered) * (devices - 1) / devices
    # Two all-reduces forward and two backward in each layer, and one more to recompute it.
    reduces = (5 if recompute in ("full", "offload") else 4) * shape.layers / dims.pipeline
    hops = 2 * reduces * (dims.tensor - 1) / dims.tensor + min(2, dims.pipeline - 1)
    return (numbers + hops * packs * tokens * shape.hidden) * shape.width
