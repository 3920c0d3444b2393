"""A checkpoint's tensors, read one at a time so that no process need hold them all."""

from collections.abc import Collection
from functools import cache, cached_property

from torch import Tensor

from lit_sft.errors import UserError, require
from lit_sft.models.source import folder, small_files
from lit_sft.models.weights_file import WeightsFile
from lit_sft.parsing import read_json

_LAYOUTS = ("model.safetensors", "pytorch_model.bin")


class Weights:
    """Safetensors or `.bin` files, whole or in shards. Making one downloads a hub model."""

    def __init__(self, name_or_path: str) -> None:
        self.folder = small_files(name_or_path)
        self._open = cache(WeightsFile)  # so that each header is read once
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
                self.files = dict.fromkeys(self._open(single).layout, single)
                return
        raise UserError(f"{name_or_path} has no {' or '.join(_LAYOUTS)}. Finish its download.")

    @cached_property
    def layout(self) -> dict[str, Tensor]:
        """Each tensor's shape and dtype, on the meta device."""
        return {name: self._open(path).layout[name] for name, path in self.files.items()}

    def read(self, name: str) -> Tensor:
        return self.read_together([name])[name]

    def read_together(self, names: Collection[str]) -> dict[str, Tensor]:
        """For tensors that lie close together, such as the experts of one layer."""
        found: dict[str, Tensor] = {}
        for path in {self.files[name] for name in names}:
            found |= self._open(path).read([name for name in names if self.files[name] == path])
        return found
