"""Each kind of file against its clean twin, and each error's message."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from datetime import date
from functools import partial

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

from lit_sft.data.formats import jsonstream
from lit_sft.data.reader import RecordReader
from lit_sft.data.records.record import Message, Record
from lit_sft.data.source_files import find_files
from lit_sft.data.sources import Source
from lit_sft.errors import UserError
from tests import tiny

ROWS = [
    {"instruction": "写一个标题", "input": '今天下雨，"列车"停运;\n明天, 恢复', "output": "大雨"},
    {"instruction": "Add", "input": "1\t2", "output": "3"},
    {"instruction": "Say </s> or NA", "input": "", "output": "NA"},
]


def single(instruction, input, output):
    return Record((Message.question(instruction, input), Message.answer(output)))


CLEAN = [single(**row) for row in ROWS]
ARRAY = json.dumps(ROWS, ensure_ascii=False, indent=2)


def lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def table(rows=ROWS, header=None, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(
        [header or rows[0], *(map(row.get, rows[0]) for row in rows)]
    )
    return text.getvalue()


def parquet(rows):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def workbook(sheets):
    """By another library than the one that reads it. Each sheet is a list of rows."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return buffer.getvalue()


def read_files(files, reader=None, **source):
    reader = reader or RecordReader()
    records = [record for _, record in reader.read([Source("", files=tuple(files), **source)])]
    reader.raise_errors(len(records))
    return records


def read(folder, content, name="data.txt", reader=None, **source):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_files([folder / name], reader, **source)


CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
TWINS = {
    "array": ARRAY,
    "escaped": json.dumps(ROWS),
    "lines": lines(ROWS),
    "no last line end": lines(ROWS).strip(),
    "crlf and blank lines": "\r\n" + lines(ROWS, "\r\n\r\n"),
    "cr": lines(ROWS, "\r"),
    "joined with boms": "".join("\ufeff" + lines([row]) for row in ROWS),
    **{name: ARRAY.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "gb18030": ARRAY.encode("gb18030"),
    "gzip": gzip.compress(lines(ROWS).encode()),
    "bzip2": bz2.compress(lines(ROWS).encode()),
    "xz": lzma.compress(table().encode()),
    "utf-32": ARRAY.encode("utf-32"),
    "gb18030 after much ascii": (" " * 3_000_000 + ARRAY).encode("gb18030"),
    "xlsx": workbook({"data": CELLS}),
    "xlsx with titles and gaps": workbook(
        {"notes": [["by"]], "data": [["My data", ""], [], *(["", *row] for row in CELLS), [" "]]}
    ),
    "xlsx in two sheets": workbook({"a": CELLS[:2], "b": [CELLS[0], *CELLS[2:]]}),
    "csv": table(),
    "csv with a bom": table().encode("utf-8-sig"),
    "csv in gb18030, zipped": gzip.compress(table().encode("gb18030")),
    "csv with semicolons": "sep=;\n" + table(delimiter=";"),
    "csv with other case": table(header=["Instruction", " INPUT", "Output "]),
    "csv with blank lines": table(lineterminator="\n\n"),
    "csv with spaces": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "tsv in utf-16": table(delimiter="\t").encode("utf-16"),
    "parquet": parquet(ROWS),
    "null input": lines([*ROWS[:2], ROWS[2] | {"input": None, "history": None}]),
    "no input": lines([*ROWS[:2], {"instruction": ROWS[2]["instruction"], "output": "NA"}]),
    "a number": lines([ROWS[0], ROWS[1] | {"output": 3}, ROWS[2]]),
    "mixed extras": lines(row | {"id": x} for row, x in zip(ROWS, (1, "a", [{}]), strict=True)),
}


@pytest.mark.parametrize("kind", TWINS)
def test_a_file_gives_what_its_clean_twin_does(tmp_path, kind):
    assert read(tmp_path, TWINS[kind], "data.json") == CLEAN


def test_columns_of_ones_own_with_a_fixed_instruction(tmp_path):
    options = {"columns": {"input": "正文", "output": "Title"}, "instruction": "Headline:"}
    found = read(tmp_path, 'id\t正文\ttitle\n1\t"Rain" at noon\t1.50\n', **options)
    assert found == [single("Headline:", '"Rain" at noon', "1.50")]
    assert read(tmp_path, '{"正文": "a", "title": 1.50}', **options)[0].answers[0].content == "1.50"


def test_a_folder_and_a_list_of_files_whose_unused_columns_differ(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([ROWS[0] | {"id": 1}]), "utf-8")
    (tmp_path / "b.parquet").write_bytes(parquet([row | {"id": "x"} for row in ROWS[1:]]))
    (tmp_path / "README.md").write_text("not data")
    (tmp_path / "~$open.xlsx").write_text("Excel's lock")
    assert read_files(find_files(str(tmp_path), "train")) == CLEAN


def test_a_name_does_not_decide_the_compression(tmp_path):
    assert read(tmp_path, ARRAY, "unpacked-by-a-browser.json.gz") == CLEAN


@pytest.mark.parametrize(
    ("name", "answer", "encoding"),
    [
        ("euckr.csv", "폭우로 열차 운행 중단", "cp949"),
        ("eucjp.csv", "大雨で列車が運休", "euc_jis_2004"),
        ("gbtrad.csv", "大雨導致列車停駛", "gb18030"),
        ("mixed.jsonl", "大雨致列车停运", "gb18030"),
    ],
)
def test_another_encoding_is_read_and_named(name, answer, encoding):
    reader = RecordReader()
    assert read_files([tiny.INPUTS / name], reader)[0].answers[0].content == answer
    assert reader.findings.warnings == [f"{name} is read as {encoding}."]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("cp1252-de.csv", "cp1252"),
        ("cp1252-fr.csv", "cp1252"),
        ("cp1252-100-rows.csv", "cp1252"),
        ("mostly-english-gb18030.csv", "gb18030"),
    ],
)
def test_excels_own_encodings_are_told_apart(name, encoding):
    with (tiny.INPUTS / name).open(encoding=encoding, newline="") as file:
        wanted = [single(input="", **row) for row in csv.DictReader(file)]
    assert read_files([tiny.INPUTS / name]) == wanted


