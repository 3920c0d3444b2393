"""From a split's files to its records, with the faults of those that are bad."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lit_sft.data.formats.files import UnknownEncoding, read_rows
from lit_sft.data.formats.folders import TXT_FILE
from lit_sft.data.formats.jsonstream import BadRow
from lit_sft.data.formats.tables import Rows, UnknownColumns, could_be_header
from lit_sft.data.records.column_advice import OptionFinder, guess_columns, with_options
from lit_sft.data.records.columns import (
    ANSWER_FIELDS,
    Columns,
    MissingField,
    WrongColumns,
    as_typed,
    columns_option,
)
from lit_sft.data.records.record import BadRecord, Record, plain
from lit_sft.data.records.row_parser import Learn, RowParser
from lit_sft.data.sources import Source
from lit_sft.errors import UserError, require, suggest

_FAULTS_SHOWN = 10
_OWN_COLUMNS = "To map the columns of one source alone, give it `columns` of its own."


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
    _outcomes: set[str] = field(default_factory=set, init=False, repr=False)  # the first few
    _has_several_sources: bool = field(default=False, init=False, repr=False)

    def read(self, sources: Sequence[Source]) -> Iterator[tuple[Position, Record]]:
        """The good records. Call `raise_faults` afterwards."""
        self._has_several_sources = len(sources) > 1
        total, cut_short, left_out = 0, False, []
        mapped = MappedColumns(self.needs_answer)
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
                limit = min(rooms, default=None)
                parsed = islice(self._parsed(file, rows, parser), limit)
                # Test data may lack what training data has, and so may a file's first records.
                must_have_all = source.is_for_training and limit is None
                records = mapped.checked(parsed, file, parser.columns, must_have_all)
                for record in self._with_options_checked(records, file, parser):
                    count += 1
                    total += 1
                    yield Position(index, self._rows_read - 1), record
                cut_short = total == self.max_samples and _has_more(rows)
                self.findings.count(parser.remarks)
        self.findings.warnings += mapped.finish()
        self._warn_of_limit(cut_short, left_out, total)

    def refuse(self, place: str, fault: str, fatal: bool = False) -> None:
        """Note a bad record. That raises once there are enough to show."""
        self.findings.skipped += 1
        if len(self.findings.faults) < _FAULTS_SHOWN or fatal:
            self.findings.faults.append(f"{place}: {fault}.")
            self._outcomes.add(fault)
        if fatal or (not self.skip_bad and self.findings.skipped == _FAULTS_SHOWN):
            raise self._error(can_skip=not fatal)

    def raise_faults(self, good: int) -> None:
        if self.findings.faults and not (self.skip_bad and good):
            raise self._error(can_skip=True)

    def _error(self, can_skip: bool) -> UserError:
        lines = ["The data has errors:", *self.findings.faults]
        if len(self._outcomes) == 1 and len(lines) > 2:
            lines[2:] = [f"The next {len(lines) - 2} record(s) have the same error."]
        if self._has_several_sources and any("--data.columns" in line for line in lines):
            lines.append(_OWN_COLUMNS)
        if can_skip and not self.skip_bad:
            lines.append("To leave bad records out instead, pass --data.skip_bad_records true.")
        return UserError("\n  ".join(lines))

    def _wrong_columns(self, message: str, columns: dict[str, str] | None) -> WrongColumns:
        """`columns` is the mapping that the message proposes, if it does."""
        if self._has_several_sources:
            return WrongColumns(f"{message} {_OWN_COLUMNS}")
        error = WrongColumns(message)
        error.options = columns_option(columns) if columns else ()
        return error

    def _with_options_checked(
        self, records: Iterator[Record], file: Path, parser: RowParser
    ) -> Iterator[Record]:
        finder, keys = OptionFinder(parser.columns), {}
        for record in records:
            finder.add(record)
            keys.update(dict.fromkeys(record.fields))
            yield record
        if hidden := finder.hidden():
            columns = with_options(parser.columns.given, hidden, list(keys))
            fix = f"pass {as_typed(columns)}" if columns else "write them into the last question"
            ignore = parser.columns.how_to_ignore(*hidden.columns)
            raise self._wrong_columns(
                f"{file}: answers such as {hidden.example!r} point at the options in "
                f"{', '.join(hidden.columns)}, which the prompts do not show. To show them, {fix}. "
                f"If that data is not options, it can be left out. {ignore}.",
                columns,
            )

    def _parsed(self, file: Path, rows: Rows, parser: RowParser) -> Iterator[Record]:
        # While every row lacks a field, the mapping is more likely wrong than the rows are.
        unmapped: list[tuple[str, dict[str, Any], str]] | None = []
        for place, row in rows:
            self._rows_read += 1
            if isinstance(row, BadRow):
                self.refuse(place, row.message, row.fatal)
                continue
            try:
                record = parser.parse(row, place)
            except BadRecord as fault:
                if unmapped is None or not isinstance(fault, MissingField):
                    unmapped = None
                elif len(unmapped) < _FAULTS_SHOWN:
                    unmapped.append((place, row, str(fault)))
                if unmapped and len(unmapped) == _FAULTS_SHOWN and not self.skip_bad:
                    break
                self.refuse(place, str(fault))
            else:
                unmapped = None
                self._outcomes.add("good")
                yield record
        if unmapped:
            place, _, problem = unmapped[0]
            raise self._unmapped(file, [row for _, row, _ in unmapped], parser, place, problem)

    def _unmapped(
        self, file: Path, rows: list[dict[str, Any]], parser: RowParser, place: str, problem: str
    ) -> WrongColumns:
        """`problem` is that of the first row. It stands if there is no mapping to propose."""
        columns = guess_columns(rows, parser.columns.given, self.needs_answer)
        if not columns:
            alike = " The next records are alike." if len(rows) > 1 else ""
            return self._wrong_columns(f"{place}: {problem}.{alike}", None)
        keys = list(rows[0])
        message = (
            f"{file} has the fields {keys[:12]}, and their names do not say which make up the "
            f"question and the answer. If this guess is right, pass {as_typed(columns)}."
        )
        if self.needs_answer and "text" in map(plain, keys):
            message += f" To learn it as raw text, pass {as_typed({'text': 'text'})}."
        return self._wrong_columns(message, columns)

    def _rows(self, file: Path, parser: RowParser) -> Iterator[tuple[str, Any]]:
        place = None
        try:
            for place, row in read_rows(
                file,
                parser.columns.is_header,
                self.encoding,
                is_message=parser.starts_a_record,
                remark=self.findings.warnings.append,
                raw_text="always" if "text" in parser.columns.mapped else "unless tabular",
            ):
                yield f"{file}, {place}", row
        except UnknownEncoding as error:
            raise UserError(
                f"{error} Or name its encoding, such as --data.encoding cp1252 or big5."
            ) from error
        except UnknownColumns as error:
            raise self._unknown_columns(file, parser, error) from error
        require(place, f"{file} holds no records. Check that it is the right file.")

    def _unknown_columns(self, file: Path, parser: RowParser, error: UnknownColumns) -> UserError:
        rows = []
        with suppress(UserError):  # if it has no header at all
            table = read_rows(file, could_be_header, self.encoding, remark=lambda _: None)
            rows = [row for _, row in islice(table, _FAULTS_SHOWN) if isinstance(row, dict)]
        columns = guess_columns(rows, parser.columns.given, self.needs_answer) if rows else None
        if columns:
            advice = (
                f"If so, and its header is {list(rows[0])[:12]}, map its columns. If this guess is "
                f"right, pass {as_typed(columns)}."
            )
        else:
            advice = (
                "If so, give it the header instruction,input,output, or map its columns, such as "
                f"{as_typed({'input': 'text', 'output': 'title'})}."
            )
        has_text = TXT_FILE.search(file.name) or (rows and "text" in map(plain, rows[0]))
        raw = f"pass {as_typed({'text': 'text'})}" if has_text else "name it .txt"
        return self._wrong_columns(f"{error} {advice} To learn it as raw text, {raw}.", columns)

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


@dataclass
class MappedColumns:
    """For one split. Pass each file's records through `checked`, and then call `finish`."""

    needs_answer: bool
    _present: set[str] = field(default_factory=set)
    # For each column that a file lacks: the problem, and whether it is an error if all files do
    _absent: dict[str, tuple[str, bool]] = field(default_factory=dict)

    def checked(
        self, records: Iterator[Record], file: Path, columns: Columns, must_have_all: bool
    ) -> Iterator[Record]:
        """Without `must_have_all`, a column may be absent unless its name looks misspelt."""
        layouts: dict[tuple[str, ...], None] = {}  # each record may have its own keys
        for record in records:
            layouts[tuple(record.fields)] = None
            yield record
        keys = sorted({key for layout in layouts for key in layout})
        if not keys:
            if layouts:  # a .txt file, which has text under any name
                self._present.update(map(plain, columns.columns_of("text")))
            return
        present = set(map(plain, keys))
        self._present |= present
        unused = sorted({key for layout in layouts for key in columns.other_keys(layout)})
        unused = [key for key in unused if not columns.is_in_template(key)]
        has_dialogues = any("messages" in columns.known_fields(layout) for layout in layouts)
        for name in columns.mapped:
            if name in ANSWER_FIELDS and not self.needs_answer:
                continue
            for column in columns.columns_of(name):
                if plain(column) in present:
                    continue
                nearest = suggest(column, unused)
                problem = (
                    f"data.columns maps {name} to {column!r}, which no record of {file} has. They "
                    f"have {keys[:8]}.{nearest}"
                )
                # Without its question's column, a file would be learned from half of its prompts.
                is_question = name in ("instruction", "input") and name not in columns.templates
                require(
                    not is_question or has_dialogues or not unused,
                    f"{problem} Correct the name, or give that source `columns` of its own.",
                )
                if must_have_all or nearest or plain(column) not in self._absent:
                    self._absent[plain(column)] = problem, must_have_all or bool(nearest)

    def finish(self) -> list[str]:
        """Raises for a column that should be there, and returns warnings for the others."""
        absent = [entry for column, entry in self._absent.items() if column not in self._present]
        for problem, is_error in absent:
            if is_error:
                raise UserError(f"{problem} Correct the name, or remove it from data.columns.")
        return [problem for problem, _ in absent]
