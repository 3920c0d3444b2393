"""The run folder: where it is, and what lies where in it."""

import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lit_sft.checkpoint import Checkpoint
from lit_sft.console import log
from lit_sft.errors import UserError, require
from lit_sft.models.lora import Adapter
from lit_sft.models.source import at_revision

LOGS = Path("logs")


@dataclass(frozen=True)
class Run:
    path: Path

    @classmethod
    def new(cls, model: str) -> "Run":
        """`logs/<name>/version_N`. Making the folder claims it, so jobs may start together."""
        parent = LOGS / (Path(model).name or "model")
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
                f"There is no run in {path or f'{LOGS}/'}. Name one with --run DIR, or make one "
                "with `lit_sft fit`. Scoring needs none with --base or --model.adapter DIR."
            )
        return run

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

    def refuse_overwriting(self, resumed: Checkpoint | None) -> None:
        """A run with results may only go on from where it stopped."""
        origin = resumed and Path(resumed.adapter.origin).resolve()
        require(
            not self.holds_results() or origin == self._last().resolve(),
            f"{self.path} already holds results. Resume it with --ckpt_path last, or choose "
            "another --run.",
        )

    def _last(self) -> Path:
        path = self.checkpoints / "last.ckpt"
        return path if path.exists() else max(self.checkpoints.glob("step-*.ckpt"), default=path)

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

    def checkpoint(self, name: str) -> Checkpoint:
        """`last`, `best`, or a file."""
        path = {"last": self._last(), "best": self.checkpoints / "best.ckpt"}.get(name, Path(name))
        fixes = {
            "last": "The run ended before its first checkpoint; start it again without --ckpt_path",
            "best": "Only a run with validation data has one; use --ckpt_path last",
        }
        require(
            path.is_file(), f"There is no {path}. {fixes.get(name, 'Give last, best or a file')}."
        )
        return Checkpoint.load(path)

    def adapter(self, ckpt_path: str | None = None) -> Adapter:
        """The run's adapter, or that of one of its checkpoints."""
        if ckpt_path:
            return self.checkpoint(ckpt_path).adapter
        require(
            self.holds_results(),
            f"The run {self.path} ended before it saved anything. Name another with --run DIR.",
        )
        if not self.results_file.exists():
            log.warning(f"The run {self.path} has not finished. This is its last saved adapter.")
        return Adapter.load(str(self.adapter_dir))
