"""Constructor arguments as plain values, which YAML, loggers and a safe `torch.load` all take."""

import os
from dataclasses import asdict, is_dataclass
from numbers import Integral, Real
from typing import Any, TypeVar

from lightning.pytorch.core.mixins import HyperparametersMixin

from lit_sft.console import warn_once

T = TypeVar("T")


def plain(value: Any) -> Any:
    """Raises TypeError for an object that has no plain form."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return plain(asdict(value))
    raise TypeError(type(value).__name__)


def keep_plain(owner: HyperparametersMixin) -> None:
    """Replace what `save_hyperparameters` has saved by its plain form."""
    kept = {}
    for name, value in owner.hparams.items():
        try:
            kept[name] = plain(value)
        except TypeError as error:
            warn_once(
                f"{type(owner).__name__}'s {name} holds a {error}, which checkpoints cannot. "
                "Give it again to load_from_checkpoint."
            )
    owner.hparams.clear()
    owner.save_hyperparameters(kept)


def as_dataclass(kind: type[T], value: T | dict[str, Any]) -> T:
    """Settings come back from a checkpoint as a dictionary."""
    return kind(**value) if isinstance(value, dict) else value
