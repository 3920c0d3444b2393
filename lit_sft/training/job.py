"""A job is one `fit`, `validate`, `test` or `predict`. This is its immutable description."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from lit_sft.data.batches.examples import Examples
from lit_sft.data.batches.groups import Sampling
from lit_sft.data.records.columns import WrongColumns
from lit_sft.data.sources import GENERAL
from lit_sft.errors import require
from lit_sft.memory.estimate import ModelShape
from lit_sft.metrics.rewards import Reward
from lit_sft.models.build import ModelSpec
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.generation import Generation
from lit_sft.models.pretrained.fingerprint import Base
from lit_sft.models.pretrained.source import load_config
from lit_sft.models.pretrained.vocabulary import new_tokens_of
from lit_sft.models.trained import FULL, LORA, Provenance, TunedWeights
from lit_sft.models.tuning.full import Full
from lit_sft.objectives import Objective
from lit_sft.objectives.config import arguments_of
from lit_sft.parallel.base import PRECISION_NAMES, TrainingSettings
from lit_sft.parsing import plain
from lit_sft.storage.checkpoint import BASE, OBJECTIVE, Checkpoint
from lit_sft.training import auto
from lit_sft.training.auto import Auto, Choice, Choices
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.job_data import SPLITS, JobData
from lit_sft.training.settings import ModelSettings
from lit_sft.training.teacher import TeacherSource

NO_LIMIT = -1  # on the epochs or the steps, as Lightning writes it


@dataclass(frozen=True)
class TrainerSettings:
    """What a Trainer contributes to a job."""

    stage: str = "fit"
    dtype: torch.dtype = torch.float32
    max_grad_norm: float = 0.0
    max_epochs: int | Auto = "auto"
    max_steps: int = NO_LIMIT
    limit_train_batches: int | float | None = None
    checkpoint: Checkpoint | None = None  # the one that `ckpt_path` names
    choices: Choices = field(default_factory=Choices)  # remembers whether max_epochs was auto


@dataclass(frozen=True)
class Job:
    """All that decides a job's result. Making one needs no weights and no other process."""

    stage: str
    spec: ModelSpec
    base: Base
    dtype: torch.dtype
    settings: ModelSettings  # with values in place of each auto that this stage needs
    data: JobData
    training: TrainingSettings | None  # None unless the stage is `fit`
    max_epochs: int | Auto
    total_steps: float  # infinite if only time or a callback ends the run
    checkpoint: Checkpoint | None = field(compare=False)  # the one that a `fit` resumes

    @property
    def trains(self) -> bool:
        return self.training is not None

    @property
    def objective(self) -> Objective:
        return self.settings.objective

    @cached_property
    def teacher(self) -> TeacherSource | None:
        """Only `fit` uses the teacher, so a run can be tested after its teacher is gone."""
        if not (self.trains and self.objective.teacher):
            return None
        return TeacherSource.of(self.objective, self.spec.kernels)

    @property
    def rewards(self) -> Reward | None:
        """`predict` computes no reward, so that it works where the reward's code is missing."""
        return None if self.stage == "predict" else self.objective.rewards

    @property
    def sampling(self) -> Sampling:
        objective, context = self.objective, self.data.context
        if self.teacher:
            context = min(context, self.teacher.context)
        tokens = self.settings.generation.token_limit
        return Sampling(objective.on_policy, objective.samples, tokens, context)

    @property
    def changes_weights(self) -> bool:
        """Whether the job trains, or puts the reference's or the base model's weights in place of
        the tuned ones for a while."""
        has_reference = self.objective.uses_reference and self.stage != "predict"
        return self.trains or has_reference or GENERAL in self.data.splits

    def shape_of(self, lm: CausalLM) -> ModelShape:
        """The sizes that this job's memory depends on. `lm` must not have been split yet."""
        return ModelShape.of(lm) if self.trains else ModelShape.of(lm).without_training()

    def examples(self, split: str) -> Examples:
        """A split of preference data. Only a training step reads mismatched sequences."""
        return self.data.examples(split, self.objective.uses_mismatched and split == "train")

    @property
    def evaluated_split(self) -> str:
        return "val" if self.trains else SPLITS[self.stage]

    def with_generation(self, generation: Generation) -> "Job":
        """A program may change `SFTModule.generation` while a job runs."""
        return replace(self, settings=replace(self.settings, generation=generation))

    def provenance(self, step: int) -> Provenance:
        """Where the weights come from, once they have been trained for that many steps."""
        train_tokens = self.data.splits["train"].notes.digest
        objective = type(self.objective).__name__
        return Provenance(self.base.fingerprint, step, train_tokens, self.data.thinks, objective)

    # What a checkpoint stores of its job, by config key

    def chosen(self) -> dict[str, Any]:
        """The settings that can be auto. A resumed run takes these values in place of the rules."""
        settings, data = self.settings, self.data
        return {
            "model.learning_rate": settings.learning_rate,
            "model.warmup_steps": settings.warmup_steps,
            "model.lora.dropout": settings.lora.dropout,
            "model.load_balancing": settings.load_balancing,
            "model.generation.max_new_tokens": settings.generation.max_new_tokens,
            "data.max_length": data.max_length,
            "data.max_prompt_length": data.max_prompt_length,
            "data.global_batch_size": data.global_batch_size or data.settings.global_batch_size,
            "data.rules_version": data.settings.rules_version,
            "trainer.max_epochs": self.max_epochs,
        }

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share with its checkpoint."""
        identity: dict[str, Any] = {
            BASE: self.base.fingerprint,
            OBJECTIVE: type(self.objective).__name__,
            "model.quantization": self.spec.quantization,
            "model.optimizer": self.settings.optimizer,
        }
        if isinstance(self.spec.method, Full):
            identity["model.freeze"] = list(self.spec.method.freeze)
        return identity | self.data.identity()

    def schedule(self) -> dict[str, Any]:
        names = ("lr_schedule", "learning_rate", "warmup_steps")
        values = {name: getattr(self.settings, name) for name in names}
        return values | {"total_steps": self.total_steps}

    def changeable_settings(self) -> dict[str, Any]:
        """The other settings that decide the result. A resume may change them, with a warning."""
        assert self.training is not None
        arguments = arguments_of(self.objective)
        if self.teacher:  # it may have moved, or have been trained further in the same place
            arguments["teacher"] = f"the weights {self.teacher.fingerprint}"
        settings = {f"{OBJECTIVE}.{name}": plain(value) for name, value in arguments.items()}
        if self.objective.on_policy:
            settings["model.generation.max_new_tokens"] = self.sampling.max_tokens
        return settings | {
            "model.lora.dropout": self.settings.lora.dropout,
            "model.load_balancing": self.settings.load_balancing,
            "model.weight_decay": self.settings.weight_decay,
            "trainer.gradient_clip_val": self.training.max_grad_norm,
            "trainer.precision": PRECISION_NAMES[self.dtype],
        }


def resolve_job(
    base: Base,
    settings: ModelSettings,
    choices: Choices,
    weights: TunedWeights | None,
    datamodule: SFTDataModule,
    trainer: TrainerSettings,
) -> Job:
    """Read the data, and give each `auto` that changes the result its value.

    Args:
        base: The base model.
        settings: The module's settings.
        choices: The values that were chosen for auto in the module's earlier jobs.
        weights: The trainable parameters' values, which may bring their own tokens and rank.
        datamodule: Reads the splits.
        trainer: The Trainer's settings.
    """
    stage, trains = trainer.stage, trainer.stage == "fit"
    stored = trainer.checkpoint.auto_settings if trainer.checkpoint else {}
    new_tokens = new_tokens_of(weights.config) if weights else settings.spec(base.source).new_tokens
    model_thinks = weights.thinks if weights and not weights.is_initial else None
    objective, kind = settings.objective, settings.objective.learns_from
    try:
        data = datamodule.read_splits(stage, tuple(new_tokens), model_thinks, stored, kind)
    except WrongColumns as error:
        if trains and objective.teacher and kind == "answers":
            hint = f"Records without answers need --{OBJECTIVE}.on_policy 1."
            error.args = (f"{hint}\n{error}",)
        raise

    choices.begin_job(stored, trains)
    epochs, steps, training = trainer.max_epochs, 0.0, None
    if trains:
        trainer.choices.begin_job(stored, trains)
        epochs, steps = _choose_length(trainer, data, objective)
        rate = choices.resolve(
            "model.learning_rate",
            settings.learning_rate,
            lambda: auto.rate_for_objective(_rate_for_sft(settings, base, weights), objective),
        )
        warmup = choices.resolve(
            "model.warmup_steps", settings.warmup_steps, partial(auto.warmup_steps, steps)
        )
        lora = settings.lora
        if settings.finetuning == LORA.name:
            dropout = choices.resolve("model.lora.dropout", lora.dropout, partial(Choice, 0.0))
            lora = replace(lora, dropout=dropout)
        rule = partial(auto.load_balancing, load_config(base.source).get_text_config())
        balancing = choices.resolve("model.load_balancing", settings.load_balancing, rule)
        settings = replace(
            settings, learning_rate=rate, warmup_steps=warmup, lora=lora, load_balancing=balancing
        )
        training = TrainingSettings(
            global_batch_size=data.global_batch_size,
            micro_batch_size=data.settings.micro_batch_size,
            optimizer=settings.optimizer,
            learning_rate=rate,
            weight_decay=settings.weight_decay,
            lr_schedule=settings.lr_schedule,
            warmup_steps=warmup,
            max_grad_norm=trainer.max_grad_norm,
        )
    settings = _choose_for_generation(settings, choices, data, stage)
    choices.log_new()
    spec, resumed = settings.spec(base.source), trainer.checkpoint if trains else None
    return Job(stage, spec, base, trainer.dtype, settings, data, training, epochs, steps, resumed)


def _choose_length(
    trainer: TrainerSettings, data: JobData, objective: Objective
) -> tuple[int, float]:
    """The run's epochs, and its steps in all."""
    per_epoch, limit = data.steps_per_epoch, trainer.limit_train_batches
    given = trainer.max_epochs
    if given == "auto" and trainer.max_steps != NO_LIMIT:
        given = NO_LIMIT
    rule = partial(auto.max_epochs, per_epoch, data.only_text("train"), objective)
    epochs = trainer.choices.resolve("trainer.max_epochs", given, rule)
    trainer.choices.log_new()
    if limit is not None:
        per_epoch = min(limit, per_epoch) if isinstance(limit, int) else int(limit * per_epoch)
    steps = math.inf if epochs == NO_LIMIT else epochs * per_epoch
    return epochs, steps if trainer.max_steps == NO_LIMIT else min(steps, trainer.max_steps)


