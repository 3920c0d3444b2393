"""Memory and traffic for one device, from a model's shape alone."""

import math
from dataclasses import dataclass
from itertools import takewhile

from torch import nn

from lit_sft.inference.capacity import Capacity
from lit_sft.models import anatomy, experts, quantization, trainable
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.head import CHUNK_LOGITS, Head
from lit_sft.models.recompute import Recompute
from lit_sft.ops.attention import MOST_KEYS_KEPT
from lit_sft.ops.examples import Sizes
from lit_sft.parallel.dims import ParallelDims

LARGEST_BUCKET = 50_000_000  # numbers that DeepSpeed reduces, or steps, at once


@dataclass(frozen=True)
class ModelShape:
    """Parameters as counts, and what a token keeps for the backward pass in bytes."""

    frozen: int
    trained: int
    width: int = 2  # bytes in a number
    layers: int = 1
    layer: int = 0  # its own weights, frozen or not
    embedding: int = 0
    hidden: int = 0
    query_width: int = 0  # over all heads
    key_width: int = 0
    quantized: int = 0
    unpacked: bool = False  # whether each sequence needs a row of its own
    holds_logits: bool = False  # whether its head is transformers', which works on no chunks
    kept_whole: int = 0  # by a layer's parts that tensor parallelism does not split
    kept_attention: int = 0
    kept_mlp: int = 0
    added: int = 0  # of the trained ones, those that are no weights of the base model
    trained_in_layers: int = 0  # of the others
    trains_head: bool = False
    trains_embedding: bool = False
    forward_only_layers: int = 0  # below all that trains, so that no gradient reaches them
    gradient_width: int = 2  # bytes in a gradient's number as it is sent: 2 in the ZeRO paper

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
        mlp = mlp_tensors * sizes.intermediate * width + _more_kept_in_mlp(lm, sizes)
        norms = sum(name.endswith("layernorm") for name, _ in lm.layers[0].named_children())
        added = set(lm.added.values())
        embedding = lm.model.get_input_embeddings()
        below = takewhile(_is_frozen, lm.layers) if _is_frozen(embedding) else ()
        return cls(
            frozen=lm.frozen_size,
            trained=lm.trainable_size,
            width=width,
            layers=len(lm.layers),
            layer=sum(p.numel() for p in lm.layers[0].parameters() if p not in added),
            embedding=sizes.vocabulary * sizes.hidden,
            hidden=sizes.hidden,
            query_width=query_width,
            key_width=key_width,
            quantized=quantization.size(lm.layers) if lm.quantization else 0,
            unpacked=bool(lm.why_unpacked),
            holds_logits=not isinstance(lm.head, Head),
            kept_whole=max(2, norms) * sizes.hidden * norm + trainable.bytes_kept(lm, in_mlp=False),
            kept_attention=attention,
            kept_mlp=mlp,
            added=sum(parameter.numel() for parameter in added),
            trained_in_layers=sum(
                p.numel() for p in lm.layers.parameters() if p.requires_grad and p not in added
            ),
            trains_head=lm.head.weight.requires_grad,
            trains_embedding=embedding.weight.requires_grad,
            forward_only_layers=len(list(below)),
            gradient_width=4,
        )


def _more_kept_in_mlp(lm: CausalLM, sizes: Sizes) -> int:
    """Beside what the activation function keeps."""
    mixture = next(iter(experts.find(lm).values()), None)
    if mixture is None:
        return trainable.bytes_kept(lm, in_mlp=True)
    # The outputs of a token's experts, and if they train the inputs of their two weights
    kept = outputs = experts.per_token(mixture) * sizes.hidden
    if any(".experts." in name for name in lm.trainable):
        kept += outputs + sizes.intermediate
    return kept * lm.dtype.itemsize


def _is_frozen(module: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in module.parameters())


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
    trained = _trained_here(shape, dims)
    # Adam takes 16 bytes for a trained number, in fp32 and in mixed precision alike. DeepSpeed
    # keeps a master beside each weight even in fp32.
    optimizer = trained * (12 if dims.deepspeed else 16 - 2 * shape.width)
    if dims.stage >= 1:
        optimizer = 0 if dims.offload_optimizer else optimizer / dims.data
    return Estimate(
        weights=round(_weights(shape, dims)),
        gradients=round(_gradients(shape, dims, trained)),
        optimizer=round(optimizer),
        activations=round(_activations(shape, dims, tokens, packs, recompute, keys)),
        traffic=round(_traffic(shape, dims, tokens, packs, recompute)),
        idle=(dims.pipeline - 1) / (packs + dims.pipeline - 1),
    )


def _own_weights_here(shape: ModelShape, dims: ParallelDims) -> float:
    """Of the model's own weights, those that tensor and pipeline parallelism leave a device."""
    own = shape.frozen + shape.trained - shape.added
    if dims.pipeline > 1:
        own = math.ceil(shape.layers / dims.pipeline) * shape.layer + shape.embedding
    return own / dims.tensor


def _trained_here(shape: ModelShape, dims: ParallelDims) -> float:
    own = (shape.trained - shape.added) / dims.tensor
    return shape.added + min(own, _own_weights_here(shape, dims))


