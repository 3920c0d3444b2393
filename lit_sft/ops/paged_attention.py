"""Attention for one new token of each sequence, over keys and values that are stored in pages.

A layer's keys are [pages, key heads, PAGE, width], and so are its values. A *visit* is one sequence
reading one of its pages. Scores are computed for each visit and then combined for each sequence,
so the work grows with the sum of the lengths, and no sequence is padded. This also spreads
one long sequence over all of a GPU, where torch's attention would use one core for each head.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_sft.ops.attention import AttentionSpec, dense_bias

PAGE = 16  # tokens
SCRATCH_PAGE = 0  # belongs to no sequence; padding reads and writes it


class PageTable(NamedTuple):
    """Where the keys of one decoding step are. Each sequence is a row."""

    positions: Tensor  # [rows], of each new token
    last_pages: Tensor  # [rows], the page that takes each new token's key
    row_visits: Tensor  # [rows, most pages], padded with a visit that sees no key
    visit_rows: Tensor  # [visits]
    visit_pages: Tensor  # [visits]
    visit_positions: Tensor  # [visits], of the new token, counted from the start of the page

    @classmethod
    def of(
        cls, pages: Sequence[list[int]], positions: Sequence[int], padded: Callable[[int], int]
    ) -> "PageTable":
        """`padded` rounds each size up, so that many steps have the same shapes."""
        extra_rows = padded(len(pages)) - len(pages)
        pages, positions = [*pages, *[[SCRATCH_PAGE]] * extra_rows], [*positions, *[0] * extra_rows]
        counts = np.array([len(own) for own in pages])
        is_visit = np.arange(padded(int(counts.max()))) < counts[:, None]
        rows, places = is_visit.nonzero()
        row_visits = np.full(is_visit.shape, len(rows))
        row_visits[is_visit] = np.arange(len(rows))
        padding = (0, padded(len(rows) + 1) - len(rows))
        arrays = (
            positions,
            [own[-1] for own in pages],
            row_visits,
            np.pad(rows, padding),
            np.pad(list(chain(*pages)), padding, constant_values=SCRATCH_PAGE),
            np.pad(np.array(positions)[rows] - places * PAGE, padding, constant_values=-1),
        )
        return cls(*map(torch.tensor, arrays))

    def to(self, device: torch.device) -> "PageTable":
        return PageTable(*(tensor.to(device, non_blocking=True) for tensor in self))

    def bias(self, spec: AttentionSpec) -> Tensor:
        """The causal mask plus ALiBi, as [visits, heads or 1, PAGE]."""
        return dense_bias(spec, self.visit_positions[:, None], PAGE, torch.float32).squeeze(2)


def paged_attention(
    query: Tensor, keys: Tensor, values: Tensor, table: PageTable, bias: Tensor, spec: AttentionSpec
) -> Tensor:
    """`query` and the result are [rows, heads, width]. The arithmetic is in fp32."""
    key_heads = keys.size(1)
    # The query heads that share a key head are treated as its queries, so no key is repeated.
    grouped = (query.float() * spec.scale).unflatten(1, (key_heads, -1))

    def visited(pages: Tensor) -> Tensor:
        return pages.index_select(0, table.visit_pages).float()

    with torch.autocast(query.device.type, enabled=False):
        scores = _product(grouped.index_select(0, table.visit_rows), visited(keys).mT).flatten(1, 2)
        if spec.softcap:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        scores = scores + bias
        # Sums over a row's visits use a gather, because a scatter on a GPU adds in a random order.
        log_totals = scores.logsumexp(-1)[table.row_visits].logsumexp(1)
        if spec.sinks is not None:
            log_totals = log_totals.logaddexp(spec.sinks.float())
        weights = (scores - log_totals[table.visit_rows, :, None]).exp()
        by_visit = _product(weights.unflatten(1, (key_heads, -1)), visited(values))
    return by_visit[table.row_visits].sum(1).flatten(1, 2).to(values.dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """A batched matrix product. Written as a sum, it compiles into one kernel with the gather
    before it, so the pages are read where they are and never copied."""
    if torch.compiler.is_compiling():
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return left @ right
