"""Which records make up each step. This depends only on the seed and the step's number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Share:
    """One source's share of an epoch."""

    records: np.ndarray  # the indices of all the source's records
    count: int  # how many an epoch draws from them


def shares(groups: Sequence[np.ndarray], weights: Sequence[float]) -> list[Share]:
    """Divide an epoch among the sources by weight. `groups` has the records of each source.

    The epoch has as many records as all sources together, and at least one from each source.
    """
    total = sum(map(len, groups))
    ends = np.round(total * np.cumsum(weights) / sum(weights)).astype(int)
    counts = np.diff(ends, prepend=0).tolist()
    return [Share(group, max(1, count)) for group, count in zip(groups, counts, strict=True)]


class Order:
    """The shuffled order of records. Without `shares`, an epoch has each of `size` records once."""

    def __init__(
        self, size: int, batch_size: int, seed: int, shares: Sequence[Share] | None = None
    ) -> None:
        self.size = sum(share.count for share in shares) if shares else size
        self.batch_size, self.seed, self.shares = batch_size, seed, shares
        self._cached_epoch = lru_cache(maxsize=1)(self._epoch)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.size / self.batch_size)

    def records(self, step: int) -> np.ndarray:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self._cached_epoch(epoch)[index * self.batch_size : (index + 1) * self.batch_size]

    def records_between(self, first_step: int, end_step: int) -> np.ndarray:
        """The distinct records of these steps."""
        steps = [self.records(step) for step in range(first_step, end_step)]
        return np.unique(np.concatenate(steps)) if steps else np.arange(0)

    def _epoch(self, epoch: int) -> np.ndarray:
        # RandomState's stream is the same in all NumPy releases, so checkpoints keep their order.
        order = np.random.RandomState([self.seed, epoch]).permutation(self.size)
        if not self.shares:
            return order
        drawn = [self._draw(source, share, epoch) for source, share in enumerate(self.shares)]
        return np.concatenate(drawn)[order]

    def _draw(self, source: int, share: Share, epoch: int) -> np.ndarray:
        """Each epoch continues where the last stopped, so no record repeats before all are used."""
        shuffled = np.random.RandomState([self.seed, source, 1]).permutation(share.records)
        indices = np.arange(epoch * share.count, (epoch + 1) * share.count)
        return shuffled[indices % len(shuffled)]