def _gradients(shape: ModelShape, dims: ParallelDims, trained: float) -> float:
    # The largest layer's or end's new gradient, and copies in fp32 that are summed or scattered
    ends = shape.embedding if shape.trains_head or shape.trains_embedding else 0
    largest = max(ends, min(shape.layer, shape.trained_in_layers)) / dims.tensor
    passing = largest * (shape.width + (8 if dims.stage or dims.deepspeed else 4))
    if dims.stage < 2:
        return passing + trained * shape.width
    part = trained / dims.data
    if dims.offload_optimizer:
        return passing
    if not dims.deepspeed:
        return passing + part * shape.width
    # DeepSpeed sums its part in fp32, and steps on a copy: of all of it, or in stage 3 of a bucket.
    return 4 * part + max(passing, 4 * (part if dims.stage == 2 else min(part, LARGEST_BUCKET)))


def _weights(shape: ModelShape, dims: ParallelDims) -> float:
    if dims.stage == 3:
        own = 0 if dims.offload_parameters else (shape.frozen + shape.trained) / dims.data
        # The head, or a layer and the next, gathered for the moment; and a buffer to gather in.
        return (own + max(2 * shape.embedding, 3 * shape.layer)) * shape.width
    saved = shape.quantized * (shape.width - quantization.BYTES_PER_WEIGHT)
    return (_own_weights_here(shape, dims) + shape.added) * shape.width - saved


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
    layers = min(math.ceil(shape.layers / dims.pipeline), shape.layers - shape.forward_only_layers)
    layers *= min(dims.pipeline, packs)
    # What exists for a moment in a layer's backward pass: what it recomputes, and the gradients
    # of its MLP or of its gathered keys, which are summed in fp32.
    backward = {"none": 0, "selective": mlp}.get(recompute, layer)
    backward += max(1.5 * mlp, 3 * keys_per_token * key_and_value)
    # torch's pipeline keeps a buffer for what each pack of the step receives, in each direction.
    received = min(2, dims.pipeline - 1) * packs * shape.hidden * shape.width
    # A head that trains keeps the gradient of its logits. At most, every token is an answer's.
    head = shape.embedding / shape.hidden * shape.width if shape.trains_head else 0
    at_peak = max(tokens * backward, _logits(shape, tokens) + tokens * head)
    return tokens * (layers * kept + received) + at_peak + _casts(shape, dims, packs, recompute)


def _casts(shape: ModelShape, dims: ParallelDims, packs: int, recompute: Recompute) -> float:
    """Autocast keeps a half-precision copy of each fp32 weight for the backward pass. In a step's
    first pack, those fit in the room of the gradients."""
    is_cast = shape.width < 4 and not (dims.deepspeed or dims.stage)
    if not is_cast or packs == 1 or recompute in ("full", "offload"):
        return 0
    in_flight = min(dims.pipeline, packs)
    return in_flight * min(shape.trained_in_layers, _trained_here(shape, dims)) * shape.width


def _logits(shape: ModelShape, tokens: int) -> float:
    """They are held in the model's precision and in fp32. If whole, so is their gradient."""
    logits = tokens * shape.embedding / max(shape.hidden, 1)
    return (2 * logits if shape.holds_logits else min(CHUNK_LOGITS, logits)) * (4 + shape.width)


def cache_bytes(shape: ModelShape, dims: ParallelDims) -> float:
    """Of one token's keys and values."""
    layers = math.ceil(shape.layers / dims.pipeline)
    return layers * 2 * shape.key_width * shape.width / dims.tensor


def generation_bytes(shape: ModelShape, dims: ParallelDims, capacity: Capacity) -> int:
    """A full cache, and one layer's pass over new prompts."""
    tokens = capacity.pass_tokens
    block = max(2 * shape.kept_attention, 1.5 * shape.kept_mlp) / dims.tensor
    passing = max(tokens * (block + shape.kept_whole), _logits(shape, tokens))
    return round(capacity.cache_tokens * cache_bytes(shape, dims) + passing)


def _traffic(
    shape: ModelShape, dims: ParallelDims, tokens: int, packs: int, recompute: Recompute
) -> float:
    """A ring sends (n - 1) / n of what it gathers or scatters, and twice that to all-reduce."""
    devices = dims.data * dims.tensor * dims.pipeline
    # An adapter's gradient is summed over all devices, and a weight's over those that hold it.
    own = _trained_here(shape, dims) - shape.added
    trained = shape.added * (devices - 1) / devices + own * (dims.data - 1) / dims.data
    scattered = trained * (packs if dims.stage >= 2 else 1) * shape.gradient_width
    gathered = trained * (shape.width if dims.stage else shape.gradient_width)
    if dims.stage == 3:
        gathered = 2 * packs * (shape.frozen + shape.trained) * shape.width * (1 - 1 / devices)
    # Two all-reduces forward and two backward in each layer, and one more to recompute it.
    reduces = (5 if recompute in ("full", "offload") else 4) * shape.layers / dims.pipeline
    hops = 2 * reduces * (dims.tensor - 1) / dims.tensor + min(2, dims.pipeline - 1)
    return scattered + gathered + hops * packs * tokens * shape.hidden * shape.width
