"""How a pack's tokens are spread over the ranks of context parallelism.

The ranks take the tokens in turn: of n ranks, rank r has the tokens r, r + n, r + 2n and so on.
If each rank had one contiguous range, the last rank would run most of the head, because answers lie
at the ends of records.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Spread:
    """A list of items, each of which lies on the rank that has its token.

    Collectives need tensors of one size, so every rank has the same number of rows, and some rows
    are padding.
    """

    items: Tensor  # [ranks, rows], the item in each row; padding repeats the first item
    places: Tensor  # [items], each item's row, if the ranks' rows are laid end to end

    @classmethod
    def of(cls, tokens: Tensor, ranks: int) -> "Spread":
        """`tokens` holds each item's token."""
        owners = tokens % ranks
        is_own = F.one_hot(owners, ranks)
        rows = int(is_own.sum(0).max())
        places = owners * rows + (is_own.cumsum(0) * is_own).sum(1) - 1
        items = places.new_zeros(ranks * rows).index_copy(0, places, torch.arange(len(places)))
        return cls(items.view(ranks, rows), places)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Spread":
        return Spread(*(x.to(device, non_blocking=non_blocking) for x in (self.items, self.places)))


@dataclass(frozen=True)
class TokenSplit:
    """One rank's view of how a pack is split."""

    rank: int
    ranks: int
    everywhere: Spread  # all of the pack's tokens
    where_read: Spread  # those of `Pack.read_at`
    answers: Spread  # its answer tokens, each where it is predicted

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "TokenSplit":
        spreads = self.everywhere, self.where_read, self.answers
        return TokenSplit(self.rank, self.ranks, *(s.to(device, non_blocking) for s in spreads))
