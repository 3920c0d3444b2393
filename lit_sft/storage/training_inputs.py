"""The hashes of the inputs that a run was trained on.

With these, a later evaluation can count its overlap even if the training files have changed.
"""

import base64

import numpy as np

from lit_sft import checksums, files
from lit_sft.data.tokenize import overlap
from lit_sft.data.tokenize.cache import Samples
from lit_sft.models.trained import Provenance
from lit_sft.storage.run.folder import Run

FILE = "train_inputs.json"
_STORED_AS = "<i8"


def write(run: Run, train: Samples) -> None:
    packed = base64.b64encode(overlap.hashes_of(train).astype(_STORED_AS).tobytes()).decode()
    content = {"train_tokens": train.notes.digest, "hashes": packed}
    files.write_json(run.path / FILE, checksums.with_checksum(content))


def find(run: Run, weights: Provenance | None, samples: Samples) -> np.ndarray | None:
    """For each of the `samples`, whether the run trained these `weights` on its input.

    None if the file is missing or damaged, or if the weights were trained on other data.
    """
    path = run.path / FILE
    content = checksums.verified(path.read_bytes()) if path.is_file() else None
    if content is None or weights is None or content["train_tokens"] != weights.train_tokens:
        return None
    return overlap.find(samples, np.frombuffer(base64.b64decode(content["hashes"]), _STORED_AS))
