"""A checkpoint's tensors, read one at a time so that no process need hold them all."""

import pickle
import zipfile
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lit_sft.errors import UserError, require
from lit_sft.models.source import folder, small_files
from lit_sft.parsing import read_json

_LAYOUTS = ("model.safetensors", "pytorch_model.bin")


def read_file(path: Path, *names: str) -> dict[str, Tensor]:
    """A file's tensors, mapped and not yet read. `names` say that only some are needed."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in names or file.keys()}
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise UserError(
            f"Could not read {path}: it is missing, cut short, or holds more than tensors "
            f"({type(error).__name__}). Download or copy it again."
        ) from error


class Weights:
    """Safetensors or `.bin` files, whole or in shards. Making one downloads a hub model."""

    def __init__(self, name_or_path: str) -> None:
        self.folder = small_files(name_or_path)
        for layout in _LAYOUTS:
            index = self.folder / f"{layout}.index.json"
            # transformers prefers the single file, and may leave an old index beside it.
            if index.exists() and not (self.folder / layout).exists():
                shards = read_json(index).get("weight_map", {})
                require(shards, f"{index} has no weight_map. Download or copy it again.")
                self.folder = folder(name_or_path, *sorted(set(shards.values())))
                self.files = {name: self.folder / file for name, file in shards.items()}
                return
            if (single := folder(name_or_path, layout) / layout).exists():
                self.files = dict.fromkeys(read_file(single), single)
                return
        raise UserError(f"{name_or_path} has no {' or '.join(_LAYOUTS)}. Finish its download.")

    @cached_property
    def layout(self) -> dict[str, Tensor]:
        """Each tensor's shape and dtype, on the meta device."""
        found: dict[str, Tensor] = {}
        for path in set(self.files.values()):
            found |= {name: tensor.to("meta") for name, tensor in read_file(path).items()}
        return {name: found[name] for name in self.files}

    def read(self, name: str) -> Tensor:
        return self.read_together([name])[name]

    def read_together(self, names: Collection[str]) -> dict[str, Tensor]:
        """Mapped anew each time: a mapping's pages count as this process's memory until it ends."""
        found: dict[str, Tensor] = {}
        for path in {self.files[name] for name in names}:
            found |= read_file(path, *(name for name in names if self.files[name] == path))
        return found
