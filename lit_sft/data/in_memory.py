"""Records that are given in memory: a DataFrame, a `datasets.Dataset` or a list of dictionaries.

They are written to a JSON Lines file in the cache, which is named after its content. From there on
they are a file like any other, and a run keeps a copy of that file.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
from datasets import Dataset

from lit_sft.checksums import file_sha256
from lit_sft.data import cache_folder
from lit_sft.data.formats.files import drop_nulls
from lit_sft.data.formats.jsonstream import MAX_DEPTH
from lit_sft.data.sources import Sources, copy_name, is_source
from lit_sft.errors import UserError, require
from lit_sft.parsing import plain

_CONVERSIONS = {
    "DatasetDict": 'Choose one of its splits, as in data["train"].',
    "IterableDataset": "Take its records, as in list(data.take(10_000)).",
    "DataFrame": "Convert it with .to_pandas().",  # another library's
    "Table": "Convert it with .to_pandas().",
}


def as_files(given: Any, split: str) -> Sources | None:
    """A split's sources, with a file's path in place of each set of records in memory."""
    if given is None or given is False:
        return None
    if isinstance(given, list | tuple) and not _is_list_of_records(given):
        return [_entry(each, split) for each in given]
    return _entry(given, split)


def _entry(given: Any, split: str) -> str | dict[str, Any]:
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    if type(given) is dict:
        path = given.get("path")
        is_in_memory = isinstance(path, pd.DataFrame | Dataset | list | tuple)
        others = {key: value for key, value in given.items() if key != "path" or not is_in_memory}
        try:
            return plain(others) | ({"path": _entry(path, split)} if is_in_memory else {})
        except TypeError as error:
            raise UserError(
                f"A source in data.{split} holds a {error}. Records in memory go under its `path`, "
                "as a DataFrame, a datasets.Dataset or a list of dictionaries."
            ) from error
    if isinstance(given, pd.DataFrame):
        return _write(_rows_of_frame(given, split), split)
    if isinstance(given, Dataset | list | tuple):
        return _write(given, split, is_padded=isinstance(given, Dataset))
    kind = type(given).__name__
    raise UserError(
        f"data.{split} has a {kind}, which is not a path, a pandas DataFrame, a datasets.Dataset "
        f"or a list of dictionaries. {_CONVERSIONS.get(kind, 'Convert it to one of those.')}"
    )


def _is_list_of_records(items: list[Any] | tuple[Any, ...]) -> bool:
    """False for a list of several sources, which may be dictionaries or lists too."""

    def is_record(item: Any) -> bool:
        if isinstance(item, list | tuple):  # a record may be just a dialogue's messages
            return (
                bool(item) and isinstance(item[0], Mapping) and bool({"role", "from"} & {*item[0]})
            )
        return isinstance(item, Mapping) and not is_source(item)

    has_path = any(isinstance(item, str | os.PathLike | pd.DataFrame | Dataset) for item in items)
    return not has_path and any(map(is_record, items))


def _rows_of_frame(frame: pd.DataFrame, split: str) -> Iterator[dict[Any, Any]]:
    repeated = list(frame.columns[frame.columns.duplicated()])
    if repeated:
        raise UserError(f"data.{split} has two columns named {repeated[0]!r}. Rename one.")
    columns = []
    for _, column in frame.items():
        # One empty cell turns a column of integers into floats, and the label 1 would become 1.0.
        is_widened = column.dtype.kind == "f" and column.hasnans
        columns.append((column.convert_dtypes() if is_widened else column).array)
    return (dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True))


def _write(rows: Iterable[Any], split: str, is_padded: bool = False) -> str:
    """Write the rows to the cache, and return the file's path.

    `is_padded` is for rows from Arrow, which gives each tool the keys of all the others, as nulls.
    """
    with cache_folder.writing() as folder, TemporaryDirectory(dir=folder) as scratch:
        written = Path(scratch) / "records"
        # A lone surrogate becomes an escape, which the reader then reports with its record.
        with written.open("w", encoding="utf-8", errors="backslashreplace") as file:
            for number, row in enumerate(rows, 1):
                try:
                    record = _as_json(row)
                except TypeError as error:
                    raise UserError(f"Record {number} of data.{split} {error}.") from error
                record = drop_nulls(record) if is_padded else record
                print(json.dumps(record, ensure_ascii=False), file=file)
        require(written.stat().st_size, f"data.{split} holds no records. Give it some.")
        return str(written.replace(folder.absolute() / copy_name(file_sha256(written))))


def _as_json(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """`path` has the keys and indices that lead from the record to the value."""
    if len(path) > MAX_DEPTH:
        raise TypeError(f"is nested more than {MAX_DEPTH} levels deep. Flatten it")
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, float | np.floating):  # via text, or float32's 0.1 would gain digits
        return None if math.isnan(value) else float(str(value))
    if isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [_as_json(item, (*path, index)) for index, item in enumerate(value)]
    if isinstance(value, datetime) and value.time() == time():  # midnight means just a date
        return value.date().isoformat()
    if isinstance(value, date | time | Decimal | UUID | os.PathLike):
        return str(value)
    if hasattr(value, "tolist"):  # numpy's scalars, and tensors
        return _as_json(value.tolist(), path)
    where = f" in {path[0]!r}" if path else ""
    raise TypeError(f"has a {type(value).__name__}{where}. Make it text, or drop that column")
