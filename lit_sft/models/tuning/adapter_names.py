"""Converting an adapter to the model's current layer names, and to its language model alone.

transformers has renamed the layers of several families, including most multimodal ones. Other
tools, and lit_sft 0.1, may also have put LoRA on a vision encoder, or have named the layers as the
plain language model's class does.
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


class _Renamer:
    def __init__(self, base: str) -> None:
        self.model = build_empty(load_config(base), torch.float32, packed=False)
        self._rules = Rules(self.model)
        self._encoders = tuple(f"{name}." for name in multimodal.drop_encoders(self.model))
        leaves = (name for name, m in self.model.named_modules() if not list(m.children()))
        self._layers = (*(f"{name}." for name in leaves), *self._encoders)

    def current(self, name: str) -> str:
        """The current name of a module or a tensor, given its full name."""
        # Some of the rules would also change a name that is already current.
        if f"{name}.".startswith(self._layers):
            return name
        name = self._rules.renamed(f"{name}.").removesuffix(".")
        if self._rules.decoder is None or self.in_encoder(name):
            return name
        return multimodal.multimodal_name(name, self._rules.decoder)

    def of_target(self, name: str) -> str:
        """The current name for an entry of the config, which may be only the end of a name."""
        return name if modules_named(self.model, [name]) else self.current(name)

    def of_tensor(self, name: str) -> str:
        return PREFIX + self.current(name.removeprefix(PREFIX))

    def in_encoder(self, name: str) -> bool:
        return f"{name.removeprefix(PREFIX)}.".startswith(self._encoders)

    def rename(self, tensors: Tensors) -> dict[str, torch.Tensor]:
        current = {self.of_tensor(name): tensor for name, tensor in tensors.items()}
        return {name: tensor for name, tensor in current.items() if not self.in_encoder(name)}


def convert_adapter(trained: TunedWeights, base: str) -> TunedWeights:
    """Convert an adapter for `base`'s language model. A full run's weights need no conversion."""
    is_multimodal = multimodal.is_multimodal(load_config(base))
    has_current_names = trained.provenance and not is_multimodal  # lit_sft has written it
    if trained.finetuning != LORA or has_current_names:
        return trained
    names = _Renamer(base)
    tensors = names.rename(trained.tensors)
    for module in multimodal.embedding_and_head(names.model):
        require(
            not any(name.startswith(f"{PREFIX}{module}.lora_") for name in tensors),
            f"The adapter {trained.label} has LoRA on {module}. lit_sft runs no LoRA on the "
            f"embedding or the head. {MERGE_WITH_PEFT}",
        )
    if not is_multimodal and tensors.keys() == trained.tensors.keys():
        return trained
    # A has no effect while B is zero, and an encoder's B stays zero in a run without images.
    learned = [
        name
        for name, tensor in trained.tensors.items()
        if names.in_encoder(names.of_tensor(name)) and ".lora_A." not in name and tensor.any()
    ]
    config = _convert_config(trained.config, tensors, names)
    return replace(trained, config=config, tensors=tensors, left_out=(*trained.left_out, *learned))


def convert_moments(tensors: Tensors, base: str) -> Tensors:
    """Rename an optimizer's moments as `convert_adapter` renames the adapter's tensors."""
    is_adapter = all(name.startswith(PREFIX) for name in tensors)
    is_multimodal = multimodal.is_multimodal(load_config(base))
    return _Renamer(base).rename(tensors) if is_adapter and is_multimodal else tensors


def _convert_config(config: TuningConfig, tensors: Tensors, names: _Renamer) -> TuningConfig:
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
