"""LightningCLI over SFTModule, SFTDataModule and Trainer, on top of a run's saved config."""

import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

import yaml
from lightning.pytorch.callbacks import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_sft.cli import run_choice
from lit_sft.cli.arguments import CLASS_KEYS, Arguments
from lit_sft.cli.base_parser import PARSER_MODE, SuggestingParser
from lit_sft.console import log
from lit_sft.data.in_memory import as_files
from lit_sft.data.sources import SPLIT_KEYS
from lit_sft.errors import UserError, first_line, require
from lit_sft.parsing import import_class, search_working_folder
from lit_sft.storage.adapter import base_revision
from lit_sft.storage.run import config_file
from lit_sft.storage.run.folder import Run
from lit_sft.training.callbacks.checkpoints import RunCheckpoint
from lit_sft.training.callbacks.run_folder import CommandLine, RunFolder
from lit_sft.training.datamodule import SFTDataModule
from lit_sft.training.job import Job, TrainerSettings
from lit_sft.training.module import SFTModule
from lit_sft.training.trainer import Trainer

_BASES = {"model": SFTModule, "data": SFTDataModule}
# `validate`, `test` and `predict` ignore these options in a run's saved config.
_ONLY_FOR_FIT = (
    "fast_dev_run",
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "limit_predict_batches",
)
# These describe the weights that a run has trained, and not the base model or another adapter.
_ONLY_FOR_RUNS_WEIGHTS = ("finetuning", "freeze", "new_tokens")
_CONFIG_OF_AXIS = {"shard": "hsdp", "context": "cp", "tensor": "tp", "pipeline": "pp"}
_PLAN_OPTIONS = {
    "--device_memory": "The memory of one GPU, in GB. By default that of this machine's GPU.",
    "--device_speed": "The TFLOPS that one GPU sustains in training.",
    "--link_speed": "The GB a second that one GPU can send within its machine.",
    "--network_speed": "The GB a second that one machine can send to the others.",
}


class Parser(SuggestingParser, LightningArgumentParser):
    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().parse_args(*args, **kwargs)
        except UnicodeDecodeError as error:  # in a file that holds one section, as `data: a.yaml`
            raise UserError(
                f"The config file that begins with {error.object[:30]!r} is not UTF-8 text. Save "
                "it as UTF-8."
            ) from error

    def error(self, message: str, *_: Any) -> NoReturn:
        if re.search(r'"model\.objective".*(is abstract|a dot import path)', message, re.DOTALL):
            raise UserError(
                "model.objective names no objective. Set it to SFT, DPO, ORPO, SimPO, KTO, "
                "Distill, GRPO or MODULE.CLASS before any of its arguments, as in "
                "--model.objective DPO --model.objective.beta 0.2."
            )
        axis = re.search(r"NestedArg\(key='(\w+)', val='(.*)'", message)
        if axis and axis[1] in _CONFIG_OF_AXIS and '"trainer.strategy"' in message:
            flag = f"--trainer.strategy.{axis[1]}"
            if re.search("is not accepted|a dot import path", message):
                raise UserError(
                    f"{flag} is not an option of this strategy. Use --config "
                    f"{_CONFIG_OF_AXIS[axis[1]]}, and put that before it."
                )
            words = ", all or node" if axis[1] == "shard" else ""
            raise UserError(f"{flag} is {axis[2]}. Set it to a number{words}.")
        super().error(message)


