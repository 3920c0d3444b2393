"""The keys and values of the requests that are being generated, and of some that have finished."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lit_sft.data.batches.packing import Pack, common_prefix
from lit_sft.inference.engine.base import Capacity
from lit_sft.models.nn.attention import AttentionBackend
from lit_sft.ops.attention import AttentionSpec, aligned, dense_bias, sdpa

_GROWTH = 64  # tokens that a row gets beyond what it needs, so that the cache is seldom copied


class KVCache:
    """A row for each sequence. It grows with the need, up to its capacity.

    The engine keeps its running requests in the first rows, so that attention reads one block. The
    others hold what finished requests have left, for a later prompt that begins alike.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.ids = np.zeros((0, 0), dtype=np.int64)  # [rows, room], the token in each place
        self.lengths: list[int] = []  # how many of each row's places are filled
        self._layers: dict[nn.Module, Tensor] = {}  # [key or value, rows, heads, room, width]

    def layer(self, layer: nn.Module, like: Tensor) -> Tensor:
        """A layer's part. It is made at first use, for values `like` these: [..., heads, width]."""
        if layer not in self._layers:
            (rows, room), (heads, width) = self.ids.shape, like.shape[-2:]
            self._layers[layer] = like.new_zeros(2, rows, heads, room, width)
        return self._layers[layer]

    def reserve(self, rows: int, length: int) -> None:
        """Have at least so many rows, of so many tokens. Other rows may be cut or dropped."""
        old_rows, old_room = self.ids.shape
        if rows <= old_rows and length <= old_room:
            return
        limit = self._capacity
        room = aligned(max(length, min(length + _GROWTH, limit.cache_tokens // rows)))
        if rows * old_room <= limit.cache_tokens:
            room = max(room, old_room)
        doubled = old_rows if rows <= old_rows else 2 * old_rows
        rows = max(rows, min(doubled, limit.rows, limit.cache_tokens // room))
        kept_rows, kept_room = slice(min(rows, old_rows)), slice(min(room, old_room))

        ids = np.zeros((rows, room), dtype=np.int64)
        ids[kept_rows, kept_room] = self.ids[kept_rows, kept_room]
        self.ids = ids
        self.lengths = [min(old, room) for old in self.lengths[:rows]] + [0] * (rows - old_rows)
        for layer in self._layers:  # one at a time, so that there are never two whole caches
            old = self._layers[layer]
            new = self._layers[layer] = old.new_zeros(2, rows, old.size(2), room, old.size(4))
            new[:, kept_rows, :, kept_room] = old[:, kept_rows, :, kept_room]

    def longest_match(self, prompt: Sequence[int]) -> tuple[int, int]:
        """The row that holds most of a prompt's start, and how many tokens that is."""
        ids = np.array(prompt, dtype=np.int64)
        matches = [common_prefix(ids, self.ids[row, :n]) for row, n in enumerate(self.lengths)]
        return int(np.argmax(matches)), max(matches)

    def note(self, row: int, start: int, ids: Sequence[int]) -> None:
        """A pass has put these tokens into a row."""
        self.ids[row, start : start + len(ids)] = ids
        self.lengths[row] = start + len(ids)

    def swap(self, one: int, other: int) -> None:
        filled = slice(max(self.lengths[one], self.lengths[other]))
        for kept in self._layers.values():
            first, second = kept[:, one, :, filled], kept[:, other, :, filled]
            saved = first.clone()
            first.copy_(second)
            second.copy_(saved)
        self.ids[[one, other]] = self.ids[[other, one]]
        self.lengths[one], self.lengths[other] = self.lengths[other], self.lengths[one]


class Prefill:
    """A packed pass over new prompts, whose keys and values go to the rows from `first_row` on.

    `known` has a pair for each prompt: the row that already holds its start, and how many tokens.
    """

    def __init__(
        self, cache: KVCache, pack: Pack, first_row: int, known: Sequence[tuple[int, int]]
    ) -> None:
        self._cache = cache
        self._rows = slice(first_row, first_row + len(known))
        # Past a row's own prompt these name other tokens, which its mask will hide.
        self._prompts = pack.paths[:, : max(pack.prompt_lengths)]
        rows = torch.cat([torch.full((length,), row) for row, length in known])
        places = torch.cat([torch.arange(length) for _, length in known])
        self._known_rows = rows.to(pack.ids.device, non_blocking=True)
        self._known_places = places.to(pack.ids.device, non_blocking=True)

    def update(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._cache.layer(layer, value)
        return self._exchange(keys, key), self._exchange(values, value)

    def _exchange(self, kept: Tensor, new: Tensor) -> Tensor:
        """It reads before it writes, since a prompt may take the very row that holds its start."""
        new = new.to(kept.dtype)
        if len(self._known_rows):
            new = torch.cat([new, kept[self._known_rows, :, self._known_places]])
        kept[self._rows, :, : self._prompts.size(1)] = new[self._prompts].transpose(1, 2)
        return new


class Decode(AttentionBackend):
    """A pass with one new token for each of the first `rows` rows."""

    def __init__(self, cache: KVCache, rows: int, device: torch.device) -> None:
        self._cache = cache
        lengths = cache.lengths[:rows]
        self.positions = torch.tensor(lengths)[:, None].to(device, non_blocking=True)
        self._seen = aligned(max(lengths) + 1)
        self._biases: dict[AttentionSpec, Tensor] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        rows, _, heads, width = key.shape
        kept = self._cache.layer(layer, value)[:, :rows, :, : self._seen]
        if spec not in self._biases:
            self._biases[spec] = dense_bias(spec, self.positions, self._seen, kept.dtype)
        new = torch.stack([key, value]).transpose(2, 3).to(kept.dtype)
        kept.scatter_(3, self.positions.view(1, -1, 1, 1, 1).expand_as(new), new)
        # Query heads that share a key head pose as its several queries, so no key is copied.
        grouped = query.reshape(rows, heads, -1, width)
        keys, values = kept
        output = sdpa(grouped, keys, values, self._biases[spec], spec)
        return output.reshape(rows, 1, -1, width)