def _rate_for_sft(settings: ModelSettings, base: Base, weights: TunedWeights | None) -> Choice:
    require(
        settings.optimizer == "adamw",
        "model.learning_rate is auto, whose rule is for AdamW. At that rate, SGD would learn next "
        "to nothing. Give a rate, such as --model.learning_rate 0.05.",
    )
    width = load_config(base.source).get_text_config().hidden_size
    if settings.finetuning == FULL.name:
        return auto.full_learning_rate(width)
    rank, alpha, is_rslora = settings.lora.rank, settings.lora.alpha, settings.lora.use_rslora
    if weights:  # an adapter brings its own shape
        config = weights.config
        rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)  # peft's defaults
        is_rslora = config.get("use_rslora", False)
    # rsLoRA is plain LoRA with an alpha that is larger by the square root of the rank.
    return auto.lora_learning_rate(width, alpha * math.sqrt(rank) if is_rslora else alpha)


def _choose_for_generation(
    settings: ModelSettings, choices: Choices, data: JobData, stage: str
) -> ModelSettings:
    def rule() -> Choice:
        splits = data.splits.values() if stage == "fit" else [data.splits[SPLITS[stage]]]
        longest = max(int(split.column("longest_answer").max()) for split in splits)
        # Answers that are not learned say little of how long the model's own will be.
        is_unguided = settings.objective.learns_from == "prompts"
        must_think = data.thinks and (is_unguided or stage != "fit")
        return auto.max_new_tokens(longest, data.context, must_think, is_unguided)

    key, generation = "model.generation.max_new_tokens", settings.generation
    tokens = choices.resolve(key, generation.max_new_tokens, rule)
    return replace(settings, generation=replace(generation, max_new_tokens=tokens))
