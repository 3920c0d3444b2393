"""Reading safetensors and `.bin` files, which may be larger than the machine's memory.

safetensors and `torch.load` map an entire file as private, writable memory. Linux refuses such a
mapping if it is larger than RAM and swap. So the libraries only say where each tensor lies, and
just that range is mapped here. safetensors' `pread` backend needs no mapping, but it makes loading
twice as slow, and reads an entire tensor where a rank or a fingerprint needs only a part.
"""

import json
import mmap
import pickle
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load as load_safetensors
from torch import Tensor
from torch._subclasses import FakeTensorMode
from transformers.modeling_utils import str_to_torch_dtype

from lit_sft.errors import UserError, raise_if_out_of_memory, require
from lit_sft.models.pretrained.source import folder, small_files
from lit_sft.parsing import read_json

# By their names in a safetensors header
DTYPES: dict[str, torch.dtype] = str_to_torch_dtype | {
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}


class Unreadable(UserError):
    """The file is missing or damaged. A lack of memory is a `MemoryError`."""


class WeightsFile:
    """One file of tensors. The constructor reads its header, and does not keep it open."""

    def __init__(self, path: Path, is_safetensors: bool = False) -> None:
        """`is_safetensors` is for a file whose suffix does not say so."""
        self.path = path
        self.layout: dict[str, Tensor] = {}  # each tensor's shape and dtype, on the meta device
        self.metadata: dict[str, str] = {}
        self._starts: dict[str, int] = {}  # in bytes; empty if the file cannot be mapped
        self._is_safetensors = is_safetensors or path.suffix == ".safetensors"
        with _reading(path):
            self._version = _version_of(path)
            if self._is_safetensors:
                self._index_safetensors()
            else:
                self._index_bin()

    def _index_safetensors(self) -> None:
        with safe_open(self.path, "pt", backend="pread") as file:
            self.metadata = file.metadata() or {}
            for name in file.keys():  # noqa: SIM118
                entry = file.get_slice(name)
                if (dtype := DTYPES.get(entry.get_dtype())) is None:
                    raise Unreadable(
                        f"{self.path} stores {name} as {entry.get_dtype()}, which lit_sft cannot "
                        "read. Use the model's original weights."
                    )
                self.layout[name] = torch.empty(entry.get_shape(), dtype=dtype, device="meta")
            # The library has checked that the tensors end with the file, and have no gaps.
            start = self.path.stat().st_size
            for name in reversed(file.offset_keys()):
                start -= self.layout[name].nbytes
                self._starts[name] = start

    def _index_bin(self) -> None:
        is_zip = zipfile.is_zipfile(self.path)  # as it has been since torch 1.6
        # Under FakeTensorMode, torch reads no values, and notes where they lie.
        with FakeTensorMode() if is_zip else nullcontext():
            tensors = _load_bin(self.path)
        self.layout = {
            name: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
            for name, t in tensors.items()
        }
        if is_zip:
            self._starts = _starts_in_zip(self.path, tensors)

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        """The tensors, mapped and not yet read. Changing one does not change the file.

        Each call makes a new mapping, from the first of its tensors to the last. The pages of a
        mapping count as this process's memory until all its tensors are freed.
        """
        with _reading(self.path):
            if _version_of(self.path) != self._version:  # the tensors may have moved
                return WeightsFile(self.path, self._is_safetensors).read(names)
            if self._starts:
                return self._map(names)
            tensors = _load_bin(self.path)
            return {name: tensors[name] for name in names}

    def _map(self, names: Collection[str]) -> dict[str, Tensor]:
        tensors = {name: self.layout[name] for name in names}
        # Nothing can be mapped for a tensor without elements.
        spans = {name: _span(like) for name, like in tensors.items() if like.numel()}
        result = {
            name: torch.empty_like(like, device="cpu")
            for name, like in tensors.items()
            if name not in spans
        }
        if not spans:
            return result
        start = min(self._starts[name] for name in spans)
        start -= start % mmap.ALLOCATIONGRANULARITY
        end = max(self._starts[name] + spans[name] * tensors[name].itemsize for name in spans)
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), end - start, access=mmap.ACCESS_COPY, offset=start)
        for name, count in spans.items():
            like, offset = tensors[name], self._starts[name] - start
            values = torch.frombuffer(pages, dtype=like.dtype, count=count, offset=offset)
            result[name] = values.as_strided(like.shape, like.stride())
        return {name: result[name] for name in names}


