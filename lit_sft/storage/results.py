"""A folder of predictions and scores, such as a run's test/.

Its *subject* is all that decides the predictions: the weights, the data and the settings. The
folder holds the latest job's files. Those of another subject move to a folder beside it.
"""

import itertools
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
from lit_sft.errors import UserError, require
from lit_sft.metrics.scoring import CUT_OFF

PREDICTIONS = "generated_predictions.jsonl"
PARTIAL = "generated_predictions.partial.jsonl"
RESULTS = "predict_results.json"
SUBJECT = "subject.json"
PREFIX = "predict_"  # of each score in RESULTS
_CONTENTS = (PREDICTIONS, PARTIAL, RESULTS)
_FILES_NAMED = 5

Subject = dict[str, Any]


def finite(scores: dict[str, float]) -> dict[str, float]:
    """JSON has no NaN and no infinity."""
    for name, value in scores.items():
        if not math.isfinite(value):
            warn_once(f"{name} is {value}, so the results go without it. Check its metric.")
    return {name: value for name, value in scores.items() if math.isfinite(value)}


def prefixed(scores: dict[str, float]) -> dict[str, Any]:
    """The names that LLaMA-Factory's results have."""
    return {f"{PREFIX}{name}": value for name, value in finite(scores).items()}


def scored_files(provenance: dict[str, Any]) -> str:
    """The files that results are of, for a message. A data set may have hundreds of shards."""
    names = [file["source"] for file in provenance["data"]["files"]]
    more = f" and {len(names) - _FILES_NAMED:,} more" if len(names) > _FILES_NAMED else ""
    return ", ".join(names[:_FILES_NAMED]) + more


def key_of(subject: Subject) -> str:
    """A short name for a subject. It stays the same when the run, the base or the data move."""

    def without_folders(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(without_folders, value))
        if not isinstance(value, dict):
            return value
        return {k: Path(v).name if k == "source" else without_folders(v) for k, v in value.items()}

    return checksums.digest(without_folders(subject))[:8]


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

    def make_room_for(self, subject: Subject) -> None:
        """Move another subject's files out, and this one's back in, to go on with them."""
        previous = self.read(SUBJECT)
        if previous and key_of(previous) == key_of(subject):
            return
        # Each validation of `fit` replaces the one before. Its scores are in the log.
        is_replaced = previous and previous["stage"] == subject["stage"] == "fit"
        if not is_replaced and any((self.path / name).exists() for name in _CONTENTS):
            aside = self._place_of(previous) if previous else self._unused_place()
            _move((*_CONTENTS, SUBJECT), self.path, aside)
            log.info(f"What was in {self.path} is now in {aside}")
        self.write(SUBJECT, subject)
        if (kept := self._place_of(subject)).is_dir():
            _move((*_CONTENTS, SUBJECT), kept, self.path)
            if not any(kept.iterdir()):
                kept.rmdir()

    def _place_of(self, subject: Subject) -> Path:
        step = (subject["provenance"]["adapter"] or {}).get("step")
        words = [self.path.name, key_of(subject)]
        if step is not None:
            words.insert(1, f"step-{step}")
        return self.path.with_name("-".join(words))

    def _unused_place(self) -> Path:
        places = (self.path.with_name(f"{self.path.name}-earlier-{n}") for n in itertools.count(1))
        return next(place for place in places if not place.exists())


def warn_if_changed(predictions: Path) -> None:
    """Users edit and filter these files, so a change is pointed out, and not refused."""
    folder = ResultsFolder(predictions.parent)
    results = folder.read(RESULTS) if predictions.name == PREDICTIONS else None
    if results and results["predictions_sha256"] != folder.predictions_sha256():
        log.warning(f"{predictions} has changed since {RESULTS} was written.")


def _move(names: tuple[str, ...], source: Path, target: Path) -> None:
    """Only our own files, since the folder may hold a user's too."""
    target.mkdir(exist_ok=True)
    for name in names:
        if (source / name).exists():
            (source / name).replace(target / name)


Entry = dict[str, Any]  # has at least "index", the record's place in its split


class PartialFile:
    """Each line has a checksum, and the key of the subject that it belongs to."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key
        self._offsets: dict[int, int] = {}  # of each record's latest line

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def start(self, keep: bool) -> None:
        """With `keep`, the whole lines of an earlier job stay."""
        with files.atomic(self.path) as scratch:
            scratch.write_bytes(b"")
            if keep and self.path.exists():
                self._append(scratch, self._whole_entries())

    def _whole_entries(self) -> Iterator[Entry]:
        lost = 0
        with self.path.open("rb") as file:
            for entry in map(checksums.verified, file):
                if entry and entry.get("subject") == self.key:
                    yield entry
                else:
                    lost += 1
        if lost:
            log.warning(f"{self.path}: {lost:,} damaged line(s) will be generated again.")

    def add(self, entries: Iterable[Entry]) -> None:
        try:
            self._append(self.path, entries)
        except OSError as error:
            raise files.CannotWrite(self.path, error) from error

    def _append(self, path: Path, entries: Iterable[Entry]) -> None:
        with path.open("ab") as file:
            for entry in entries:
                self._offsets[entry["index"]] = file.tell()
                file.write(json_line(checksums.with_checksum(entry | {"subject": self.key})))

    def entries(self) -> Iterator[Entry]:
        """In the order of the input."""
        with self.path.open("rb") as file:
            for index in sorted(self._offsets):
                file.seek(self._offsets[index])
                yield jsonstream.loads_own(file.readline().decode())


def json_line(value: dict[str, Any]) -> bytes:
    text = jsonstream.dumps(value)
    # Some readers end a line at these three, which JSON itself leaves unescaped.
    text = re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")


Line = dict[str, Any]

SCORES = "scores"
_OF_EVERY_LINE = {"rouge-l", "loss", "tokens"}
_TEXT = str | int | float  # a sheet or another tool may make a number of it


def make_line(
    fields: Line, prediction: str, reference: str, reasoning: str, is_cut_off: bool
) -> Line:
    """Other tools read `label` and `predict`, so an own field of such a name must give way."""
    ours: Line = {"label": reference, "predict": prediction, CUT_OFF: is_cut_off}
    if not reference and "label" in fields:
        del ours["label"]
    if reasoning:
        ours["reasoning"] = reasoning
    clashes = [name for name in ours if name in fields and str(fields[name]) != str(ours[name])]
    moved = {_unused(name, "record_", fields): fields[name] for name in clashes}
    return fields | moved | ours


def scores_field(taken: Container[str]) -> str:
    """Where a file's lines have their scores. `taken` are the fields of all its records."""
    return _unused(SCORES, "predict_", taken)


def added_scores(line: Line) -> str | None:
    """The field in which lit_sft has put a line's scores, for a file without its results."""
    for name, value in reversed(line.items()):
        if name.endswith(SCORES) and isinstance(value, dict) and value.keys() >= _OF_EVERY_LINE:
            return name
    return None


def reference_of(line: Line) -> str:
    """A record with no answer keeps its own `label`, which may be no text."""
    return str(line["label"]) if isinstance(line.get("label"), _TEXT) else ""


def read_lines(path: Path, needs_labels: bool = True) -> Iterator[Line]:
    """In any format that data may have, since users edit these files and other tools write them."""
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


def _unused(name: str, prefix: str, taken: Container[str]) -> str:
    while name in taken:
        name = prefix + name
    return name
