"""The `model.*` settings, checked, and constructor arguments in a form that files can hold."""

import copy
import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self, TypeVar, get_args

from lightning.pytorch.core.mixins import HyperparametersMixin

from lit_sft.console import warn_once
from lit_sft.errors import one_of, require
from lit_sft.models.build import ModelSpec
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.vocabulary import parse_new_tokens
from lit_sft.models.quantization import Quantization
from lit_sft.models.tuning.full import Full
from lit_sft.models.tuning.lora import Lora
from lit_sft.models.tuning.targets import split_names
from lit_sft.objectives import Objective
from lit_sft.objectives.config import make_objective
from lit_sft.ops.kernels import KernelChoice
from lit_sft.parsing import plain
from lit_sft.training import auto
from lit_sft.training.auto import Auto

T = TypeVar("T")

OptimizerName = Literal["adamw", "sgd"]
Schedule = Literal["cosine", "linear", "constant"]
FinetuningName = Literal["lora", "full"]
RecomputeChoice = Literal["auto", "none", "selective", "full", "offload"]


@dataclass(frozen=True)
class ModelSettings:
    """SFTModule describes each field. Making this refuses the values that cannot work."""

    objective: Objective
    adapter: str | None
    lora: Lora
    optimizer: OptimizerName
    learning_rate: float | Auto
    weight_decay: float
    lr_schedule: Schedule
    warmup_steps: float | Auto
    recompute: RecomputeChoice
    quantization: Quantization | None
    generation: Generation
    kernels: KernelChoice
    finetuning: FinetuningName
    freeze_patterns: str | list[str] | None
    new_tokens: list[str] | None
    load_balancing: float | Auto

    def __post_init__(self) -> None:
        one_of(get_args(FinetuningName), "model", finetuning=self.finetuning)
        one_of((None, *get_args(Quantization)), "model", quantization=self.quantization)
        one_of(get_args(KernelChoice), "model", kernels=self.kernels)
        one_of(get_args(OptimizerName), "model", optimizer=self.optimizer)
        one_of(get_args(Schedule), "model", lr_schedule=self.lr_schedule)
        one_of(get_args(RecomputeChoice), "model", recompute=self.recompute)
        auto.check_at_least(0, "model", learning_rate=self.learning_rate)
        auto.check_at_least(0, "model", weight_decay=self.weight_decay)
        auto.check_at_least(0, "model", warmup_steps=self.warmup_steps)
        auto.check_at_least(0, "model", load_balancing=self.load_balancing)
        require(
            self.warmup_steps != math.inf, "model.warmup_steps is infinite. Give a number of steps."
        )
        self.spec("")  # which checks the method's settings and the new tokens

    @classmethod
    def of(cls, module: Any) -> Self:
        """From the attributes of the same names, which a program may change between jobs."""
        values = {field.name: getattr(module, field.name) for field in fields(cls)}
        values["objective"] = make_objective(module.objective)
        return cls(**values)

    def spec(self, source: str) -> ModelSpec:
        """`source` is the base model's folder, or its hub name with the revision."""
        method = self._full() if self.finetuning == "full" else self._lora()
        new_tokens = parse_new_tokens(self.new_tokens)
        return ModelSpec(source, method, new_tokens, self.quantization, self.kernels)

    def _lora(self) -> Lora:
        require(
            not self.freeze_patterns,
            "model.freeze is for a full run, and with LoRA all weights are frozen. Add --config "
            "full, or leave model.freeze out.",
        )
        dropout = self.lora.dropout_rate
        objective = self.objective
        if dropout and (objective.uses_reference or objective.on_policy):
            other = "reference" if objective.uses_reference else "model that wrote the answers"
            warn_once(
                f"model.lora.dropout is off under {type(objective).__name__}, since its noise "
                f"would count as a difference from the {other}."
            )
            dropout = 0.0
        return replace(self.lora, dropout=dropout)

    def _full(self) -> Full:
        require(
            not self.quantization,
            "model.quantization keeps weights in four bits, which a full run cannot train. Leave "
            "out --config qlora, or --config full.",
        )
        require(
            not self.adapter,
            "A full run has no use for model.adapter. Merge the adapter with `lit_sft export`, and "
            "give the result as the model. Or pass --model.finetuning lora.",
        )
        lora = self.lora
        for name in ("modules_to_save", "use_dora", "use_rslora"):
            require(
                not getattr(lora, name),
                f"model.lora.{name} is for LoRA, and model.finetuning is full. Leave one of them "
                "out. model.freeze says what a full run does not train.",
            )
        # A recipe may set the others, and still be combined with `--config full`.
        unused = [f.name for f in fields(lora) if getattr(lora, f.name) not in (f.default, None)]
        if unused:
            names = ", ".join(unused)
            warn_once(f"This is a full run, so model.lora's {names} will have no effect.")
        return Full(tuple(split_names(self.freeze_patterns)))


def as_dataclass(kind: type[T], value: T | dict[str, Any]) -> T:
    """Settings come back from a checkpoint as a dictionary."""
    return kind(**value) if isinstance(value, dict) else value


def keep_hparams_plain(owner: HyperparametersMixin) -> None:
    """Turn what `save_hyperparameters` has saved into values that YAML, loggers and a safe
    `torch.load` all accept."""
    kept = {}
    for name, value in owner.hparams.items():
        try:
            kept[name] = plain(value)
        except TypeError as error:
            warn_once(
                f"{type(owner).__name__}'s {name} holds a {error}, which a checkpoint cannot "
                "store. Give it again to load_from_checkpoint."
            )
    owner.hparams.clear()
    owner.hparams.update(kept)
    # Loggers read this copy. Another `save_hyperparameters` would set it too, but it compares its
    # argument with each of the constructor's, and a DataFrame refuses that.
    owner._hparams_initial = copy.deepcopy(owner.hparams)  # type: ignore[attr-defined]
