"""The records of one job, and how they are read from the `data.*` settings."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from lit_sft.console import log, warn_once
from lit_sft.data.batches import order
from lit_sft.data.batches.examples import Examples
from lit_sft.data.batches.loaders import StepMaker
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.reader import RecordReader
from lit_sft.data.source_files import SplitSources
from lit_sft.data.sources import GENERAL
from lit_sft.data.tokenize import overlap
from lit_sft.data.tokenize.cache import Samples
from lit_sft.data.tokenize.encoder import Encoder, Thinking
from lit_sft.data.tokenize.splits import SplitBuilder, report
from lit_sft.errors import UserError, first_line, require
from lit_sft.models.pretrained.source import context_length, load_config, vocabulary_size
from lit_sft.models.pretrained.vocabulary import NewToken
from lit_sft.storage.checkpoint import SHARES, TRAIN_TOKENS
from lit_sft.storage.run.settings import TrainingData
from lit_sft.training import auto
from lit_sft.training.auto import Auto, Choice, Choices

SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}  # by stage
_ENOUGH_TO_VALIDATE = 10  # records
_EVAL_BATCH = 16  # records that a rank hands to its inference engine at a time


@dataclass(frozen=True)
class DataSettings:
    """SFTDataModule describes each field."""

    model: str
    sources: SplitSources
    reader: RecordReader
    format: ChatFormat
    new_tokens: tuple[NewToken, ...]
    training_data: TrainingData
    val_size: float | None
    max_length: int | Auto
    max_prompt_length: int | Auto
    global_batch_size: int | Auto
    micro_batch_size: int | Auto
    thinking: Thinking
    prerendered: bool
    seed: int
    rules_version: int


@dataclass(frozen=True, eq=False)
class JobData:
    """The tokenised splits that one stage needs, with the values that were chosen for `auto`."""

    settings: DataSettings
    splits: dict[str, Samples]
    shares: list[order.Share] | None  # of the training sources in an epoch, if they have weights
    context: int  # the most tokens that the model takes
    max_length: int
    max_prompt_length: int
    global_batch_size: int  # 0 unless the stage is `fit`
    thinks: bool  # whether the prompts to generate from switch thinking on
    source_names: dict[str, list[str | None]]  # by split, the `name` of each of its sources
    _examples: dict[tuple[str, bool], Examples] = field(default_factory=dict)

    @property
    def format(self) -> ChatFormat:
        return self.settings.format

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(_epoch_size(self.splits["train"], self.shares) / self.global_batch_size)

    @property
    def eval_batch_size(self) -> int:
        """The records in an evaluation's batch on one rank."""
        size = self.settings.micro_batch_size
        return _EVAL_BATCH if size == "auto" else size

    def only_text(self, split: str) -> bool:
        """Whether a split is all raw text, so that nothing is generated for it."""
        return split in self.splits and bool(self.splits[split].column("is_text").all())

    def names_of_records(self, split: str) -> list[str | None]:
        """For each record of a split, the `name` of its source."""
        names = self.source_names[split]
        return [names[source] for source in self.splits[split].column("source")]

    def by_source_name(self, split: str, indices: Iterable[int]) -> dict[str, list[int]]:
        """Those of these records whose source has a name, in the order of the sources."""
        names, groups = self.names_of_records(split), defaultdict(list)
        for index in sorted(indices):
            if name := names[index]:
                groups[name].append(index)
        return dict(groups)

    def examples(self, split: str, with_mismatched: bool = False) -> Examples:
        key = split, with_mismatched
        if key not in self._examples:
            seed = self.seed if with_mismatched else None
            self._examples[key] = Examples(self.splits[split], self.max_length, seed)
        return self._examples[key]

    def step_maker(
        self,
        packed: bool = True,
        gather_cost: float = 0,
        examples: Examples | None = None,
        short_length: int | None = None,
    ) -> StepMaker:
        train = self.splits["train"]
        records = order.Order(len(train), self.global_batch_size, self.seed, self.shares)
        return StepMaker(train, records, packed, gather_cost, examples, short_length)

    def identity(self) -> dict[str, Any]:
        """All that decides which tokens make up which step."""
        train = self.splits["train"]
        return {
            "seed_everything": self.seed,
            "data.global_batch_size": self.global_batch_size,
            TRAIN_TOKENS: train.notes.digest,
            SHARES: [share.count for share in self.shares] if self.shares else None,
            "data.val_size (in records)": len(train.dataset) - len(train),
        }


