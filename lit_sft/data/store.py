"""Tokenised records on disk: written once, keyed by content, and memory-mapped afterwards."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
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
from lit_sft.console import log
from lit_sft.data.records import Record
from lit_sft.data.templates import IGNORE, Sample
from lit_sft.errors import UserError
from lit_sft.files import CannotWrite, atomic, write_json

_FEATURES = Features(
    ids=List(Value("int32")),
    labels=List(Value("int32")),
    length=Value("int32"),
    prompt_length=Value("int32"),
    answer_tokens=Value("int32"),
    truncated=Value("bool"),
    record=Value("string"),
)

Produce = Callable[["Notes"], Iterator[tuple[Record, Sample]]]


@dataclass
class Notes:
    """What tokenising found."""

    digest: str = ""  # of the ids and labels, so the same for any spelling of the same records
    too_long: int = 0
    first_too_long: list[int] = field(default_factory=list)
    skipped: int = 0
    faults: list[str] = field(default_factory=list)
    has_more: bool = False  # whether the files go on after `max_samples` records


class Samples:
    """Some rows of a cache file. `files` are those that were read for it, with their SHA-256."""

    def __init__(
        self, dataset: Dataset, notes: Notes, files: dict[str, str], rows: np.ndarray | None = None
    ) -> None:
        self.dataset, self.notes, self.files = dataset, notes, files
        self.rows = np.arange(len(dataset)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Sample:
        row = self.dataset[int(self.rows[index])]
        return Sample(row["ids"], row["labels"], row["prompt_length"], row["truncated"])

    def ids(self, index: int) -> np.ndarray:
        """Without a copy, so much cheaper than the whole sample."""
        return self.dataset.data.column("ids")[int(self.rows[index])].values.to_numpy()

    def record(self, index: int) -> Record:
        values = json.loads(self.dataset.data.column("record")[int(self.rows[index])].as_py())
        return Record(**{**values, "history": tuple(map(tuple, values["history"]))})

    def column(self, name: str) -> np.ndarray:
        return self.dataset.data.column(name).to_numpy()[self.rows]

    def select(self, indices: np.ndarray) -> "Samples":
        return Samples(self.dataset, self.notes, self.files, self.rows[indices])


def cache_dir() -> Path:
    return Path(os.environ.get("LIT_SFT_CACHE") or user_cache_path("lit_sft"))


def digest_files(files: Iterable[Path]) -> list[str]:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def cached(key: Any, produce: Produce) -> tuple[Dataset, Notes]:
    """The samples that `produce` gives. `key` must hold all that they depend on.

    Every process calls this. Whichever gets the lock first does the work, so machines may
    share the cache or not.
    """
    # This package's own code is part of the key: a corrected format must not meet old ids.
    code = digest_files(sorted(Path(__file__).parent.glob("*.py")))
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


def _write(path: Path, samples: Iterator[tuple[Record, Sample]]) -> str:
    digest = hashlib.sha256()
    with ArrowWriter(features=_FEATURES, path=str(path), writer_batch_size=1000) as writer:
        for record, sample in samples:
            tokens = np.array([len(sample.ids), *sample.ids, *sample.labels], dtype="<i4")
            digest.update(tokens.tobytes())
            writer.write(
                {
                    "ids": tokens[1 : 1 + len(sample.ids)],
                    "labels": tokens[1 + len(sample.ids) :],
                    "length": len(sample.ids),
                    "prompt_length": sample.prompt_length,
                    "answer_tokens": len(sample.labels) - sample.labels.count(IGNORE),
                    "truncated": sample.truncated,
                    "record": _to_json(record),
                }
            )
        writer.finalize()
    return digest.hexdigest()


def _to_json(record: Record) -> str:
    text = json.dumps(vars(record), ensure_ascii=False, default=str)
    return text.encode(errors="backslashreplace").decode()  # unused fields may hold half a pair
