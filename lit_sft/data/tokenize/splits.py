"""From records to the rows of the token cache, on all cores if there are many."""

import multiprocessing
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TypeVar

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
from lit_sft.data.tokenize.encoder import SPLIT_DIALOGUES, SPLIT_DOCUMENTS, Encoded, Encoder
from lit_sft.errors import require

EncodeAll = Callable[[Record], Iterable[Encoded]]
Outcome = list[Row] | BadRecord  # a record that does not fit has no row
Label = TypeVar("Label")

# A process needs seconds to start, in which this one would do about as much.
_RECORDS_BEFORE_WORKERS = 2000
_BYTES_PER_WORKER = 8_000_000
_CHUNK = 200  # records
_IDLE_SECONDS = 30  # after which a worker ends, as it must if this process was killed

_encode_in_worker: EncodeAll


def rows(
    encode: EncodeAll, records: Iterable[tuple[Label, Record]], size: int
) -> Iterator[tuple[Label, Outcome]]:
    """In the order given. `size` is that of the records' files, in bytes."""
    records = iter(records)
    workers = min(loky.cpu_count(), size // _BYTES_PER_WORKER)
    if workers < 2 or multiprocessing.current_process().daemon:  # a daemon has no children
        yield from ((label, _outcome(encode, record)) for label, record in records)
        return
    for label, record in islice(records, _RECORDS_BEFORE_WORKERS):
        yield label, _outcome(encode, record)
    yield from _in_workers(encode, records, workers)


def _in_workers(
    encode: EncodeAll, records: Iterator[tuple[Label, Record]], workers: int
) -> Iterator[tuple[Label, Outcome]]:
    # Unlike multiprocessing's, loky's processes inherit no locks and run no user's script again.
    with loky.ProcessPoolExecutor(
        workers,
        timeout=_IDLE_SECONDS,
        initializer=_start_worker,
        initargs=(encode,),
        # Each loads the tokenizer again, and would repeat the warnings that this process has shown.
        env={"TRANSFORMERS_VERBOSITY": "error"},
    ) as pool:
        pending: deque[tuple[tuple[Label, ...], Future[list[Outcome]]]] = deque()
        while True:
            if chunk := list(islice(records, _CHUNK)):
                labels, own = zip(*chunk, strict=True)
                pending.append((labels, pool.submit(_work, own)))
            if not pending:
                return
            if not chunk or len(pending) > 2 * workers:
                labels, outcomes = pending.popleft()
                yield from zip(labels, outcomes.result(), strict=True)


def _start_worker(encode: EncodeAll) -> None:
    global _encode_in_worker
    _encode_in_worker = encode


def _work(records: Iterable[Record]) -> list[Outcome]:
    return [_outcome(_encode_in_worker, record) for record in records]


def _outcome(encode: EncodeAll, record: Record) -> Outcome:
    try:
        return [_row(record, encoded) for encoded in encode(record)]
    except BadRecord as fault:
        return fault


def _row(record: Record, encoded: Encoded) -> Row:
    sequences = encoded.sequences
    labels = [np.array(sequence.labels, dtype="<i4") for sequence in sequences]
    # A document's text would stand in each of its rows, and nothing reads it there.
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
        "looks_rendered": encoded.looks_rendered,
        **_hashes(record, sequences[0].ids),
    }


def _longest_answer(labels: np.ndarray) -> int:
    edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
    return int((edges[1::2] - edges[::2]).max(initial=0))


def _hashes(record: Record, ids: list[int]) -> Row:
    """Copies may differ in their answers, and in case and spacing.

    Runs store these hashes to count their overlap with later data, so the recipe must stay.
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


_SHOWN = 5

Encode = Callable[[Record], Encoded | None]


@dataclass
class SplitBuilder:
    """Reads, cuts and tokenises records, or finds them in the cache."""

    encoder: Encoder
    reader: RecordReader

    def to_train(self, sources: Sequence[Source]) -> Samples:
        return self._split("train", sources, self.encoder.to_train, "train")

    def to_score(self, name: str, sources: Sequence[Source], thinks: bool) -> Samples:
        """`thinks` says whether the prompts switch thinking on."""
        return self._split(name, sources, partial(self.encoder.to_score, thinks=thinks), thinks)

    def held_out(self, samples: Samples, thinks: bool) -> Samples:
        """Training records made ready for scoring: their prompts must not depend on answers."""
        encode = partial(self.encoder.to_score, thinks=thinks)

        def produce(notes: Notes) -> Iterator[Row]:
            reader = replace(self.reader, skip_bad=False, findings=notes)
            sources, indices = samples.column("source"), samples.column("index")
            is_text = samples.column("is_text")
            # Raw text is scored just as it would have been learned.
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
            own = replace(reader, findings=notes)
            size = sum(file.stat().st_size for file in files)
            return self._rows(name, encode, own.read(sources), own, notes, size)

        digests = list(map(file_sha256, files))
        settings = [  # with the files' names, as the cached warnings quote them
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
        labelled = (((position, record.place), record) for position, record in records)
        good = 0
        documents: Counter[tuple[int, bool]] = (
            Counter()
        )  # by source, and by whether they look rendered
        for (position, place), outcome in rows(partial(self.encoder.each, encode), labelled, size):
            if isinstance(outcome, BadRecord):
                reader.refuse(place, str(outcome))
            elif not outcome:
                notes.too_long += 1
                if len(notes.first_too_long) < _SHOWN:
                    notes.first_too_long.append(position.record + 1)
            else:
                good += 1
                where = f"Record {position.record + 1} of data.{name}"
                documents[position.source, outcome[0]["looks_rendered"]] += outcome[0]["is_text"]
                for row in outcome:
                    del row["looks_rendered"]
                    notes.count(row.pop("remarks"))
                    self.encoder.check_ids(row["ids"], where)
                    yield row | {"source": position.source, "index": position.record}
        reader.raise_faults(good)
        require(
            self.encoder.prerendered
            or self.encoder.uses_rules_v1
            or all(documents[source, True] <= documents[source, False] for source, _ in documents),
            f"Most raw text of a source in data.{name} begins with a marker of the chat template, "
            "and such markers would be learned as pieces of text. If it is already in the chat "
            "format, pass --data.prerendered true, which learns the questions too. To learn only "
            "the answers, give the records as messages.",
        )
        require(
            good,
            f"No training record fits in data.max_length = {self.encoder.max_length} tokens, even "
            "with its input cut. Raise it.",
        )


def report(name: str, samples: Samples, max_length: int) -> None:
    """`max_length` is the limit on a training sequence, or in any other split on a prompt."""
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
        lines = [f"{name}: {notes.skipped:,} bad records were skipped", *notes.faults[:_SHOWN]]
        log.warning(printable("\n  ".join(lines)))
