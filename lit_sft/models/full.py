"""Full fine-tuning: all of a model's weights train, but those that `model.freeze` names."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lit_sft.errors import require, suggest
from lit_sft.models.trained import Trained, Tuning


@dataclass(frozen=True)
class Full:
    freeze: tuple[str, ...] = ()

    def choose(self, model: Any, start: Trained | None, has_new_tokens: bool) -> Tuning:
        """Make the weights trainable. Values to `start` from bring their own patterns."""
        freeze = list(self.freeze)
        if start:
            then = start.config["freeze"]
            require(
                not freeze or freeze == then,
                f"model.freeze is {freeze}, but {start.origin} has {then}. Change it back, or give "
                "that run's model/ folder as the model of a new run.",
            )
            freeze = then
        _refuse_z_loss(model.config)
        frozen = _frozen(model, freeze)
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


def matches(name: str, pattern: str) -> bool:
    """A pattern covers whole parts of a name, so `layers.1` does not match `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def _frozen(model: nn.Module, patterns: list[str]) -> set[nn.Parameter]:
    """A tied weight has two names, and either freezes it."""
    named = dict(model.named_parameters(remove_duplicate=False))
    parts = sorted({part for name in named for part in name.split(".") if not part.isdigit()})
    example = list(named)[len(named) // 2]
    frozen = set()
    for pattern in patterns:
        found = [parameter for name, parameter in named.items() if matches(name, pattern)]
        require(
            found,
            f"model.freeze has {pattern!r}, which matches no weight.{suggest(pattern, parts)} Give "
            f"parts of names such as {example}, with * or [0-3] as in a shell.",
        )
        frozen.update(found)
    return frozen


def _refuse_z_loss(config: Any) -> None:
    weight = getattr(config, "z_loss_weight", 0)
    require(
        not weight,
        f"The model's config.json sets z_loss_weight to {weight}. That loss covers the logits of "
        "prompts too, which lit_sft does not compute. Set it to 0 in a copy of the model's folder.",
    )
