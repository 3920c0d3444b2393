"""Copies among records: holding out validation records, and finding overlap with training data.

Two records are *copies* if they have the same input or prompt, whatever their answers are.
"""

import math

import numpy as np

from lit_sft.data.tokenize.cache import Samples
from lit_sft.errors import require

# An input in more than this share of the records, such as a greeting, does not make them copies.
_COMMON_SHARE = 0.1

_MAX_HELD_OUT = 500
_HOLD_OUT_ONE_IN = 10
_HOLD_OUT_ONE_IN_V1 = 100


def choose_held_out(
    train: Samples, size: float | None, seed: int, uses_rules_v1: bool
) -> np.ndarray:
    """A mask of the records to hold out for validation. `size` is `data.val_size`.

    Copies stay together, since a record with a copy in training would reward memorising. So the
    count can fall a little short of `size`.
    """
    if size is None:
        one_in = _HOLD_OUT_ONE_IN_V1 if uses_rules_v1 else _HOLD_OUT_ONE_IN
        count = min(len(train) // one_in, _MAX_HELD_OUT)
    else:
        count = int(min(size, len(train))) if size >= 1 else math.ceil(size * len(train))
    require(
        count < len(train),
        f"data.val_size is {size}, which holds out all {len(train)} records. Lower it.",
    )
    keys = np.arange(len(train)) if uses_rules_v1 else _identifying_hashes(train)
    # For each record, a number that it shares with its copies; and how many records have each
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    shuffled = groups[np.random.RandomState(seed).permutation(len(train))]
    is_held_out, room = np.zeros(len(sizes), bool), count
    for group in shuffled.tolist():
        if not room:
            break
        if not is_held_out[group] and sizes[group] <= room:
            is_held_out[group] = True
            room -= sizes[group]
    if count and room == count and len(sizes) > 1:  # every group is too large, so take the smallest
        is_held_out[shuffled[sizes[shuffled].argmin()]] = True
    return is_held_out[groups]


def hashes_of(train: Samples) -> np.ndarray:
    """The hashes that `find` looks for: of all prompts, and of the inputs that are not common."""
    return np.union1d(train.column("prompt_hash"), _identifying_hashes(train))


def find(samples: Samples, hashes: np.ndarray) -> np.ndarray:
    """For each record, whether its prompt or its input is among the training data's `hashes`."""
    prompts, inputs = samples.column("prompt_hash"), samples.column("input_hash")
    return np.isin(prompts, hashes) | np.isin(inputs, hashes)


def _identifying_hashes(samples: Samples) -> np.ndarray:
    """For each record, the hash of its input, or of its entire prompt if that input is common."""
    inputs = samples.column("input_hash")
    _, by_input, counts = np.unique(inputs, return_inverse=True, return_counts=True)
    is_common = counts[by_input] > max(1, _COMMON_SHARE * len(samples))
    return np.where(is_common, samples.column("prompt_hash"), inputs)
