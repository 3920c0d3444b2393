"""Building a model: create it on the meta device, choose what trains, shard it, and load it.

`build_model` does the first two steps, so it checks the settings without loading any weights. A
strategy that shards the model comes next, after `quantization.install`, and loads the weights that
it shards. `load_model` loads the rest, and `set_recompute` then chooses which activations are kept.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from lit_sft.console import log, warn_once
from lit_sft.errors import require
from lit_sft.lazy import LazyTensors, Tensors, in_fp32
from lit_sft.models import anatomy, quantization
from lit_sft.models.baichuan2.model import NormHead
from lit_sft.models.causal_lm import CausalLM, ModelParts
from lit_sft.models.families import family_of, short_length, why_unpacked
from lit_sft.models.nn import decoder, moe, recompute, rotary
from lit_sft.models.nn.head import Head
from lit_sft.models.nn.recompute import Offload, Recompute
from lit_sft.models.nn.token_context import TokenContext
from lit_sft.models.pretrained import multimodal
from lit_sft.models.pretrained.loader import Loader, build_empty, materialize
from lit_sft.models.pretrained.source import load_config, split_revision
from lit_sft.models.pretrained.vocabulary import NewToken, Vocabulary
from lit_sft.models.quantization import Quantization
from lit_sft.models.trained import (
    FULL,
    LORA,
    QUANTIZES_EXPERTS,
    Finetuning,
    TunedWeights,
    TuningConfig,
)
from lit_sft.models.tuning import injection, lora
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops import delta_rule
from lit_sft.ops.kernels import Gather, KernelChoice, Kernels, gather_alone


class Method(Protocol):
    """What differs between `Lora` and `Full` while a model is built."""

    finetuning: ClassVar[Finetuning]  # what differs afterwards, such as the saved names' prefix

    def make_trainable(self, parts: ModelParts, start: TunedWeights | None) -> TuningConfig:
        """Add or unfreeze the parameters that train, and return the config that describes them."""

    def prepare_for_inference(self, model: nn.Module) -> None:
        """Called after `make_trainable` if the model will not be trained."""

    def saved_name(self, name: str) -> str:
        """The name under which a trainable parameter is saved."""

    def report_missing_loss(self, problem: str) -> None:
        """Raise or warn: the model's config asks for a loss term that lit_sft does not have."""

    def describe(self, lm: CausalLM) -> str:
        """A line for the log that says what trains."""


@dataclass(frozen=True)
class ModelSpec:
    """The settings that decide which model is built."""

    source: str  # a folder, or a hub name with its revision
    method: Method
    new_tokens: Sequence[NewToken] = ()
    quantization: Quantization | None = None
    kernels: KernelChoice = "auto"
    quantizes_experts: bool = True  # unless the adapter that the model starts from says otherwise


def build_model(
    spec: ModelSpec,
    start: TunedWeights | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    trains: bool = True,
    preview: bool = False,
) -> CausalLM:
    """Build the model on the meta device.

    Args:
        start: Tuned weights to start from. Their config decides which parameters train.
        trains: If false, a full run's weights are loaded frozen, and so need not be in fp32.
        preview: Do not open the weight files. The result can be inspected, but not loaded.
    """
    config, method = load_config(spec.source), spec.method
    vocabulary = Vocabulary.of(spec.source, spec.new_tokens, start)
    config.get_text_config().vocab_size = vocabulary.size
    if trains:
        _check_z_loss(config, method)
    parts = _build_frozen(spec, config, vocabulary, dtype)
    model, loader = parts.model, parts.loader
    if not preview and loader.has_own_head():
        warn_once(
            f"The config.json of {spec.source} ties the head to the embedding, but its weights "
            "hold another head. The head from the weights is used, as in transformers."
        )
        loader.untie_head(model)

    tuning = method.make_trainable(parts, start) | vocabulary.config()
    tuning["base_model_name_or_path"], revision = split_revision(spec.source)
    if revision:
        tuning["revision"] = revision
    if family := family_of(config):
        head, transform = model.get_output_embeddings(), family.logit_transform(config)
        normalizes = isinstance(head, NormHead)
        model.set_output_embeddings(Head(head.weight, parts.kernels, dtype, normalizes, transform))
    injection.add_token_rows(model, tuning)

    if start:
        start.check_fit({name: p.shape for name, p in _trainable(model, method).items()})
        loader.prefer(start.tensors, prefix=method.finetuning.prefix)
    if not trains:
        method.prepare_for_inference(model)
    _keep_masters_in_fp32(model, dtype)
    trainable = _trainable(model, method)
    # This comes last, because the plain language model names its weights differently.
    parts = replace(parts, model=multimodal.language_model(model))
    lm = CausalLM(parts, config, tuning, trainable)
    with_experts = quantizes_experts(spec, start)
    lm.four_bit = quantization.choose(lm, spec.quantization, with_experts, preview)
    if spec.quantization:
        quantization.check(lm, with_experts)
    if trains and lm.trains_routers and not lm.moe_blocks:
        warn_once(
            "This model's routers train without a load-balancing loss. lit_sft has that loss "
            "only for the families that it packs."
        )
    return lm


def quantizes_experts(spec: ModelSpec, start: TunedWeights | None) -> bool:
    """Whether QLoRA quantises an MoE's experts. An adapter keeps the base it was trained on."""
    return bool(start.config.get(QUANTIZES_EXPERTS)) if start else spec.quantizes_experts


