"""LightningCLI wiring: from arguments, configs and a run's saved config to a Job."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_sft.callbacks.saving import Saver
from lit_sft.commands.check import check
from lit_sft.commands.job import Job
from lit_sft.commands.plan import CHOICES, plan
from lit_sft.console import log
from lit_sft.data.sources import absolute, as_list
from lit_sft.datamodule import SPLITS, SFTDataModule
from lit_sft.errors import UserError, require, suggest
from lit_sft.models.lora import base_revision
from lit_sft.module import SFTModule
from lit_sft.run import Run
from lit_sft.trainer import Trainer

_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_EVALUATING = ("validate", "test", "predict")


class Parser(LightningArgumentParser):
    def error(self, message: str, *_: Any) -> NoReturn:
        unknown = re.search(
            r"(?:[Uu]nrecognized arguments: -*|[Kk]ey '|[Oo]ption ')([\w.]+)", message
        )
        hint = ""
        if unknown:
            group = re.search(r"Group '([\w.]+)'", message)
            key = f"{group[1]}.{unknown[1]}" if group else unknown[1]
            hint = suggest(key, (action.dest for action in self._actions if action.dest != key))
        raise UserError(f"{message.rstrip('.')}.{hint}\nSee `{self.prog} --help`.")


class CLI(LightningCLI):
    def __init__(self, command: str, arguments: list[str], description: str = "") -> None:
        self.command, self.arguments = command, _with_config_paths(arguments)
        self.run: Run | None = None
        super().__init__(
            SFTModule,
            SFTDataModule,
            trainer_class=Trainer,
            save_config_callback=None,
            parser_class=Parser,
            parser_kwargs={
                "prog": f"lit_sft {command}",
                "description": description,
                "dump_header": None,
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
            help="Seeds the adapter, dropout and the data's order.",
        )
        add(
            "--run",
            type=str | None,
            help="The run folder. By default a new one to train, else the latest.",
        )
        add("--ckpt_path", type=str | None, help="A checkpoint: last, best, or a file.")
        if self.command in _EVALUATING:
            add("--base", action="store_true", help="Use the untuned model.")
        if self.command not in SPLITS:
            add("--json", action="store_true", help="Print JSON in place of tables.")
        if self.command == "plan":
            add("--device_memory", type=float | None, help="GB on a card. By default this one's.")

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Saver, "checkpoint")
        parser.link_arguments("model.name_or_path", "data.model")
        parser.link_arguments("model.revision", "data.revision")
        parser.link_arguments("seed_everything", "data.seed")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """Parse once to learn which run is meant, then again on top of that run's config."""
        given = self.given = self.config = parser.parse_args(self.arguments)
        require(
            0 <= given.seed_everything < 2**32, "seed_everything must be in [0, 2^32). Change it."
        )
        self.run = Run(Path(given.run).expanduser()) if given.run else None
        self.source = source = self._source_run()
        if source is not None:
            saved = source.config()
            saved["trainer"].pop("num_nodes", None)  # a lone machine would wait for the others
            saved["model"]["adapter"] = None  # the run's own has replaced it
            if given.trainer.strategy != "auto":  # or the two strategies' options would mix
                saved["trainer"].pop("strategy", None)
            self.config = parser.parse_args(self.arguments, parser.parse_object(saved))
            log.info(
                f"Using the {'run' if source == self.run else 'config of the run'} {source.path}"
            )

    def _source_run(self) -> Run | None:
        """The run whose saved config applies. It is also the run to write to, if none is named."""
        given = self.given
        base, adapter = given.get("base"), given.model.adapter
        if self.command in _EVALUATING:
            require(
                sum(map(bool, (base, adapter, given.ckpt_path))) < 2,
                "--base, --model.adapter and --ckpt_path each choose the weights. Give one.",
            )
        elif not given.ckpt_path:
            return None
        if given.ckpt_path not in (None, "last", "best"):
            owner = Run(Path(given.ckpt_path).parent.parent)
            if not owner.config_file.exists():
                return self.run if self.run and self.run.config_file.exists() else None
            if self.command in _EVALUATING:  # training on from an old step gets a new folder
                self.run = self.run or owner
            return owner
        if self.command in _EVALUATING and (base or adapter):
            source = self.run or Run.latest()
            if source is None or not source.config_file.exists():
                return None
            if self.run is None:
                saved = source.config()["model"]["name_or_path"]
                probe = self.parser.parse_args([f"--model.name_or_path={saved}", *self.arguments])
                if _portable(probe.model.name_or_path) != _portable(saved):
                    return None
                self.run = source if base else None
            return source
        source = Run.find(given.run)
        self.run = None if (self.command, given.ckpt_path) == ("fit", "best") else source
        return source

    def before_instantiate_classes(self) -> None:
        model, data = self.config.model, self.config.data
        # Settled in the config, so that the run's saved one has it. An earlier run's comes last.
        chosen = base_revision(model.name_or_path, self.given.model.revision, model.adapter)
        data.revision = model.revision = chosen or model.revision
        if self.config.trainer.accelerator == "cpu":
            # DeepSpeed takes a GPU if there is one, and decides when the strategy imports it.
            os.environ.setdefault("DS_ACCELERATOR", "cpu")

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:
            # What a strategy's or a callback's constructor raises comes back only as text.
            reasons = re.findall(r"^\s+- (?!Expected a|Does not validate)(.+)", str(error), re.M)
            if not reasons:
                raise
            raise UserError(reasons[0]) from error

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        """`check` and `plan` need none, and may speak of devices that are not here."""
        return super().instantiate_trainer(**kwargs) if self.command in SPLITS else None

    def job(self) -> Job:
        assert isinstance(self.trainer, Trainer)
        return Job(self.trainer, self.model, self.datamodule, self.config_init.checkpoint, self.run)

    def dump(self) -> str:
        """The config to save. Its paths hold from any working folder."""
        config = self.config.clone()
        for key in ("model.name_or_path", "model.adapter", "trainer.strategy.init_args.config"):
            if isinstance(config.get(key), str):
                config[key] = _portable(config[key])
        for key in (f"data.{split}" for split in SPLITS.values()):
            if sources := config[key]:
                paths = list(map(absolute, as_list(sources)))
                config[key] = paths[0] if isinstance(sources, str) else paths
        saved = yaml.safe_load(self.parser.dump(config, skip_none=False))
        # Lightning's options at their defaults are left out: a later release may not have them.
        defaults = self.parser.get_defaults().trainer
        saved["trainer"] = {
            k: v for k, v in saved["trainer"].items() if config.trainer[k] != defaults[k]
        }
        kept = ("seed_everything", "model", "data", "checkpoint", "trainer")
        return yaml.safe_dump(
            {key: saved[key] for key in kept}, allow_unicode=True, sort_keys=False
        )


