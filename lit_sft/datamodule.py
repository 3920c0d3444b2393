"""The LightningDataModule."""

import math
from functools import cached_property
from typing import Any, Literal

import numpy as np
from lightning.pytorch import LightningDataModule

from lit_sft.console import log
from lit_sft.data.batching import EvalBatches, StepMaker, TrainSteps
from lit_sft.data.dropout_keys import KeyScheme
from lit_sft.data.records import RecordReader
from lit_sft.data.sources import Sources, find_files
from lit_sft.data.splits import Tokenizer, report
from lit_sft.data.store import Samples
from lit_sft.data.templates import ChatFormat, chat_format
from lit_sft.errors import at_least, require
from lit_sft.models.source import at_revision, context_length, load_config, load_tokenizer

SPLITS = {"fit": "train", "validate": "val", "test": "test", "predict": "predict"}
DEFAULT_TEST = "data/test.json"
_MOST_HELD_OUT = 500


class SFTDataModule(LightningDataModule):
    """The data. Each source is a file, a folder, hf://datasets/OWNER/NAME, or a list of these.

    Args:
        train: The records to learn from.
        val: The records to score during training.
        test: The records for `test`.
        predict: The records for `predict`, which need no output.
        val_size: With no `val`, how much of `train` to hold out: a share or a count. 0 is none.
            By default 1%, and at most 500 records.
        max_length: The most tokens in a training record, or in a prompt. Articles are cut to fit.
        max_samples: Read only so many records of each split.
        global_batch_size: Records in an optimizer step, over all devices.
        micro_batch_size: Records that a device works on at once. auto goes by tokens instead, as
            many as suit the device and its free memory. Changes speed and memory, not the result.
        columns: Which of your columns holds each field, as in {"input": "text", "output": "title"}.
        instruction: An instruction to put before every record's text.
        encoding: The files' encoding, if not UTF-8, UTF-16 or GB18030.
        skip_bad_records: Count malformed records and go on, in place of stopping.
    """

    trainer: Any
    key_scheme: KeyScheme = "prefix"  # a resumed run keeps its own

    def __init__(
        self,
        model: str,
        seed: int = 42,
        train: Sources = "data/train.json",
        val: Sources | None = None,
        test: Sources = DEFAULT_TEST,
        predict: Sources | None = None,
        val_size: float | None = None,
        max_length: int = 1024,
        max_samples: int | None = None,
        global_batch_size: int = 256,
        micro_batch_size: int | Literal["auto"] = "auto",
        columns: dict[str, str] | None = None,
        instruction: str | None = None,
        encoding: str | None = None,
        skip_bad_records: bool = False,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        at_least(1, "data", max_length=max_length, max_samples=max_samples)
        at_least(1, "data", global_batch_size=global_batch_size)
        if micro_batch_size != "auto":
            at_least(1, "data", micro_batch_size=micro_batch_size)
        at_least(0, "data", val_size=val_size)
        self.model, self.seed = at_revision(model, revision), seed
        self.sources = {"train": train, "val": val, "test": test, "predict": predict}
        self.val_size, self.max_length, self.max_samples = val_size, max_length, max_samples
        self.global_batch_size, self.micro_batch_size = global_batch_size, micro_batch_size
        self.reader = RecordReader(columns or {}, instruction, encoding, skip_bad=skip_bad_records)
        self.splits: dict[str, Samples] = {}

    @cached_property
    def format(self) -> ChatFormat:
        return chat_format(load_tokenizer(self.model))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        context = context_length(load_config(self.model))
        require(
            self.max_length <= context,
            f"data.max_length is {self.max_length}, but the model takes {context}. Lower it.",
        )
        return Tokenizer(self.format, self.reader, self.max_length, context, self.max_samples)

    def prepare(self, stage: str) -> None:
        """Read, check and tokenise what a stage needs. The CLI calls it before weights load."""
        wanted = ["train", "val"] if stage == "fit" else [SPLITS[stage]]
        if "val" in wanted and self.sources["val"] is None:
            wanted = ["train"]
        files = {}
        for split in wanted:  # all files first, since the tokenizer may need the network
            sources = self.sources[split]
            require(sources is not None, f"There is nothing to {stage}. Pass --data.{split} FILE.")
            files[split] = find_files(sources or [], split)
        for split in wanted:
            self.splits[split] = self.tokenizer.split(split, files[split])
            report(split, self.splits[split], self.max_length)
        if "train" in wanted and "val" not in wanted:
            self._hold_out()
        require(
            SPLITS[stage] in self.splits,
            "There is no validation data. Pass --data.val FILE, or --data.val_size 0.05.",
        )

    def _hold_out(self) -> None:
        train, size = self.splits["train"], self.val_size
        if size is None:
            count = min(len(train) // 100, _MOST_HELD_OUT)
        else:
            count = int(size) if size >= 1 else math.ceil(size * len(train))
        require(
            count < len(train),
            f"data.val_size is {size}, which holds out all {len(train)} records. Lower it.",
        )
        if count:
            order = np.random.RandomState(self.seed).permutation(len(train))
            self.splits["train"] = train.select(np.sort(order[count:]))
            self.splits["val"] = self.tokenizer.held_out(train.select(np.sort(order[:count])))
            log.info(f"val: {count:,} of those records are held out")

    def identity(self) -> dict[str, Any]:
        """All that decides which tokens make up which step."""
        train = self.splits["train"]
        return {
            "seed_everything": self.seed,
            "data.global_batch_size": self.global_batch_size,
            "data.train (as cut by data.max_length and data.max_samples)": train.notes.digest,
            "data.val_size (in records)": len(train.dataset) - len(train),
        }

    def step_maker(self, packed: bool) -> StepMaker:
        train = self.splits["train"]
        return StepMaker(train, self.global_batch_size, self.seed, self.key_scheme, packed)

    def train_dataloader(self) -> TrainSteps:
        trainer, module = self.trainer, self.trainer.lightning_module
        maker = self.step_maker(packed=not module.lm.slow_reason)
        share = trainer.strategy.share
        return TrainSteps(maker, module.budget.limit, share, lambda: trainer.global_step)

    def _batches(self, split: str) -> EvalBatches:
        module, share = self.trainer.lightning_module, self.trainer.strategy.share
        tokens = module.budget.generation_tokens // module.generation.num_beams
        return EvalBatches(self.splits[split], tokens, module.generation.max_new_tokens, share)

    def val_dataloader(self) -> EvalBatches | list[Any]:
        return self._batches("val") if "val" in self.splits else []

    def test_dataloader(self) -> EvalBatches:
        return self._batches("test")

    def predict_dataloader(self) -> EvalBatches:
        return self._batches("predict")
