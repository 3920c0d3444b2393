"""Full fine-tuning: all of a model's weights train, except those that `model.freeze` names."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar

from torch import nn

from lit_sft.errors import UserError, require, suggest
from lit_sft.models.causal_lm import CausalLM, ModelParts
from lit_sft.models.nn.decoder import layers_of
from lit_sft.models.trained import FULL, Finetuning, TunedWeights, TuningConfig


@dataclass(frozen=True)
class Full:
    """A `build.Method`."""

    finetuning: ClassVar[Finetuning] = FULL

    freeze: tuple[str, ...] = ()

    def make_trainable(self, parts: ModelParts, start: TunedWeights | None) -> TuningConfig:
        model, freeze = parts.model, list(self.freeze)
        if start:
            stored = start.config["freeze"]
            require(
                not freeze or freeze == stored,
                f"model.freeze is {freeze}, but {start.label} has {stored}. Change it back, or "
                "give that run's model/ folder as the model of a new run.",
            )
            freeze = stored
        # Vision and audio encoders never train, so a pattern that names one is ignored.
        encoders = {name.rpartition(".")[2] for name in parts.dropped_encoders}
        frozen = _frozen_by([p for p in freeze if encoders.isdisjoint(p.split("."))], model)
        for parameter in model.parameters():
            parameter.requires_grad_(parameter not in frozen)
        require(
            any(parameter.requires_grad for parameter in model.parameters()),
            f"model.freeze is {freeze}, which leaves nothing to train. Remove a pattern.",
        )
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        require(
            not parts.loader.vocabulary.tokens
            or frozen.isdisjoint([embedding.weight, head.weight]),
            "model.freeze covers the embedding or the head, so the rows of model.new_tokens could "
            "not train. Remove that pattern.",
        )
        return {"finetuning": FULL.name, "freeze": freeze}

    def prepare_for_inference(self, model: nn.Module) -> None:
        model.requires_grad_(False)  # trainable weights would be kept in fp32

    def saved_name(self, name: str) -> str:
        return name

    def report_missing_loss(self, problem: str) -> None:
        raise UserError(f"{problem} Set it to 0, in a copy of the model's folder.")

    def describe(self, lm: CausalLM) -> str:
        freeze = ", ".join(lm.tuning["freeze"])
        return f"Full fine-tuning, with {freeze or 'nothing'} frozen."


def _frozen_by(patterns: list[str], model: nn.Module) -> set[nn.Parameter]:
    """A pattern that starts with ! unfreezes weights that earlier patterns have frozen."""
    names = _all_names(model)
    frozen: set[nn.Parameter] = set()
    for pattern in patterns:
        # The dots keep layers.1 from matching layers.10.
        dotted = f"*.{pattern.removeprefix('!').strip('.')}.*"
        found = {p for name, p in names.items() if fnmatchcase(f".{name}.", dotted)}
        if not found:
            parts = {part for name in names for part in name.split(".")}
            raise UserError(
                f"model.freeze has {pattern!r}, which matches no weight.{suggest(pattern, parts)} "
                f"Give parts of names such as {next(iter(names))} or layers.0.mlp, with * or [0-3] "
                "as in a shell."
            )
        frozen = frozen - found if pattern.startswith("!") else frozen | found
    return frozen


def _all_names(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each weight under every name that a pattern may use. A tied weight has two. In any family,
    a layer is also called layers.N, or layers.-N when counted from the end."""
    names = dict(model.named_parameters(remove_duplicate=False))
    layers = layers_of(model)
    for index, layer in enumerate(layers):
        for number in (index, index - len(layers)):
            names.update(layer.named_parameters(f"layers.{number}"))
    return names
