"""The weights in a full run's model/ folder, in a file that transformers loads too."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

from lit_sft.lazy import Tensors
from lit_sft.models.trained import Provenance, TunedWeights
from lit_sft.storage import tensor_file
from lit_sft.storage.tensor_file import Damaged, TensorFile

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
