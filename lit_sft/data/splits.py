"""From a split's files to its cached samples, and what became of each record."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lit_sft.console import log, printable
from lit_sft.data.records import Record, RecordReader
from lit_sft.data.store import Notes, Samples, cached, digest_files
from lit_sft.data.templates import ChatFormat, Sample
from lit_sft.errors import UserError, require

_SHOWN = 5


@dataclass
class SplitBuilder:
    """Reads, cuts and tokenises records, or finds them in the cache."""

    format: ChatFormat
    reader: RecordReader
    max_length: int
    context: int  # the model's own limit
    vocabulary: int  # the tokens that the model has a row for
    max_samples: int | None = None

    def split(self, name: str, files: list[Path]) -> Samples:
        reader = replace(self.reader, needs_output=name != "predict")

        def produce(notes: Notes) -> Iterator[tuple[Record, Sample]]:
            records = reader.read(files, self.max_samples)
            if name == "train":
                yield from self._to_train(records, notes)
            else:
                yield from self._to_score(records, name)
            notes.skipped, notes.faults = reader.skipped, reader.faults
            notes.has_more = reader.has_more

        digests = digest_files(files)
        dataset, notes = cached((self._key(), name == "train", reader, digests), produce)
        paths = [str(path.absolute()) for path in files]
        return Samples(dataset, notes, dict(zip(paths, digests, strict=True)))

    def held_out(self, samples: Samples) -> Samples:
        """Training records made ready for scoring: their prompts must not depend on answers."""
        key = (self._key(), samples.dataset.cache_files, samples.rows.tolist())
        records = map(samples.record, range(len(samples)))
        dataset, notes = cached(key, lambda _: self._to_score(records, "val"))
        return Samples(dataset, notes, samples.files)

    def _key(self) -> tuple[object, ...]:
        limits = self.max_length, self.context, self.vocabulary, self.max_samples
        return self.format.fingerprint(), *limits

    def _to_train(self, records: Iterable[Record], notes: Notes) -> Iterator[tuple[Record, Sample]]:
        number = 0
        for number, record in enumerate(records, 1):
            if sample := self.format.fit(record, self.max_length, with_answer=True):
                self.format.check_ids(sample, self.vocabulary, f"Record {number} of data.train")
                yield record, sample
                continue
            notes.too_long += 1
            if len(notes.first_too_long) < _SHOWN:
                notes.first_too_long.append(number)
        require(
            notes.too_long < number,
            f"No training record fits in data.max_length = {self.max_length} tokens, even with "
            "its article cut. Raise it.",
        )

    def _to_score(self, records: Iterable[Record], name: str) -> Iterator[tuple[Record, Sample]]:
        """Every record gets a prediction, so one that cannot be cut to fit is kept longer."""
        room = self.context * 3 // 4  # the rest is for the answer
        for number, record in enumerate(records, 1):
            sample = self.format.fit(record, min(self.max_length, room), with_answer=False)
            sample = sample or self.format.fit(record, room, with_answer=False)
            if sample is None:
                raise UserError(
                    f"Record {number} of data.{name} is over {room} tokens without its article, "
                    "too long for this model. Shorten its instruction or system text."
                )
            self.format.check_ids(sample, self.vocabulary, f"Record {number} of data.{name}")
            ids, labels = sample.ids[: self.context], sample.labels[: self.context]
            yield record, replace(sample, ids=ids, labels=labels)


def report(name: str, samples: Samples, max_length: int) -> None:
    notes, tokens = samples.notes, samples.column("length").sum()
    log.info(f"{name}: {len(samples):,} records, {tokens:,} tokens")
    if notes.has_more:
        log.warning(
            f"{name}: the data has more records than these, which data.max_samples leaves out. "
            "For all of them, pass --data.max_samples null."
        )
    if truncated := samples.column("truncated").sum():
        log.warning(
            f"{name}: {truncated:,} records were truncated to fit data.max_length = {max_length}"
        )
    if notes.too_long:
        log.warning(
            f"{name}: {notes.too_long:,} records are left out: they exceed {max_length} tokens "
            f"even with the article cut (the first are records {notes.first_too_long}). "
            "Raise data.max_length to keep them."
        )
    if notes.skipped:
        lines = [f"{name}: {notes.skipped:,} bad records were skipped", *notes.faults[:_SHOWN]]
        log.warning(printable("\n  ".join(lines)))
