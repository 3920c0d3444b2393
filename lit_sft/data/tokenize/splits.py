"""Building a split: reading its records, encoding them on all cores, and caching the rows."""

import multiprocessing
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import loky
import numpy as np
import xxhash

from lit_sft.checksums import file_sha256
from lit_sft.console import log, printable
from lit_sft.data.formats import jsonstream
from lit_sft.data.reader import Position, RecordReader
from lit_sft.data.records.record import BadRecord, Record
from lit_sft.data.sample import IGNORE
from lit_sft.data.sources import Source
from lit_sft.data.tokenize.cache import Notes, Row, Samples, cached
from lit_sft.data.tokenize.encoder import SPLIT_DIALOGUES, SPLIT_DOCUMENTS, Encode, Encoded, Encoder
from lit_sft.errors import require

_EncodeRows = Callable[[Record], Iterable[Encoded]]
_Outcome = list[Row] | BadRecord  # an empty list for a record that does not fit
_Tag = tuple[Position, str, bool]  # a record's position, location, and whether it looks prerendered

# A worker takes seconds to start, in which this process encodes about this many records.
_RECORDS_BEFORE_WORKERS = 2000
_BYTES_PER_WORKER = 8_000_000
_CHUNK = 200  # records
_IDLE_SECONDS = 30  # an idle worker then exits, as it must if this process was killed

_encode_in_worker: _EncodeRows

_EXAMPLES_SHOWN = 5


@dataclass
class SplitBuilder:
    """Reads, truncates and tokenises a split's records, or finds them in the cache."""

    encoder: Encoder
    reader: RecordReader

    def to_train(self, sources: Sequence[Source]) -> Samples:
        return self._split("train", sources, self.encoder.to_train, "train")

    def to_score(self, name: str, sources: Sequence[Source], thinks: bool) -> Samples:
        """`thinks` says whether the prompts switch thinking on."""
        return self._split(name, sources, partial(self.encoder.to_score, thinks=thinks), thinks)

    def held_out(self, samples: Samples, thinks: bool) -> Samples:
        """Encode training records again for scoring: a prompt must not depend on its answer."""
        encode = partial(self.encoder.to_score, thinks=thinks)

        def produce(notes: Notes) -> Iterator[Row]:
            reader = replace(self.reader, skip_bad=False, findings=notes)
            sources, indices = samples.column("source"), samples.column("index")
            is_text = samples.column("is_text")
            # Raw text is scored on the same sequences that it would have been trained on.
            yield from map(samples.row, np.flatnonzero(is_text).tolist())
            if not is_text.all():
                others = np.flatnonzero(~is_text).tolist()
                records = ((Position(sources[n], indices[n]), samples.record(n)) for n in others)
                yield from self._rows("val", encode, records, reader, notes)

        key = (self.encoder.key(), thinks, samples.dataset.cache_files, samples.rows.tolist())
        return Samples(*cached(key, produce), samples.files)

    def _split(
        self, name: str, sources: Sequence[Source], encode: Encode, purpose: object
    ) -> Samples:
        reader = replace(self.reader, needs_answer=name != "predict")
        files = [file for source in sources for file in source.files]

        def produce(notes: Notes) -> Iterator[Row]:
            noting = replace(reader, findings=notes)
            size = sum(file.stat().st_size for file in files)
            return self._rows(name, encode, noting.read(sources), noting, notes, size)

        digests = list(map(file_sha256, files))
        settings = [  # the file names are included because the cached warnings quote them
            (source.max_samples, source.columns, source.instruction, [f.name for f in source.files])
            for source in sources
        ]
        dataset, notes = cached((self.encoder.key(), purpose, reader, settings, digests), produce)
        paths = [str(path.absolute()) for path in files]
        return Samples(dataset, notes, dict(zip(paths, digests, strict=True)))

    def _rows(
        self,
        name: str,
        encode: Encode,
        records: Iterator[tuple[Position, Record]],
        reader: RecordReader,
        notes: Notes,
        size: int = 0,
    ) -> Iterator[Row]:
        tagged = (((at, r.location, self._looks_prerendered(r)), r) for at, r in records)
        outcomes = _encode_all(partial(self.encoder.encode_with, encode), tagged, size)
        good = 0
        # For each source: its documents that look prerendered, minus those that do not
        prerendered_margin: Counter[int] = Counter()
        for (position, location, looks_prerendered), outcome in outcomes:
            if isinstance(outcome, BadRecord):
                reader.note_bad_record(location, outcome)
            elif not outcome:
                notes.too_long += 1
                if len(notes.first_too_long) < _EXAMPLES_SHOWN:
                    notes.first_too_long.append(position.record + 1)
            else:
                good += 1
                where = f"Record {position.record + 1} of data.{name}"
                if outcome[0]["is_text"]:
                    prerendered_margin[position.source] += 1 if looks_prerendered else -1
                for row in outcome:
                    notes.count(row.pop("remarks"))
                    self.encoder.check_ids(row["ids"], where)
                    yield row | {"source": position.source, "index": position.record}
        reader.raise_errors(good)
        require(
            self.encoder.prerendered
            or self.encoder.uses_rules_v1
            or all(margin <= 0 for margin in prerendered_margin.values()),
            f"Most raw text of a source in data.{name} begins with a marker of the chat template, "
            "and such markers would be learned as ordinary text. If it is already in the chat "
            "format, pass --data.prerendered true, which learns the questions too. To learn only "
            "the answers, give the records as messages.",
        )
        require(
            good,
            f"No training record fits in data.max_length = {self.encoder.max_length} tokens, even "
            "with its input cut. Raise it.",
        )

    def _looks_prerendered(self, record: Record) -> bool:
        start = record.messages[0].content[:200]
        return record.is_text and self.encoder.format.begins_with_marker(start)


