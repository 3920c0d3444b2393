"""From records to the rows of the token cache, on all cores if there are many.

Every worker process imports this file, so it must not import the cache and its heavy libraries.
"""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, TypeVar

import loky
import numpy as np
import xxhash

from lit_sft.data.formats import jsonstream
from lit_sft.data.records.record import BadRecord, Record
from lit_sft.data.sample import IGNORE
from lit_sft.data.tokenize.encoder import Encoded

Row = dict[str, Any]  # a value for each column of the token cache
_EncodeRows = Callable[[Record], Iterable[Encoded]]
_Outcome = list[Row] | BadRecord  # an empty list for a record that does not fit
_Tag = TypeVar("_Tag")  # whatever the caller wants back with a record and its outcome

# A worker takes seconds to start, in which this process encodes about this many records.
_RECORDS_BEFORE_WORKERS = 2000
_BYTES_PER_WORKER = 8_000_000
_CHUNK = 200  # records
_IDLE_SECONDS = 30  # an idle worker then exits, as it must if this process was killed

_encode_in_worker: _EncodeRows


def encode_all(
    encode: _EncodeRows, records: Iterable[tuple[_Tag, Record]], size: int
) -> Iterator[tuple[_Tag, Record, _Outcome]]:
    """Encode the records, keeping their order. `size` is the size of their files, in bytes."""
    records = iter(records)
    workers = min(loky.cpu_count(), size // _BYTES_PER_WORKER)
    if workers < 2 or multiprocessing.current_process().daemon:  # a daemon cannot have children
        yield from ((tag, record, _encode_record(encode, record)) for tag, record in records)
        return
    for tag, record in islice(records, _RECORDS_BEFORE_WORKERS):
        yield tag, record, _encode_record(encode, record)
    yield from _in_workers(encode, records, workers)


def _in_workers(
    encode: _EncodeRows, records: Iterator[tuple[_Tag, Record]], workers: int
) -> Iterator[tuple[_Tag, Record, _Outcome]]:
    # Unlike multiprocessing's workers, loky's inherit no locks and do not rerun the user's script.
    with loky.ProcessPoolExecutor(
        workers,
        timeout=_IDLE_SECONDS,
        initializer=_start_worker,
        initargs=(encode,),
        # Each worker loads the tokenizer, and would repeat the warnings of this process.
        env={"TRANSFORMERS_VERBOSITY": "error"},
    ) as pool:
        pending: deque[tuple[tuple[_Tag, ...], tuple[Record, ...], Future[list[_Outcome]]]] = (
            deque()
        )
        while True:
            if chunk := list(islice(records, _CHUNK)):
                tags, batch = zip(*chunk, strict=True)
                pending.append((tags, batch, pool.submit(_encode_chunk, batch)))
            if not pending:
                return
            if not chunk or len(pending) > 2 * workers:
                tags, batch, outcomes = pending.popleft()
                yield from zip(tags, batch, outcomes.result(), strict=True)


def _start_worker(encode: _EncodeRows) -> None:
    global _encode_in_worker
    _encode_in_worker = encode


def _encode_chunk(records: Iterable[Record]) -> list[_Outcome]:
    return [_encode_record(_encode_in_worker, record) for record in records]


def _encode_record(encode: _EncodeRows, record: Record) -> _Outcome:
    try:
        return [_make_row(record, encoded) for encoded in encode(record)]
    except BadRecord as error:
        return error


def _make_row(record: Record, encoded: Encoded) -> Row:
    sequences = encoded.sequences
    labels = [np.array(sequence.labels, dtype="<i4") for sequence in sequences]
    # A document's text is not stored: it would be repeated in every row, and nothing reads it.
    text = jsonstream.dumps((Record.document("") if record.is_text else record).to_plain())
    return {
        "ids": [np.array(sequence.ids, dtype="<i4") for sequence in sequences],
        "labels": labels,
        "prompt_lengths": [sequence.prompt_length for sequence in sequences],
        "prompt_length": sequences[-1].prompt_length,
        "sequences": len(sequences),
        "longest": max(map(len, labels)),
        "tokens": sum(map(len, labels)),
        "answer_tokens": sum(np.count_nonzero(row != IGNORE) for row in labels),
        "longest_answer": 0 if record.is_text else max(map(_longest_answer, labels)),
        "answers": encoded.answers,
        "reasoned": encoded.reasoned,
        "is_text": record.is_text,
        "is_rejected": bool(record.rejected) and not record.answers,
        "truncated": encoded.truncated,
        "reference": encoded.reference,
        "record": text.encode(errors="backslashreplace").decode(),  # UTF-8 has no lone surrogates
        **_copy_hashes(record, sequences[0].ids),
        # These two go into the cache's notes, and are not columns.
        "remarks": encoded.remarks,
        "is_split": encoded.is_split,
    }


def _longest_answer(labels: np.ndarray) -> int:
    edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
    return int((edges[1::2] - edges[::2]).max(initial=0))


def _copy_hashes(record: Record, ids: list[int]) -> Row:
    """Hashes that are equal for copies, which may differ in answers, case and spacing.

    Runs store these hashes to count their overlap with later data, so they must not change.
    """

    def hashed(*texts: str) -> int:
        words = [text.casefold().split() for text in texts]
        return xxhash.xxh3_64_intdigest(repr(words).encode()) >> 1  # to fit a signed column

    if record.is_text:
        return dict.fromkeys(("input_hash", "prompt_hash"), hashed(repr(ids)))
    prompt = record.messages[:-1]
    # A user may send "Hi" and then the question, so the input is all messages of the first turn.
    turns = (list(turn) for role, turn in groupby(prompt, attrgetter("role")) if role == "user")
    first_turn = next(turns, prompt[:1])
    return {
        "input_hash": hashed(*(m.content[m.instruction_length :] for m in first_turn)),
        "prompt_hash": hashed(*(message.content for message in prompt)),
    }