def test_a_few_chinese_words_in_a_long_english_line(tmp_path):
    english = "The ferry left the port early in the morning. " * 20
    rows = [{"instruction": "Sum up", "input": f"{english}大雨致列车停运{english}", "output": "a"}]
    assert read(tmp_path, lines(rows).encode("gb18030")) == [single(**rows[0])]


def windows(text):
    return text.replace("\r\n", "\n").replace("\n", "\r\n")


def samples(encoding):
    """Those of the demo's records that an encoding can hold, and one with accents."""
    (path,) = find_files("demo://train", "train")
    rows = list(map(json.loads, path.read_text("utf-8").splitlines()))[:24]
    rows.append(rows[1] | {"input": "L’élève préfère le café – à 3 €,\n“très” tôt."})
    return [r for r in rows if lines([r]).encode(encoding, "ignore").decode(encoding) == lines([r])]


SAVED_AGAIN = {
    "Excel's CSV": ("cp1252", table),
    "Excel's CSV in Germany": ("cp1252", partial(table, delimiter=";")),
    "Excel's CSV in China": ("gbk", table),
    "Excel's CSV UTF-8": ("utf-8-sig", table),
    "Excel's text": ("cp1252", partial(table, delimiter="\t")),
    "Excel's Unicode text": ("utf-16", partial(table, delimiter="\t")),
    "Notepad's ANSI": ("cp1252", lines),
    "Notepad's ANSI in China": ("gbk", lines),
    "PowerShell's redirection": ("utf-16", partial(json.dumps, ensure_ascii=False, indent=4)),
    "a workbook": ("utf-8", lambda rows: workbook({"a": [rows[0], *map(dict.values, rows)]})),
}


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_the_samples_saved_again_on_windows_give_the_same_tokens(tmp_path, models, way):
    encoding, write = SAVED_AGAIN[way]
    rows, chat_format = samples(encoding), tiny.chat_format(models["llama"])
    content = write(rows)
    content = content if isinstance(content, bytes) else windows(content).encode(encoding)
    tokens = [next(chat_format.answers(record)) for record in read(tmp_path, content, "saved")]
    assert len(rows) > 10
    assert tokens == [tiny.encode(chat_format, row) for row in rows]


