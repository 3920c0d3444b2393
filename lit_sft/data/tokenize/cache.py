"""Tokenised records on disk: written once, keyed by content, and memory-mapped afterwards."""

import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset, Features, List, Value
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock
from platformdirs import user_cache_path

from lit_sft import checksums
from lit_sft.checksums import file_sha256
from lit_sft.console import log
from lit_sft.data.formats import jsonstream
from lit_sft.data.reader import Findings
from lit_sft.data.records.record import Record
from lit_sft.data.sample import Sample, input_length
from lit_sft.errors import UserError
from lit_sft.files import CannotWrite, atomic, write_json

_COUNTS = (
    *("source", "index"),  # the record's Position
    *("prompt_length", "sequences", "longest", "tokens", "answer_tokens", "answers", "reasoned"),
    "longest_answer",
)
_FEATURES = Features(
    ids=List(List(Value("int32"))),
    labels=List(List(Value("int32"))),
    prompt_lengths=List(Value("int32")),
    truncated=Value("bool"),
    is_text=Value("bool"),
    reference=Value("string"),
    record=Value("string"),
    input_hash=Value("int64"),  # of its input or its first question, to tell copies by
    prompt_hash=Value("int64"),  # of all that leads to its last answer
    **dict.fromkeys(_COUNTS, Value("int32")),
)

Row = dict[str, Any]
Produce = Callable[["Notes"], Iterator[Row]]


@dataclass
class Notes(Findings):
    digest: str = ""  # of the ids and labels, so the same for any spelling of the same records
    too_long: int = 0
    first_too_long: list[int] = field(default_factory=list)


class Samples:
    """Some records of a cache file. `files` are those that were read for it, with their SHA-256."""

    def __init__(
        self, dataset: Dataset, notes: Notes, files: dict[str, str], rows: np.ndarray | None = None
    ) -> None:
        self.dataset, self.notes, self.files = dataset, notes, files
        self.rows = np.arange(len(dataset)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def sequences(self, index: int) -> list[Sample]:
        count = self._cell("sequences", index).as_py()
        return [self.sequence(index, place) for place in range(count)]

    def sequence(self, index: int, place: int) -> Sample:
        """One of a record's. Generation starts from the prompt of the last."""
        ids, labels, prompt_length = (
            self._cell(name, index)[place] for name in ("ids", "labels", "prompt_lengths")
        )
        return Sample(_array(ids).tolist(), _array(labels).tolist(), prompt_length.as_py())

    def inputs(self, index: int) -> list[np.ndarray]:
        """The ids that the model reads of each sequence. Without a copy, so much cheaper."""
        ids = map(_array, self._cell("ids", index))
        pairs = zip(ids, self._cell("prompt_lengths", index).as_py(), strict=True)
        return [row[: input_length(len(row), prompt_length)] for row, prompt_length in pairs]

    def with_held_out(self) -> "Samples":
        """All of its files' records, with those that are held out."""
        return Samples(self.dataset, self.notes, self.files)

    def reference(self, index: int) -> str:
        return self._cell("reference", index).as_py()

    def record(self, index: int) -> Record:
        return Record.from_plain(jsonstream.loads_own(self._cell("record", index).as_py()))

    def row(self, index: int) -> Row:
        """As it was written."""
        row = self.dataset[int(self.rows[index])]
        for name in ("ids", "labels"):
            row[name] = [np.array(sequence, dtype="<i4") for sequence in row[name]]
        return row

    def _cell(self, name: str, index: int) -> Any:
        return self.dataset.data.column(name)[int(self.rows[index])]

    def column(self, name: str) -> np.ndarray:
        return self.dataset.data.column(name).to_numpy()[self.rows]

    def select(self, indices: np.ndarray) -> "Samples":
        return Samples(self.dataset, self.notes, self.files, self.rows[indices])


def _array(sequence: Any) -> np.ndarray:
    return sequence.values.to_numpy()


def cache_dir() -> Path:
    return Path(os.environ.get("LIT_SFT_CACHE") or user_cache_path("lit_sft"))


def cached(key: Any, produce: Produce) -> tuple[Dataset, Notes]:
    """The samples that `produce` gives. `key` must hold all that they depend on.

    Every process calls this. Whichever gets the lock first does the work, so machines may
    share the cache or not.
    """
    # This package's own code is part of the key: a corrected format must not meet old ids.
    files = Path(__file__).parents[1].rglob("*")
    code = [file_sha256(path) for path in sorted(files) if path.suffix in (".py", ".jinja")]
    name = hashlib.sha256(repr((key, code)).encode()).hexdigest()[:32]
    table = cache_dir() / f"{name}.arrow"
    notes = _notes_if_whole(table) or _build(table, produce)
    return Dataset.from_file(str(table)), notes


def _build(table: Path, produce: Produce) -> Notes:
    sidecar = table.with_suffix(".json")
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        with FileLock(table.with_suffix(".lock")):
            if notes := _notes_if_whole(table):  # another process was first
                return notes
            if sidecar.exists():
                log.warning(f"The token cache {table} is damaged, and is made again.")
            notes = Notes()
            with atomic(table) as scratch:
                notes.digest = _write(scratch, produce(notes))
            content = {"notes": asdict(notes), "table": _checksum(table)}
            write_json(sidecar, checksums.with_checksum(content))
            return notes
    except (OSError, CannotWrite) as error:
        reason = error.reason if isinstance(error, CannotWrite) else error.strerror
        raise UserError(
            f"Could not write the token cache in {cache_dir()}: {reason}. Set the variable "
            "LIT_SFT_CACHE to a folder that you may write to, on a disk with free space."
        ) from error


def _notes_if_whole(table: Path) -> Notes | None:
    """Arrow's format has no checksum, so a file beside the table holds one."""
    try:
        content = checksums.verified(table.with_suffix(".json").read_bytes())
        checksum = _checksum(table)
    except OSError:
        return None
    return Notes(**content["notes"]) if content and content["table"] == checksum else None


def _checksum(path: Path) -> str:
    """Every process reads the whole table for this, so it is a fast one."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _write(path: Path, rows: Iterator[Row]) -> str:
    """Returns the digest of the tokens. A resumed run compares it, so its recipe must stay."""
    digest = hashlib.sha256()
    with ArrowWriter(features=_FEATURES, path=str(path), writer_batch_size=1000) as writer:
        for row in rows:
            if row["sequences"] > 1:  # so that these differ from as many records
                digest.update(struct.pack("<i", -row["sequences"]))
            for ids, labels in zip(row["ids"], row["labels"], strict=True):
                digest.update(struct.pack("<i", len(ids)) + ids.tobytes() + labels.tobytes())
            writer.write(row)
        writer.finalize()
    return digest.hexdigest()