def read_at_once(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A small file's tensors and metadata. It is opened once, so both are of the same save even if
    a running `fit` replaces it meanwhile."""
    with _reading(path):
        if path.suffix != ".safetensors":
            return _load_bin(path), {}
        content = path.read_bytes()
        tensors = dict(sorted(load_safetensors(content).items()))  # they come in a random order
        header = content[8 : 8 + int.from_bytes(content[:8], "little")]
        return tensors, json.loads(header).get("__metadata__") or {}


def _version_of(path: Path) -> tuple[int, int, int]:
    """Changes when the file is rewritten or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _span(tensor: Tensor) -> int:
    """How many stored elements a tensor spans. In a `.bin` file, it may be a view with gaps."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def _load_bin(path: Path) -> dict[str, Tensor]:
    content = torch.load(path, "cpu", weights_only=True)
    if not isinstance(content, dict) or not all(map(torch.is_tensor, content.values())):
        raise pickle.UnpicklingError("It is not a dictionary of tensors.")
    return content


def _starts_in_zip(path: Path, fake_tensors: dict[str, Tensor]) -> dict[str, int]:
    """Each tensor's offset in the file. torch assumes that it wrote the zip itself, so its offsets
    are wrong if another program has repacked the file. In that case the result is empty."""
    archive: Any = torch._C.PyTorchFileReader(str(path))  # its type stub is incomplete
    records = set(map(archive.get_record_offset, archive.get_all_records()))
    starts = {}
    for name, tensor in fake_tensors.items():
        record = tensor.untyped_storage()._checkpoint_offset
        if record is None or record not in records:
            return {}
        starts[name] = record + int(tensor.storage_offset()) * tensor.itemsize
    return starts


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        RuntimeError,
        EOFError,
        KeyError,
        ValueError,
        pickle.UnpicklingError,
        SafetensorError,
    ) as error:
        raise_if_out_of_memory(error)
        raise Unreadable(
            f"Could not read {path}: it is missing, cut short, or holds more than tensors "
            f"({type(error).__name__}). Download or copy it again."
        ) from error


_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")


class Weights:
    """All weight files of a model, sharded or not. The constructor downloads a hub model."""

    def __init__(self, name_or_path: str) -> None:
        self.folder = small_files(name_or_path)
        self._open = cache(WeightsFile)  # so that each header is read once
        for file_name in _FILE_NAMES:
            index = self.folder / f"{file_name}.index.json"
            # transformers prefers the single file, and may leave an old index beside it.
            if index.exists() and not (self.folder / file_name).exists():
                shards = read_json(index).get("weight_map", {})
                require(shards, f"{index} has no weight_map. Download or copy it again.")
                self.folder = folder(name_or_path, *sorted(set(shards.values())))
                self.files = {name: self.folder / file for name, file in shards.items()}
                return
            if (single := folder(name_or_path, file_name) / file_name).exists():
                self.files = dict.fromkeys(self._open(single).layout, single)
                return
        raise UserError(f"{name_or_path} has no {' or '.join(_FILE_NAMES)}. Finish its download.")

    @cached_property
    def layout(self) -> dict[str, Tensor]:
        """Each tensor's shape and dtype, on the meta device."""
        for name, path in self.files.items():
            require(
                name in self._open(path).layout,
                f"{path} lacks {name}, which the model's index file places there. The files may "
                "come from different saves. Download or copy the model again.",
            )
        return {name: self._open(path).layout[name] for name, path in self.files.items()}

    def read(self, name: str) -> Tensor:
        return self.read_together([name])[name]

    def read_together(self, names: Collection[str]) -> dict[str, Tensor]:
        """Read tensors that lie close together, such as the experts of one layer."""
        found: dict[str, Tensor] = {}
        for path in {self.files[name] for name in names}:
            found |= self._open(path).read([name for name in names if self.files[name] == path])
        return found
