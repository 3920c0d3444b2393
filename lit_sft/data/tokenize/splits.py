"""Building a split: reading its records, encoding them, and caching the rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lit_sft.checksums import file_sha256
from lit_sft.console import log
from lit_sft.data.reader import Position, RecordReader
from lit_sft.data.records.record import PREFERENCE_KINDS, BadRecord, Record
from lit_sft.data.sources import Source, copy_name, is_copy
from lit_sft.data.tokenize.cache import Notes, Samples, cached
from lit_sft.data.tokenize.encoder import Encode, Encoder
from lit_sft.data.tokenize.rows import Row, encode_all
from lit_sft.errors import require

_EXAMPLES_SHOWN = 5
_HOLD_OUT_NONE = (
    "These records can be trained on, but they were held out for validation. To hold out no "
    "records, pass --data.val_size 0, or name other records as data.val."
)


@dataclass
class SplitBuilder:
    """Reads, truncates and tokenises a split's records, or finds them in the cache."""

    encoder: Encoder
    reader: RecordReader

    @property
    def _compares(self) -> bool:
        return self.reader.kind in PREFERENCE_KINDS

    def to_train(self, sources: Sequence[Source]) -> Samples:
        encode = self.encoder.to_compare if self._compares else self.encoder.to_train
        return self._split("train", sources, encode, "train")

    def to_score(self, name: str, sources: Sequence[Source], thinks: bool) -> Samples:
        """`thinks` says whether the prompts switch thinking on."""
        compares = self._compares and name != "predict"
        encode = partial(self.encoder.to_score, thinks=thinks, compares=compares)
        return self._split(name, sources, encode, thinks)

    def held_out(self, samples: Samples, thinks: bool) -> Samples:
        """Encode training records again for scoring: a prompt must not depend on its answer."""
        encode = partial(self.encoder.to_score, thinks=thinks, compares=self._compares)

        def produce(notes: Notes) -> Iterator[Row]:
            reader = replace(
                self.reader, skip_bad=False, findings=notes, how_to_skip=_HOLD_OUT_NONE
            )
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
        """`purpose` stands for `encode` in the cache's key."""
        reader = replace(
            self.reader, needs_answer=name != "predict" and self.reader.kind != "prompts"
        )
        files = [file for source in sources for file in source.files]

        def produce(notes: Notes) -> Iterator[Row]:
            split_reader = replace(reader, findings=notes)
            size = sum(file.stat().st_size for file in files)
            return self._rows(name, encode, split_reader.read(sources), split_reader, notes, size)

        digests = list(map(file_sha256, files))
        for file, digest in zip(files, digests, strict=True):
            require(
                not is_copy(file) or file.name == copy_name(digest),
                f"{file} is damaged: it has changed since it was written. Give the records again, "
                "or if you changed it on purpose, give it another name.",
            )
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
        outcomes = encode_all(partial(self.encoder.encode_with, encode), records, size)
        good = 0
        # For each source: its documents that look prerendered, minus those that do not
        prerendered_margin: Counter[int] = Counter()
        for position, record, outcome in outcomes:
            if isinstance(outcome, BadRecord):
                reader.note_bad_record(record.location, outcome)
            elif not outcome:
                notes.too_long += 1
                if len(notes.first_too_long) < _EXAMPLES_SHOWN:
                    notes.first_too_long.append(position.record + 1)
            else:
                good += 1
                where = f"Record {position.record + 1} of data.{name}"
                if record.is_text:
                    notes.split_documents += len(outcome) > 1
                    start = record.messages[0].content[:200]
                    looks_prerendered = self.encoder.format.begins_with_marker(start)
                    prerendered_margin[position.source] += 1 if looks_prerendered else -1
                for row in outcome:
                    notes.count(row.pop("remarks"))
                    notes.split_dialogues += row.pop("is_split")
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


def report(name: str, samples: Samples, max_length: int) -> None:
    """Log a split. `max_length` limits a training sequence, or in other splits a prompt."""
    notes, tokens = samples.notes, samples.column("tokens").sum()
    sequences = samples.column("sequences").sum()
    several = f" in {sequences:,} sequences" if sequences > len(samples) else ""
    texts = samples.column("is_text").sum()
    raw = f" ({texts:,} of raw text)" if texts else ""
    log.info(f"{name}: {len(samples):,} records{raw}{several}, {tokens:,} tokens")
    for warning in notes.warnings:
        log.warning(f"{name}: {warning}")
    if truncated := samples.column("truncated").sum():
        log.warning(f"{name}: {truncated:,} records were truncated to fit in {max_length:,} tokens")
    # Splitting needs no warning, since no part of a record is lost.
    if count := notes.split_dialogues:
        log.info(f"{name}: {count:,} dialogues are split into windows, to fit data.max_length")
    if count := notes.split_documents:
        log.info(f"{name}: {count:,} documents are split, to fit data.max_length")
    for remark, count in notes.counts.items():
        log.warning(f"{name}: {count:,} {remark}")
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
        log.warning("\n  ".join(lines))
