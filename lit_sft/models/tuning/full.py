"""Full fine-tuning: all of a model's weights train, but those that `model.freeze` names."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, ClassVar

from torch import nn

from lit_sft.errors import UserError, require, suggest
from lit_sft.models.nn.decoder import layers_of
from lit_sft.models.trained import FULL, Finetuning, TunedWeights, Tuning


@dataclass(frozen=True)
class Full:
    finetuning: ClassVar[Finetuning] = FULL

    freeze: tuple[str, ...] = ()

    def choose(
        self, model: Any, start: TunedWeights | None, has_new_tokens: bool, towers: list[str]
    ) -> Tuning:
        """Make the weights trainable. Values to `start` from bring their own patterns."""
        freeze = list(self.freeze)
        if start:
            then = start.config["freeze"]
            require(
                not freeze or freeze == then,
                f"model.freeze is {freeze}, but {start.label} has {then}. Change it back, or give "
                "that run's model/ folder as the model of a new run.",
            )
            freeze = then
        # A wrapper's towers never train, so a pattern for one has nothing left to do.
        tower_names = {tower.rpartition(".")[2] for tower in towers}
        frozen = _frozen(model, [p for p in freeze if tower_names.isdisjoint(p.split("."))])
        for parameter in model.parameters():
            parameter.requires_grad_(parameter not in frozen)
        require(
            any(parameter.requires_grad for parameter in model.parameters()),
            f"model.freeze is {freeze}, which leaves nothing to train. Remove a pattern.",
        )
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        require(
            not has_new_tokens or all(module.weight.requires_grad for module in ends),
            "model.freeze covers the embedding or the head, so the rows of model.new_tokens could "
            "not train. Remove that pattern.",
        )
        return {"finetuning": "full", "freeze": freeze}


def _frozen(model: nn.Module, patterns: list[str]) -> set[nn.Parameter]:
    """A pattern that starts with ! takes back what the ones before it have frozen."""
    names = _names(model)
    frozen: set[nn.Parameter] = set()
    for pattern in patterns:
        # It covers whole parts of a name, so that layers.1 does not match layers.10.
        whole_parts = f"*.{pattern.removeprefix('!').strip('.')}.*"
        found = {p for name, p in names.items() if fnmatchcase(f".{name}.", whole_parts)}
        if not found:
            parts = {part for name in names for part in name.split(".")}
            raise UserError(
                f"model.freeze has {pattern!r}, which matches no weight.{suggest(pattern, parts)} "
                f"Give parts of names such as {next(iter(names))} or layers.0.mlp, with * or [0-3] "
                "as in a shell."
            )
        frozen = frozen - found if pattern.startswith("!") else frozen | found
    return frozen


def _names(model: nn.Module) -> dict[str, nn.Parameter]:
    """Each weight's names. A tied one has two. And in any family, a layer also goes by layers.N,
    and by layers.-1 and so on from the end."""
    names = dict(model.named_parameters(remove_duplicate=False))
    stack = layers_of(model)
    for index, layer in enumerate(stack):
        for number in (index, index - len(stack)):
            names.update(layer.named_parameters(f"layers.{number}"))
    return names
