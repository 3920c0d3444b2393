"""Making a model, in this order: build on meta, choose what trains, split, load, recompute.

`build_model` does the first two, which checks the settings without any weights. A strategy that
splits the model comes next, and loads the parts that it splits. `load_model` loads the rest.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lit_sft.console import log, warn_once
from lit_sft.errors import require
from lit_sft.lazy import LazyTensors, Tensors, in_fp32
from lit_sft.models import anatomy
from lit_sft.models.baichuan2.model import NormHead
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.families import family_of, why_unpacked
from lit_sft.models.nn import decoder, moe, quantization, recompute
from lit_sft.models.nn.decoder import WhereRead
from lit_sft.models.nn.head import ROWS, Head
from lit_sft.models.nn.lora import AdapterCopies
from lit_sft.models.nn.quantization import Quantization
from lit_sft.models.nn.recompute import Recompute, Tiling
from lit_sft.models.nn.token_context import TokenContext
from lit_sft.models.pretrained import multimodal
from lit_sft.models.pretrained.loader import Loader, build_empty, put
from lit_sft.models.pretrained.source import load_config, split_revision
from lit_sft.models.pretrained.vocabulary import NewToken, Vocabulary
from lit_sft.models.trained import TunedWeights
from lit_sft.models.tuning import injection, lora
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.injection import inject
from lit_sft.models.tuning.lora import Lora
from lit_sft.ops.kernels import Gather, KernelChoice, Kernels, alone

FALLBACK = "which is slower, because"  # the words by which `doctor` knows that warning


def build_model(
    name_or_path: str,
    method: Lora | Full,
    start: TunedWeights | None = None,
    dtype: torch.dtype = torch.float32,
    quantize: Quantization | None = None,
    kernel_choice: KernelChoice = "auto",
    new_tokens: Sequence[NewToken] = (),
    trains: bool = True,
    preview: bool = False,
) -> CausalLM:
    """The model on the meta device. Values to `start` from decide which parameters train.

    Unless it `trains`, a full run's weights are loaded as frozen ones, and so need no fp32. A
    `preview` is made without a look at the weights, so it is not for loading.
    """
    config = load_config(name_or_path)
    vocabulary = Vocabulary.of(name_or_path, new_tokens, start)
    config.get_text_config().vocab_size = vocabulary.size
    is_full = isinstance(method, Full)
    if trains:
        _check_other_losses(config, is_full)
    family = family_of(config)
    packed = not why_unpacked(config)
    kernels = Kernels(kernel_choice)
    context, copies = TokenContext(), AdapterCopies()

    model = build_empty(config, dtype, packed)
    towers = multimodal.drop_towers(model)
    moe.install(model, kernels)
    _check_other_embeddings(model, vocabulary)
    if packed and family and family.own_layers:
        decoder.install(multimodal.decoder_of(model), family, kernels, context)
    loader = Loader(name_or_path, model, vocabulary)
    if not preview and loader.has_own_head():
        warn_once(
            f"The config.json of {name_or_path} ties the head to the embedding, but its weights "
            "hold another head. That one is used, as transformers does."
        )
        loader.untie_head(model)

    if isinstance(method, Full):
        tuning = method.choose(model, start, has_new_tokens=bool(vocabulary.tokens), towers=towers)
    else:
        tuning = inject(model, method, start, kernels, context, copies)
        injection.train_whole(model, tuning, loader)
        if not start:
            tuning |= injection.rows_config(model, vocabulary.ids)
    tuning |= vocabulary.config()
    tuning["base_model_name_or_path"], revision = split_revision(name_or_path)
    if revision:
        tuning["revision"] = revision
    if family:
        head, transform = model.get_output_embeddings(), family.logit_transform(config)
        normalizes = isinstance(head, NormHead)
        model.set_output_embeddings(Head(head.weight, kernels, dtype, normalizes, transform))
    injection.train_rows(model, tuning)

    if start:
        start.check_fit({name: p.shape for name, p in _trainable(model, is_full).items()})
        loader.prefer(start.tensors, prefix="" if is_full else lora.PREFIX)
    if is_full and not trains:
        model.requires_grad_(False)
    _keep_masters_in_fp32(model, dtype)
    trainable = _trainable(model, is_full)
    model = multimodal.language_model(model)  # last, since it names its weights otherwise
    lm = CausalLM(model, config, loader, kernels, context, copies, tuning, trainable, quantize)
    if quantize:
        quantization.check(lm.layers)
        if moe.find(lm):
            warn_once("bitsandbytes cannot quantise experts, so QLoRA saves little on this model.")
    return lm


def build_tuned(
    name_or_path: str,
    trained: TunedWeights,
    dtype: torch.dtype = torch.float32,
    quantize: Quantization | None = None,
    kernel_choice: KernelChoice = "auto",
) -> CausalLM:
    """A model that is only run, with what a run has learned."""
    method = Full() if trained.is_full else Lora(dropout=0)
    return build_model(name_or_path, method, trained, dtype, quantize, kernel_choice, trains=False)


def _check_other_losses(config: Any, is_full: bool) -> None:
    """A model's own code may add to the cross-entropy, over all tokens of a micro-batch."""
    if getattr(config.get_text_config(), "output_router_logits", False):
        warn_once(
            "The model's config.json asks for a loss that balances its experts, which lit_sft "
            "leaves out: it would change with the micro-batches."
        )
    if weight := getattr(config, "z_loss_weight", 0):
        problem = f"The model's config.json sets z_loss_weight to {weight}, which lit_sft lacks."
        require(not is_full, f"{problem} Set it to 0, in a copy of the model's folder.")
        warn_once(f"{problem} The adapter is trained without it.")


