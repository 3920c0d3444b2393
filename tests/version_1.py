"""The dropout of format version 1, whose masks followed from the record and not from its tokens.

A run of that version resumes with today's masks. With the masks that it had, it must reach the
very adapter that it stored, which shows that all else about it is restored.
"""

import numpy as np

from lit_sft.data.batches.loaders import StepMaker
from lit_sft.data.batches.packing import pack


def _packs(maker, number, sequences, ids, groups):
    packs = []
    for group in groups:
        own = [ids[sequences.sequences[at]] for at in group]
        samples = [maker.samples.sequence(*each) for each in own]
        generators = (np.random.default_rng((maker.order.seed, number, r)) for r, _ in own)
        keys = [
            generator.integers(-(2**31), 2**31, len(sample.inputs), dtype=np.int32)
            for generator, sample in zip(generators, samples, strict=True)
        ]
        packs.append(pack(samples, keys, shares=False))
    return packs


def use_its_dropout(monkeypatch):
    """In this process only."""
    monkeypatch.setattr(StepMaker, "_packs", _packs)
