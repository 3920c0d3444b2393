"""Which base model this is, by its weights and not by its name."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from lit_sft.console import warn_once
from lit_sft.errors import require
from lit_sft.models.source import load_config
from lit_sft.models.trained import Trained
from lit_sft.models.weights import Weights
from lit_sft.models.weights_file import WeightsFile

_BLOCKS = 4
_BLOCK = 1024  # values


@dataclass
class Base:
    source: str  # a folder, or a hub name with its revision

    @cached_property
    def fingerprint(self) -> str:
        """A digest of a sample of every tensor, the same in any folder and file format.

        Tuning or converting a model changes whole tensors. Reading all of a 13B would take minutes.
        """
        samples = {}
        for path in set(Weights(self.source).files.values()):
            file = WeightsFile(path)
            for name in file.layout:
                tensor = file.read([name])[name]
                samples[name] = hashlib.sha256(b"".join(map(_bytes, _blocks(tensor)))).digest()
        ordered = b"".join(samples[name] for name in sorted(samples))
        return hashlib.sha256(self._positions() + ordered).hexdigest()

    @cached_property
    def _fingerprint_of_version_1(self) -> str:
        """Of only some tensors. Checkpoints of that format hold this one."""
        weights = Weights(self.source)
        digest = hashlib.sha256(self._positions())
        names = sorted(weights.files)
        for name in names[:: max(1, len(names) // 16)]:
            digest.update(_bytes(weights.read(name).flatten()[:4096]))
        return digest.hexdigest()

    def _positions(self) -> bytes:
        """The same weights are another model with ALiBi than with RoPE."""
        return b"alibi" if getattr(load_config(self.source), "uses_alibi", False) else b""

    def may_be_that_of(self, trained: Trained) -> bool:
        """False only if it is known to have been trained on other weights."""
        if trained.provenance is None:
            return True
        then = trained.provenance.base
        return then == self.fingerprint or then == self._fingerprint_of_version_1

    def warn_unless_that_of(self, trained: Trained, adapter: str) -> None:
        """For an `adapter` that the user has named, and so may put on any weights."""
        if not self.may_be_that_of(trained):
            warn_once(f"{adapter} was trained on other weights than those of {self.source}.")

    def require_that_of(self, trained: Trained) -> None:
        if trained.is_full:
            other_way = "Or give RUN/model as the model, which needs no base."
        else:
            other_way = (
                "To put the adapter on these weights on purpose, give --model.adapter RUN/adapter "
                "to `test`, `predict` or a new `fit`."
            )
        require(
            self.may_be_that_of(trained),
            f"{trained.origin} was trained on another base model: the weights of {self.source} are "
            "not the same. Restore them, or set model.name_or_path and model.revision in the run's "
            f"config to where they are.\n{other_way}",
        )


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """From its start to its end. A small tensor is covered whole."""
    values = tensor.flatten()
    last_start = max(0, len(values) - _BLOCK)
    for number in range(_BLOCKS):
        start = last_start * number // (_BLOCKS - 1)
        yield values[start : start + _BLOCK]


def _bytes(values: Tensor) -> bytes:
    return values.detach().float().numpy().tobytes()