def _check_other_embeddings(model: Any, vocabulary: Vocabulary) -> None:
    """Gemma 4 also looks each token up in a second embedding, for its layers."""
    config = model.config.get_text_config()
    if not getattr(config, "hidden_size_per_layer_input", None):
        return
    require(
        max(vocabulary.ids, default=0) < config.vocab_size_per_layer_input,
        "This model has a second embedding, in which lit_sft cannot make rows for "
        "model.new_tokens. Leave them out, and use tokens that the model has spare.",
    )


def _trainable(model: nn.Module, is_full: bool) -> dict[str, nn.Parameter]:
    """Under the names by which they are saved."""
    named = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name if is_full else lora.saved_name(name): p for name, p in named}


def _keep_masters_in_fp32(model: nn.Module, dtype: torch.dtype) -> None:
    """Autocast casts a linear layer's weight for each use, but not what an embedding looks up."""
    if dtype == torch.float32:
        return
    for parameter in model.parameters():
        if parameter.requires_grad:
            put(parameter, torch.empty_like(parameter, dtype=torch.float32))
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.weight.requires_grad:
            module.register_forward_hook(lambda _module, _ids, output: output.to(dtype))


def choose_kernels(lm: CausalLM, device: torch.device, gather: Gather = alone) -> None:
    """Check the fast ops on this device, and take those that pass."""
    # Our own attention never takes cuDNN's kernel. This keeps transformers' from taking it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    ops, sizes = anatomy.ops_of(lm), anatomy.sizes_of(lm.model)
    lm.kernels.choose(ops, sizes, device, lm.dtype, gather)
    by_reason = defaultdict(list)
    for op, failure in lm.kernels.failures.items():
        by_reason[lm.kernels.versions[op], failure].append(op)
    for (version, failure), affected in by_reason.items():
        log.warning(f"Using the {version} {', '.join(affected)}, {FALLBACK} {failure}.")
    log.info(f"Kernels: {lm.kernels}")


def initial_values(lm: CausalLM, seed: int) -> Tensors:
    """The trainable parameters of a new run."""

    def value(name: str) -> Tensor:
        own_name = name.removeprefix(lora.PREFIX)
        if name not in lm.added:
            return lm.loader.read(own_name).float()
        if name.endswith(ROWS):
            module = own_name.removesuffix(f".{ROWS}")
            ids = lm.tuning["trainable_token_indices"][module]
            return lm.loader.read(f"{module}.weight")[ids].float()
        layer, is_magnitude, _ = own_name.partition(".lora_magnitude")
        if is_magnitude:
            return _row_lengths(lm, layer)
        return lora.initial_value(name, lm.trainable_shapes[name], seed)

    return LazyTensors(in_fp32(lm.trainable_shapes), value)


def _row_lengths(lm: CausalLM, layer: str) -> Tensor:
    """DoRA starts from the length of each output's frozen weights."""
    weight = lm.loader.read(f"{layer}.weight").to(lm.dtype)
    if lm.quantization:
        weight = quantization.rounded(weight)
    inputs = 0 if lm.tuning["fan_in_fan_out"] else 1
    return weight.float().norm(dim=inputs)


def load_added(lm: CausalLM, device: torch.device, values: Tensors) -> None:
    """They are fp32, whatever the frozen weights are."""
    for name, parameter in lm.added.items():
        if parameter.is_meta:
            put(parameter, values[name].to(device, copy=True))


def load_model(lm: CausalLM, device: torch.device, values: Tensors) -> None:
    """Load every parameter that is still empty. `values` are those of the trainable ones."""
    load_added(lm, device, values)
    if lm.quantization:
        quantization.load(lm.layers, lm.loader.value, device)
    lm.loader.finish(lm, device)
    skip_unread_tokens(lm)
    lm.is_loaded = True


def skip_unread_tokens(lm: CausalLM) -> None:
    """Make the last layer leave out what the head does not read, if the model allows that."""
    last: Any = lm.layers[-1]
    if lm.skips_unread and lm.has_own_layers:
        last.is_last = True
    elif lm.skips_unread:
        last.mlp = WhereRead(last.mlp, lm.context)


def set_recompute(lm: CausalLM, mode: Recompute, tiles: int = 1) -> None:
    recompute.apply(lm.layers, mode, lm.context, Tiling(tiles, lm.tiles_prefill))
