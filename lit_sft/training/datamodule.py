"""The LightningDataModule."""

import io
import math
import os
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast, get_args

import numpy as np
import torch
from lightning import pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn

from lit_sft.console import log, warn_once
from lit_sft.data.batches import order
from lit_sft.data.batches.loaders import EvalBatches, StepMaker, TrainSteps
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.reader import RecordReader
from lit_sft.data.records.columns import check_columns
from lit_sft.data.records.row_parser import Learn
from lit_sft.data.source_files import SplitSources
from lit_sft.data.sources import Sources
from lit_sft.data.tokenize import overlap
from lit_sft.data.tokenize.cache import Samples
from lit_sft.data.tokenize.encoder import SPLIT_DIALOGUES, THINKING_CHOICES, Encoder, Thinking
from lit_sft.data.tokenize.splits import SplitBuilder, report
from lit_sft.errors import UserError, at_least, first_line, one_of, require
from lit_sft.memory import budget
from lit_sft.memory.estimate import ModelShape
from lit_sft.models.chat_format import load_chat_format, template_of_old_run
from lit_sft.models.pretrained.source import (
    at_revision,
    context_length,
    load_config,
    vocabulary_size,
)
from lit_sft.models.pretrained.vocabulary import NewToken
from lit_sft.storage.checkpoint import SHARES, TRAIN_TOKENS
from lit_sft.storage.run.folder import read_checkpoint
from lit_sft.storage.tensor_file import is_tensor_file
from lit_sft.training import auto, hyperparameters
from lit_sft.training.auto import Auto, Choice

if TYPE_CHECKING:
    from lit_sft.training.module import SFTModule

SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
LATEST_RULES = 2
_ENOUGH_TO_VALIDATE = 10  # records
_EVAL_BATCH = 16  # records that a rank hands to its engine at a time


