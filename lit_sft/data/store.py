"""Tokenised records on disk: written once, keyed by content, and memory-mapped afterwards."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock
from platformdirs import user_cache_path

from lit_sft.data.records import Record
from lit_sft.data.templates import IGNORE, Sample
from lit_sft.files import atomic, write_json

_FEATURES = Features(
    ids=List(Value("int32")),
    labels=List(Value("int32")),
    length=Value("int32"),
    prompt_length=Value("int32"),
    answer_tokens=Value("int32"),
    truncated=Value("bool"),
    record=Value("string"),
)


@dataclass
class Notes:
    """What tokenising found."""

    digest: str = ""  # of the ids and labels, so the same for any spelling of the same records
    too_long: int = 0
    first_too_long: list[int] = field(default_factory=list)
    skipped: int = 0
    faults: list[str] = field(default_factory=list)


class Samples:
    """Some rows of a cache file."""

    def __init__(self, dataset: Dataset, notes: Notes, rows: np.ndarray | None = None) -> None:
        self.dataset, self.notes = dataset, notes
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
        return Samples(self.dataset, self.notes, self.rows[indices])


def cache_dir() -> Path:
    return Path(os.environ.get("LIT_SFT_CACHE") or user_cache_path("lit_sft"))


def digest_files(files: Iterable[Path]) -> list[str]:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def cached(key: Any, produce: Callable[[Notes], Iterator[tuple[Record, Sample]]]) -> Samples:
    """The samples that `produce` gives. `key` must hold all that they depend on.

    Every process calls this. Whichever gets the lock first does the work, so machines may
    share the cache or not.
    """
    # This package's own code is part of the key: a corrected format must not meet old ids.
    code = digest_files(sorted(Path(__file__).parent.glob("*.py")))
    name = hashlib.sha256(repr((key, code)).encode()).hexdigest()[:32]
    table, sidecar = cache_dir() / f"{name}.arrow", cache_dir() / f"{name}.json"
    cache_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(cache_dir() / f"{name}.lock"):
        if not (table.exists() and sidecar.exists()):
            notes = Notes()
            with atomic(table) as scratch:
                notes.digest = _write(scratch, produce(notes))
            write_json(sidecar, asdict(notes))
    return Samples(Dataset.from_file(str(table)), Notes(**json.loads(sidecar.read_bytes())))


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
