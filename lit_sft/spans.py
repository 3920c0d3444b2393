"""Which keys each query of a pack attends to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor


@dataclass
class Spans:
    """A span is a range of consecutive queries from one sequence.

    Its keys are that sequence's tokens up to the end of the span. So the queries line up with the
    last keys, and the causal mask is aligned at the bottom right.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor  # [spans + 1] in int32, flash attention's cu_seqlens
    key_offsets: Tensor
    key_index: Tensor  # [keys], each key's index among the pack's tokens
    key_positions: Tensor  # [keys], from 0 in each span
    parents: list[int]  # for each span, the token before its first query, or -1 if there is none
    gathers: bool  # False if the keys are simply the pack's tokens, in order

    @classmethod
    def of(cls, paths: Sequence[Tensor], query_lengths: Sequence[int], tokens: int) -> "Spans":
        """Each path lists one span's keys, as indices into a pack of `tokens` tokens."""
        key_lengths = [len(path) for path in paths]
        key_index = torch.cat(list(paths))
        return cls(
            query_lengths=list(query_lengths),
            key_lengths=key_lengths,
            query_offsets=_offsets(query_lengths),
            key_offsets=_offsets(key_lengths),
            key_index=key_index,
            key_positions=torch.cat([torch.arange(length) for length in key_lengths]),
            parents=[
                int(path[-own - 1]) if own < len(path) else -1
                for path, own in zip(paths, query_lengths, strict=True)
            ],
            gathers=not torch.equal(key_index, torch.arange(tokens)),
        )

    @property
    def paths(self) -> tuple[Tensor, ...]:
        return self.key_index.split(self.key_lengths)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Spans":
        return replace(
            self,
            query_offsets=self.query_offsets.to(device, non_blocking=non_blocking),
            key_offsets=self.key_offsets.to(device, non_blocking=non_blocking),
            key_index=self.key_index.to(device, non_blocking=non_blocking),
            key_positions=self.key_positions.to(device, non_blocking=non_blocking),
        )


def _offsets(lengths: Sequence[int]) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)