def report(name: str, samples: Samples, max_length: int) -> None:
    """Log a split. `max_length` limits a training sequence, or in other splits a prompt."""
    notes, tokens = samples.notes, samples.column("tokens").sum()
    sequences = samples.column("sequences").sum()
    several = f" in {sequences:,} sequences" if sequences > len(samples) else ""
    texts = samples.column("is_text").sum()
    raw = f" ({texts:,} of raw text)" if texts else ""
    log.info(f"{name}: {len(samples):,} records{raw}{several}, {tokens:,} tokens")
    for warning in notes.warnings:
        log.warning(printable(f"{name}: {warning}"))
    if truncated := samples.column("truncated").sum():
        log.warning(f"{name}: {truncated:,} records were truncated to fit in {max_length:,} tokens")
    for remark, count in notes.counts.items():
        say = log.info if remark in (SPLIT_DIALOGUES, SPLIT_DOCUMENTS) else log.warning
        say(printable(f"{name}: {count:,} {remark}"))
    if notes.too_long:
        log.warning(
            f"{name}: {notes.too_long:,} records are left out: they exceed {max_length} tokens "
            f"even with the input cut (the first are records {notes.first_too_long}). "
            "Raise data.max_length to keep them."
        )
    if notes.skipped:
        lines = [
            f"{name}: {notes.skipped:,} bad records were skipped",
            *notes.errors[:_EXAMPLES_SHOWN],
        ]
        log.warning(printable("\n  ".join(lines)))


def _encode_all(
    encode: _EncodeRows, records: Iterable[tuple[_Tag, Record]], size: int
) -> Iterator[tuple[_Tag, _Outcome]]:
    """Encode the records, keeping their order. `size` is the size of their files, in bytes."""
    records = iter(records)
    workers = min(loky.cpu_count(), size // _BYTES_PER_WORKER)
    if workers < 2 or multiprocessing.current_process().daemon:  # a daemon cannot have children
        yield from ((tag, _encode_record(encode, record)) for tag, record in records)
        return
    for tag, record in islice(records, _RECORDS_BEFORE_WORKERS):
        yield tag, _encode_record(encode, record)
    yield from _in_workers(encode, records, workers)


def _in_workers(
    encode: _EncodeRows, records: Iterator[tuple[_Tag, Record]], workers: int
) -> Iterator[tuple[_Tag, _Outcome]]:
    # Unlike multiprocessing's workers, loky's inherit no locks and do not rerun the user's script.
    with loky.ProcessPoolExecutor(
        workers,
        timeout=_IDLE_SECONDS,
        initializer=_start_worker,
        initargs=(encode,),
        # Each worker loads the tokenizer, and would repeat the warnings of this process.
        env={"TRANSFORMERS_VERBOSITY": "error"},
    ) as pool:
        pending: deque[tuple[tuple[_Tag, ...], Future[list[_Outcome]]]] = deque()
        while True:
            if chunk := list(islice(records, _CHUNK)):
                tags, batch = zip(*chunk, strict=True)
                pending.append((tags, pool.submit(_encode_chunk, batch)))
            if not pending:
                return
            if not chunk or len(pending) > 2 * workers:
                tags, outcomes = pending.popleft()
                yield from zip(tags, outcomes.result(), strict=True)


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
        "truncated": encoded.truncated,
        "reference": encoded.reference,
        "record": text.encode(errors="backslashreplace").decode(),  # UTF-8 has no lone surrogates
        "remarks": encoded.remarks,
        **_copy_hashes(record, sequences[0].ids),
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
    first = next((message for message in prompt if message.role == "user"), prompt[0])
    return {
        "input_hash": hashed(first.content[first.instruction_length :]),
        "prompt_hash": hashed(*(message.content for message in prompt)),
    }