class SplitReader:
    """Reads the splits of one stage, and chooses the lengths and the batch size from them."""

    def __init__(self, settings: DataSettings, choices: Choices) -> None:
        self._settings, self._choices = settings, choices
        self._config = load_config(settings.model)
        self._context = context_length(self._config)
        self._has_auto_length = choices.is_auto("data.max_length", settings.max_length)
        self._max_prompt_length = self._choose_prompt_length()

    def read(self, stage: str, sources: dict[str, Any], model_thinks: bool | None) -> JobData:
        """`sources` are those of the stage, by split. `model_thinks` says whether a tuned model
        was trained for prompts that switch thinking on. With None, the answers decide that."""
        settings, splits = self._settings, {}
        max_length = 0  # until the first split has been read
        if "train" in sources and settings.reader.kind != "prompts":
            to_train = partial(SplitBuilder.to_train, sources=sources["train"])
            splits["train"], max_length = self._read_and_choose_length(to_train)
            report("train", splits["train"], max_length)
        thinks = self._thinks(splits.get("train"), model_thinks)
        for name in sorted(sources.keys() - {*splits, GENERAL}):  # train comes before val
            to_score = partial(
                SplitBuilder.to_score, name=name, sources=sources[name], thinks=thinks
            )
            if max_length:
                splits[name] = to_score(self._builder(max_length))
            else:
                splits[name], max_length = self._read_and_choose_length(to_score)
            report(name, splits[name], self._max_prompt_length)
        if GENERAL in sources:
            reader = replace(settings.reader, kind="answers", max_samples=None)
            builder = replace(self._builder(max_length), reader=reader)
            splits[GENERAL] = builder.to_score(GENERAL, sources[GENERAL], thinks=False)
            report(GENERAL, splits[GENERAL], self._max_prompt_length)
        if stage in ("fit", "validate") and "val" not in splits:
            splits |= self._hold_out(splits["train"], max_length, thinks)
        require(
            SPLITS[stage] in splits,
            "There is no validation data. Pass --data.val FILE, or --data.val_size 0.1.",
        )
        shares, batch_size = None, 0
        if stage == "fit":
            shares = self._shares(splits["train"])
            rule = partial(auto.global_batch_size, _epoch_size(splits["train"], shares))
            given = settings.global_batch_size
            batch_size = self._choices.resolve("data.global_batch_size", given, rule)
        lengths = self._context, max_length, self._max_prompt_length
        # Records that are held out keep the names of their training sources.
        names = {name: [s.name for s in sources.get(name) or sources["train"]] for name in splits}
        return JobData(settings, splits, shares, *lengths, batch_size, thinks, names)

    def _choose_prompt_length(self) -> int:
        settings, key = self._settings, "data.max_prompt_length"
        # A length that only follows from the training records is no reason to cut a later prompt.
        limit = self._context * 3 // 4
        if not self._has_auto_length:
            limit = min(limit, int(settings.max_length))
            if self._choices.earlier_value("data.max_length") != settings.max_length:
                self._choices.forget(key)  # its earlier value went with another max_length
        return self._choices.resolve(key, settings.max_prompt_length, lambda: Choice(limit))

    def _builder(self, max_length: int, piece_length: int | None = None) -> SplitBuilder:
        settings = self._settings
        require(
            max_length <= self._context,
            f"data.max_length is {max_length}, but the model takes {self._context}. Lower it.",
        )
        vocabulary = vocabulary_size(self._config)
        if settings.new_tokens:
            vocabulary = max(vocabulary, len(settings.format.tokenizer))
        encoder = Encoder(
            settings.format,
            max_length,
            self._context,
            vocabulary,
            settings.thinking,
            self._max_prompt_length,
            piece_length or max_length,
            settings.prerendered,
            uses_rules_v1=settings.rules_version == 1,
        )
        return SplitBuilder(encoder, settings.reader)

    def _read_and_choose_length(
        self, read: Callable[[SplitBuilder], Samples]
    ) -> tuple[Samples, int]:
        """For auto, the records are read at the model's context, to see how long they are."""
        measured: list[Samples] = []
        context = self._context
        piece_length = min(auto.SHORTEST_MAX_LENGTH, context)

        def rule() -> Choice:
            measured.append(samples := read(self._builder(context, piece_length)))
            longest = int(samples.column("longest")[~samples.column("is_text")].max(initial=0))
            is_cut = samples.column("truncated").any() or samples.notes.split_dialogues > 0
            return auto.max_length(context if is_cut else longest, context)

        length = self._choices.resolve("data.max_length", self._settings.max_length, rule)
        # The chosen length gives the same tokens, unless it splits raw text at other places.
        if measured and (length == piece_length or not measured[0].column("is_text").any()):
            return measured[0], length
        return read(self._builder(length)), length

    def _thinks(self, train: Samples | None, model_thinks: bool | None) -> bool:
        """Whether the prompts to generate from switch thinking on."""
        if not self._settings.format.template.has_switch:
            return False
        if self._settings.thinking != "auto":
            return self._settings.thinking
        if model_thinks is None and self._settings.reader.kind != "prompts":
            return self._most_answers_think(train)
        return bool(model_thinks)

    def _most_answers_think(self, train: Samples | None) -> bool:
        settings = self._settings
        try:
            length = self._context if self._has_auto_length else int(settings.max_length)
            train = train or self._builder(length).to_train(settings.sources.with_files("train"))
        except UserError as error:  # an untuned model can be tested without training data
            warn_once(f"Thinking is off; --data.thinking true turns it on. {first_line(error)}")
            return False
        repeats = np.ones(len(train))  # how often each record comes in an epoch
        for share in self._shares(train) or []:
            repeats[share.records] = share.count / len(share.records)
        thinks = bool(2 * repeats @ train.column("reasoned") > repeats @ train.column("answers"))
        if thinks:
            log.info("Most training answers have reasoning, so generation has thinking on.")
        return thinks

    def _hold_out(self, train: Samples, max_length: int, thinks: bool) -> dict[str, Samples]:
        """The new `train` and `val` splits, or nothing if no record is held out."""
        settings = self._settings
        is_held_out = overlap.choose_held_out(
            train, settings.val_size, settings.seed, settings.rules_version == 1
        )
        count = int(is_held_out.sum())
        if not count:
            if settings.val_size != 0:
                log.info("val: none, as there are too few different records to hold any out")
            return {}
        val = self._builder(max_length).held_out(train.select(np.flatnonzero(is_held_out)), thinks)
        caveat = ". Scores on so few are rough." if count < _ENOUGH_TO_VALIDATE else ""
        log.info(f"val: {count:,} of those records are held out{caveat}")
        return {"train": train.select(np.flatnonzero(~is_held_out)), "val": val}

    def _shares(self, train: Samples) -> list[order.Share] | None:
        sources = self._settings.sources.named("train")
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


def _epoch_size(train: Samples, shares: list[order.Share] | None) -> int:
    return sum(share.count for share in shares) if shares else len(train)