def build_tuned(
    source: str,
    trained: TunedWeights,
    dtype: torch.dtype = torch.float32,
    quantize: Quantization | None = None,
    kernels: KernelChoice = "auto",
) -> CausalLM:
    """Build a model for inference with a run's tuned weights."""
    methods: dict[Finetuning, Method] = {LORA: Lora(dropout=0), FULL: Full()}
    spec = ModelSpec(source, methods[trained.finetuning], quantization=quantize, kernels=kernels)
    return build_model(spec, trained, dtype, trains=False)


def _build_frozen(
    spec: ModelSpec, config: Any, vocabulary: Vocabulary, dtype: torch.dtype
) -> ModelParts:
    """transformers' model without its encoders, and with lit_sft's layers where they apply."""
    family, packed = family_of(config), not why_unpacked(config)
    kernels, context = Kernels(spec.kernels), TokenContext()
    model = build_empty(config, dtype, packed)
    encoders = multimodal.drop_encoders(model)
    moe.install(model, kernels)
    _check_second_embedding(model.config.get_text_config(), vocabulary)
    if packed:
        rotary.install(multimodal.decoder_of(model), short_length(config), context)
    if packed and family and family.own_layers:
        decoder.install(multimodal.decoder_of(model), family, kernels, context)
    return ModelParts(model, Loader(spec.source, model, vocabulary), kernels, context, encoders)


def _check_z_loss(config: Any, method: Method) -> None:
    if weight := getattr(config, "z_loss_weight", 0):
        method.report_missing_loss(
            f"The model's config.json sets z_loss_weight to {weight}, but lit_sft has no z-loss."
        )


def _check_second_embedding(config: Any, vocabulary: Vocabulary) -> None:
    """Gemma 4 also looks each token up in a second embedding, which feeds its layers."""
    if getattr(config, "hidden_size_per_layer_input", None):
        require(
            max(vocabulary.ids, default=0) < config.vocab_size_per_layer_input,
            "This model has a second embedding, to which lit_sft cannot add rows for "
            "model.new_tokens. Use the model's reserved tokens instead.",
        )


def _trainable(model: nn.Module, method: Method) -> dict[str, nn.Parameter]:
    """The trainable parameters, by their saved names."""
    return {method.saved_name(name): p for name, p in model.named_parameters() if p.requires_grad}


def _keep_masters_in_fp32(model: nn.Module, dtype: torch.dtype) -> None:
    if dtype == torch.float32:
        return
    for parameter in model.parameters():
        if parameter.requires_grad:
            materialize(parameter, torch.empty_like(parameter, dtype=torch.float32))
    # Autocast casts a linear layer's weight at each use, but not the output of an embedding.
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad:
            module.register_forward_hook(lambda _module, _ids, output: output.to(dtype))


def choose_kernels(lm: CausalLM, device: torch.device, gather: Gather = gather_alone) -> None:
    """Check the fast version of each op on this device, and use the versions that pass."""
    # lit_sft's attention never uses cuDNN's kernel. This keeps transformers' from using it too.
    torch.backends.cuda.enable_cudnn_sdp(False)
    lm.kernels.choose(anatomy.ops_of(lm), anatomy.sizes_of(lm.model), device, lm.dtype, gather)
    by_reason = defaultdict(list)
    for op, failure in lm.kernels.failures.items():
        by_reason[lm.kernels.versions[op], failure].append(op)
    for (version, failure), affected in by_reason.items():
        message = f"Using the {version} {', '.join(affected)}, which is slower, because {failure}."
        log.warning(message, extra={"kernel_fallback": True})  # `doctor` reads this field
    log.info(f"Kernels: {lm.kernels}")
    could_use_kernel = lm.is_recurrent and delta_rule.suits_kernel(device, lm.dtype)
    if could_use_kernel and not delta_rule.is_kernel_installed():
        log.info("For faster recurrent layers, run pip install flash-linear-attention.")


def initial_values(lm: CausalLM, seed: int) -> Tensors:
    """The values that the trainable parameters have at the start of a new run."""

    def value(name: str) -> Tensor:
        if name in lm.added:
            return lora.initial_value(lm, name, seed)
        return lm.loader.read(name.removeprefix(lm.finetuning.prefix)).float()

    return LazyTensors(in_fp32(lm.trainable_shapes), value)


def load_added(lm: CausalLM, device: torch.device, values: Tensors) -> None:
    """Load the parameters in `lm.added`. They are in fp32, whatever the frozen weights are in."""
    for name, parameter in lm.added.items():
        if parameter.is_meta:
            materialize(parameter, values[name].to(device, copy=True))


def load_model(lm: CausalLM, device: torch.device, values: Tensors) -> None:
    """Load every parameter that is still empty. `values` holds the trainable parameters."""
    load_added(lm, device, values)
    quantization.install(lm)  # a strategy that shards the model has called this already
    lm.loader.finish(lm, device)
    skip_unread_tokens(lm)


def skip_unread_tokens(lm: CausalLM) -> None:
    """Make the last layer skip the tokens that the head does not read, if the model allows it."""
    last: Any = lm.layers[-1]
    if lm.skips_unread and lm.has_own_layers:
        last.is_last = True
    elif lm.skips_unread:
        setattr(last, lm.mlp_name, decoder.LastMLP(getattr(last, lm.mlp_name), lm.context))


def set_recompute(
    lm: CausalLM, mode: Recompute, tiles: int = 1, offload: Offload = recompute.to_host
) -> None:
    """Choose which activations are recomputed, and into how many `tiles` an MLP splits a pack."""
    tiles = tiles if lm.can_tile_mlp else 1
    # A prefill's tiles depend on its length, so ranks would make different numbers of calls.
    tiles_prefill = lm.can_tile_mlp and not lm.calls_are_collective
    recompute.apply(lm.layers, lm.mlp_name, mode, lm.context, offload, tiles, tiles_prefill)
