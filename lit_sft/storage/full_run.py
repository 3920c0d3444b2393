"""The container of a full run's checkpoint: one safetensors file, with no pickle in it.

Each tensor is stored under its path in the checkpoint, such as `optimizer/moments/exp_avg/NAME`.
All else is JSON in the metadata, with a mark for whatever JSON lacks.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from lit_sft.errors import UserError
from lit_sft.lazy import LazyTensors, Tensors
from lit_sft.models.trained import Provenance, TunedWeights
from lit_sft.storage import tensor_file
from lit_sft.storage.tensor_file import Damaged, TensorFile

_MARK = "__kind__"
_CONTENT = "checkpoint"  # its key among the file's notes


def write(path: Path, content: dict[str, Any]) -> None:
    plain, tensors = _take_apart(content)
    tensor_file.write(path, tensors, {_CONTENT: plain})


def read_every_tensor(content: dict[str, Any]) -> None:
    """Reading a tensor verifies it if it is in a file, and gathers it if it is split.

    So while one process writes a checkpoint, all the others must call this.
    """
    tensor_file.read_along(_take_apart(content)[1])


def read(path: Path, advise: Callable[[], str]) -> dict[str, Any]:
    """Weights and moments stay in the file until they are asked for."""
    file = TensorFile.open(path, advise)
    if _CONTENT not in file.notes:
        raise Damaged(f"{path} holds a model's weights, and is no checkpoint.")
    return _decode(file.notes[_CONTENT], file)


def _take_apart(content: dict[str, Any]) -> tuple[Any, LazyTensors]:
    places: dict[str, tuple[Tensors, str]] = {}  # for each stored name, where its tensor is
    layout: dict[str, Tensor] = {}

    def encode(value: Any, path: str) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            while path in places:  # two keys can read alike, as 1 and "1" do
                path += "'"
            places[path], layout[path] = ({path: value}, path), value
            return {_MARK: "tensor", "name": path}
        if isinstance(value, LazyTensors):
            for name in value:
                places[f"{path}/{name}"] = (value, name)
                layout[f"{path}/{name}"] = value.layout[name]
            return {_MARK: "tensors", "prefix": f"{path}/", "names": list(value)}
        if isinstance(value, list | tuple | set):
            items = [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, list):
                return items
            return {_MARK: "set" if isinstance(value, set) else "tuple", "items": items}
        if isinstance(value, Mapping):
            values = [
                encode(item, f"{path}/{key}".removeprefix("/")) for key, item in value.items()
            ]
            if all(isinstance(key, str) and key != _MARK for key in value):
                return dict(zip(value, values, strict=True))
            return {_MARK: "dict", "keys": encode(list(value), f"{path}/keys"), "items": values}
        raise UserError(
            f"The checkpoint would hold a {type(value).__name__}, at {path}. Let each state_dict "
            "and on_save_checkpoint add tensors, numbers, strings, lists and dicts."
        )

    def tensor(stored_name: str) -> Tensor:
        tensors, name = places[stored_name]
        return tensors[name]

    return encode(content, ""), LazyTensors(layout, tensor)


def _decode(value: Any, file: TensorFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get(_MARK)
    if kind is None:
        return {key: _decode(item, file) for key, item in value.items()}
    if kind == "tensor":
        return file.tensors([value["name"]])[value["name"]].clone()
    if kind == "tensors":
        return file.tensors(value["names"], value["prefix"])
    items = _decode(value["items"], file)
    if kind == "dict":
        return dict(zip(_decode(value["keys"], file), items, strict=True))
    return set(items) if kind == "set" else tuple(items)


# One file and not shards, so that a save replaces all weights or none.
WEIGHTS = "model.safetensors"


def write_weights(folder: Path, weights: Tensors, trained: TunedWeights) -> None:
    """`weights` are those of `trained`, and the frozen ones."""
    notes = {
        "config": trained.config,
        "trained": list(trained.tensors),
        "provenance": asdict(trained.provenance) if trained.provenance else None,
    }
    tensor_file.write(folder / WEIGHTS, weights, notes)


def read_weights(folder: Path, advice: str = "Copy it again.") -> TunedWeights:
    file = TensorFile.open(folder / WEIGHTS, partial(str, advice))
    notes = file.notes
    provenance = Provenance(**notes["provenance"]) if notes["provenance"] else None
    return TunedWeights(notes["config"], file.tensors(notes["trained"]), str(folder), provenance)


def holds_weights(folder: Path) -> bool:
    """Whether a full run has written them. A user's own model/ may lie in the same place."""
    try:
        TensorFile.open(folder / WEIGHTS)
    except Damaged:
        return False
    return True
