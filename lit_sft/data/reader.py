"""From a split's files to its records, with the faults of those that are bad."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lit_sft.data.documents import TXT_FILE
from lit_sft.data.jsonstream import Fault
from lit_sft.data.layouts import Learn, RowParser
from lit_sft.data.reading import UnknownEncoding, read_rows
from lit_sft.data.records import BadRecord, Record
from lit_sft.data.sources import Source
from lit_sft.data.tables import Rows, UnknownColumns
from lit_sft.errors import UserError, require, suggest

_FAULTS_SHOWN = 10


class Position(NamedTuple):
    source: int
    record: int  # from 0 over all the split's files; bad records count too


@dataclass
class Findings:
    """What the user should hear of reading and tokenising."""

    skipped: int = 0
    faults: list[str] = field(default_factory=list)  # the first few
    warnings: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # each key is printed after its count

    def count(self, counts: Counter[str]) -> None:
        for remark, number in counts.items():
            self.counts[remark] = self.counts.get(remark, 0) + number


@dataclass
class RecordReader:
    """A bad record is an error, or with `skip_bad` is counted."""

    encoding: str | None = None
    learn: Learn = "all"
    max_samples: int | None = None
    skip_bad: bool = False
    needs_answer: bool = True
    findings: Findings = field(default_factory=Findings, repr=False)
    _rows_read: int = field(default=0, init=False, repr=False)
    _has_several_sources: bool = field(default=False, init=False, repr=False)

    def read(self, sources: Sequence[Source]) -> Iterator[tuple[Position, Record]]:
        """The good records. Call `raise_faults` afterwards."""
        self._has_several_sources = len(sources) > 1
        total, cut_short, left_out = 0, False, []
        for index, source in enumerate(sources):
            count = 0
            for file in source.files:
                rooms = [source.max_samples - count] if source.max_samples else []
                rooms += [self.max_samples - total] if self.max_samples else []
                if 0 in rooms:
                    left_out.append(file.name)
                    continue
                parser = RowParser(
                    source.columns, source.instruction, self.learn, self.needs_answer
                )
                rows = self._rows(file, parser)
                for record in self._records(file, rows, parser, min(rooms, default=None)):
                    count += 1
                    total += 1
                    yield Position(index, self._rows_read - 1), record
                cut_short = total == self.max_samples and _has_more(rows)
                self.findings.count(parser.remarks)
        self._warn_of_limit(cut_short, left_out, total)

    def refuse(self, place: str, fault: str, fatal: bool = False) -> None:
        """Note a bad record. That raises once there are enough to show."""
        self.findings.skipped += 1
        if len(self.findings.faults) < _FAULTS_SHOWN or fatal:
            self.findings.faults.append(f"{place}: {fault}.")
        if fatal or (not self.skip_bad and self.findings.skipped == _FAULTS_SHOWN):
            raise self._error(can_skip=not fatal)

    def raise_faults(self, good: int) -> None:
        if self.findings.faults and not (self.skip_bad and good):
            raise self._error(can_skip=True)

    def _error(self, can_skip: bool) -> UserError:
        lines = ["The data has faults:", *self.findings.faults]
        if self._has_several_sources and any("--data.columns" in line for line in lines):
            lines.append("To map the columns of one source alone, give it `columns` of its own.")
        if can_skip and not self.skip_bad:
            lines.append("To leave bad records out instead, pass --data.skip_bad_records true.")
        return UserError("\n  ".join(lines))

    def _records(
        self, file: Path, rows: Rows, parser: RowParser, limit: int | None
    ) -> Iterator[Record]:
        keys: set[str] = set()
        matches: set[tuple[str, str]] = set()  # each record may have a layout of its own
        for record in islice(self._parsed(rows, parser), limit):
            keys.update(record.fields)
            matches.update(parser.columns.match(tuple(record.fields)).items())
            yield record
        if keys:
            self._check_mapped_columns(file, parser, keys, matches)

    def _parsed(self, rows: Rows, parser: RowParser) -> Iterator[Record]:
        for place, row in rows:
            self._rows_read += 1
            if isinstance(row, Fault):
                self.refuse(place, row.message, row.fatal)
                continue
            try:
                yield parser.parse(row, place)
            except BadRecord as fault:
                self.refuse(place, str(fault))

    def _rows(self, file: Path, parser: RowParser) -> Iterator[tuple[str, Any]]:
        place = None
        try:
            for place, row in read_rows(
                file,
                parser.columns.is_header,
                self.encoding,
                is_message=parser.dialogues.is_message,
                remark=self.findings.warnings.append,
                raw_text="always" if "text" in parser.columns.mapped else "unless tabular",
            ):
                yield f"{file}, {place}", row
        except UnknownEncoding as error:
            raise UserError(
                f"{error} Or name its encoding, such as --data.encoding cp1252 or big5."
            ) from error
        except UnknownColumns as error:
            raw = """pass --data.columns '{"text": "text"}'"""
            raise UserError(
                f"{error} If so, give it the header instruction,input,output, or map its "
                """columns, such as --data.columns '{"input": "text", "output": "title"}'. To """
                f"learn it as raw text, {raw if TXT_FILE.search(file.name) else 'name it .txt'}."
            ) from error
        require(place, f"{file} holds no records. Check that it is the right file.")

    def _check_mapped_columns(
        self, file: Path, parser: RowParser, keys: set[str], matches: set[tuple[str, str]]
    ) -> None:
        """One record may lack an optional column. If all do, its name is probably misspelt."""
        found = {name for name, _ in matches}
        unused = sorted(keys - {key for _, key in matches})
        for name, column in parser.columns.mapped.items():
            if name in found or (name == "output" and not self.needs_answer):
                continue
            problem = f"data.columns maps {name} to {column!r}, which no record of {file} has"
            require(
                name not in ("instruction", "input") or "messages" in found or not unused,
                f"{problem}. They have {sorted(keys)[:8]}.{suggest(column, unused)} Correct the "
                "name, or give that source `columns` of its own.",
            )
            self.findings.warnings.append(f"{problem}.")

    def _warn_of_limit(self, cut_short: bool, left_out: list[str], total: int) -> None:
        if left_out:
            self.findings.warnings.append(
                f"max_samples is reached before {', '.join(left_out[:5])}, so {len(left_out)} "
                "file(s) are left out altogether. To draw from each, give each source a "
                "max_samples of its own."
            )
        if cut_short or (left_out and total == self.max_samples):
            self.findings.warnings.append(
                "the data has more records than these, which data.max_samples leaves out. "
                "For all of them, pass --data.max_samples null."
            )


def _has_more(rows: Rows) -> bool:
    try:
        return next(rows, None) is not None
    except UserError:  # a fault past the limit is no reason to stop
        return True
