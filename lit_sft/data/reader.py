"""Reading the records of a split's files, and reporting the bad records."""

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
from lit_sft.data.records.column_advice import guess_columns, guess_preference_columns
from lit_sft.data.records.columns import ANSWER_FIELDS, Columns, WrongColumns, as_option
from lit_sft.data.records.hidden_options import HiddenOptionDetector, with_options
from lit_sft.data.records.preferences import PreferenceParser
from lit_sft.data.records.record import (
    PREFERENCE_KINDS,
    BadRecord,
    FixableByColumns,
    MissingField,
    Record,
    RecordKind,
)
from lit_sft.data.records.row_parser import Learn, RowParser
from lit_sft.data.records.values import lowered
from lit_sft.data.sources import Source
from lit_sft.errors import UserError, list_some, require, suggest

_ERRORS_SHOWN = 10
_OWN_COLUMNS = "To map the columns of one source alone, give it `columns` of its own."
_SKIP_BAD_RECORDS = "To leave bad records out instead, pass --data.skip_bad_records true."
_Unmapped = list[tuple[dict[str, Any], str]]  # rows that lack a field, each with its error


class Position(NamedTuple):
    source: int
    record: int  # counted from 0 across all the split's files, including bad records


@dataclass
class Findings:
    """What to tell the user about reading and tokenising a split."""

    skipped: int = 0
    errors: list[str] = field(default_factory=list)  # of the first few bad records
    warnings: list[str] = field(default_factory=list)
    # Each key is a phrase, which is printed after its count.
    counts: dict[str, int] = field(default_factory=dict)

    def count(self, counts: Counter[str]) -> None:
        for remark, number in counts.items():
            self.counts[remark] = self.counts.get(remark, 0) + number