def test_a_spreadsheets_cells_are_read_as_they_are_shown(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["instruction", "output", "unused"])
        sheet.write_column(1, 0, "abcdefg")
        sheet.write_column(1, 1, [3, 0.1 + 0.2, True, "a\r\nb"])
        sheet.write(5, 1, 0.15, book.add_format({"num_format": "0%"}))
        sheet.write(6, 1, date(2024, 2, 1), book.add_format({"num_format": "d/m/yy"}))
        sheet.write_formula(7, 1, '="x"&"y"', value="xy")
        sheet.write_formula(7, 2, "=1/0", value="#DIV/0!")
        hidden = book.add_worksheet("old")
        hidden.write_row(0, 0, ["instruction", "output"])
        hidden.write_row(1, 0, ["h", "i"])
        hidden.hide()
    reader = RecordReader()
    answers = [record.answers[0].content for record in read_files([tmp_path / "a.xlsx"], reader)]
    assert answers == ["3", "0.3", "TRUE", "a\nb", "15%", "2024-02-01", "xy"]
    assert "['old'] are hidden" in reader.findings.warnings[0]
    with pytest.raises(UserError, match="row 8: the cell C8 shows the error #DIV/0!"):
        read_files([tmp_path / "a.xlsx"], columns={"input": "unused"})


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:C1", "Tickets of May")
        sheet.write_row("A2", ["input", "output", "instruction"])
        sheet.write_column("A3", "abcd")
        sheet.merge_range("B3:B4", "same")
        sheet.write_column("B5", ["third", "fourth"])
        sheet.merge_range("C3:C5", "Sort")
    records = read_files([tmp_path / "a.xlsx"])
    assert [[message.content for message in record.messages] for record in records] == [
        ["Sort\na", "same"],
        ["Sort\nb", "same"],
        ["Sort\nc", "third"],
        ["d", "fourth"],
    ]


def test_text_that_a_script_has_saved_as_a_formula(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["instruction", "input", "output"])
    book.active.append(["Explain", "=SUM(A1:A9)", "It adds."])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="B2 has a formula that was never computed"):
        read_files([tmp_path / "a.xlsx"])


GOOD = lines(ROWS[1:2])
BROKEN = {
    "null": (GOOD + '{"instruction": "a", "output": null}', "line 2", "'output' is empty"),
    "list": (GOOD + '{"instruction": ["a"], "output": {}}', "line 2", "instruction[0]"),
    "object": (GOOD + '{"instruction": {}, "output": "a"}', "line 2", "'instruction' is an object"),
    "other names": ('{"text": "a", "title": "b"}', "--data.columns"),
    "a lost input": ('{"instruction": "a", "context": "b", "output": "c"}', "'context'"),
    "twice": ('{"instruction": "a", "output": "b", "output": "c"}', "'output' is there twice"),
    "half a character": ('{"instruction": "\\ud83d", "output": "b"}', "half a character"),
    "cut short": (ARRAY[:-2], "cut short"),
    "broken line": (GOOD + '{"instruction": "a",, }\n' + GOOD, "line 2", "not valid JSON"),
    "a short row": (table() + "a,b\n", "line 6", "2 cells"),
    "a long row": (table() + "a,b,c,d\n", "line 6", "4 cells"),
    "an open quote": (table() + 'a,"b,c\n', "line 6", "not valid CSV"),
    "no header": ("a,b,c\n", "--data.columns"),
    "empty": ("", "no records"),
    "cyrillic": ("instruction,output\nПоезда стоят,Дождь".encode("cp1251"), "--data.encoding"),
    "one bad byte": ("instruction,output\nélève,école\n".encode() + b"caf\xe9,a", "line 3"),
    "a sheet without the header": (workbook({"a": CELLS, "b": CELLS[1:]}), "['b'] hold a table"),
    "sheets of two splits": (workbook({"train": CELLS, "test": CELLS}), "different splits"),
    "a bad byte late": (lines(ROWS).encode() * 3000 + b'{"a": "\xe9"}', "line 9001", "not utf-8"),
    "half a gzip": (TWINS["gzip"][:-20], "intact"),
    "half a parquet": (TWINS["parquet"][:-20], "intact"),
    "half a workbook": (TWINS["xlsx"][:-99], "damaged .xlsx"),
    "an old workbook": (b"\xd0\xcf\x11\xe0rest", "Save it as .xlsx"),
    "a workbook without a header": (workbook({"a": CELLS[1:]}), "--data.columns"),
    "deep": ('{"a": ' * 100_000, "nested more than 64"),
    "deep enough to parse": ('{"a": ' * 70 + "1" + "}" * 70, "nested more than 64"),
    "huge": ('{"instruction": "' + "a" * 9_000_000, "longer than 8,000,000"),
}  # fmt: skip