class SFTDataModule(pl.LightningDataModule):
    """The data. Each split is a source, or a list of them.

    A source is a file, a folder or hf://datasets/OWNER/NAME. Or it is a mapping with such a `path`,
    and any of `weight`, `max_samples`, `columns`, `instruction`, `split` and `subset`.

    Args:
        model: The model's folder or hub name, for its tokenizer and chat template.
        train: The records to learn from.
        val: The records to score during training. By default the validation files of a folder or
            data set in `train`, or else some records of `train`.
        test: The records for `test`. By default the test files of a folder or data set in `train`,
            or data/test.json beside data/train.json.
        predict: The records for `predict`, which need no output.
        val_size: With no `val`, how much of `train` to hold out: a share or a count. 0 is none.
            By default a tenth, and at most 500 records.
        max_length: The most tokens in a training sequence. To fit, inputs are cut, and dialogues
            and raw text are split. auto holds the longest record, up to the model's context.
        max_prompt_length: The most tokens in a prompt to generate from. auto is `max_length` if
            that is a number, and else three quarters of the model's context.
        max_samples: Read only so many records of each split.
        global_batch_size: Records in an optimizer step, over all devices. auto grows with the
            number of records.
        micro_batch_size: Records that a device works on at once. auto goes by tokens instead, as
            many as suit the device and its free memory. Changes speed and memory, not the result.
            A model that cannot be packed trains on one sequence at a time.
        columns: Which of your columns holds each field, as in {"input": "text", "output": "title"}.
        instruction: An instruction to put before every record's text.
        learn: Which answers of a dialogue.
        chat_template: A Jinja file or text, or plain, in place of the model's.
        thinking: auto learns an answer with thinking on if it has reasoning, and generates as most
            answers were learned. true is on for all. false is off, and leaves reasoning out.
        prerendered: Raw text is already in the chat format, so the template's markers in it are
            tokens.
        encoding: The files' encoding. By default it is detected.
        skip_bad_records: Count malformed records and go on, in place of stopping.
        seed: Of the adapter's start, the dropout and the data's order. By default the one that
            `lightning.seed_everything` was given, or 42.
        revision: A hub model's branch, tag or commit.
        rules_version: Of the rules by which records are cut and held out. A run stores it, so that
            it resumes on the same tokens. Releases 0.1 and 0.2 had version 1; auto is the latest.
    """

    # Where these are auto, reading the splits makes them numbers.
    max_length: int
    max_prompt_length: int
    global_batch_size: int
    rules_version: int

    def __init__(
        self,
        model: str,
        *,
        train: Sources = "data/train.json",
        val: Sources | None = None,
        test: Sources | None = None,
        predict: Sources | None = None,
        val_size: float | None = None,
        max_length: int | Auto = "auto",
        max_prompt_length: int | Auto = "auto",
        max_samples: int | None = None,
        global_batch_size: int | Auto = "auto",
        micro_batch_size: int | Auto = "auto",
        columns: dict[str, str] | None = None,
        instruction: str | None = None,
        learn: Learn = "all",
        chat_template: str | None = None,
        thinking: Thinking = "auto",
        prerendered: bool = False,
        encoding: str | None = None,
        skip_bad_records: bool = False,
        seed: int | None = None,
        revision: str | None = None,
        rules_version: int | Auto = "auto",
    ) -> None:
        super().__init__()
        auto.check_at_least(1, "data", max_length=max_length, max_prompt_length=max_prompt_length)
        auto.check_at_least(1, "data", global_batch_size=global_batch_size)
        auto.check_at_least(1, "data", micro_batch_size=micro_batch_size, max_samples=max_samples)
        one_of(("auto", 1, LATEST_RULES), "data", rules_version=rules_version)
        at_least(0, "data", val_size=val_size)
        one_of(get_args(Learn), "data", learn=learn)
        one_of(THINKING_CHOICES, "data", thinking=thinking)
        check_columns(columns or {}, "data.columns")
        if seed is None:
            seed = int(os.environ.get("PL_GLOBAL_SEED", 42))
        require(0 <= seed < 2**32, "seed_everything must be in [0, 2^32). Change it.")
        self.model = at_revision(os.fspath(model), revision)
        self.seed = seed
        self.save_hyperparameters(ignore="revision")  # a logger must not get it from both classes
        self.hparams.update(model=self.model, seed=seed)
        hyperparameters.keep_plain(self)
        sources = {"train": train, "val": val, "test": test, "predict": predict}
        self.sources: dict[str, Sources | None] = hyperparameters.plain(sources)
        self.val_size = val_size
        self.choices = auto.Choices()
        self.max_length = cast(int, max_length)
        self.max_prompt_length = cast(int, max_prompt_length)
        self.global_batch_size = cast(int, global_batch_size)
        self.rules_version = cast(int, rules_version)
        self.max_samples = max_samples
        self.micro_batch_size = micro_batch_size
        self.columns = columns
        self.instruction = instruction
        self.chat_template = os.fspath(chat_template) if chat_template else None
        self.thinking = thinking
        self.prerendered = prerendered
        self.reader = RecordReader(encoding, learn, max_samples, skip_bad_records)
        self.splits: dict[str, Samples] = {}
        self.added_tokens: tuple[NewToken, ...] = ()  # the module's, once a Trainer joins the two
        self.thinks = False  # whether the prompts to generate from switch thinking on
        self._read_for: str | None = None  # the stage that is running, once its splits are read

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Lightning's own reads only torch's files, and a full run's checkpoint is none."""
        is_path = isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file()
        if is_path and is_tensor_file(Path(checkpoint_path)):
            content = read_checkpoint(checkpoint_path)
            keys = (cls.CHECKPOINT_HYPER_PARAMS_KEY, cls.__qualname__, "pytorch-lightning_version")
            checkpoint_path = io.BytesIO()
            torch.save({key: content[key] for key in keys if key in content}, checkpoint_path)
            checkpoint_path.seek(0)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    @cached_property
    def format(self) -> ChatFormat:
        return load_chat_format(self.model, self.chat_template, self.added_tokens)

    def use_tokens(self, added: tuple[NewToken, ...]) -> None:
        """Tokenise as a model with these new tokens does."""
        if added == self.added_tokens:
            return
        self.added_tokens, self._read_for = added, None
        self.splits.clear()
        vars(self).pop("format", None)

    def use_stored(self, settings: dict[str, Any]) -> None:
        """Let a checkpoint's settings take the place of auto."""
        if settings != self.choices.stored:
            self.choices.stored, self._read_for = settings, None

    @cached_property
    def _config(self) -> Any:
        return load_config(self.model)

    @property
    def context(self) -> int:
        """The most tokens that the model takes."""
        return context_length(self._config)

    def _builder(self, max_length: int, piece_length: int | None = None) -> SplitBuilder:
        require(
            max_length <= self.context,
            f"data.max_length is {max_length}, but the model takes {self.context}. Lower it.",
        )
        vocabulary = vocabulary_size(self._config)
        if self.added_tokens:
            vocabulary = max(vocabulary, len(self.format.tokenizer))
        encoder = Encoder(
            self.format,
            max_length,
            self.context,
            vocabulary,
            self.thinking,
            self.max_prompt_length,
            piece_length or max_length,
            self.prerendered,
            uses_rules_v1=self.rules_version == 1,
        )
        return SplitBuilder(encoder, self.reader)

    def prepare_data(self) -> None:
        """On one process of each machine: check and tokenise the records, into the cache."""
        self.read_splits()

    def setup(self, stage: str | None = None) -> None:
        """On every process: map them from the cache."""
        hyperparameters.keep_plain(self)  # a subclass may have saved them again
        self.read_splits(stage)

    def teardown(self, stage: str | None = None) -> None:
        self._read_for = None  # the files may change before the next stage

    def on_exception(self, exception: BaseException) -> None:
        self._read_for = None

    def read_splits(self, stage: str | None = None) -> None:
        """Fill `splits` with what a stage needs. By default that is the Trainer's stage."""
        stage = stage or (self.trainer and self.trainer.state.fn) or "fit"
        stage = TrainerFn(stage).value
        if self.trainer:
            self.use_tokens(self._module.added_tokens)
        if stage == self._read_for and not self._has_thinking_changed(stage):
            return
        self._choose("rules_version", lambda: Choice(LATEST_RULES))
        # The data's files first, since the model's may need the network.
        sources = self.split_sources.for_stage(stage)
        self._choose_before_reading()
        holds_out = stage in ("fit", "validate") and "val" not in sources
        if "train" in sources:
            to_train = partial(SplitBuilder.to_train, sources=sources.pop("train"))
            self.splits["train"] = self._read_and_choose_length(to_train)
            report("train", self.splits["train"], self.max_length)
        thinks = self._thinks_regardless_of_data(stage)
        self.thinks = self._most_answers_think() if thinks is None else thinks
        for name, own in sources.items():
            to_score = partial(SplitBuilder.to_score, name=name, sources=own, thinks=self.thinks)
            if "train" in self.splits:
                self.splits[name] = to_score(self._builder(self.max_length))
            else:
                self.splits[name] = self._read_and_choose_length(to_score)
            report(name, self.splits[name], self.max_prompt_length)
        if holds_out:
            self._hold_out()
        require(
            SPLITS[stage] in self.splits,
            "There is no validation data. Pass --data.val FILE, or --data.val_size 0.1.",
        )
        if stage == "fit":
            self._choose("global_batch_size", lambda: auto.global_batch_size(self._epoch_size))
        self.choices.log_new()
        self._read_for = stage

    def _choose(self, name: str, rule: Callable[[], Choice]) -> None:
        value = self.choices.resolve(f"data.{name}", getattr(self, name), rule)
        setattr(self, name, value)
        self.hparams[name] = value

    def _choose_before_reading(self) -> None:
        if self.rules_version == 1:
            template = template_of_old_run(self.model, self.chat_template)
            if template != self.chat_template:
                self.chat_template = template
                vars(self).pop("format", None)
        # A length that only follows from the training records is no reason to cut a later prompt.
        limit = self.context * 3 // 4
        if not self.choices.is_auto("data.max_length", self.max_length):
            limit = min(limit, self.max_length)
        self._choose("max_prompt_length", lambda: Choice(limit))

    def _read_and_choose_length(self, read: Callable[[SplitBuilder], Samples]) -> Samples:
        """For auto, the records are read at the model's context, to see how long they are."""
        measured: list[Samples] = []
        piece_length = min(auto.SHORTEST_MAX_LENGTH, self.context)

        def rule() -> Choice:
            measured.append(samples := read(self._builder(self.context, piece_length)))
            longest = int(samples.column("longest")[~samples.column("is_text")].max(initial=0))
            is_cut = samples.column("truncated").any() or SPLIT_DIALOGUES in samples.notes.counts
            return auto.max_length(self.context if is_cut else longest, self.context)

        self._choose("max_length", rule)
        # The chosen length gives the same tokens, except where it splits raw text elsewhere.
        for samples in measured:
            if self.max_length == piece_length or not samples.column("is_text").any():
                return samples
        return read(self._builder(self.max_length))

    @property
    def _epoch_size(self) -> int:
        shares = self.shares(self.splits["train"])
        return sum(share.count for share in shares) if shares else len(self.splits["train"])

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self._epoch_size / self.global_batch_size)

    def only_text(self, split: str) -> bool:
        """Whether a split is all raw text, so that nothing is generated for it."""
        return split in self.splits and bool(self.splits[split].column("is_text").all())

    @property
    def split_sources(self) -> SplitSources:
        return SplitSources(
            self.sources,
            defaults={"columns": self.columns, "instruction": self.instruction},
            wants_hold_out=self.val_size is not None,
            reads_entire_folders=self.rules_version == 1,
        )

    def _has_thinking_changed(self, stage: str) -> bool:
        """Lightning's own Trainer reads a checkpoint, which may say so, only after `setup`."""
        return self._thinks_regardless_of_data(stage) not in (None, self.thinks)

    def _thinks_regardless_of_data(self, stage: str) -> bool | None:
        """None if the training data decides. A tuned model remembers what its own decided."""
        if not self.format.template.has_switch:
            return False
        if self.thinking != "auto":
            return self.thinking
        if stage != "fit" and self.trainer and self._module.origin:
            return self._module.thinks
        return None

    def _most_answers_think(self) -> bool:
        try:
            is_auto = self.choices.is_auto("data.max_length", self.max_length)
            builder = self._builder(self.context if is_auto else self.max_length)
            train = self.splits.get("train") or builder.to_train(
                self.split_sources.with_files("train")
            )
        except UserError as error:  # an untuned model can be tested without training data
            warn_once(f"Thinking is off; --data.thinking true turns it on. {first_line(error)}")
            return False
        times = np.ones(len(train))  # that each record comes in an epoch
        for share in self.shares(train) or []:
            times[share.records] = share.count / len(share.records)
        thinks = bool(2 * times @ train.column("reasoned") > times @ train.column("answers"))
        if thinks:
            log.info("Most training answers have reasoning, so generation has thinking on.")
        return thinks

    def _hold_out(self) -> None:
        self.splits.pop("val", None)
        train = self.splits["train"]
        is_held_out = overlap.choose_held_out(
            train, self.val_size, self.seed, self.rules_version == 1
        )
        count = int(is_held_out.sum())
        if not count:
            if self.val_size != 0:
                log.info("val: none, as there are too few different records to hold any out")
            return
        held_out = train.select(np.flatnonzero(is_held_out))
        self.splits["train"] = train.select(np.flatnonzero(~is_held_out))
        self.splits["val"] = self._builder(self.max_length).held_out(held_out, self.thinks)
        rough = ". Scores on so few are rough." if count < _ENOUGH_TO_VALIDATE else ""
        log.info(f"val: {count:,} of those records are held out{rough}")

    def shares(self, train: Samples) -> list[order.Share] | None:
        """None if no source has a weight."""
        sources = self.split_sources.named("train")
        if all(source.weight is None for source in sources):
            return None
        groups = [np.flatnonzero(train.column("source") == index) for index in range(len(sources))]
        for source, group in zip(sources, groups, strict=True):
            require(
                len(group),
                f"No record of {source.path} is left to train on, so it cannot get its share. "
                "Remove it from data.train, or check data.max_samples, max_length and val_size.",
            )
        return order.shares(groups, [source.weight or 1 for source in sources])

    def identity(self) -> dict[str, Any]:
        """All that decides which tokens make up which step."""
        train = self.splits["train"]
        shares = self.shares(train)
        return {
            "seed_everything": self.seed,
            "data.global_batch_size": self.global_batch_size,
            TRAIN_TOKENS: train.notes.digest,
            SHARES: [share.count for share in shares] if shares else None,
            "data.val_size (in records)": len(train.dataset) - len(train),
        }

    def step_maker(self, packed: bool, gather_cost: float = 0) -> StepMaker:
        train = self.splits["train"]
        records = order.Order(len(train), self.global_batch_size, self.seed, self.shares(train))
        return StepMaker(train, records, packed, gather_cost)

    def step_maker_for(self, shape: ModelShape, device: torch.device) -> StepMaker:
        """One that shares tokens only where that pays for this model on this device."""
        cost = budget.gather_cost(shape, on_gpu=device.type == "cuda")
        return self.step_maker(not shape.unpacked, cost)

    # The sizes of packs and batches follow from the model and the devices, so from the module.

    @property
    def _module(self) -> "SFTModule":
        if self.trainer is None:
            raise UserError("Batches are cut for a model's devices. Give this to a Trainer.")
        return cast("SFTModule", self.trainer.lightning_module)

    def train_dataloader(self) -> TrainSteps:
        module = self._module
        maker = self.step_maker_for(module.shape, module.parallelism.device)
        shard = module.parallelism.shard
        return TrainSteps(maker, lambda: module.budget.limit, shard, lambda: module.global_step)

    @property
    def eval_batch_size(self) -> int:
        """Records in an evaluation's batch on one rank."""
        return _EVAL_BATCH if self.micro_batch_size == "auto" else self.micro_batch_size

    def _batches(self, split: str) -> EvalBatches:
        self.read_splits()
        module = self._module
        # With no tokens to spare, each sequence gets a pack of its own.
        tokens = module.budget.generation.pass_tokens if module.lm.can_be_padded else 0
        return EvalBatches(
            self.splits[split], self.eval_batch_size, tokens, module.parallelism.shard
        )

    def val_dataloader(self) -> EvalBatches | list[Any]:
        if "val" in self.splits:
            return self._batches("val")
        # An empty list is Lightning's way to say none, though it warns of that.
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
        return []

    def test_dataloader(self) -> EvalBatches:
        return self._batches("test")

    def predict_dataloader(self) -> EvalBatches:
        return self._batches("predict")
