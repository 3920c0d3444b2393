"""A safetensors file that is written and read a tensor at a time, with a checksum for each.

The safetensors library writes only what is in memory as a whole, so the file is written here. Its
metadata holds some notes as JSON, the tensors' checksums, and a checksum of those two.
"""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_sft import checksums, files, lazy
from lit_sft.errors import UserError, first_line, require
from lit_sft.models.pretrained.files import DTYPES, Unreadable, WeightsFile

_OURS = "lit_sft"  # our key in the metadata
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WORD = 8  # bytes that give the header's length, and to which the tensors are aligned


class Damaged(UserError):
    """The message lacks the fix, which depends on what else the run holds."""


def write(path: Path, tensors: lazy.Tensors, notes: dict[str, Any]) -> None:
    layout = lazy.layout_of(tensors)
    # The header comes first, so it is written with stand-ins that are as long as the checksums.
    sums = dict.fromkeys(layout, lazy.checksum(torch.empty(0)))
    with files.atomic(path) as scratch, scratch.open("wb") as file:
        file.write(_header(layout, sums, notes))
        for name in in_file_order(tensors):
            tensor = tensors[name].detach().cpu()
            sums[name] = lazy.checksum(tensor)
            file.write(lazy.as_bytes(tensor))
            del tensor  # or it would be held while the next is made
        file.seek(0)
        file.write(_header(layout, sums, notes))


def no_advice() -> str:
    return ""


def read_along(tensors: lazy.Tensors) -> None:
    """What the other processes do while one writes tensors that all must help to gather."""
    for name in in_file_order(tensors):
        tensors[name]


def in_file_order(tensors: lazy.Tensors) -> list[str]:
    """Wider numbers come first, so that each tensor is aligned."""
    layout = lazy.layout_of(tensors)
    return sorted(layout, key=lambda name: -layout[name].element_size())


def _header(layout: lazy.Tensors, sums: dict[str, str], notes: dict[str, Any]) -> bytes:
    ours = json.dumps(checksums.with_checksum({"notes": notes, "tensors": sums}))
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", _OURS: ours}}
    offset = 0
    for name in in_file_order(layout):
        tensor = layout[name]
        require(
            tensor.dtype in _DTYPE_NAMES,
            f"{name} is {tensor.dtype}, which cannot be saved. Cast it.",
        )
        end = offset + tensor.nbytes
        entries[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    return len(text).to_bytes(_WORD, "little") + text


@dataclass(frozen=True)
class TensorFile:
    """Opening one checks its header and its length. A tensor is checked when it is read."""

    file: WeightsFile
    notes: dict[str, Any]
    checksums: dict[str, str]
    advise: Callable[[], str]  # says what to do if a tensor turns out to be damaged

    @classmethod
    def open(cls, path: Path, advise: Callable[[], str] = no_advice) -> "TensorFile":
        try:
            file = WeightsFile(path.absolute(), is_safetensors=True)
        except Unreadable as error:
            reason = first_line(error.__cause__ or error)[:100]
            raise Damaged(f"{path} is damaged or missing ({reason}).") from error
        ours = checksums.verified(file.metadata.get(_OURS, ""))
        if ours is None or ours["tensors"].keys() != file.layout.keys():
            raise Damaged(f"{path} is damaged, or was not written by lit_sft.")
        return cls(file, ours["notes"], ours["tensors"], advise)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def layout(self) -> dict[str, Tensor]:
        return self.file.layout

    def tensors(self, names: Collection[str], prefix: str = "") -> lazy.LazyTensors:
        """Those that are stored as `prefix` and one of `names`."""
        return lazy.LazyTensors(
            {name: self.layout[prefix + name] for name in names},
            partial(self._read, prefix),
            {name: self.checksums[prefix + name] for name in names},
        )

    def _read(self, prefix: str, name: str) -> Tensor:
        """Opens the file anew: one that is kept open keeps its disk space when it is removed."""
        name = prefix + name
        try:
            tensor = self.file.read([name])[name]
            if lazy.checksum(tensor) == self.checksums[name]:
                return tensor
        except Unreadable:
            pass  # the checks below tell why
        require(
            self.path.exists() and self.open(self.path).checksums == self.checksums,
            f"{self.path} has been replaced or removed since it was opened, as a running `fit` "
            "does when it saves. Try again.",
        )
        raise UserError(f"{self.path} is damaged: {name} fails its check. {self.advise()}".strip())


def is_tensor_file(path: Path) -> bool:
    """By its first bytes: the length of a header, and the start of that."""
    with path.open("rb") as file:
        return file.read(_WORD + 2)[_WORD:] == b'{"'
