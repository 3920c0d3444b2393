"""Storing a run's reference model: in its reference/ folder, and in each of its checkpoints.

The reference is the model that the run started from. The folder holds its tuned weights, if it has
any, and its log-probabilities, which are appended as they are computed. A checkpoint holds all the
log-probabilities, and the tuned weights if they are an adapter, so that it can resume anywhere.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from lit_sft.errors import UserError
from lit_sft.lazy import gather_all
from lit_sft.models.trained import BASE_MODEL, Reference, TunedWeights
from lit_sft.storage import tensor_file
from lit_sft.storage.tensor_file import Damaged, TensorFile

FOLDER = "reference"
LOGPROBS = "reference_logprobs.jsonl"
_WEIGHTS = "weights.safetensors"
_COPY_AGAIN = "Copy it again."


def write_weights(run: Path, reference: Reference, resumed: TunedWeights | None) -> None:
    """Save the reference's tuned weights in the run, unless they are already there.

    A full run's checkpoint lacks these weights. If such a run has `resumed` from another run's
    checkpoint, the weights are copied from that other run.
    """
    path = run / FOLDER / _WEIGHTS
    if reference.name == BASE_MODEL or _read(path, reference.name):
        return
    if weights := reference.weights or (resumed and _read_beside(resumed, reference.name)):
        tensor_file.write(path, weights.tensors, {"name": reference.name, "config": weights.config})


def find_weights(name: str, beside: TunedWeights) -> TunedWeights:
    """The reference's weights, from the run that contains the tuned weights `beside`."""
    if weights := _read_beside(beside, name):
        return weights
    raise UserError(
        f"The rewards of {beside.label} are relative to the weights that its run started from, but "
        f"that run's {FOLDER}/{_WEIGHTS} is missing or damaged. Copy it from the run, or name a "
        "LoRA run's checkpoint with --ckpt_path. To score ordinary records without rewards, pass "
        "--model.objective SFT."
    )


def _read_beside(weights: TunedWeights, name: str) -> TunedWeights | None:
    # A run is one level above its adapter/ or model/, and two levels above its checkpoints.
    runs = list(Path(weights.path).resolve().parents)[:2] if weights.path else []
    return next(filter(None, (_read(run / FOLDER / _WEIGHTS, name) for run in runs)), None)


def _read(path: Path, name: str) -> TunedWeights | None:
    with suppress(Damaged):
        if path.is_file() and (file := TensorFile(path, lambda: _COPY_AGAIN)).notes["name"] == name:
            return TunedWeights(file.notes["config"], file.tensors(file.names), str(path))
    return None


def to_checkpoint(reference: Reference) -> dict[str, Any]:
    weights, adapter = reference.weights, None
    if weights and weights.finetuning.fits_in_memory:
        adapter = {"config": weights.config, "tensors": gather_all(weights.tensors)}
    return {
        "name": reference.name,
        "adapter": adapter,
        "sequences": torch.tensor(list(reference.logprobs), dtype=torch.int64),
        "logprobs": torch.tensor(list(reference.logprobs.values()), dtype=torch.float64),
    }


def from_checkpoint(stored: dict[str, Any] | None) -> Reference | None:
    if stored is None:
        return None
    logprobs = dict(zip(stored["sequences"].tolist(), stored["logprobs"].tolist(), strict=True))
    adapter = TunedWeights(**stored["adapter"]) if stored["adapter"] else None
    return Reference(stored["name"], adapter, logprobs)