@dataclass
class RecordReader:
    """Reads the records of a split. A bad record is an error, unless `skip_bad` is set."""

    encoding: str | None = None
    learn: Learn = "all"
    max_samples: int | None = None
    skip_bad: bool = False
    needs_answer: bool = True
    kind: RecordKind = "answers"
    how_to_skip: str = field(default=_SKIP_BAD_RECORDS, repr=False)  # the advice in an error
    findings: Findings = field(default_factory=Findings, repr=False)
    _rows_read: int = field(default=0, init=False, repr=False)
    # The error messages so far, and "good" once a record is valid. If there is only one entry, the
    # report shows that message once.
    _distinct_outcomes: set[str] = field(default_factory=set, init=False, repr=False)
    _suggests_columns: bool = field(default=False, init=False, repr=False)
    _has_several_sources: bool = field(default=False, init=False, repr=False)

    def read(self, sources: Sequence[Source]) -> Iterator[tuple[Position, Record]]:
        """Yield the good records. Call `raise_errors` afterwards."""
        self._has_several_sources = len(sources) > 1
        total, cut_short, left_out = 0, False, []
        mapped = _MappedColumnCheck(self.needs_answer)
        for index, source in enumerate(sources):
            count = 0
            for file in source.files:
                remaining = [source.max_samples - count] if source.max_samples else []
                remaining += [self.max_samples - total] if self.max_samples else []
                if 0 in remaining:
                    left_out.append(file.name)
                    continue
                parser = self._parser(source)
                rows = self._rows(file, parser)
                limit = min(remaining, default=None)
                parsed = islice(self._parse_rows(file, rows, parser), limit)
                # A mapped column may be absent from test data, or from a file's first records.
                must_have_all = source.is_for_training and limit is None
                records = mapped.checked(parsed, file, parser.columns, must_have_all)
                for record in self._check_options(records, file, parser):
                    count += 1
                    total += 1
                    yield Position(index, self._rows_read - 1), record
                cut_short = total == self.max_samples and _has_more(rows)
                self.findings.count(parser.remarks)
        self.findings.warnings += mapped.finish()
        self._warn_of_limit(cut_short, left_out, total)

    def _parser(self, source: Source) -> RowParser:
        if self.kind not in PREFERENCE_KINDS:
            return RowParser(source.columns, source.instruction, self.learn, self.needs_answer)
        return PreferenceParser(source.columns, source.instruction, self.needs_answer, self.kind)

    def _guess_columns(
        self, rows: list[dict[str, Any]], parser: RowParser
    ) -> dict[str, str] | None:
        if self.kind in PREFERENCE_KINDS and self.needs_answer:
            return guess_preference_columns(rows, parser.columns.given, self.kind)
        return guess_columns(rows, parser.columns.given, self.needs_answer)

    def note_bad_record(self, location: str, error: BadRecord, fatal: bool = False) -> None:
        """Raises at once if the error is `fatal`, or if enough errors are collected to show."""
        self.findings.skipped += 1
        if len(self.findings.errors) < _ERRORS_SHOWN or fatal:
            self.findings.errors.append(f"{location}: {error}.")
            self._distinct_outcomes.add(str(error))
            self._suggests_columns |= isinstance(error, FixableByColumns)
        if fatal or (not self.skip_bad and self.findings.skipped == _ERRORS_SHOWN):
            raise self._error(can_skip=not fatal)

    def raise_errors(self, good: int) -> None:
        """Raise for the bad records, unless they may be skipped and some records were `good`."""
        if self.findings.errors and not (self.skip_bad and good):
            raise self._error(can_skip=True)

    def _error(self, can_skip: bool) -> UserError:
        lines = ["The data has errors:", *self.findings.errors]
        if len(self._distinct_outcomes) == 1 and len(lines) > 2:
            lines[2:] = [f"The next {len(lines) - 2} record(s) have the same error."]
        if self._has_several_sources and self._suggests_columns:
            lines.append(_OWN_COLUMNS)
        if can_skip and not self.skip_bad:
            lines.append(self.how_to_skip)
        return UserError("\n  ".join(lines))

    def _wrong_columns(self, message: str, columns: dict[str, str] | None) -> WrongColumns:
        """`columns` is the mapping that the message proposes, if any."""
        if self._has_several_sources:
            return WrongColumns(f"{message} {_OWN_COLUMNS}")
        return WrongColumns(message, columns)

    def _check_options(
        self, records: Iterator[Record], file: Path, parser: RowParser
    ) -> Iterator[Record]:
        """Pass the records through, then refuse multiple-choice data with hidden options."""
        detector, keys = HiddenOptionDetector(parser.columns), {}
        for record in records:
            detector.add(record)
            keys.update(dict.fromkeys(record.fields))
            yield record
        if hidden := detector.hidden():
            columns = with_options(parser.columns.given, hidden, list(keys))
            fix = f"pass {as_option(columns)}" if columns else "write them into the last question"
            ignore = parser.columns.ignore_advice(*hidden.columns)
            raise self._wrong_columns(
                f"{file}: answers such as {hidden.example!r} point at the options in "
                f"{', '.join(hidden.columns)}, which the prompts do not show. To show them, {fix}. "
                f"If that data is not options, it can be left out. {ignore}.",
                columns,
            )

    def _parse_rows(self, file: Path, rows: Rows, parser: RowParser) -> Iterator[Record]:
        # As long as every row lacks a field, the mapping is more likely wrong than the rows. This
        # collects such rows, and becomes None at the first row of any other kind.
        unmapped: _Unmapped | None = []
        for location, row in rows:
            self._rows_read += 1
            if isinstance(row, BadRow):
                self.note_bad_record(location, BadRecord(row.message), row.fatal)
                continue
            try:
                record = parser.parse(row, location)
            except BadRecord as error:
                if unmapped is None or not isinstance(error, MissingField):
                    unmapped = None
                elif len(unmapped) < _ERRORS_SHOWN:
                    unmapped.append((row, f"{location}: {error}"))
                if unmapped and len(unmapped) == _ERRORS_SHOWN and not self.skip_bad:
                    break
                self.note_bad_record(location, error)
            else:
                unmapped = None
                self._distinct_outcomes.add("good")
                yield record
        if unmapped:
            raise self._unmapped_error(file, parser, unmapped)

    def _unmapped_error(self, file: Path, parser: RowParser, unmapped: _Unmapped) -> WrongColumns:
        """Propose a mapping for the rows. If none can be guessed, report the first row's error."""
        rows = [row for row, _ in unmapped]
        columns = self._guess_columns(rows, parser)
        if not columns:
            alike = " The next records have the same error." if len(rows) > 1 else ""
            return self._wrong_columns(f"{unmapped[0][1]}.{alike}", None)
        keys = list(rows[0])
        message = (
            f"{file} has the fields {keys[:12]}, and their names do not say which is the question "
            f"and which is the answer. If this guess is right, pass {as_option(columns)}."
        )
        if self.needs_answer and self.kind == "answers" and "text" in map(lowered, keys):
            message += f" To learn it as raw text, pass {as_option({'text': 'text'})}."
        return self._wrong_columns(message, columns)

    def _rows(self, file: Path, parser: RowParser) -> Rows:
        location = None
        try:
            for location, row in read_rows(
                file,
                parser.columns.is_header,
                self.encoding,
                is_message=parser.starts_a_record,
                warn=self.findings.warnings.append,
                raw_text="always" if "text" in parser.columns.mapped else "unless tabular",
            ):
                yield f"{file}, {location}", row
        except UnknownEncoding as error:
            raise UserError(
                f"{error} Or name its encoding, such as --data.encoding cp1252 or big5."
            ) from error
        except UnknownColumns as error:
            raise self._header_error(file, parser, error) from error
        require(location, f"{file} holds no records. Check that it is the right file.")

    def _header_error(self, file: Path, parser: RowParser, error: UnknownColumns) -> UserError:
        rows = []
        with suppress(UserError):  # the file may have no header at all
            table = read_rows(file, could_be_header, self.encoding, warn=lambda _: None)
            rows = [row for _, row in islice(table, _ERRORS_SHOWN) if isinstance(row, dict)]
        columns = self._guess_columns(rows, parser) if rows else None
        if columns:
            advice = (
                f"If it is, and its header is {list(rows[0])[:12]}, map its columns. If this "
                f"guess is right, pass {as_option(columns)}."
            )
        else:
            advice = (
                "If it is, give it the header instruction,input,output, or map its columns, as in "
                f"{as_option({'input': 'text', 'output': 'title'})}."
            )
        has_text = TXT_FILE.search(file.name) or (rows and "text" in map(lowered, rows[0]))
        raw = f"pass {as_option({'text': 'text'})}" if has_text else "name it .txt"
        return self._wrong_columns(f"{error} {advice} To learn it as raw text, {raw}.", columns)

    def _warn_of_limit(self, cut_short: bool, left_out: list[str], total: int) -> None:
        if left_out:
            self.findings.warnings.append(
                f"max_samples is reached before {list_some(left_out, 5)}, so {len(left_out)} "
                "file(s) are left out altogether. To draw from every source, give each a "
                "max_samples of its own."
            )
        if cut_short or (left_out and total == self.max_samples):
            self.findings.warnings.append(
                "the data has more records, which data.max_samples leaves out. To use all of them, "
                "pass --data.max_samples null."
            )


