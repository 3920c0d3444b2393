"""A folder of predictions and scores, such as a run's test/, and the lines of its predictions.

An *evaluation spec* is everything that decides the predictions: the weights, the data and the
settings. The folder holds the latest job's files. When a job has a different spec, the previous
files move to a folder beside it.
"""

import itertools
import json
import math
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_sft import checksums, files
from lit_sft.console import log, warn_once
from lit_sft.data.formats import jsonstream
from lit_sft.data.formats.files import read_rows
from lit_sft.data.formats.jsonstream import BadRow
from lit_sft.errors import UserError, list_some, require
from lit_sft.metrics.names import CUT_OFF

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

# Fields of a line of PREDICTIONS
SOURCE_NAME = "source_name"  # the `name` of the record's source, if the source has one
SCORES = "scores"  # the line's own scores
_LINE_SCORES = {"rouge-l", "loss", "tokens"}  # every scored line has at least these
_TEXT = str | int | float  # a spreadsheet or another tool may have turned text into a number

EvaluationSpec = dict[str, Any]
Line = dict[str, Any]  # of PREDICTIONS: a record's own fields, and the fields that lit_sft adds
Entry = dict[str, Any]  # a line of PARTIAL, whose "index" is the record's position in its split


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


class PartialFile:
    """Results are appended to this file as they finish, so that a stopped job can resume.

    Each line has a checksum and the job's `key`, which is a digest of everything that the results
    depend on. A line with another key is from a different job, and is dropped.
    """

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key

    def start(self, keep: bool) -> list[Entry]:
        """Empty the file, or with `keep`, keep and return an earlier job's intact entries."""
        entries = self._intact_entries() if keep and self.path.exists() else []
        files.write(self.path, self._lines(entries))
        return entries

    def _intact_entries(self) -> list[Entry]:
        with self.path.open("rb") as file:
            read = list(map(checksums.verified, file))
        if lost := read.count(None):
            log.warning(f"{self.path}: {lost:,} damaged line(s) will be computed again.")
        return [entry for entry in read if entry and entry.get("subject") == self.key]

    def add(self, entries: Iterable[Entry]) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(self._lines(entries))
        except OSError as error:
            raise files.CannotWrite(self.path, error) from error

    def _lines(self, entries: Iterable[Entry]) -> bytes:
        keyed = (entry | {"subject": self.key} for entry in entries)
        return b"".join(json_line(checksums.with_checksum(entry)) for entry in keyed)


def json_line(value: dict[str, Any]) -> bytes:
    text = jsonstream.dumps(value)
    # Some readers end a line at these three characters, which JSON leaves unescaped.
    text = re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")


def make_line(
    fields: Line,
    prediction: str,
    reference: str | None,
    reasoning: str,
    is_cut_off: bool,
    source_name: str | None = None,
) -> Line:
    """Other tools read `label` and `predict`, so a record's field of such a name is renamed.

    With no `reference`, a record's own `label` stays, since it may be the answer.
    """
    ours: Line = {"label": reference or "", "predict": prediction, CUT_OFF: is_cut_off}
    if reference is None and "label" in fields:
        del ours["label"]
    if reasoning:
        ours["reasoning"] = reasoning
    if source_name:
        ours[SOURCE_NAME] = source_name
    clashes = [name for name in ours if name in fields and str(fields[name]) != str(ours[name])]
    moved = {_unused_name(name, "record_", fields): fields[name] for name in clashes}
    return fields | moved | ours


def scores_field(taken: Container[str]) -> str:
    """A name for the field of each line's scores. `taken` are the fields of all records."""
    return _unused_name(SCORES, "predict_", taken)


def added_scores(line: Line) -> str | None:
    """Guess the field of a line's scores, for a file whose RESULTS are missing."""
    for name, value in reversed(line.items()):
        if name.endswith(SCORES) and isinstance(value, dict) and value.keys() >= _LINE_SCORES:
            return name
    return None


def reference_of(line: Line) -> str:
    """A record with no answer keeps its own `label`, which may not be text."""
    return str(line["label"]) if isinstance(line.get("label"), _TEXT) else ""


def read_lines(path: Path, needs_labels: bool = True) -> Iterator[Line]:
    """Accepts any data format, because users edit these files and other tools write them."""
    for place, row in read_rows(path, lambda names: {"predict", "label"} <= set(names)):
        if isinstance(row, BadRow):
            raise UserError(f"{path}, {place}: {row.message}.")
        for name in ("predict", "label") if needs_labels else ("predict",):
            require(
                isinstance(row, dict) and isinstance(row.get(name), _TEXT),
                f"{path}, {place}: the field {name!r} is missing or is not text. "
                "Give each record `predict` and `label`.",
            )
        yield row


def _unused_name(name: str, prefix: str, taken: Container[str]) -> str:
    while name in taken:
        name = prefix + name
    return name
