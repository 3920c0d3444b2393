"""The token cache: tokenised records on disk, written once, keyed by content, and memory-mapped."""

import hashlib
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

from lit_sft import checksums
from lit_sft.checksums import file_sha256
from lit_sft.console import log
from lit_sft.data import cache_folder
from lit_sft.data.formats import jsonstream
from lit_sft.data.reader import Findings
from lit_sft.data.records.record import Record
from lit_sft.data.sample import Sample, input_length
from lit_sft.data.tokenize.rows import Row
from lit_sft.files import atomic, write_json

_INT = Value("int32")
_FEATURES = Features(
    source=_INT,  # with `index`, the record's Position
    index=_INT,
    ids=List(List(_INT)),  # this and the next two columns have an entry for each sequence
    labels=List(List(_INT)),
    prompt_lengths=List(_INT),
    prompt_length=_INT,  # of the last sequence
    longest=_INT,  # the length of the longest sequence
    longest_answer=_INT,
    **dict.fromkeys(("sequences", "tokens", "answer_tokens", "answers", "reasoned"), _INT),
    truncated=Value("bool"),
    is_text=Value("bool"),
    is_rejected=Value("bool"),  # whether the record has only an answer that is rated as bad
    reference=Value("string"),
    record=Value("string"),
    input_hash=Value("int64"),  # of the input or the first question, to recognise copies
    prompt_hash=Value("int64"),  # of all the messages before the last answer
)

Produce = Callable[["Notes"], Iterator[Row]]


@dataclass
class Notes(Findings):
    """What is stored beside a cache file, so that a cache hit can repeat the report."""

    digest: str = ""  # of the ids and labels only, so it does not depend on the data's format
    split_dialogues: int = 0  # how many became several windows
    split_documents: int = 0  # how many became several pieces
    too_long: int = 0
    first_too_long: list[int] = field(default_factory=list)


class Samples:
    """A selection of a cache file's records. `files` has the SHA-256 of each data file read."""

    def __init__(
        self, dataset: Dataset, notes: Notes, files: dict[str, str], rows: np.ndarray | None = None
    ) -> None:
        self.dataset, self.notes, self.files = dataset, notes, files
        self.rows = np.arange(len(dataset)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def sequences(self, index: int) -> list[Sample]:
        count = self._cell("sequences", index).as_py()
        return [self.sequence(index, number) for number in range(count)]

    def sequence(self, index: int, number: int) -> Sample:
        """One of a record's sequences. Generation starts from the prompt of the last."""
        ids, labels, prompt_length = (
            self._cell(name, index)[number] for name in ("ids", "labels", "prompt_lengths")
        )
        return Sample(_array(ids).tolist(), _array(labels).tolist(), prompt_length.as_py())

    def inputs(self, index: int) -> list[np.ndarray]:
        """The input ids of each of a record's sequences. Cheap, since nothing is copied."""
        ids = map(_array, self._cell("ids", index))
        pairs = zip(ids, self._cell("prompt_lengths", index).as_py(), strict=True)
        return [row[: input_length(len(row), prompt_length)] for row, prompt_length in pairs]

    def with_held_out(self) -> "Samples":
        """All the records of the cache file, including those that are held out."""
        return Samples(self.dataset, self.notes, self.files)

    def reference(self, index: int) -> str:
        return self._cell("reference", index).as_py()

    def record(self, index: int) -> Record:
        return Record.from_plain(jsonstream.loads_own(self._cell("record", index).as_py()))

    def row(self, index: int) -> Row:
        """A record's row, in the form in which it was written."""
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


def cached(key: Any, produce: Produce) -> tuple[Dataset, Notes]:
    """The rows that `produce` yields, from the cache if possible. `key` must hold everything that
    they depend on.

    Every process calls this. Whichever gets the lock first does the work, so machines may share the
    cache or not.
    """
    name = hashlib.sha256(repr((key, _code())).encode()).hexdigest()[:32]
    table = cache_folder.cache_dir() / f"{name}.arrow"
    cache_folder.note_use(table)
    notes = _notes_if_intact(table) or _build(table, produce)
    return Dataset.from_file(str(table)), notes


def _code() -> list[str]:
    """Hashes of the code that makes the rows, so that changed code never gets stale rows."""
    package = Path(__file__).parents[1]
    paths = [package / "reader.py", package / "sample.py"]
    for stage in ("formats", "records", "chat", "tokenize"):
        paths += sorted(path for path in (package / stage).iterdir() if path.is_file())
    return list(map(file_sha256, paths))


def _build(table: Path, produce: Produce) -> Notes:
    notes_file = table.with_suffix(".json")
    with cache_folder.writing(), FileLock(table.with_suffix(".lock")):
        if notes := _notes_if_intact(table):  # another process was first
            return notes
        if notes_file.exists():
            log.warning(f"The token cache {table} is damaged, and is made again.")
        notes = Notes()
        with atomic(table) as scratch:
            notes.digest = _write(scratch, produce(notes))
        content = {"notes": asdict(notes), "table": _checksum(table)}
        write_json(notes_file, checksums.with_checksum(content))
        return notes


def _notes_if_intact(table: Path) -> Notes | None:
    """None if the table is missing or damaged. Arrow has no checksum, so the notes hold one."""
    try:
        content = checksums.verified(table.with_suffix(".json").read_bytes())
        checksum = _checksum(table)
    except OSError:
        return None
    return Notes(**content["notes"]) if content and content["table"] == checksum else None


def _checksum(path: Path) -> str:
    """A fast hash, since every process reads the entire table for it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _write(path: Path, rows: Iterator[Row]) -> str:
    """Returns the digest of the tokens. Checkpoints store it, so its definition must not change."""
    digest = hashlib.sha256()
    with ArrowWriter(features=_FEATURES, path=str(path), writer_batch_size=1000) as writer:
        for row in rows:
            if row["sequences"] > 1:  # to tell one record of n sequences from n records
                digest.update(struct.pack("<i", -row["sequences"]))
            if row["is_rejected"]:
                digest.update(struct.pack("<i", -1))
            for ids, labels in zip(row["ids"], row["labels"], strict=True):
                digest.update(struct.pack("<i", len(ids)) + ids.tobytes() + labels.tobytes())
            writer.write(row)
        writer.finalize()
    return digest.hexdigest()