@pytest.mark.parametrize("kind", BROKEN)
def test_an_error_is_named_with_its_place(tmp_path, kind):
    content, *wanted = BROKEN[kind]
    with pytest.raises(UserError) as caught:
        read(tmp_path, content)
    for words in ("data.txt", *wanted):
        assert words in str(caught.value)


def test_several_errors_come_at_once_and_skipping_is_counted(tmp_path):
    content = (GOOD + '{"instruction": "a"}\n') * 12
    with pytest.raises(UserError, match="skip_bad_records") as caught:
        read(tmp_path, content)
    assert str(caught.value).count("data.txt, line") == 10
    reader = RecordReader(skip_bad=True)
    assert len(read(tmp_path, content, reader=reader)) == reader.findings.skipped == 12


def test_the_work_on_a_bad_line_does_not_grow_with_the_file(tmp_path, monkeypatch):
    sizes, decode = [], jsonstream._DECODER.raw_decode
    monkeypatch.setattr(
        jsonstream._DECODER, "raw_decode", lambda s, at: sizes.append(len(s)) or decode(s, at)
    )
    reader = RecordReader(skip_bad=True)
    assert len(read(tmp_path, '{"instruction": oops}\n' * 5000 + GOOD, reader=reader)) == 1
    assert (reader.findings.skipped, max(sizes)) == (5000, 1024)


def with_sheet_edited(old, new):
    edited = io.BytesIO()
    original = zipfile.ZipFile(io.BytesIO(workbook({"Sheet": [["input", "output"], ["a", "b"]]})))
    with zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in original.namelist():
            archive.writestr(name, original.read(name).replace(old, new))
    return edited.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: gzip.compress(b"\n" * 10**7) * 200, "over 16,000,000 bytes of blank lines"),
        (lambda: with_sheet_edited(b'<row r="2"', b'<row r="2000000000"'), "after row 1,048,576"),
        (lambda: with_sheet_edited(b"<sheetData>", b"<sheetData>" + b" " * 6 * 10**7), "unpacks"),
    ],
    ids=["blank lines", "a far row", "a large sheet"],
)
def test_a_small_file_that_would_take_minutes_is_refused(tmp_path, make, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, make())


def test_an_array_is_not_held_in_memory(tmp_path):
    path = tmp_path / "big.json"
    path.write_text(json.dumps([{"instruction": "a" * 10_000, "output": "b"}] * 4000))
    tracemalloc.start()
    count = sum(1 for _ in RecordReader().read([Source("", files=(path,))]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < path.stat().st_size / 5


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).filter(
    str.strip
)
RECORDS = st.lists(st.fixed_dictionaries(dict.fromkeys(ROWS[0], TEXT)), min_size=1, max_size=5)
WRITERS = st.sampled_from([json.dumps, lines, table, parquet])


@given(rows=RECORDS, write=WRITERS, window=st.integers(1, 64))
def test_any_text_survives_any_format_and_window(tmp_path_factory, rows, write, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsonstream, "_CHUNK", window)
        patch.setattr(jsonstream, "_FIRST_WINDOW", window)
        assert read(tmp_path_factory.getbasetemp(), write(rows)) == [single(**row) for row in rows]


@given(kind=st.sampled_from(list(TWINS)), at=st.integers(0, 400), junk=st.binary(max_size=4))
def test_damage_gives_records_or_a_message(tmp_path_factory, kind, at, junk):
    content = TWINS[kind].encode() if isinstance(TWINS[kind], str) else TWINS[kind]
    try:
        found = read(tmp_path_factory.getbasetemp(), content[:at] + junk + content[at + 2 :])
    except UserError as error:
        assert "data.txt" in str(error)
    else:
        assert all(record.answers for record in found)
