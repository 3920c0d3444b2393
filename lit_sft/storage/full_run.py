"""The two files of a full run: its checkpoint, and the weights in its model/ folder.

Both are safetensors files without any pickle, and are read one tensor at a time. A checkpoint
stores each tensor under its path in the dictionary, such as `optimizer/moments/exp_avg/NAME`.
Everything else is JSON in the metadata, where the key `__kind__` marks the types that JSON lacks.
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

WEIGHTS = "model.safetensors"  # not in shards, so that a save replaces all weights or none
_KIND = "__kind__"
_CONTENT = "checkpoint"  # the key in the file's notes


def write_checkpoint(path: Path, content: dict[str, Any]) -> None:
    plain, tensors = _encode(content)
    tensor_file.write(path, tensors, {_CONTENT: plain})


def verify_tensors(content: dict[str, Any]) -> None:
    """Read each tensor of a checkpoint once, which checks it against its checksum."""
    tensors = _encode(content)[1]
    for name in tensors:
        tensors[name]


def read_checkpoint(path: Path, advise: Callable[[], str]) -> dict[str, Any]:
    """Weights and optimizer moments are lazy: they stay in the file until they are used."""
    file = TensorFile(path, advise)
    if _CONTENT not in file.notes:
        raise Damaged(f"{path} holds a model's weights, and is not a checkpoint.")
    return _decode(file.notes[_CONTENT], file)


def _encode(content: dict[str, Any]) -> tuple[Any, LazyTensors]:
    """Split a checkpoint into JSON and tensors."""
    layout: dict[str, Tensor] = {}
    readers: dict[str, Callable[[], Tensor]] = {}

    def encode(value: Any, path: str) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            while path in layout:  # different keys, such as 1 and "1", can give one path
                path += "'"
            layout[path], readers[path] = value, lambda: value
            return {_KIND: "tensor", "name": path}
        if isinstance(value, LazyTensors):
            for name in value:
                layout[f"{path}/{name}"] = value.layout[name]
                readers[f"{path}/{name}"] = partial(value.__getitem__, name)
            return {_KIND: "tensors", "prefix": f"{path}/", "names": list(value)}
        if isinstance(value, list | tuple | set):
            items = [encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, list):
                return items
            return {_KIND: "set" if isinstance(value, set) else "tuple", "items": items}
        if isinstance(value, Mapping):
            items = [encode(item, f"{path}/{key}".removeprefix("/")) for key, item in value.items()]
            if all(isinstance(key, str) and key != _KIND for key in value):
                return dict(zip(value, items, strict=True))
            return {_KIND: "dict", "keys": encode(list(value), f"{path}/keys"), "items": items}
        raise UserError(
            f"The checkpoint would hold a {type(value).__name__}, at {path}. A state_dict or "
            "on_save_checkpoint may add only tensors, numbers, strings, lists and dicts."
        )

    return encode(content, ""), LazyTensors(layout, lambda name: readers[name]())


def _decode(value: Any, file: TensorFile) -> Any:
    if isinstance(value, list):
        return [_decode(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get(_KIND)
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


def write_weights(folder: Path, tensors: Tensors, tuned: TunedWeights) -> None:
    """`tensors` are the entire model's: the `tuned` weights and the frozen ones."""
    notes = {
        "config": tuned.config,
        "trained": list(tuned.tensors),
        "provenance": asdict(tuned.provenance) if tuned.provenance else None,
    }
    tensor_file.write(folder / WEIGHTS, tensors, notes)


def read_weights(folder: Path, advice: str = "Copy it again.") -> TunedWeights:
    file = TensorFile(folder / WEIGHTS, partial(str, advice))
    notes = file.notes
    provenance = Provenance.read(notes["provenance"], folder)
    return TunedWeights(notes["config"], file.tensors(notes["trained"]), str(folder), provenance)


def holds_weights(folder: Path) -> bool:
    """Whether a full run wrote this folder. A user may keep their own model/ in the same place."""
    try:
        TensorFile(folder / WEIGHTS)
    except Damaged:
        return False
    return True
