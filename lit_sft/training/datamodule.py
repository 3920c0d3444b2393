"""The LightningDataModule. It holds the `data.*` settings, and reads the splits that a job needs.

Under a Trainer, the module asks for the splits, since their tokens depend on the model's new
tokens and on a checkpoint's settings. The module then hands back loaders that suit its devices.
"""

import io
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

import torch
from lightning import pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn

from lit_sft.data.batches.loaders import EvalBatches, TrainSteps
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.in_memory import as_files
from lit_sft.data.reader import RecordReader
from lit_sft.data.records.columns import check_columns
from lit_sft.data.records.record import RecordKind
from lit_sft.data.records.row_parser import Learn
from lit_sft.data.source_files import SplitSources
from lit_sft.data.sources import GENERAL, Sources, common_instruction, is_copy, map_paths
from lit_sft.data.tokenize.encoder import THINKING_CHOICES, Thinking
from lit_sft.errors import at_least, one_of, require
from lit_sft.models.chat_format import load_chat_format, template_of_old_run
from lit_sft.models.pretrained.source import at_revision
from lit_sft.models.pretrained.vocabulary import NewToken
from lit_sft.storage.run.folder import Run, read_checkpoint
from lit_sft.storage.run.settings import TrainingData
from lit_sft.storage.tensor_file import is_tensor_file
from lit_sft.training import auto
from lit_sft.training.auto import Auto, Choice
from lit_sft.training.job_data import DataSettings, JobData, SplitReader
from lit_sft.training.settings import keep_hparams_plain

DEFAULT_SEED = 42
LATEST_RULES = 2

Loaders = Mapping[str, TrainSteps | EvalBatches]  # by split
if TYPE_CHECKING:
    Data = object  # `as_files` takes many types, and explains any that it does not
else:
    Data = Sources  # the command line's parser reads this type


