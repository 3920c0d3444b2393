"""A run: finding it, reading its weights, and the checks that protect its results."""

import base64
import os
import re
import shlex
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lit_sft import checksums, files
from lit_sft.console import log, warn_once
from lit_sft.data.tokenize import overlap
from lit_sft.data.tokenize.cache import Samples
from lit_sft.errors import UserError, require
from lit_sft.models.trained import FULL, LORA, Finetuning, Provenance, TunedWeights
from lit_sft.models.tuning import adapter_names
from lit_sft.parsing import read_json
from lit_sft.storage import checkpoint as checkpoint_files
from lit_sft.storage import full_run, locks, old_formats
from lit_sft.storage import reference as reference_files
from lit_sft.storage.adapter import read_as_stored
from lit_sft.storage.checkpoint import START_OPTION, Checkpoint, CheckpointDict
from lit_sft.storage.run import config_file
from lit_sft.storage.run.layout import CONFIG, CONFIG_BESIDE, HISTORY, LOGS, RunLayout, started_here
from lit_sft.storage.tensor_file import Damaged

_TRAIN_INPUTS = "train_inputs.json"
_USE_CHECKPOINT = "Or use the run's checkpoint: --ckpt_path last"


class Run(RunLayout):
    @classmethod
    def new(cls, model: str, root: Path = Path()) -> "Run":
        """Create `logs/<name>/version_N`. Jobs that start together get different folders."""
        parent = root / LOGS / (Path(model).name or "model")
        parent.mkdir(parents=True, exist_ok=True)
        found = (re.fullmatch(r"version_(\d+)", path.name) for path in parent.iterdir())
        number = max((int(match[1]) + 1 for match in found if match), default=0)
        while True:
            with suppress(FileExistsError):
                (parent / f"version_{number}").mkdir()
                return cls(parent / f"version_{number}")
            number += 1

    @classmethod
    def latest(cls) -> "Run | None":
        """The latest run that was started from the working folder, wherever the run is."""
        for run in map(cls, reversed(started_here())):
            if run.config_file.exists():
                return run
        # The history lacks runs that were copied here, and runs of older releases.
        folders = [*LOGS.glob("*/"), *LOGS.glob("*/*/")]
        runs = [run for run in map(cls, folders) if run.config_file.exists()]
        return max(runs, key=lambda run: run.config_file.stat().st_mtime_ns, default=None)

    @classmethod
    def find(cls, path: str | Path | None) -> "Run":
        """The run at `path`, or the latest."""
        run = cls(Path(path).expanduser()) if path else cls.latest()
        if run is None or not run.config_file.exists():
            raise UserError(
                f"There is no run in {path or f'{LOGS}/'}. Name one with --run DIR, or make one "
                "with `lit_sft fit`. With --base or --model.adapter DIR, scoring needs no run."
            )
        return run

    @classmethod
    def holding(cls, checkpoint: str | Path) -> "Run | None":
        """The run that contains a checkpoint file, if any does."""
        # `parent` cannot leave the working folder, as it must for a bare name such as best.ckpt.
        run = cls(Path(os.path.normpath(Path(checkpoint).expanduser() / ".." / "..")))
        return run if run.is_run else None

    @property
    def reference_dir(self) -> Path:
        return self.path / reference_files.FOLDER

    @property
    def finetuning(self) -> Finetuning:
        """Judged by the saved weights, so it is LORA until the run has saved any."""
        has_model = (self.model_dir / full_run.WEIGHTS).exists()
        return FULL if has_model and not self._has_adapter else LORA

    @property
    def weights_dir(self) -> Path:
        return self.path / self.finetuning.product

    @property
    def _has_adapter(self) -> bool:
        return any(self.adapter_dir.glob("adapter_model.*"))

    def holds_results(self) -> bool:
        has_checkpoints = any(self.checkpoints.glob("*.ckpt"))
        return self._has_adapter or has_checkpoints or full_run.holds_weights(self.model_dir)

    def resumes_from_start(self, ckpt_path: str | Path | None) -> bool:
        """Whether `ckpt_path` asks to resume a run that has saved only its reference so far.

        Such a run has no checkpoint. It still accepts `--ckpt_path last`, so that the same command
        resumes a run wherever it was stopped.
        """
        return ckpt_path == "last" and self.reference_dir.is_dir() and not self.holds_results()

    # Writing

    def writing(self, part: str | None, job: str) -> AbstractContextManager[None]:
        """Lock the results folder `part`, such as test. With None, lock what only `fit` writes."""
        alternative = "use a copy of the run" if part else "choose another --run"
        return locks.writing(self.path / (part or ""), self.lock_file(part), job, alternative)

    def make_latest(self) -> None:
        """Append this run to the history. A short append is atomic, so it needs no lock."""
        path, here = (self.tuned_in or self).path.absolute(), Path.cwd()
        # A relative path stays valid if the project's folder is moved.
        line = os.fsencode(path.relative_to(here) if path.is_relative_to(here) else path)
        try:
            LOGS.mkdir(exist_ok=True)
            with HISTORY.open("ab") as file:
                file.write(line + b"\n")
        except OSError as error:
            log.warning(
                f"Could not write {HISTORY}: {error.strerror}. Later commands will find this run "
                f"only with --run {shlex.quote(str(self.path))}."
            )

    def refuse_overwriting(self, resumed_from: str | Path | None) -> None:
        """A run with results may only resume from its last checkpoint, unless that is damaged."""
        self._refuse_while_searching()
        if not self.holds_results():
            return
        last = self.last_checkpoint
        start = Path(resumed_from).resolve() if resumed_from else None
        if start == last.resolve():
            return
        if start and start.parent == self.checkpoints.resolve() and not _if_intact(last):
            warn_once(f"{last} is damaged or missing. Steps after {start.name} are trained again.")
            return
        if last.exists():
            fix = "Resume it with --ckpt_path last, or choose another --run."
        else:
            fix = f"It has no checkpoint to resume, so choose another --run. {self.how_to_reuse()}"
        raise UserError(f"{self.path} already holds results. {fix}")

    def _refuse_while_searching(self) -> None:
        require(
            not self.search_file.exists(),
            f"{self.path} has not finished trying learning rates. To resume it:\n"
            f"  lit_sft tune --run {shlex.quote(str(self.path))} --ckpt_path last",
        )

    def refuse_replacing_model(self) -> None:
        """A full run writes model/, where the user may keep a model of their own."""
        weights = [*self.model_dir.glob("*.safetensors"), *self.model_dir.glob("*.bin")]
        require(
            not weights or self.holds_results(),
            f"A full run would replace the model in {self.model_dir}. Choose another --run.",
        )

    def write_config(self, config: dict[str, Any], given: Collection[Path]) -> None:
        """`given` are the config files of the command. A user's own file is never replaced."""
        path = self.config_file
        if path.exists() and path.name == CONFIG:
            is_given = any(path.samefile(other) for other in given)
            is_edited = not config_file.is_as_written(path)
            # A run with results owns its config, even if the user has corrected a path in it.
            if (is_given and is_edited) if self.holds_results() else (is_given or is_edited):
                log.info(f"{path} is kept. The run's own settings are in {CONFIG_BESIDE}.")
                path = self.path / CONFIG_BESIDE
        config_file.write(path, config)

    def write_train_inputs(self, train: Samples) -> None:
        """Store hashes, so that a later test can count its overlap even if the data has changed."""
        packed = base64.b64encode(overlap.hashes_of(train).astype("<i8").tobytes()).decode()
        content = {"train_tokens": train.notes.digest, "hashes": packed}
        files.write_json(self.path / _TRAIN_INPUTS, checksums.with_checksum(content))

    # Reading

    def config(self) -> dict[str, Any]:
        return old_formats.with_added_settings(config_file.read(self.config_file))

    def find_train_inputs(self, weights: Provenance | None, samples: Samples) -> np.ndarray | None:
        """For each of the `samples`, whether this run trained the `weights` on the same input.

        None if the hashes are missing or damaged, or if the weights were trained on other data.
        """
        path = self.path / _TRAIN_INPUTS
        content = checksums.verified(path.read_bytes()) if path.is_file() else None
        if content is None or weights is None or content["train_tokens"] != weights.train_tokens:
            return None
        return overlap.find(samples, np.frombuffer(base64.b64decode(content["hashes"]), "<i8"))

    def checkpoint(self, name: str) -> Path:
        """`last`, `best`, or a file."""
        aliases = {"last": self.last_checkpoint, "best": self.best_checkpoint}
        path = aliases.get(name) or Path(name).expanduser()
        if path.is_file():
            return path
        self._refuse_while_searching()
        if name not in ("last", "best"):
            fix = "Give last, best or a file."
        elif self.last_checkpoint.exists():
            fix = "Only a run that has been validated has one; use --ckpt_path last."
        elif self.holds_results():
            fix = self.how_to_recover()
        else:
            fix = "Nothing is saved yet. If the run has ended, start it again without --ckpt_path."
        raise UserError(f"There is no {path}. {fix}")

    def read_weights(self, ckpt_path: str | None = None, base: str | None = None) -> TunedWeights:
        """The weights that the run saved last, or those of the checkpoint `ckpt_path`.

        If `base` names the base model, the weights are renamed to its current layer names.
        """
        if ckpt_path:
            path = str(self.checkpoint(ckpt_path))
            return Checkpoint.of(read_checkpoint(path), path, base).weights
        self._refuse_while_searching()
        require(
            self.holds_results(),
            f"The run {self.path} has saved nothing. If it is still going, wait for its first "
            "checkpoint. Or name another with --run DIR.",
        )
        if not self._has_finished():
            log.warning(f"The run {self.path} has not finished. Using its latest saved weights.")
        try:
            weights = self.read_weights_dir(base)
        except UserError as error:
            if not self.last_checkpoint.exists():
                raise
            raise UserError(f"{error}\n{_USE_CHECKPOINT}") from error
        weights.provenance = weights.provenance or self._provenance_from_checkpoint(weights)
        return adapter_names.convert_adapter(weights, base) if base else weights

    def read_weights_dir(self, base: str | None = None) -> TunedWeights:
        """The weights in adapter/ or model/ as they are stored, without checks of the run."""
        if self.finetuning == FULL:
            return full_run.read_weights(self.model_dir, f"Copy it again. {_USE_CHECKPOINT}")
        return read_as_stored(str(self.adapter_dir), base)

    def _has_finished(self) -> bool:
        with suppress(OSError, UserError):
            return "stopped_by" not in read_json(self.results_file)
        return False

    def _provenance_from_checkpoint(self, adapter: TunedWeights) -> Provenance | None:
        """For an adapter without lit_sft's metadata: an edited one, or one from release 0.1."""
        checkpoint = self._last_intact_checkpoint()
        if checkpoint is None or checkpoint.weights.provenance is None:
            log.warning(f"{self.path} stores no fingerprint, so its base model is not checked.")
            return None
        if checkpoint.weights.digest() == adapter.digest():
            return checkpoint.weights.provenance
        log.warning(f"{self.adapter_dir} is not the adapter of {checkpoint.weights.label}.")
        return replace(checkpoint.weights.provenance, step=None)

    # Recovering from damage

    def _last_intact_checkpoint(self) -> Checkpoint | None:
        steps = reversed(self.step_checkpoints)
        paths = [self.checkpoints / "last.ckpt", *steps, self.best_checkpoint]
        return next(filter(None, map(_if_intact, paths)), None)

    def how_to_recover(self) -> str:
        intact = self._last_intact_checkpoint()
        if intact is None:
            return f"The run has no intact checkpoint. {self.how_to_reuse()}"
        options = shlex.join(["--run", str(self.path), "--ckpt_path", intact.weights.label])
        return f"The last intact checkpoint is of step {intact.step}. To use it:\n  {options}"

    def how_to_reuse(self) -> str:
        """Advice for a run that cannot be resumed."""
        start = self.weights_dir
        options = ["--config", str(self.config_file), START_OPTION[self.finetuning], str(start)]
        if self.finetuning == FULL:  # the saved model already has the new tokens
            options += ["--model.new_tokens", "null"]
        return f"To start a new run from its {start.name}:\n  lit_sft fit {shlex.join(options)}"


def step_file(step: int) -> str:
    return f"step-{step:08d}.ckpt"


def read_checkpoint(path: str | Path) -> CheckpointDict:
    """Read a checkpoint into the current format. If it is damaged, the error says what to use."""
    run = Run.holding(path)
    copy_again = "Copy it again, or give another checkpoint with --ckpt_path."
    advise = run.how_to_recover if run else lambda: copy_again
    try:
        return checkpoint_files.read(path, advise)
    except Damaged as error:
        raise UserError(f"{error} {advise()}") from error


def _if_intact(path: Path) -> Checkpoint | None:
    with suppress(UserError):
        return Checkpoint.load(path)
    return None