def _portable(name_or_path: str) -> str:
    return absolute(name_or_path) if Path(name_or_path).expanduser().exists() else name_or_path


def _with_config_paths(arguments: list[str]) -> list[str]:
    """Let `--config zero2` mean the shipped file, wherever the command is run."""
    result: list[str] = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if equals and flag == "--config":
            result.append(flag)
            argument = value
        if (
            result[-1:] in (["--config"], ["-c"])
            and not Path(argument).is_file()
            and "{" not in argument
        ):
            shipped = {path.stem: path for path in CONFIGS.glob("*.yaml")}
            name = argument.removeprefix("configs/").removesuffix(".yaml")
            require(
                name in shipped,
                f"There is no config {argument}.{suggest(name, shipped)} Give a YAML file, or one "
                f"of: {', '.join(sorted(shipped))}.",
            )
            argument = str(shipped[name])
        result.append(argument)
    return result


def _for_fit(arguments: list[str]) -> list[str]:
    """`plan`'s arguments without its own, and without the choices that it makes."""
    options: list[list[str]] = []
    for argument in arguments:
        if argument.startswith("-"):
            options.append([argument])
        else:
            options[-1].append(
                Path(argument).stem if Path(argument).parent == CONFIGS else argument
            )
    return [
        word
        for option in options
        if not option[0].startswith(("--json", "--device_memory", "--trainer.strategy"))
        and not (option[0] in ("--config", "-c") and option[-1] in CHOICES)
        for word in option
    ]


def run_command(command: str, arguments: list[str], description: str) -> None:
    cli = CLI(command, arguments, description)
    model, data, config = cli.model, cli.datamodule, cli.config
    if command == "check":
        check(model, data, config.json)
    elif command == "plan":
        plan(
            model, data, config.trainer, config.device_memory, _for_fit(cli.arguments), config.json
        )
    else:
        _run_loop(cli, command)


def _run_loop(cli: CLI, command: str) -> None:
    job, ckpt_path = cli.job(), cli.config.ckpt_path
    checkpoint = (cli.source or Run(Path())).checkpoint(ckpt_path) if ckpt_path else None
    if command == "fit":
        job.fit(cli.dump(), checkpoint)
    elif cli.config.base or cli.config.model.adapter:
        job.evaluate(command, None, cli.config.base)
    else:
        adapter = checkpoint.adapter if checkpoint else Run.find(cli.given.run).adapter()
        job.evaluate(command, adapter, base=False)