class SFTDataModule(pl.LightningDataModule):
    """The data. Each split is a source, or a list of them.

    A source is a file, a folder, a hub data set's OWNER/NAME, or modelscope://datasets/OWNER/NAME.
    In Python it can also be a pandas DataFrame, a datasets.Dataset or a list of dictionaries. Or it
    is a mapping with such a `path`, and any of `name`, `weight`, `max_samples`, `columns`,
    `instruction`, `split`, `subset` and `revision`. A source with a `name` gets its own scores.

    Args:
        model: The model's folder or hub name, for its tokenizer and chat template.
        train: The records to learn from.
        val: The records to score during training. By default the validation files of a folder or
            data set in `train`, or else some records of `train`.
        test: The records for `test`. By default the test files of a folder or data set in `train`,
            or data/test.json beside data/train.json.
        predict: The records for `predict`, which need no output.
        forgetting: General records, on which `test` measures how far the model has moved from its
            base. true takes 40 bundled ones, in Chinese and English.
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
        learn: Which answers of a dialogue. Preference data compares only the last.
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

    def __init__(
        self,
        model: str,
        *,
        train: Data = "data/train.json",
        val: Data | None = None,
        test: Data | None = None,
        predict: Data | None = None,
        forgetting: bool | Data | None = None,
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
            seed = int(os.environ.get("PL_GLOBAL_SEED", DEFAULT_SEED))
        require(0 <= seed < 2**32, "seed_everything must be in [0, 2^32). Change it.")
        self.model = at_revision(os.fspath(model), revision)
        self.seed = seed
        given = {"train": train, "val": val, "test": test, "predict": predict}
        given[GENERAL] = "demo://general" if forgetting is True else forgetting
        self.sources = {split: as_files(each, split) for split, each in given.items()}
        # A logger must not get the revision from both classes.
        self.save_hyperparameters(ignore=["revision", *given])
        self.hparams.update(self.sources, model=self.model, seed=seed)
        keep_hparams_plain(self)
        self.val_size = val_size
        self.max_length = max_length
        self.max_prompt_length = max_prompt_length
        self.global_batch_size = global_batch_size
        self.micro_batch_size = micro_batch_size
        self.columns = columns
        self.instruction = instruction
        self.chat_template = os.fspath(chat_template) if chat_template else None
        self.thinking = thinking
        self.prerendered = prerendered
        self.rules_version = rules_version
        self.reader = RecordReader(encoding, learn, max_samples, skip_bad_records)

        self.auto_choices = auto.Choices()
        self._formats: dict[object, ChatFormat] = {}  # a tokenizer is slow to load
        self._latest: tuple[object, JobData] | None = None  # a call of read_splits, and its result
        self._loaders: Loaders = {}

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Lightning's method reads only torch's files, which a full run's checkpoint is not."""
        is_path = isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file()
        run = Run.holding(checkpoint_path) if is_path else None
        if is_path and is_tensor_file(Path(checkpoint_path)):
            content = read_checkpoint(checkpoint_path)
            keys = (cls.CHECKPOINT_HYPER_PARAMS_KEY, cls.__qualname__, "pytorch-lightning_version")
            checkpoint_path = io.BytesIO()
            torch.save({key: content[key] for key in keys if key in content}, checkpoint_path)
            checkpoint_path.seek(0)
        datamodule = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

        def in_run(path: str) -> str:
            """The cache may no longer have the records that were given in memory."""
            kept = run.records_dir / Path(path).name if run and is_copy(path) else None
            return str(kept.absolute()) if kept and kept.exists() else path

        for split, sources in datamodule.sources.items():
            datamodule.sources[split] = sources and map_paths(sources, in_run)
        return datamodule

    # Reading

    def read_splits(
        self,
        stage: str = "fit",
        new_tokens: tuple[NewToken, ...] = (),
        model_thinks: bool | None = None,
        stored: Mapping[str, Any] | None = None,
        kind: RecordKind = "answers",
    ) -> JobData:
        """Check and tokenise a stage's records, or map them from the token cache.

        Args:
            stage: fit, validate, test or predict.
            new_tokens: Those that the model has beside its tokenizer's own.
            model_thinks: Whether a tuned model was trained with thinking on.
            stored: A checkpoint's values for the settings that are auto.
            kind: What the objective learns from.
        """
        stage, stored = TrainerFn(stage).value, stored or {}
        if stage == "fit" and kind != "prompts":
            model_thinks = None  # the model is about to learn that from the answers
        call = stage, new_tokens, model_thinks, stored, kind, self._lengths()
        if self._latest and self._latest[0] == call:
            return self._latest[1]

        self.auto_choices.begin_job(stored, trains=stage == "fit")
        self.rules_version = rules_version = self.auto_choices.resolve(
            "data.rules_version", self.rules_version, lambda: Choice(LATEST_RULES)
        )
        # The data's files are looked for first, since the model's may need the network.
        sources = self.split_sources.for_stage(stage)
        if rules_version == 1:
            self.chat_template = template_of_old_run(self.model, self.chat_template)
        settings = DataSettings(
            model=self.model,
            sources=self.split_sources,
            reader=replace(self.reader, kind=kind),
            format=self.chat_format(new_tokens),
            new_tokens=new_tokens,
            training_data=self.training_data(new_tokens),
            val_size=self.val_size,
            max_length=self.max_length,
            max_prompt_length=self.max_prompt_length,
            global_batch_size=self.global_batch_size,
            micro_batch_size=self.micro_batch_size,
            thinking=self.thinking,
            prerendered=self.prerendered,
            seed=self.seed,
            rules_version=rules_version,
        )
        data = SplitReader(settings, self.auto_choices).read(stage, sources, model_thinks)
        self.auto_choices.log_new()

        self.max_length, self.max_prompt_length = data.max_length, data.max_prompt_length
        self.global_batch_size = data.global_batch_size or self.global_batch_size
        self.hparams.update(self.sources | self._lengths(), rules_version=rules_version)
        keep_hparams_plain(self)  # a subclass may have saved its arguments again
        self._latest = (*call[:-1], self._lengths()), data
        return data

    def forget_splits(self) -> None:
        """The files may change before the next job."""
        self._latest = None

    def _lengths(self) -> dict[str, int | Auto]:
        names = ("max_length", "max_prompt_length", "global_batch_size")
        return {name: getattr(self, name) for name in names}

    @property
    def split_sources(self) -> SplitSources:
        return SplitSources(
            self.sources,
            defaults={"columns": self.columns, "instruction": self.instruction},
            wants_hold_out=self.val_size is not None,
            reads_entire_folders=self.rules_version == 1,
        )

    def chat_format(self, new_tokens: tuple[NewToken, ...] = ()) -> ChatFormat:
        key = self.chat_template, new_tokens
        if key not in self._formats:
            self._formats[key] = load_chat_format(self.model, *key)
        return self._formats[key]

    def training_data(self, new_tokens: tuple[NewToken, ...] = ()) -> TrainingData:
        """What a saved adapter or model records of this data."""
        sources = self.split_sources.named("train")
        template = self.chat_format(new_tokens).template.source if self.chat_template else None
        paths = [source.path for source in sources]
        return TrainingData(paths, common_instruction(sources), template, self.thinking)

    # Lightning's hooks

    def setup(self, stage: str | None = None) -> None:
        """Without a Trainer, this checks the records and gives each auto its value."""
        if self.trainer is None:
            self.read_splits(stage or "fit")

    def teardown(self, stage: str | None = None) -> None:
        self.forget_splits()

    def on_exception(self, exception: BaseException) -> None:
        self.forget_splits()

    def use_loaders(self, loaders: Loaders) -> None:
        self._loaders = loaders

    def train_dataloader(self) -> Any:
        return self._loader("train")

    def val_dataloader(self) -> Any:
        if self._loaders and "val" not in self._loaders:
            # An empty list is Lightning's way to say that there is none, though it warns of that.
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")
            return []
        return self._loader("val")

    def test_dataloader(self) -> Any:
        return self._loader("test")

    def predict_dataloader(self) -> Any:
        return self._loader("predict")

    def _loader(self, split: str) -> TrainSteps | EvalBatches:
        require(
            split in self._loaders,
            "Batches are sized for a model and its devices, so they exist only while a job runs. "
            "Give this datamodule to a Trainer.",
        )
        return self._loaders[split]
