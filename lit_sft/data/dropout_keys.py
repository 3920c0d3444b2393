"""The random key that each token brings to LoRA's dropout. No layout of the step enters here."""

import numpy as np


def by_prefix(ids: np.ndarray, seed: int, step: int) -> np.ndarray:
    """A hash of the tokens up to each place, so sequences that begin alike have the same keys."""
    salt = _mix(np.array([seed << 32 | step], dtype=np.uint64))
    places = np.arange(len(ids), dtype=np.uint64)
    tokens = _mix((places << np.uint64(32) | ids.astype(np.uint64)) + salt)
    return (_mix(tokens.cumsum()) >> np.uint64(32)).astype(np.uint32).view(np.int32)


def _mix(x: np.ndarray) -> np.ndarray:
    """A round of SplitMix64, after which each bit depends on all bits of the input."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)