def _has_more(rows: Rows) -> bool:
    try:
        return next(rows, None) is not None
    except UserError:  # an error beyond the limit is no reason to stop
        return True


@dataclass
class _MappedColumnCheck:
    """Checks that the columns which `data.columns` names exist in a split.

    One record may lack an optional column, and so may one source of several. If all lack it, the
    name is probably misspelt. Pass each file's records through `checked`, then call `finish`.
    """

    needs_answer: bool
    _present: set[str] = field(default_factory=set)
    # For each column that some file lacks: the message, and whether it is an error if all do
    _absent: dict[str, tuple[str, bool]] = field(default_factory=dict)

    def checked(
        self, records: Iterator[Record], file: Path, columns: Columns, must_have_all: bool
    ) -> Iterator[Record]:
        """Unless `must_have_all`, an absent column is an error only if its name looks misspelt."""
        key_sets: set[tuple[str, ...]] = set()  # each record may have its own keys
        for record in records:
            key_sets.add(tuple(record.fields))
            yield record
        keys = sorted({key for key_set in key_sets for key in key_set})
        if not keys:
            if key_sets:  # a .txt file has no columns, and satisfies any mapping of `text`
                self._present.update(map(lowered, columns.columns_of("text")))
            return
        present = set(map(lowered, keys))
        self._present |= present
        unused = sorted({key for key_set in key_sets for key in columns.unused_keys(key_set)})
        has_dialogues = any("messages" in columns.fields_in(key_set) for key_set in key_sets)
        for name in columns.mapped:
            if name in ANSWER_FIELDS and not self.needs_answer:
                continue
            for column in columns.columns_of(name):
                if lowered(column) in present:
                    continue
                nearest = suggest(column, unused)
                problem = (
                    f"data.columns maps {name} to {column!r}, which no record of {file} has. They "
                    f"have {keys[:8]}.{nearest}"
                )
                # Without this column, the file would be trained on with incomplete prompts.
                is_question = name in ("instruction", "input") and name not in columns.templates
                require(
                    not is_question or has_dialogues or not unused,
                    f"{problem} Correct the name, or give that source `columns` of its own.",
                )
                if must_have_all or nearest or lowered(column) not in self._absent:
                    self._absent[lowered(column)] = problem, must_have_all or bool(nearest)

    def finish(self) -> list[str]:
        """Raise if a required column is in no file, and return warnings for optional columns."""
        absent = [entry for column, entry in self._absent.items() if column not in self._present]
        for problem, is_error in absent:
            if is_error:
                raise UserError(f"{problem} Correct the name, or remove it from data.columns.")
        return [problem for problem, _ in absent]
