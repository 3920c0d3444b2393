"""Making a model, in this order: build on meta, choose what trains, split, load, recompute.

`build_model` does the first two, which checks the settings without any weights. A strategy that
splits the model comes next, and loads the parts that it splits. `load_model` loads the rest.
"""

from typing import Any

import torch
from torch import Tensor

from lit_sft.console import log
from lit_sft.models import anatomy, layers, lora, quantization, recompute
from lit_sft.models.baichuan2.model import NormHead
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.head import Head
from lit_sft.models.loading import Loader, build_empty, put, why_not_packed
from lit_sft.models.lora import Adapter, Lora
from lit_sft.models.quantization import Quantization
from lit_sft.models.recompute import Recompute
from lit_sft.models.shortcuts import WhereRead
from lit_sft.models.source import load_config, split_revision
from lit_sft.models.token_context import TokenContext
from lit_sft.ops.kernels import Gather, KernelChoice, Kernels, alone


def build_model(
    name_or_path: str,
    settings: Lora,
    start: Adapter | None = None,
    dtype: torch.dtype = torch.float32,
    quantize: Quantization | None = None,
    kernel_choice: KernelChoice = "auto",
) -> CausalLM:
    """The model on the meta device. An adapter to `start` from decides the LoRA layers' shape."""
    config = load_config(name_or_path)
    packed = not why_not_packed(config)
    kernels = Kernels(kernel_choice)
    context = TokenContext()

    model = build_empty(config, dtype, packed)
    if packed and config.model_type in layers.FAMILY:
        layers.install(model.base_model, kernels, context)
    head = model.get_output_embeddings()
    loader = Loader(name_or_path, model, normalize_head=isinstance(head, NormHead))

    adapter_config = lora.inject(model, settings, start, kernels, context)
    adapter_config["base_model_name_or_path"], revision = split_revision(name_or_path)
    if revision:
        adapter_config["revision"] = revision
    if packed:
        model.set_output_embeddings(Head(head.weight, kernels))

    lm = CausalLM(model, config, loader, kernels, context, adapter_config, quantize)
    if start:
        start.check_fit(lm.trainable_shapes)
    if quantize:
        quantization.check(lm.layers)
    return lm


def choose_kernels(lm: CausalLM, device: torch.device, gather: Gather = alone) -> None:
    """Check the fast ops on this device, and take those that pass."""
    # Our own attention never takes cuDNN's kernel. This keeps transformers' from taking it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    ops, sizes = anatomy.ops_of(lm.model), anatomy.sizes_of(lm.model)
    lm.kernels.choose(ops, sizes, device, lm.dtype, gather)
    for op, fault in lm.kernels.faults.items():
        log.warning(f"Using the plain {op}, which is slower, because {fault}.")
    log.info(f"Kernels: {lm.kernels}")


def initial_values(lm: CausalLM, seed: int) -> dict[str, Tensor]:
    """The trainable parameters of a new run."""
    values = {}
    for name, shape in lm.trainable_shapes.items():
        layer, is_magnitude, _ = name.removeprefix(lora.PREFIX).partition(".lora_magnitude")
        if is_magnitude:
            values[name] = _row_lengths(lm, layer)
        else:
            values[name] = lora.initial_value(name, shape, seed)
    return values


def _row_lengths(lm: CausalLM, layer: str) -> Tensor:
    """DoRA starts from the length of each output's frozen weights."""
    weight = lm.loader.read(f"{layer}.weight").to(lm.dtype)
    if lm.quantization:
        weight = quantization.rounded(weight)
    inputs = 0 if lm.adapter_config["fan_in_fan_out"] else 1
    return weight.float().norm(dim=inputs)


def load_trainable(lm: CausalLM, device: torch.device, values: dict[str, Tensor]) -> None:
    """They are fp32, whatever the frozen weights are."""
    for name, parameter in lm.trainable.items():
        if parameter.is_meta:
            put(parameter, values[name].to(device, copy=True))


def load_model(lm: CausalLM, device: torch.device, values: dict[str, Tensor]) -> None:
    """Load every parameter that is still empty. `values` are those of the trainable ones."""
    load_trainable(lm, device, values)
    stack: Any = lm.layers
    if lm.quantization:
        quantization.load(stack, lm.loader, device)
    lm.loader.finish(lm, device)
    if lm.skips_unread and lm.has_own_layers:
        stack[-1].is_last = True
    elif lm.skips_unread:
        stack[-1].mlp = WhereRead(stack[-1].mlp, lm.context)
    lm.is_loaded = True


def set_recompute(lm: CausalLM, mode: Recompute) -> None:
    recompute.apply(lm.layers, mode, lm.context)
