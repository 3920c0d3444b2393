"""A pack as its recurrent layers see it.

Such a layer carries a state from each token to the next one of the same sequence. Where sequences
share a prefix, several tokens continue from the same state. So a pack's branches are cut into
*segments*, which end wherever a state is needed again. The segments that continue from the start of
a sequence form the first *level*, those that continue from one of these the second, and so on. A
level's segments are independent, and run in one call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from lit_sft.spans import Spans


def _to_device(values: Sequence[int] | np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(device, non_blocking=True)


@dataclass
class Chunks:
    """A level's tokens in chunks of one size: each segment's first chunk, then its second, and so
    on. A segment's last chunk is padded with copies of its last token."""

    counts: list[int]  # how many segments have a first chunk, a second chunk, and so on
    tokens: Tensor  # [chunks, size]
    is_real: Tensor  # [chunks, size], 0 for padding
    places: Tensor  # [tokens], where each token is in the flattened chunks


class Level:
    """Segments that lie one after another in a row, the longest first."""

    def __init__(
        self, lengths: list[int], sources: list[int], keeps_states: bool, device: torch.device
    ) -> None:
        self.lengths, self._device = lengths, device
        self.sources = _to_device(sources, device)  # the state that each segment continues from
        self.keeps_states = keeps_states  # whether anything reads the states after the segments
        self._chunks: dict[int, Chunks] = {}

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor]:
        """Where the segments start and end, on the host and on the device."""
        on_host = torch.tensor(list(accumulate(self.lengths, initial=0)))
        return on_host, on_host.to(self._device, non_blocking=True)

    def chunks(self, size: int) -> Chunks:
        if size not in self._chunks:
            lengths = np.array(self.lengths)
            steps, segments = np.nonzero(np.arange(0, lengths[0], size)[:, None] < lengths)
            ends = lengths.cumsum()[segments, None]
            tokens = ends - lengths[segments, None] + steps[:, None] * size + np.arange(size)
            is_real = tokens < ends
            places = np.flatnonzero(is_real)[tokens[is_real].argsort()]
            arrays = np.minimum(tokens, ends - 1), is_real, places
            on_device = (_to_device(array, self._device) for array in arrays)
            self._chunks[size] = Chunks(np.bincount(steps).tolist(), *on_device)
        return self._chunks[size]


class Segments:
    """The levels of a pack. All its recurrent layers share one of these.

    A layer is *given* a list of states. The first is the empty state, from which a sequence starts.
    The others are the states after the `resumed` tokens, which a cache holds.

    Args:
        spans: The pack's branches.
        history: How many earlier tokens the convolution reads.
        resumed: Tokens before the pack's own, numbered as in the pack's paths.
        stops: The pack's tokens after which the state is wanted, for a cache.

    Attributes:
        order: The pack's tokens, level by level.
        places: The inverse of `order`.
        windows: [history + 1, tokens]. For each token of `order`, the rows that the convolution
            reads, the oldest first. The rows after the pack's own are the given states' inputs.
        stop_windows: [stops, history], the rows that the token after each stop will read.
        stop_segments: The segment that each stop ends, counted over all levels.
    """

    def __init__(
        self, spans: Spans, history: int, resumed: Sequence[int] = (), stops: Sequence[int] = ()
    ) -> None:
        device = spans.key_index.device
        *starts, tokens = accumulate(spans.query_lengths, initial=0)
        given = {token: index for index, token in enumerate([-1, *resumed])}
        # Each row's predecessor. A given state's inputs are `history` rows, in their own order.
        previous = np.arange(tokens + len(given) * history) - 1
        previous[starts] = [
            tokens + (given[parent] + 1) * history - 1 if parent in given else parent
            for parent in spans.parents
        ]
        forks = [parent for parent in spans.parents if parent not in given]
        cuts = sorted({*starts, *(token + 1 for token in (*forks, *stops)), tokens})

        depths: dict[int, int] = {}  # by each segment's last token
        by_depth: dict[int, list[range]] = {}
        for start, end in pairwise(cuts):
            depth = depths[end - 1] = depths.get(previous[start], -1) + 1
            by_depth.setdefault(depth, []).append(range(start, end))
        rows = [sorted(segments, key=len, reverse=True) for segments in by_depth.values()]

        self.levels: list[Level] = []
        states = {tokens + (index + 1) * history - 1: index for index in range(len(given))}
        for row in rows:
            sources = [states[previous[segment.start]] for segment in row]
            keeps_states = bool(stops) or row is not rows[-1]
            self.levels.append(Level(list(map(len, row)), sources, keeps_states, device))
            states = {segment[-1]: index for index, segment in enumerate(row)}

        ordered = [segment for row in rows for segment in row]
        order = np.concatenate([np.arange(segment.start, segment.stop) for segment in ordered])
        windows = [np.arange(tokens)]
        for _ in range(history):
            windows.insert(0, previous[windows[0]])
        numbers = {segment[-1]: number for number, segment in enumerate(ordered)}
        self.order, self.places = _to_device(order, device), _to_device(order.argsort(), device)
        self.windows = _to_device(np.stack(windows)[:, order], device)
        self.stop_windows = _to_device(np.stack(windows[1:], 1)[list(stops)], device)
        self.stop_segments = _to_device([numbers[token] for token in stops], device)
