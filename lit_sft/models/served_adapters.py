"""Adapters in a model that will never train: one merged into the base, or several beside it."""

from collections.abc import Sequence

import torch

from lit_sft.errors import require
from lit_sft.models import build
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.lora import LoraLinear
from lit_sft.models.nn.multi_lora import MultiLoraLinear, Update
from lit_sft.models.trained import TunedWeights

# The settings of an adapter that change more than linear layers, and what a message calls them
_BEYOND_LORA = {
    "use_dora": "DoRA",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "new tokens",
    "new_tokens": "new tokens",
    "target_parameters": "LoRA on experts",
}


@torch.no_grad()
def merge_if_lossless(lm: CausalLM) -> None:
    """Merge LoRA into the base weights if they are in fp32.

    A weight in half precision or in four bits would round most of a small update away.
    """
    if lm.dtype != torch.float32 or lm.four_bit:
        return
    for name, layer in _lora_layers(lm).items():
        base = layer.get_base_layer()
        # Not in place, since a weight may be mapped from its file, or be tied to another.
        base.weight.data = base.weight + layer.get_delta_weight("default")
        lm.model.set_submodule(name, base)


def read_updates(source: str, adapter: TunedWeights, name: str) -> dict[str, Update]:
    """What an adapter adds to each linear layer of the base model `source`, by the layer's name."""
    for key, what in _BEYOND_LORA.items():
        require(
            not adapter.config.get(key),
            f"The adapter {name} has {what}, so it cannot share a base with other adapters. Serve "
            "it alone, as --adapter PATH.",
        )
    lm = build.build_tuned(source, adapter)  # on the meta device, which also checks that it fits
    build.load_added(lm, torch.device("cpu"), adapter.tensors)
    layers = _lora_layers(lm)
    require(
        2 * len(layers) == len(lm.trainable),
        f"The adapter {name} changes more than linear layers. Serve it alone, as --adapter PATH.",
    )
    return {
        path: (
            layer.matrix(layer.lora_A).detach(),
            layer.matrix(layer.lora_B).detach() * layer.scaling["default"],
        )
        for path, layer in layers.items()
    }


def add_adapters(lm: CausalLM, adapters: Sequence[dict[str, Update]], device: torch.device) -> None:
    """Give a base model these adapters, numbered from 1.

    Call this before `load_model`, which wraps the last MLP and so changes its layers' paths.
    """
    for path in {path for adapter in adapters for path in adapter}:
        updates = {n: own[path] for n, own in enumerate(adapters, start=1) if path in own}
        base = lm.model.get_submodule(path)
        lm.model.set_submodule(path, MultiLoraLinear(base, updates, lm.context, device, lm.dtype))
    lm.context.adapter_count = len(adapters)


def _lora_layers(lm: CausalLM) -> dict[str, LoraLinear]:
    return {name: m for name, m in lm.model.named_modules() if isinstance(m, LoraLinear)}