class CLI(LightningCLI):
    """Parses the arguments and builds the objects, which a command then runs."""

    model: SFTModule
    datamodule: SFTDataModule
    trainer: Trainer  # None for `check` and `plan`, which may name devices that this machine lacks

    def __init__(self, command: str, arguments: list[str], description: str = "") -> None:
        search_working_folder()  # for the user's objective or callbacks
        self.command = "fit" if command == "tune" else command  # tune has fit's options
        self._has_trainer = command not in ("check", "plan")
        self.arguments = Arguments(arguments)
        self.classes = self.arguments.classes
        self._added_callbacks: Sequence[Callback] = ()
        super().__init__(
            save_config_callback=None,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"lit_sft {command}",
                "description": description,
                "dump_header": None,
                "parser_mode": PARSER_MODE,
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add(
            "--seed_everything",
            type=int,
            default=42,
            help="The seed for the adapter's initial values, dropout and the order of the data.",
        )
        add(
            "--run",
            type=str | None,
            help="The run's folder. By default a new one for training, and otherwise the latest.",
        )
        add("--ckpt_path", type=str | None, help="A checkpoint: last, best, or a file.")
        for section, key in CLASS_KEYS.items():
            text = f"A subclass of {_BASES[section].__name__}. `--{section} CLASS` is short for it."
            add(f"--{key}", type=str | None, help=text)
        if self.command in run_choice.EVALUATING:
            add("--base", action="store_true", help="Use the untuned base model.")
        if not self._has_trainer:
            add("--json", action="store_true", help="Print JSON instead of tables.")
        if self.command == "check":
            add("--dump", type=str | None, help="Write the training tokens to this file.")
        if self.command == "plan":
            for flag, text in _PLAN_OPTIONS.items():
                add(flag, type=float | None, help=text)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(
            Trainer,
            "trainer",
            skip={"run"},
            instantiate=False,
            fail_untyped=False,
            sub_configs=True,
        )
        for section, key in CLASS_KEYS.items():
            parser.add_lightning_class_args(_import(section, self.classes.get(key)), section)
        parser.add_class_arguments(RunCheckpoint, "checkpoint")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        try:
            parser.link_arguments("model.name_or_path", "data.model")
            parser.link_arguments("model.revision", "data.revision")
            parser.link_arguments("seed_everything", "data.seed")
        except ValueError as error:
            raise UserError(
                f"{first_line(error)} Let your subclass take **kwargs, and pass them to "
                "super().__init__."
            ) from error

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse once to learn which run is meant, then again on top of that run's config."""
        words = self.arguments.words
        self.given = self.config = parser.parse_args(words)
        seed = self.given.seed_everything
        require(0 <= seed < 2**32, "seed_everything must be in [0, 2^32). Change it.")

        def model_name(default: str) -> str:
            return parser.parse_args([f"--model.name_or_path={default}", *words]).model.name_or_path

        self.runs = run_choice.choose(self.command, self.given, model_name)
        if source := self.runs.source:
            saved = self._saved_config(source)
            try:
                defaults = self.parser.parse_object(saved)
            except UserError as error:
                raise UserError(f"In {source.config_file}: {error}") from error
            self.config = self.parser.parse_args(words, defaults)
            what = "run" if source == self.runs.target else "config of the run"
            log.info(f"Using the {what} {source.path}")

    def _saved_config(self, run: Run) -> dict[str, Any]:
        """The run's settings that apply to this command. Rebuild the parser for their classes."""
        # run.config() would add the keys of later releases, which a user's subclass may refuse.
        saved = config_file.read(run.config_file)
        saved["trainer"].pop("num_nodes", None)  # or a single machine would wait for the others
        if not run.resumes_from_start(self.given.ckpt_path):
            saved["model"]["adapter"] = None  # the run's own adapter takes its place
        stored, given = saved["model"].get("objective"), self.given.model.get("objective")
        if stored and given and stored.get("class_path") != given.class_path:
            del saved["model"]["objective"]  # or the two objectives' options would mix
        if self.command in run_choice.EVALUATING:
            for key in _ONLY_FOR_FIT:
                saved["trainer"].pop(key, None)
            if self.given.base or self.given.model.get("adapter"):
                for key in _ONLY_FOR_RUNS_WEIGHTS:
                    saved["model"].pop(key, None)
        if self.command == "predict":  # `test` and `validate` keep this limit, with a warning
            saved["data"]["max_samples"] = None
        # These stored values followed from settings that the arguments replace.
        if self.given.data.get("max_length", "auto") != "auto":
            saved["data"].pop("max_prompt_length", None)
        if self.given.trainer.max_steps != -1:
            saved["trainer"].pop("max_epochs", None)
        if self.given.trainer.strategy != "auto":  # or the two strategies' options would mix
            saved["trainer"].pop("strategy", None)
        classes = {key: saved[key] for key in CLASS_KEYS.values() if saved.get(key)} | self.classes
        if classes != self.classes:
            self.classes = classes
            self.setup_parser(False, self.parser_kwargs, {})
        defaults = self.parser.get_defaults()
        for section, key in CLASS_KEYS.items():
            if saved.get(key) and saved[key] != classes[key]:  # the arguments name another class
                saved[section] = {k: v for k, v in saved[section].items() if k in defaults[section]}
        return saved

    def before_instantiate_classes(self) -> None:
        model, data = self.config.model, self.config.data
        # The revision is the argument's, or the adapter's, or the saved run's. It is written into
        # the config, so that a new run saves it.
        chosen = base_revision(model.name_or_path, self.given.model.revision, model.get("adapter"))
        data.revision = model.revision = chosen or model.revision
        for split in SPLIT_KEYS:
            if isinstance(data.get(split), list | dict):  # it may hold the records themselves
                data[split] = as_files(data[split], split)
        if self.config.trainer.accelerator == "cpu":
            # DeepSpeed takes a GPU if there is one, and decides when the strategy imports it.
            os.environ.setdefault("DS_ACCELERATOR", "cpu")

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # jsonargparse passes on only the text of an error in a strategy or a callback.
            text = re.sub(r"Problem with given class_path '(.+)':\s+", r"\1: ", str(error))
            reasons = re.findall(r"^\s+- (?!Expected a|Does not validate)(.+)", text, re.M)
            if not reasons:
                raise
            raise UserError(reasons[0]) from error

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        if not self._has_trainer:
            return None
        options = dict(vars(self.config_init.trainer))
        given = options.pop("callbacks") or []
        callbacks = given if isinstance(given, list) else [given]
        callbacks += [*self._added_callbacks, self.config_init.checkpoint]
        run = self.runs.target.path if self.runs.target else None
        try:
            trainer = Trainer(**options, callbacks=callbacks, run=run)
        except (ValueError, TypeError, ImportError) as error:  # Lightning's checks raise all three
            raise UserError(f"{first_line(error)}\nCheck the trainer.* options.") from error
        command_line = CommandLine(self._config_to_save(), self.arguments.files)
        trainer.callback(RunFolder).command_line = command_line
        return trainer

    def _config_to_save(self) -> dict[str, Any]:
        dumped = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        # Lightning's options at their defaults are left out: a later release may not have them.
        defaults = self.parser.get_defaults().trainer
        changed = [key for key in dumped["trainer"] if self.config.trainer[key] != defaults[key]]
        return {
            "seed_everything": dumped["seed_everything"],
            **self.classes,
            **{section: dumped[section] for section in ("model", "data", "checkpoint")},
            "trainer": {key: dumped["trainer"][key] for key in changed},
        }

    def rebuild(self, run: Run | None, rate: float, callbacks: Sequence[Callback] = ()) -> None:
        """For `tune`: build new objects that start or resume `run` at this learning rate."""
        self.config.model.learning_rate = rate
        self.config.ckpt_path = "last" if run and run.last_checkpoint.exists() else None
        self.runs, self._added_callbacks = run_choice.Runs(run, run), callbacks
        self._set_seed()
        self.instantiate_classes()

    def describe_fit(self) -> tuple[Job, dict[str, float]]:
        """Return the job that `fit` would run, and the value of each `auto`. Needs no Trainer."""
        model, data, options = self.model, self.datamodule, self.config.trainer
        trainer = TrainerSettings(
            max_epochs="auto" if options.max_epochs is None else options.max_epochs,
            max_steps=options.max_steps,
            limit_train_batches=options.limit_train_batches,
        )
        data.prepare_data()  # a subclass may make its files there
        job = model.resolve_job(data, trainer)
        made = data.auto_choices.made | trainer.choices.made | model.auto_choices.made
        return job, {key: choice.value for key, choice in made.items() if choice.reason}

    def checkpoint_file(self) -> str | None:
        """The file that `--ckpt_path` means."""
        name = self.config.ckpt_path
        if name in ("last", "best") and (run := self.runs.source):
            is_unstarted = self.command == "fit" and run.resumes_from_start(name)
            return None if is_unstarted else str(run.checkpoint(name))
        return name


def _import(section: str, class_path: str | None) -> type:
    base = _BASES[section]
    if class_path is None:
        return base
    fix = (
        f"Name it as --{section} MODULE.CLASS, with the module in the working folder or on "
        f"PYTHONPATH. To do without it, pass --{section} lit_sft.{base.__name__}."
    )
    return import_class(class_path, base, section, fix)
