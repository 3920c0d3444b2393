"""Which records make up which step. That follows from the seed and the step's number alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Share:
    """One source's part in an epoch."""

    records: np.ndarray  # all that it has
    count: int  # how many an epoch draws from them


def shares(groups: Sequence[np.ndarray], weights: Sequence[float]) -> list[Share]:
    """An epoch stays as long as all the sources together, and has at least one record of each."""
    total = sum(map(len, groups))
    ends = np.round(total * np.cumsum(weights) / sum(weights)).astype(int)
    counts = np.diff(ends, prepend=0).tolist()
    return [Share(group, max(1, count)) for group, count in zip(groups, counts, strict=True)]


class Order:
    """Without `shares`, an epoch has each of the `size` records once."""

    def __init__(
        self, size: int, batch_size: int, seed: int, shares: Sequence[Share] | None = None
    ) -> None:
        self.size = sum(share.count for share in shares) if shares else size
        self.batch_size, self.seed, self.shares = batch_size, seed, shares
        self._latest = (-1, np.arange(0))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def records(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        latest, records = self._latest  # in one read, as the packing thread also comes here
        if latest != epoch:
            records = self._epoch(epoch)
            self._latest = (epoch, records)
        return records[index * self.batch_size : (index + 1) * self.batch_size]

    def _epoch(self, epoch: int) -> np.ndarray:
        # RandomState's stream is frozen across NumPy releases, so old checkpoints resume rightly.
        order = np.random.RandomState([self.seed, epoch]).permutation(self.size)
        if not self.shares:
            return order
        drawn = [self._draw(source, share, epoch) for source, share in enumerate(self.shares)]
        return np.concatenate(drawn)[order]

    def _draw(self, source: int, share: Share, epoch: int) -> np.ndarray:
        """Each epoch goes on where the last has stopped, so none comes twice before all have."""
        shuffled = np.random.RandomState([self.seed, source, 1]).permutation(share.records)
        places = np.arange(epoch * share.count, (epoch + 1) * share.count)
        return shuffled[places % len(shuffled)]
