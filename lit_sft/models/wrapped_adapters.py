"""Adapters for a wrapper that were not made for its language model alone, under its names.

The first release of lit_sft and other tools have put LoRA on towers too, or have named the layers
as the language model's own class does.
"""

from dataclasses import replace
from typing import Any

import torch

from lit_sft.console import warn_once
from lit_sft.lazy import Tensors
from lit_sft.models import wrappers
from lit_sft.models.loading import build_empty
from lit_sft.models.lora import PREFIX, for_language_model, modules_named
from lit_sft.models.source import load_config
from lit_sft.models.trained import Trained, Tuning


class _Names:
    def __init__(self, config: Any) -> None:
        self.model = build_empty(config, torch.float32, packed=False)
        self._towers = tuple(f"{tower}." for tower in wrappers.drop_towers(self.model))
        self._decoder = wrappers.decoder_name(self.model)

    def of_module(self, name: str) -> str:
        return name if self.in_tower(name) else wrappers.wrapped_name(name, self._decoder)

    def in_tower(self, name: str) -> bool:
        return f"{name.removeprefix(PREFIX)}.".startswith(self._towers)

    def rename(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        kept = (name for name in tensors if not self.in_tower(name))
        return {PREFIX + self.of_module(name.removeprefix(PREFIX)): tensors[name] for name in kept}


def fitted(trained: Trained, base: str) -> Trained:
    """The adapter for `base`'s language model alone. Anything else comes back as it is."""
    if trained.is_full or not wrappers.is_wrapper(config := load_config(base)):
        return trained
    names = _Names(config)
    # LoRA's A has no effect while its B is zero, as it stays where no image has passed.
    dropped = [name for name in trained.tensors if names.in_tower(name) and ".lora_A." not in name]
    if any(trained.tensors[name].any() for name in dropped):
        warn_once(
            f"The adapter {trained.origin} has also trained a tower for images or sound. lit_sft "
            "leaves that part out of all that it runs and writes. To keep it, merge the adapter "
            "with peft, and give that as the model."
        )
    tensors = names.rename(trained.tensors)
    return replace(trained, config=_config(trained.config, tensors, names), tensors=tensors)


def renamed(tensors: Tensors, base: str) -> Tensors:
    """The same for an optimizer's moments."""
    config = load_config(base)
    is_adapter = all(name.startswith(PREFIX) for name in tensors)
    return _Names(config).rename(tensors) if is_adapter and wrappers.is_wrapper(config) else tensors


def _config(config: Tuning, tensors: Tensors, names: _Names) -> Tuning:
    config = dict(config)
    for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(config.get(key), dict):
            config[key] = {names.of_module(name): value for name, value in config[key].items()}
    if isinstance(config.get("target_modules"), str):  # a pattern, which cannot be renamed
        layers = (name.removeprefix(PREFIX).partition(".lora_A.") for name in tensors)
        config["target_modules"] = sorted(layer for layer, found, _ in layers if found)
    for key in ("target_modules", "modules_to_save"):
        if config.get(key):
            given = map(names.of_module, config[key])
            config[key] = [name for name in given if modules_named(names.model, [name])]
    return for_language_model(config, names.model)
