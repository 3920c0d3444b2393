"""The run folder: where it is, and what lies where in it."""

import copy
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_sft.console import log
from lit_sft.data.sources import absolute
from lit_sft.errors import UserError, require
from lit_sft.models.lora import Adapter
from lit_sft.models.source import at_revision
from lit_sft.storage.adapter import read_adapter
from lit_sft.storage.checkpoint import Checkpoint

LOGS = Path("logs")


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def new(cls, model: str, root: Path = Path()) -> "Run":
        """`logs/<name>/version_N`. Making the folder claims it, so jobs may start together."""
        parent = root / LOGS / (Path(model).name or "model")
        parent.mkdir(parents=True, exist_ok=True)
        found = (re.fullmatch(r"version_(\d+)", path.name) for path in parent.iterdir())
        number = max((int(match[1]) + 1 for match in found if match), default=0)
        while True:
            try:
                (parent / f"version_{number}").mkdir()
            except FileExistsError:
                number += 1
            else:
                return cls(parent / f"version_{number}")

    @classmethod
    def latest(cls) -> "Run | None":
        configs = itertools.chain(LOGS.glob("*/config.yaml"), LOGS.glob("*/*/config.yaml"))
        newest = max(configs, key=lambda path: path.stat().st_mtime_ns, default=None)
        return cls(newest.parent) if newest else None

    @classmethod
    def find(cls, path: str | Path | None) -> "Run":
        """The run at `path`, or the latest."""
        run = cls(Path(path).expanduser()) if path else cls.latest()
        if run is None or not run.config_file.exists():
            raise UserError(
                f"There is no run in {path or f'{LOGS}/'}. Name one with --run DIR, or make "
                "one with `lit_sft fit`. Scoring needs none with --base or --model.adapter DIR."
            )
        return run

    @classmethod
    def holding(cls, checkpoint: str | Path) -> "Run | None":
        """The run that a checkpoint file lies in, if it does."""
        run = cls(Path(checkpoint).parent.parent)
        return run if run.config_file.exists() else None

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def adapter_dir(self) -> Path:
        return self.path / "adapter"

    @property
    def results_file(self) -> Path:
        return self.path / "train_results.json"

    def holds_results(self) -> bool:
        return any(self.adapter_dir.glob("adapter_model.*")) or any(self.checkpoints.glob("*.ckpt"))

    def refuse_overwriting(self, resumed_from: str | Path | None) -> None:
        """A run with results may only go on from where it stopped."""
        goes_on = resumed_from and Path(resumed_from).resolve() == self.last_checkpoint.resolve()
        require(
            goes_on or not self.holds_results(),
            f"{self.path} already holds results. Resume it with --ckpt_path last, or choose "
            "another --run.",
        )

    @property
    def last_checkpoint(self) -> Path:
        """last.ckpt, or the latest step's file in a run that keeps none."""
        path = self.checkpoints / "last.ckpt"
        return path if path.exists() else max(self.checkpoints.glob("step-*.ckpt"), default=path)

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoints / "best.ckpt"

    def config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config_file.read_bytes())
            config["model"]["name_or_path"]
        except (yaml.YAMLError, KeyError, TypeError) as error:
            raise UserError(f"{self.config_file} is not a run's config. Check --run.") from error
        return config

    def base_model(self) -> str:
        """Its folder or hub name, with the run's revision."""
        model = self.config()["model"]
        return at_revision(model["name_or_path"], model.get("revision"))

    def checkpoint(self, name: str) -> Path:
        """`last`, `best`, or a file."""
        if name == "last":
            path = self.last_checkpoint
            fix = "The run ended before its first checkpoint; start it again without --ckpt_path"
        elif name == "best":
            path = self.best_checkpoint
            fix = "Only a run with validation data has one; use --ckpt_path last"
        else:
            path = Path(name)
            fix = "Give last, best or a file"
        require(path.is_file(), f"There is no {path}. {fix}.")
        return path

    def adapter(self, ckpt_path: str | None = None) -> Adapter:
        """The run's adapter, or that of one of its checkpoints."""
        if ckpt_path:
            return Checkpoint.load(self.checkpoint(ckpt_path)).adapter
        require(
            self.holds_results(),
            f"The run {self.path} ended before it saved anything. Name another with --run DIR.",
        )
        if not self.results_file.exists():
            log.warning(f"The run {self.path} has not finished. This is its last saved adapter.")
        return read_adapter(str(self.adapter_dir))


def portable(name_or_path: str) -> str:
    """A hub name as it is, and a path as seen from any working folder."""
    return absolute(name_or_path) if Path(name_or_path).expanduser().exists() else name_or_path


def config_text(config: dict[str, Any]) -> str:
    """A run's config.yaml. Its paths hold from any working folder."""
    config = copy.deepcopy(config)
    model, data = config["model"], config["data"]
    for key in ("name_or_path", "adapter"):
        if model.get(key):
            model[key] = portable(model[key])
    for split in ("train", "val", "test", "predict"):
        if isinstance(data.get(split), str):
            data[split] = absolute(data[split])
        elif data.get(split):
            data[split] = [absolute(source) for source in data[split]]
    strategy = config["trainer"].get("strategy")
    options = strategy.get("init_args", {}) if isinstance(strategy, dict) else {}
    if isinstance(options.get("config"), str):  # DeepSpeed's file
        options["config"] = portable(options["config"])
    return yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
