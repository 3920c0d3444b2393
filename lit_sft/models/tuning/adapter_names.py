"""Bringing an adapter to the names that the model has today, and to its language model alone.

transformers has renamed the layers of several families, most multimodal ones among them. Other
tools and the first release of lit_sft have also put LoRA on vision encoders, or have named the
layers as the language model's own class does.
"""

from dataclasses import replace

import torch

from lit_sft.errors import require
from lit_sft.lazy import Tensors
from lit_sft.models.pretrained import multimodal
from lit_sft.models.pretrained.key_mapping import Rules
from lit_sft.models.pretrained.loader import build_empty
from lit_sft.models.pretrained.source import load_config
from lit_sft.models.trained import LORA, MERGE_WITH_PEFT, TunedWeights, TuningConfig
from lit_sft.models.tuning.lora import PREFIX
from lit_sft.models.tuning.targets import limit_to_language_model, modules_named


class _Names:
    def __init__(self, base: str) -> None:
        self.model = build_empty(load_config(base), torch.float32, packed=False)
        self._rules = Rules(self.model)
        self._towers = tuple(f"{tower}." for tower in multimodal.drop_encoders(self.model))
        leaves = (name for name, m in self.model.named_modules() if not list(m.children()))
        self._layers = (*(f"{name}." for name in leaves), *self._towers)

    def today(self, name: str) -> str:
        """For the full name of a module, or of a tensor in one."""
        # Some of the rules would also change a name that is right already.
        if f"{name}.".startswith(self._layers):
            return name
        name = self._rules.renamed(f"{name}.").removesuffix(".")
        if self._rules.decoder is None or self.in_tower(name):
            return name
        return multimodal.multimodal_name(name, self._rules.decoder)

    def of_target(self, name: str) -> str:
        """For an entry of the config, which may be only the end of a name."""
        return name if modules_named(self.model, [name]) else self.today(name)

    def of_tensor(self, name: str) -> str:
        return PREFIX + self.today(name.removeprefix(PREFIX))

    def in_tower(self, name: str) -> bool:
        return f"{name.removeprefix(PREFIX)}.".startswith(self._towers)

    def rename(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        today = {self.of_tensor(name): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in today.items() if not self.in_tower(name)}


def fitted(trained: TunedWeights, base: str) -> TunedWeights:
    """The adapter for `base`'s language model alone. A full run's weights come back as they are."""
    is_multimodal = multimodal.is_multimodal(load_config(base))
    if trained.finetuning is not LORA or (trained.provenance and not is_multimodal):
        return trained
    names = _Names(base)
    tensors = names.rename(trained.tensors)
    for end in multimodal.embedding_and_head(names.model):
        require(
            not any(name.startswith(f"{PREFIX}{end}.lora_") for name in tensors),
            f"The adapter {trained.label} has LoRA on {end}. lit_sft runs no LoRA on the "
            f"embedding or the head. {MERGE_WITH_PEFT}",
        )
    if not is_multimodal and tensors.keys() == trained.tensors.keys():
        return trained
    # LoRA's A has no effect while its B is zero, as it stays where no image has passed.
    learned = [
        name
        for name, tensor in trained.tensors.items()
        if names.in_tower(names.of_tensor(name)) and ".lora_A." not in name and tensor.any()
    ]
    config = _config(trained.config, tensors, names)
    return replace(trained, config=config, tensors=tensors, left_out=(*trained.left_out, *learned))


def renamed(tensors: Tensors, base: str) -> Tensors:
    """The same for an optimizer's moments."""
    is_adapter = all(name.startswith(PREFIX) for name in tensors)
    is_multimodal = multimodal.is_multimodal(load_config(base))
    return _Names(base).rename(tensors) if is_adapter and is_multimodal else tensors


def _config(config: TuningConfig, tensors: Tensors, names: _Names) -> TuningConfig:
    config = dict(config)
    for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(config.get(key), dict):
            config[key] = {names.of_target(name): value for name, value in config[key].items()}
    if isinstance(config.get("target_modules"), str):  # a pattern, which cannot be renamed
        layers = (name.removeprefix(PREFIX).partition(".lora_A.") for name in tensors)
        config["target_modules"] = sorted(layer for layer, found, _ in layers if found)
    for key in ("target_modules", "modules_to_save"):
        if config.get(key):
            given = map(names.of_target, config[key])
            config[key] = [name for name in given if modules_named(names.model, [name])]
    return limit_to_language_model(config, names.model)
