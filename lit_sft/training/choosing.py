"""Applying the rules of `auto` to a module and to the length of its run, once the data is read."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

from lightning.pytorch import Trainer

from lit_sft.errors import require
from lit_sft.models.pretrained.source import load_config
from lit_sft.models.tuning.lora import Lora
from lit_sft.training import auto
from lit_sft.training.auto import Auto, Choice, Choices
from lit_sft.training.datamodule import SFTDataModule

if TYPE_CHECKING:
    from lit_sft.training.module import SFTModule

_NEW_TOKENS = "model.generation.max_new_tokens"


@dataclass
class RunLength:
    """The Trainer's options that decide how many steps a run takes. -1 is no limit."""

    max_epochs: int | Auto | None
    max_steps: int = -1
    limit_train_batches: int | float | None = None
    choices: Choices = field(default_factory=Choices)

    @classmethod
    def of(cls, trainer: Trainer) -> "RunLength":
        """lit_sft's Trainer keeps one, since Lightning's own options cannot hold auto."""
        length = getattr(trainer, "run_length", None) or cls(-1)
        is_pending = length.max_epochs in (None, "auto") and trainer.max_epochs == -1
        if not is_pending:  # a program may have changed the loop's limit between two fits
            length.max_epochs = trainer.max_epochs
        length.max_steps = trainer.max_steps
        length.limit_train_batches = trainer.limit_train_batches
        return length

    def choose_epochs(self, data: SFTDataModule) -> int:
        if self.max_epochs in (None, "auto") and self.max_steps != -1:
            self.max_epochs = -1
        epochs: int = self.choices.resolve(
            "trainer.max_epochs",
            "auto" if self.max_epochs is None else self.max_epochs,
            lambda: auto.max_epochs(data.steps_per_epoch, data.only_text("train")),
        )
        self.max_epochs = epochs
        self.choices.log_new()
        return epochs

    def steps(self, data: SFTDataModule) -> float:
        limit, per_epoch = self.limit_train_batches, data.steps_per_epoch
        if limit is not None:
            per_epoch = min(limit, per_epoch) if isinstance(limit, int) else int(limit * per_epoch)
        epochs = self.choose_epochs(data)
        by_epochs = math.inf if epochs == -1 else epochs * per_epoch
        return by_epochs if self.max_steps == -1 else min(by_epochs, self.max_steps)


def choose_for_training(module: "SFTModule", data: SFTDataModule, length: RunLength) -> None:
    """The data must have been read for `fit`."""
    steps, resolve = length.steps(data), module.choices.resolve
    rate = resolve("model.learning_rate", module.learning_rate, lambda: _learning_rate(module))
    warmup = resolve("model.warmup_steps", module.warmup_steps, lambda: auto.warmup_steps(steps))
    module.learning_rate, module.warmup_steps = rate, warmup
    module.hparams.update(learning_rate=rate, warmup_steps=warmup)
    if isinstance(module.method, Lora):
        dropout = resolve("model.lora.dropout", module.lora.dropout, lambda: Choice(0.0))
        module.method = module.lora = replace(module.lora, dropout=dropout)
        module.hparams["lora"] = asdict(module.lora)
    choose_for_generation(module, data, list(data.splits.keys() & {"train", "val"}))


def choose_for_generation(module: "SFTModule", data: SFTDataModule, splits: list[str]) -> None:
    """By the answers in these splits. A module keeps what its training data has decided."""

    def rule() -> Choice:
        if "train" not in splits and module.trained_new_tokens:
            return module.trained_new_tokens
        longest = max(int(data.splits[name].column("longest_answer").max()) for name in splits)
        return auto.max_new_tokens(longest, data.context, data.thinks and "train" not in splits)

    tokens = module.choices.resolve(_NEW_TOKENS, module.generation.max_new_tokens, rule)
    if "train" in splits:
        module.trained_new_tokens = module.choices.made.get(_NEW_TOKENS)
    module.generation = replace(module.generation, max_new_tokens=tokens)
    module.hparams["generation"] = asdict(module.generation)
    module.choices.log_new()


def _learning_rate(module: "SFTModule") -> Choice:
    require(
        module.optimizer == "adamw",
        "model.learning_rate is auto, whose rule is for AdamW, and at which SGD would learn next "
        "to nothing. Give a rate, such as --model.learning_rate 0.05.",
    )
    width = load_config(module.source).get_text_config().hidden_size
    if module.is_full:
        return auto.full_learning_rate(width)
    lora = module.lora
    rank, alpha, is_stabilized = lora.rank, lora.alpha, lora.use_rslora
    if module.start:  # an adapter brings its own shape
        config = module.start.config
        rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)  # peft's defaults
        is_stabilized = config.get("use_rslora", False)
    # rsLoRA is plain LoRA with an alpha that is larger by the root of the rank.
    return auto.lora_learning_rate(width, alpha * math.sqrt(rank) if is_stabilized else alpha)
