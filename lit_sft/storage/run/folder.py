"""The run folder: where it is, and what lies where in it."""

import itertools
import os
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lit_sft.console import log, warn_once
from lit_sft.errors import UserError, require
from lit_sft.models.trained import Provenance, TunedWeights
from lit_sft.parsing import read_json
from lit_sft.storage import checkpoint as checkpoint_files
from lit_sft.storage import full_run, locks
from lit_sft.storage.adapter import read_adapter
from lit_sft.storage.checkpoint import Checkpoint, Content
from lit_sft.storage.run import config_file
from lit_sft.storage.tensor_file import Damaged

LOGS = Path("logs")
_HISTORY = LOGS / ".runs"  # a line for each `fit` from the working folder, with its run's path
_CONFIG = "config.yaml"
_CONFIG_BESIDE = "config.run.yaml"  # where the first is the user's own
_USE_CHECKPOINT = "Or use the run's checkpoint: --ckpt_path last"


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
        """The last one that was trained from the working folder, wherever it lies."""
        lines = _HISTORY.read_bytes().splitlines() if _HISTORY.is_file() else []
        for run in (cls(Path(os.fsdecode(line))) for line in reversed(lines)):
            if run.config_file.exists():
                return run
        # The history lacks the runs that were copied here, and those of earlier releases.
        folders = itertools.chain(LOGS.glob("*/"), LOGS.glob("*/*/"))
        runs = [run for run in map(cls, folders) if run.config_file.exists()]
        return max(runs, key=lambda run: run.config_file.stat().st_mtime_ns, default=None)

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
        beside = self.path / _CONFIG_BESIDE
        return beside if beside.exists() else self.path / _CONFIG

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def adapter_dir(self) -> Path:
        return self.path / "adapter"

    @property
    def model_dir(self) -> Path:
        return self.path / "model"

    @property
    def is_full(self) -> bool:
        """Whether what it has saved is a whole model, and no adapter."""
        return (self.model_dir / full_run.WEIGHTS).exists() and not self._has_adapter

    @property
    def trained_dir(self) -> Path:
        return self.model_dir if self.is_full else self.adapter_dir

    @property
    def _has_adapter(self) -> bool:
        return any(self.adapter_dir.glob("adapter_model.*"))

    @property
    def results_file(self) -> Path:
        return self.path / "train_results.json"

    @property
    def last_checkpoint(self) -> Path:
        """last.ckpt, or the latest step's file in a run that keeps none."""
        path = self.checkpoints / "last.ckpt"
        return path if path.exists() else max(self.checkpoints.glob("step-*.ckpt"), default=path)

    @property
    def best_checkpoint(self) -> Path:
        return self.checkpoints / "best.ckpt"

    def holds_results(self) -> bool:
        has_checkpoints = any(self.checkpoints.glob("*.ckpt"))
        return self._has_adapter or has_checkpoints or full_run.holds_weights(self.model_dir)

    # Writing

    def writing(self, part: str | None, job: str) -> AbstractContextManager[None]:
        """The lock on a folder of predictions. With no `part`, on all that only `fit` writes."""
        lock_file = self.path / ".locks" / f"{part or 'fit'}.lock"
        other_way = "use a copy of the run" if part else "choose another --run"
        return locks.writing(self.path / (part or ""), lock_file, job, other_way)

    def make_latest(self) -> None:
        """One short append cannot mix with that of a job which starts at the same time."""
        path, here = self.path.absolute(), Path.cwd()
        # A relative path still holds when the whole project has moved.
        line = os.fsencode(path.relative_to(here) if path.is_relative_to(here) else path)
        try:
            LOGS.mkdir(exist_ok=True)
            with _HISTORY.open("ab") as file:
                file.write(line + b"\n")
        except OSError as error:
            log.warning(
                f"Could not write {_HISTORY}: {error.strerror}. Later commands will find this run "
                f"only with --run {shlex.quote(str(self.path))}."
            )

    def refuse_overwriting(self, resumed_from: str | Path | None) -> None:
        """A run with results may only go on from where it stopped, unless that file is damaged."""
        if not self.holds_results():
            return
        last = self.last_checkpoint
        start = Path(resumed_from).resolve() if resumed_from else None
        if start == last.resolve():
            return
        if start and start.parent == self.checkpoints.resolve() and not _is_whole(last):
            warn_once(f"{last} is damaged or missing. What came after {start.name} is replaced.")
            return
        if last.exists():
            fix = "Resume it with --ckpt_path last, or choose another --run."
        else:
            fix = f"It has no checkpoint to resume, so choose another --run. {self.how_to_reuse()}"
        raise UserError(f"{self.path} already holds results. {fix}")

    def refuse_replacing_model(self) -> None:
        """A full run writes model/, which may be where the user keeps a model of their own."""
        weights = [*self.model_dir.glob("*.safetensors"), *self.model_dir.glob("*.bin")]
        require(
            not weights or self.holds_results(),
            f"A full run would replace the model in {self.model_dir}. Choose another --run.",
        )

    def write_config(self, config: dict[str, Any], given: Collection[Path]) -> None:
        """`given` are the config files of the command. A user's own file is never replaced."""
        path = self.config_file
        if path.exists() and path.name == _CONFIG:
            is_given = any(path.samefile(other) for other in given)
            is_edited = not config_file.is_as_written(path)
            # The config of a run with results is ours, even if the user has mended a path in it.
            is_theirs = (
                (is_given and is_edited) if self.holds_results() else (is_given or is_edited)
            )
            if is_theirs:
                log.info(f"{path} is kept. The run's own settings are in {_CONFIG_BESIDE}.")
                path = self.path / _CONFIG_BESIDE
        config_file.write(path, config)

    # Reading

    def config(self) -> dict[str, Any]:
        return config_file.read(self.config_file)

    def checkpoint(self, name: str) -> Path:
        """`last`, `best`, or a file."""
        path = {"last": self.last_checkpoint, "best": self.best_checkpoint}.get(name, Path(name))
        if path.is_file():
            return path
        if name not in ("last", "best"):
            fix = "Give last, best or a file."
        elif self.last_checkpoint.exists():
            fix = "Only a run that has been validated has one; use --ckpt_path last."
        elif self.holds_results():
            fix = self.how_to_recover()
        else:
            fix = "Nothing is saved yet. If the run has ended, start it again without --ckpt_path."
        raise UserError(f"There is no {path}. {fix}")

    def trained(self, ckpt_path: str | None = None, base: str | None = None) -> TunedWeights:
        """What the run has learned, or one of its checkpoints. `base` is its model's source."""
        if ckpt_path:
            path = str(self.checkpoint(ckpt_path))
            return Checkpoint.of(read_checkpoint(path), path).trained
        require(
            self.holds_results(),
            f"The run {self.path} has saved nothing. If it is still going, wait for its first "
            "checkpoint. Or name another with --run DIR.",
        )
        if not self._has_finished():
            log.warning(f"The run {self.path} has not finished. This is what it has last saved.")
        try:
            trained = self.saved(base)
        except UserError as error:
            if not self.last_checkpoint.exists():
                raise
            raise UserError(f"{error}\n{_USE_CHECKPOINT}") from error
        trained.provenance = trained.provenance or self._provenance_by_checkpoint(trained)
        return trained

    def saved(self, base: str | None = None) -> TunedWeights:
        """What adapter/ or model/ holds."""
        if self.is_full:
            return full_run.read_weights(self.model_dir, f"Copy it again. {_USE_CHECKPOINT}")
        return read_adapter(str(self.adapter_dir), base)

    def _has_finished(self) -> bool:
        with suppress(OSError, UserError):
            return "stopped_by" not in read_json(self.results_file)
        return False

    def _provenance_by_checkpoint(self, adapter: TunedWeights) -> Provenance | None:
        """For an adapter that does not hold its own, as those of version 1 do not."""
        checkpoint = next(self._whole_checkpoints(), None)
        if checkpoint is None or checkpoint.trained.provenance is None:
            log.warning(
                f"Nothing in {self.path} tells its base model's weights. They go unchecked."
            )
            return None
        if checkpoint.trained.digest() == adapter.digest():
            return checkpoint.trained.provenance
        log.warning(f"{self.adapter_dir} is not the adapter of {checkpoint.trained.label}.")
        return replace(checkpoint.trained.provenance, step=None)

    # After damage

    def _whole_checkpoints(self) -> Iterator[Checkpoint]:
        """last.ckpt, then the steps' files from the latest back, then best.ckpt."""
        steps = sorted(self.checkpoints.glob("step-*.ckpt"), reverse=True)
        for path in (self.checkpoints / "last.ckpt", *steps, self.best_checkpoint):
            with suppress(UserError):
                yield Checkpoint.load(path)

    def how_to_recover(self) -> str:
        whole = next(self._whole_checkpoints(), None)
        if whole is None:
            return f"The run has no whole checkpoint. {self.how_to_reuse()}"
        options = shlex.join(["--run", str(self.path), "--ckpt_path", whole.trained.label])
        return f"The last whole checkpoint is of step {whole.step}. To use it:\n  {options}"

    def how_to_reuse(self) -> str:
        """For a run that cannot be resumed."""
        options = ["--config", str(self.config_file)]
        if self.is_full:  # the new tokens are that model's own now
            options += ["--model.name_or_path", str(self.model_dir), "--model.new_tokens", "null"]
        else:
            options += ["--model.adapter", str(self.adapter_dir)]
        start = self.trained_dir.name
        return f"To start a new run from its {start}:\n  lit_sft fit {shlex.join(options)}"


def step_file(step: int) -> str:
    return f"step-{step:08d}.ckpt"


def read_checkpoint(path: str | Path) -> Content:
    """A damaged file is refused with the way to go on."""
    try:
        return checkpoint_files.read(path, partial(_how_to_recover, path))
    except Damaged as error:
        raise UserError(f"{error} {_how_to_recover(path)}") from error


def _how_to_recover(checkpoint: str | Path) -> str:
    run = Run.holding(checkpoint)
    return run.how_to_recover() if run else "Copy it again, or give another with --ckpt_path."


def _is_whole(path: Path) -> bool:
    try:
        checkpoint_files.read_checked(path)
    except UserError:
        return False
    return True
