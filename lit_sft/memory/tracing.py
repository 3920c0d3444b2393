"""Measuring a pack's activation memory, by running its forward and backward pass on placeholders.

Of a group of identical layers, only the first two run, and the others are assumed to save as many
bytes as the second. Only attention's last two blocks run in full. So a trace takes hardly longer
for a deep model or a long record.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lit_sft.errors import first_line
from lit_sft.memory import replica
from lit_sft.memory.placeholders import MemoryCounter, Placeholder, TriedToCommunicate
from lit_sft.memory.replica import Loss, MakeLoss, PackShape
from lit_sft.models import anatomy, build
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.answers import Answers
from lit_sft.models.nn.recompute import Recompute
from lit_sft.ops import cpu_matmul, fused
from lit_sft.ops.attention import BLOCK, Attention, AttentionSpec, sdpa
from lit_sft.ops.flash import FlashAttention
from lit_sft.parallel.dims import ParallelDims

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Trace:
    """Activation memory in bytes. It does not include the weights and their gradients."""

    peak: int = 0
    kept: tuple[int, ...] = ()  # what each layer saves for the backward pass
    peak_without_head: int = 0  # the peak on a pipeline stage that has no head


@dataclass
class Tracer:
    """Traces one model for one kind of device, under any strategy.

    Args:
        build: Makes a new empty model, which the tracer may change.
        device: The device to plan for. This machine need not have it.
        make_loss: None for plain cross-entropy.
        versions: The version of each kernel. By default the best that the device may support.
    """

    build: Callable[[], CausalLM]
    device: torch.device
    make_loss: MakeLoss | None = None
    versions: dict[str, str] | None = None
    # Why the model, or only its loss, cannot run on placeholders. These are set by `trace`.
    model_problem: str | None = field(default=None, init=False)
    loss_problem: str | None = field(default=None, init=False)
    loss_communicates: bool = field(default=False, init=False)
    _models: dict[Hashable, "_TracedModel"] = field(default_factory=dict, init=False)
    _traces: dict[Hashable, Trace] = field(default_factory=dict, init=False)

    def trace(
        self, dims: ParallelDims, shape: PackShape, mode: Recompute | None, tiles: int = 1
    ) -> Trace:
        """If `mode` is None, trace inference. An untraceable model gives an empty trace."""
        if mode is None:  # an evaluation does not split the tokens
            dims = replace(dims, context=1)
        variant = dims.tensor, dims.context, dims.sequence, dims.casts_weights
        # ZeRO-3's collectives change the trace only of a pass without gradients.
        collective = mode is None and dims.deepspeed and dims.stage == 3
        key = variant, shape, mode, tiles, collective
        if key not in self._traces and not self.model_problem:
            # The caller may be in inference mode, and a user's loss may draw random numbers.
            with isolate_rng(include_cuda=False), torch.inference_mode(False):
                try:
                    if variant not in self._models:
                        self._models[variant] = _TracedModel(self.build(), dims, self)
                    self._models[variant].lm.calls_are_collective = collective
                    self._traces[key] = self._run(self._models[variant], shape, mode, tiles)
                except Exception as error:  # whatever the model's own code raises
                    self.model_problem = _describe(error)
        return self._traces.get(key, Trace())

    def _run(
        self, model: "_TracedModel", shape: PackShape, mode: Recompute | None, tiles: int
    ) -> Trace:
        if mode is None or self.make_loss is None:
            return model.run(shape, Answers.cross_entropy, mode, tiles)
        if self.loss_problem:
            return model.run(shape, loss_from_logits, mode, tiles)
        try:
            return model.run(shape, self.make_loss(model.lm, _CPU, Placeholder.like), mode, tiles)
        except Exception as error:  # whatever the user's code raises
            trace = model.run(shape, loss_from_logits, mode, tiles)
            self.loss_problem = _describe(error)  # the model itself ran, so the loss is the cause
            self.loss_communicates = isinstance(error, TriedToCommunicate)
            return trace


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def loss_from_logits(answers: Answers) -> Tensor:
    return fused.token_losses(answers.logits(), answers.targets)


class _TracedModel:
    def __init__(self, lm: CausalLM, dims: ParallelDims, tracer: Tracer) -> None:
        candidates = lm.kernels.candidates(anatomy.ops_of(lm), tracer.device, lm.dtype)
        self._versions = tracer.versions or {op: best for op, (best, *_) in candidates.items()}
        if "delta_rule" in self._versions:  # flash-linear-attention cannot run on placeholders
            self._versions = self._versions | {"delta_rule": "plain"}
        self._device, self._dims = tracer.device, dims
        self.lm = replica.as_on_one_device(lm, dims)
        self._counter = MemoryCounter()
        self._starts: list[int] = []  # live bytes before each layer, and after the last
        self._peak_to_head = 0  # up to the end of the head's backward pass
        self._held: list[Tensor] = []  # takes the memory that skipped layers would save
        self._rest_of_output: tuple[None, ...] | None = None  # if a layer returns a tuple

        skipped: set[nn.Parameter] = set()
        for index, representative in enumerate(_representatives(lm)):
            layer = lm.layers[index]
            layer.register_forward_pre_hook(partial(self._record_start, index))
            if representative is None:
                layer.register_forward_hook(self._record_output)
            else:
                layer.forward = partial(self._skip, representative)
                skipped.update(layer.parameters())
        lm.layers[-1].register_forward_hook(partial(self._record_start, len(lm.layers)))
        lm.layers[-1].register_forward_hook(self._watch_for_gradient)
        used = (parameter for parameter in lm.parameters() if parameter not in skipped)
        replica.fill(used, Placeholder.like, Placeholder.like)

    def run(self, shape: PackShape, loss: Loss, mode: Recompute | None, tiles: int) -> Trace:
        lm, on_gpu = self.lm, self._device.type == "cuda"
        counter = self._counter = MemoryCounter()
        self._starts, self._held, self._peak_to_head = [], [], 0
        lm.train(mode is not None)
        lm.kernels.use(self._versions, on_gpu, counter.fused)
        lm.kernels.attention = partial(_FewBlocks, on_gpu=on_gpu)
        if self._versions.get("attention", "plain") != "plain":
            lm.kernels.attention = partial(
                _FlashOrFewBlocks, on_gpu=on_gpu, widen=lm.kernels.widening
            )
        offload = _simulate_offload if on_gpu else lambda _: nullcontext()
        build.set_recompute(lm, mode or "none", tiles, offload)
        pack = shape.example(self._dims)
        pack.targets = Placeholder.like(pack.targets)  # so that a loss cannot read their values
        with (
            torch.set_grad_enabled(mode is not None),
            counter,
            cpu_matmul.at_full_speed(self._device, lm.dtype, generates=mode is None),
        ):
            total = loss(lm.answers(pack)).sum()
            if mode is not None:
                total.backward()
        kept = tuple(map(self._kept_by, range(len(self._starts) - 1)))
        return Trace(max(self._peak_to_head, counter.peak), kept, counter.peak)

    def _watch_for_gradient(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        """The head's backward pass is over once the last layer gets its gradient."""

        def reset_peak(_gradient: Tensor) -> None:
            self._peak_to_head = max(self._peak_to_head, self._counter.peak)
            self._counter.peak = self._counter.live

        if torch.is_tensor(output) and output.requires_grad:
            output.register_hook(reset_peak)

    def _kept_by(self, index: int) -> int:
        return max(0, self._starts[index + 1] - self._starts[index])

    def _record_start(self, index: int, *_: Any) -> None:
        if index == len(self._starts):  # skip the second call when the layer is recomputed
            self._starts.append(self._counter.live)

    def _record_output(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._rest_of_output = None if torch.is_tensor(output) else (None,) * (len(output) - 1)

    def _skip(self, representative: int, *args: Any, **kwargs: Any) -> Any:
        hidden = args[0] if args else kwargs["hidden_states"]
        # Held to the end, so that the representative's backward pass sees the last layer's memory.
        self._held.append(hidden.new_empty(self._kept_by(representative), dtype=torch.uint8))
        return hidden if self._rest_of_output is None else (hidden, *self._rest_of_output)


class _FewBlocks(Attention):
    """Attention that merges all but a span's last two blocks, which see the most keys and so set
    the peak. The merged block saves as much memory as the separate blocks would."""

    def blocks(self, first: int, end: int) -> list[tuple[int, int]]:
        blocks = super().blocks(first, end)
        return [(first, blocks[-2][0]), *blocks[-2:]] if len(blocks) > 3 else blocks

    def attend_block(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, start: int, end: int
    ) -> Tensor:
        if end - start <= BLOCK:
            return super().attend_block(query, key, value, spec, start, end)
        if spec.needs_scores:  # such blocks save only their inputs
            return query.clone()
        return sdpa(query, key, value, None, AttentionSpec(spec.scale))


class _FlashOrFewBlocks(FlashAttention, _FewBlocks):
    pass


def _simulate_offload(_hidden: Tensor) -> Any:
    """Drop saved tensors, which has the same effect on the GPU's memory as offloading them."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.shape, tensor.dtype),
        lambda saved: Placeholder(torch.empty(0, device="meta")).new_empty(
            saved[0], dtype=saved[1]
        ),
    )


def _representatives(lm: CausalLM) -> list[int | None]:
    """For each layer, an earlier layer that saves the same memory, or None if the layer must run.

    This is the second layer of a kind, because the first also creates tables that the others share.
    """
    types = getattr(lm.config.get_text_config(), "layer_types", None) or []
    earlier: defaultdict[Hashable, list[int]] = defaultdict(list)  # the layers of each kind
    layers, representatives, has_gradient = lm.layers, [], False
    for index, layer in enumerate(layers):
        has_gradient |= any(parameter.requires_grad for parameter in layer.parameters())
        kind = _signature(layer), has_gradient, tuple(types[index : index + 1])
        can_skip = len(earlier[kind]) >= 2 and layer is not layers[-1]
        representatives.append(earlier[kind][1] if can_skip else None)
        earlier[kind].append(index)
    return representatives


def _signature(layer: nn.Module) -> tuple[Any, ...]:
    """A layer's classes, settings and shapes. Numeric settings are left out: one is its index."""
    settings = [
        (type(module), name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if value is None or isinstance(value, bool | str | AttentionSpec)
    ]
    return *settings, *((p.shape, p.requires_grad) for p in layer.parameters())
