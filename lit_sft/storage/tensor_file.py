"""Writing safetensors files one tensor at a time, and files with a checksum for each tensor.

The safetensors library can only write tensors that are all in memory, so lit_sft has its own
writer. Checkpoints, adapters and exports all use it.
"""

import json
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_sft import checksums, files, lazy
from lit_sft.errors import UserError, first_line, require
from lit_sft.models.pretrained.files import DTYPES, Unreadable, WeightsFile

METADATA_KEY = "lit_sft"  # holds JSON, with a checksum
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WORD = 8  # the bytes that give the header's length, and also the alignment of the tensors


class Damaged(UserError):
    """The message gives no fix. The caller adds one, which depends on what else the run holds."""


class SafetensorsWriter:
    """Creates the file with its header. The tensors of `layout` can then be written in any order.

    `metadata` is stored under METADATA_KEY.
    """

    def __init__(
        self, path: Path, layout: lazy.Tensors, metadata: dict[str, Any] | None = None
    ) -> None:
        self._path = path
        self._entries: dict[str, Any] = {}
        end = 0
        for name in _in_file_order(layout):
            tensor = layout[name]
            require(
                tensor.dtype in _DTYPE_NAMES,
                f"{name} is {tensor.dtype}, which cannot be saved. Cast it to another dtype.",
            )
            start, end = end, end + tensor.nbytes
            self._entries[name] = {
                "dtype": _DTYPE_NAMES[tensor.dtype],
                "shape": list(tensor.shape),
                "data_offsets": [start, end],
            }
        self._header_size = path.write_bytes(self._header(metadata))

    def write(self, name: str, tensor: Tensor) -> None:
        start, end = self._entries[name]["data_offsets"]
        assert tensor.nbytes == end - start
        self._write_at(self._header_size + start, lazy.as_bytes(tensor))

    def replace_metadata(self, metadata: dict[str, Any]) -> None:
        header = self._header(metadata)
        assert len(header) == self._header_size
        self._write_at(0, header)

    def _header(self, metadata: dict[str, Any] | None) -> bytes:
        strings = {"format": "pt"}
        if metadata:
            strings[METADATA_KEY] = json.dumps(checksums.with_checksum(metadata))
        text = json.dumps({"__metadata__": strings} | self._entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _WORD)
        return len(text).to_bytes(_WORD, "little") + text

    def _write_at(self, offset: int, content: bytes | memoryview) -> None:
        with self._path.open("rb+") as file:
            file.seek(offset)
            file.write(content)


def _in_file_order(tensors: lazy.Tensors) -> list[str]:
    """Wider dtypes come first, so that every tensor is aligned."""
    layout = lazy.layout_of(tensors)
    return sorted(layout, key=lambda name: -layout[name].element_size())


def write(path: Path, tensors: lazy.Tensors, notes: dict[str, Any]) -> None:
    """Write a file for `TensorFile` to read. `notes` is any JSON to store with the tensors."""
    # The checksums are only known at the end, so the header starts with placeholders.
    sums = dict.fromkeys(tensors, lazy.checksum(torch.empty(0)))
    metadata = {"notes": notes, "tensors": sums}
    with files.atomic(path) as scratch:
        writer = SafetensorsWriter(scratch, lazy.layout_of(tensors), metadata)
        for name in _in_file_order(tensors):
            tensor = tensors[name].detach().cpu()
            sums[name] = lazy.checksum(tensor)
            writer.write(name, tensor)
            del tensor  # free it before the next tensor is read
        writer.replace_metadata(metadata)


class TensorFile:
    """Opening the file checks its header and its length. A tensor is checked when it is read.

    `advise` returns the fix to suggest if a tensor turns out to be damaged.
    """

    def __init__(self, path: Path, advise: Callable[[], str] = str) -> None:
        try:
            self._file = WeightsFile(path.absolute(), is_safetensors=True)
        except Unreadable as error:
            reason = first_line(error.__cause__ or error)[:100]
            raise Damaged(f"{path} is damaged or missing ({reason}).") from error
        metadata = checksums.verified(self._file.metadata.get(METADATA_KEY, ""))
        if metadata is None or metadata["tensors"].keys() != self._file.layout.keys():
            raise Damaged(f"{path} is damaged, or was not written by lit_sft.")
        self.notes: dict[str, Any] = metadata["notes"]
        self._checksums: dict[str, str] = metadata["tensors"]
        self._advise = advise

    @property
    def names(self) -> list[str]:
        return list(self._checksums)

    def tensors(self, names: Collection[str], prefix: str = "") -> lazy.LazyTensors:
        """The tensors of these names. In the file, each name begins with `prefix`."""
        return lazy.LazyTensors(
            {name: self._file.layout[prefix + name] for name in names},
            partial(self._read, prefix),
            {name: self._checksums[prefix + name] for name in names},
        )

    def _read(self, prefix: str, name: str) -> Tensor:
        """Reopens the file, because an open file keeps its disk space even after it is removed."""
        name, path = prefix + name, self._file.path
        try:
            tensor = self._file.read([name])[name]
            if lazy.checksum(tensor) == self._checksums[name]:
                return tensor
        except Unreadable:
            pass  # the checks below find the cause
        require(
            path.exists() and TensorFile(path)._checksums == self._checksums,
            f"{path} has been replaced or removed since it was opened. A running `fit` does that "
            "when it saves. Try again.",
        )
        raise UserError(f"{path} is damaged: {name} fails its checksum. {self._advise()}".strip())


def is_tensor_file(path: Path) -> bool:
    """A safetensors file begins with the length of its header, and then the header's JSON."""
    with path.open("rb") as file:
        return file.read(_WORD + 2)[_WORD:] == b'{"'
