"""Identifying a base model by its weights, and checking that tuned weights belong to it."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from lit_sft.console import warn_once
from lit_sft.errors import UserError, require
from lit_sft.models.pretrained.files import Weights, WeightsFile
from lit_sft.models.pretrained.source import is_folder, load_config, split_revision
from lit_sft.models.trained import FULL, LORA, TunedWeights

_BLOCKS = 4
_BLOCK = 1024  # values
_OTHER_FIX = {
    FULL: "Or give RUN/model as the model, which needs no base.",
    LORA: "To put the adapter on these weights on purpose, copy its folder, set "
    "base_model_name_or_path to null in the copy's adapter_config.json, and give the copy as the "
    "adapter.",
}


@dataclass
class Base:
    """A base model, on which tuned weights were trained or are to be loaded."""

    source: str  # a folder, or a hub name with its revision

    @cached_property
    def fingerprint(self) -> str:
        """A digest of a sample of every tensor, the same in any folder and file format.

        A sample is enough, because tuning or converting a model changes a tensor throughout.
        Reading all of a 13B model would take minutes.
        """
        samples = {}
        for path in set(Weights(self.source).files.values()):
            file = WeightsFile(path)
            for name in file.layout:
                tensor = file.read([name])[name]
                samples[name] = hashlib.sha256(b"".join(map(_bytes, _sample(tensor)))).digest()
        ordered = b"".join(samples[name] for name in sorted(samples))
        return hashlib.sha256(self._position_scheme() + ordered).hexdigest()

    @cached_property
    def _fingerprint_of_version_1(self) -> str:
        """The fingerprint in checkpoints of format version 1, which covers only some tensors."""
        weights = Weights(self.source)
        digest = hashlib.sha256(self._position_scheme())
        names = sorted(weights.files)
        for name in names[:: max(1, len(names) // 16)]:
            digest.update(_bytes(weights.read(name).flatten()[:4096]))
        return digest.hexdigest()

    def _position_scheme(self) -> bytes:
        """The same weights are a different model with ALiBi than with RoPE."""
        return b"alibi" if getattr(load_config(self.source), "uses_alibi", False) else b""

    def check_matches(self, trained: TunedWeights) -> None:
        """Raise if `trained` comes from another base model. If its config names none, only warn."""
        if trained.provenance is None:
            self._check_revision(trained)
            return
        stored = trained.provenance.base
        if stored == self.fingerprint or stored == self._fingerprint_of_version_1:
            return
        if not trained.config.get("base_model_name_or_path"):
            warn_once(f"{trained.label} was trained on other weights than those of {self.source}.")
        else:
            raise UserError(
                f"{trained.label} was trained on another base model: the weights of {self.source} "
                f"are not those that {trained.config['base_model_name_or_path']} had. Restore "
                "them, or set model.name_or_path and model.revision to where they are, in the "
                f"run's config if there is a run.\n{_OTHER_FIX[trained.finetuning]}"
            )

    def _check_revision(self, trained: TunedWeights) -> None:
        """Another tool's adapter has no fingerprint, so compare the revision in its config."""
        wanted = trained.config.get("revision")
        name, revision = split_revision(self.source)
        if not wanted or wanted == (revision or "main"):
            return
        made_for = f"{trained.label} was made for the revision {wanted} of its base model"
        require(
            revision or is_folder(name),
            f"{made_for}, and {name} would be loaded at main. Pass --model.revision {wanted}, or "
            "--model.revision main to load main anyway. For `chat` and `serve`, pass --model "
            f"{name}@{wanted}.",
        )
        # The user has chosen these weights, and a branch and a commit may name the same ones.
        warn_once(f"{made_for}. Check that {self.source} has the same weights.")


def _sample(tensor: Tensor) -> Iterator[Tensor]:
    """Evenly spaced blocks of the tensor's values. They cover all of a small tensor."""
    values = tensor.flatten()
    last_start = max(0, len(values) - _BLOCK)
    for number in range(_BLOCKS):
        start = last_start * number // (_BLOCKS - 1)
        yield values[start : start + _BLOCK]


def _bytes(values: Tensor) -> bytes:
    return values.detach().float().numpy().tobytes()
