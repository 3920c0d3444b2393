"""A folder of predictions and scores, such as a run's test/.

An *evaluation spec* is everything that decides the predictions: the weights, the data and the
settings. The folder holds the latest job's files. When a job has a different spec, the previous
files move to a folder beside it.
"""

import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_sft import checksums, files
from lit_sft.console import log, warn_once
from lit_sft.errors import list_some

PREDICTIONS = "generated_predictions.jsonl"
PARTIAL = "generated_predictions.partial.jsonl"
RESULTS = "predict_results.json"
SPEC = "subject.json"
_CONTENTS = (PREDICTIONS, PARTIAL, RESULTS)

# Keys of RESULTS
PREFIX = "predict_"  # begins the key of each score
BY_NAME = "by_name"  # the scores of each named source
FORGETTING_DATA = "forgetting_data"  # the digest of the general records' tokens
REWARD_USED = "reward"  # the definition of the reward, if the answers have one

EvaluationSpec = dict[str, Any]


def finite(scores: dict[str, float]) -> dict[str, float]:
    """Drop NaN and infinite scores, which JSON cannot hold."""
    for name, value in scores.items():
        if not math.isfinite(value):
            warn_once(f"{name} is {value}, so it is left out of the results. Check its metric.")
    return {name: value for name, value in scores.items() if math.isfinite(value)}


def prefixed(scores: dict[str, float]) -> dict[str, Any]:
    """The scores under the names that LLaMA-Factory's results use."""
    return {f"{PREFIX}{name}": value for name, value in finite(scores).items()}


def scored_files(provenance: dict[str, Any]) -> str:
    """The data files that were scored, for a message. A data set may have hundreds of shards."""
    return list_some([file["source"] for file in provenance["data"]["files"]], 5)


def spec_key(spec: EvaluationSpec) -> str:
    """A short digest of a spec, which stays the same if the run, the base or the data is moved."""

    def without_folders(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(without_folders, value))
        if not isinstance(value, dict):
            return value
        return {k: Path(v).name if k == "source" else without_folders(v) for k, v in value.items()}

    provenance = without_folders(spec["provenance"])
    # A digest ignores the order of keys, but the order of a schema's properties changes answers.
    generation = json.dumps(spec["generation"])
    return checksums.digest(spec | {"provenance": provenance, "generation": generation})[:8]


@dataclass(frozen=True)
class ResultsFolder:
    path: Path

    def read(self, name: str) -> dict[str, Any] | None:
        """None if the file is missing, has changed since it was written, or has no checksum."""
        file = self.path / name
        return checksums.verified(file.read_bytes()) if file.exists() else None

    def write(self, name: str, content: dict[str, Any]) -> None:
        files.write_json(self.path / name, checksums.with_checksum(content))

    def predictions_sha256(self) -> str:
        return checksums.file_sha256(self.path / PREDICTIONS)

    def make_room_for(self, spec: EvaluationSpec) -> None:
        """Move the files of another spec out, and bring back any earlier files of this spec."""
        previous = self.read(SPEC)
        if previous and spec_key(previous) == spec_key(spec):
            return
        # Each validation of `fit` replaces the one before. Its scores are in the log.
        is_replaced = previous and previous["stage"] == spec["stage"] == "fit"
        if not is_replaced and any((self.path / name).exists() for name in _CONTENTS):
            aside = self._folder_for(previous) if previous else self._unused_folder()
            _move(self.path, aside)
            log.info(f"What was in {self.path} is now in {aside}")
        self.write(SPEC, spec)
        if (kept := self._folder_for(spec)).is_dir():
            _move(kept, self.path)
            if not any(kept.iterdir()):
                kept.rmdir()

    def _folder_for(self, spec: EvaluationSpec) -> Path:
        step = (spec["provenance"]["adapter"] or {}).get("step")
        name = self.path.name if step is None else f"{self.path.name}-step-{step}"
        return self.path.with_name(f"{name}-{spec_key(spec)}")

    def _unused_folder(self) -> Path:
        folders = (self.path.with_name(f"{self.path.name}-earlier-{n}") for n in itertools.count(1))
        return next(path for path in folders if not path.exists())


def warn_if_changed(predictions: Path) -> None:
    """Users edit and filter these files, so a change gives a warning and not an error."""
    folder = ResultsFolder(predictions.parent)
    results = folder.read(RESULTS) if predictions.name == PREDICTIONS else None
    if results and results["predictions_sha256"] != folder.predictions_sha256():
        log.warning(f"{predictions} has changed since {RESULTS} was written.")


def _move(source: Path, target: Path) -> None:
    """Move only our own files, because the folder may hold the user's too."""
    target.mkdir(exist_ok=True)
    for name in (*_CONTENTS, SPEC):
        if (source / name).exists():
            (source / name).replace(target / name)
