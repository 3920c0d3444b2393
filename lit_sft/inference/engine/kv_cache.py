"""The KV cache, and the two kinds of pass that use it: prefill and decode."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from lit_sft.data.batches.packing import Pack, common_prefix
from lit_sft.inference.engine.base import Capacity
from lit_sft.models.nn.attention import AttentionBackend
from lit_sft.ops.attention import AttentionSpec, aligned, dense_bias, sdpa

_GROWTH = 64  # spare tokens that a row gets when it grows, so that the cache is seldom copied


class KVCache:
    """Keys and values, with one row per sequence. It grows on demand, up to its capacity.

    The engine keeps its running requests in the first rows, so that attention reads one contiguous
    block. The other rows hold finished requests, whose prefix a later prompt may reuse.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.ids = np.zeros((0, 0), dtype=np.int64)  # [rows, length], the cached token ids
        self.lengths: list[int] = []  # how many tokens each row holds
        self._layers: dict[nn.Module, Tensor] = {}  # [2, rows, heads, length, width]

    def layer(self, layer: nn.Module, like: Tensor) -> Tensor:
        """A layer's cache, created on first use for values `like` these: [..., heads, width]."""
        if layer not in self._layers:
            (rows, max_length), (heads, width) = self.ids.shape, like.shape[-2:]
            self._layers[layer] = like.new_zeros(2, rows, heads, max_length, width)
        return self._layers[layer]

    def reserve(self, rows: int, length: int) -> None:
        """Make room for `rows` rows of `length` tokens. Later rows may be truncated or dropped."""
        old_rows, old_length = self.ids.shape
        if rows <= old_rows and length <= old_length:
            return
        limit = self._capacity
        max_length = aligned(max(length, min(length + _GROWTH, limit.cache_tokens // rows)))
        if rows * old_length <= limit.cache_tokens:
            max_length = max(max_length, old_length)
        doubled = old_rows if rows <= old_rows else 2 * old_rows
        rows = max(rows, min(doubled, limit.rows, limit.cache_tokens // max_length))
        kept_rows, kept_tokens = slice(min(rows, old_rows)), slice(min(max_length, old_length))

        ids = np.zeros((rows, max_length), dtype=np.int64)
        ids[kept_rows, kept_tokens] = self.ids[kept_rows, kept_tokens]
        self.ids = ids
        kept_lengths = [min(old, max_length) for old in self.lengths[:rows]]
        self.lengths = kept_lengths + [0] * (rows - old_rows)
        for layer in self._layers:  # a layer at a time, to avoid a copy of the entire cache
            old = self._layers[layer]
            new = self._layers[layer] = old.new_zeros(2, rows, old.size(2), max_length, old.size(4))
            new[:, kept_rows, :, kept_tokens] = old[:, kept_rows, :, kept_tokens]

    def longest_match(self, prompt: Sequence[int]) -> tuple[int, int]:
        """Return the row that shares the longest prefix with `prompt`, and that prefix's length."""
        ids = np.array(prompt, dtype=np.int64)
        matches = [common_prefix(ids, self.ids[row, :n]) for row, n in enumerate(self.lengths)]
        return int(np.argmax(matches)), max(matches)

    def record(self, row: int, start: int, ids: Sequence[int]) -> None:
        """Record that a pass has written the keys and values of these tokens into a row."""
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

    For each prompt, `known` gives the row that already holds its prefix, and the prefix's length.
    """

    def __init__(
        self, cache: KVCache, pack: Pack, first_row: int, known: Sequence[tuple[int, int]]
    ) -> None:
        self._cache = cache
        self._rows = slice(first_row, first_row + len(known))
        # Past the end of a row's prompt, these indices point at other tokens, which the mask hides.
        self._prompts = pack.paths[:, : max(pack.prompt_lengths)]
        rows = torch.cat([torch.full((length,), row) for row, length in known])
        positions = torch.cat([torch.arange(length) for _, length in known])
        self._known_rows = rows.to(pack.ids.device, non_blocking=True)
        self._known_positions = positions.to(pack.ids.device, non_blocking=True)

    def update(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._cache.layer(layer, value)
        return self._exchange(keys, key), self._exchange(values, value)

    def _exchange(self, kept: Tensor, new: Tensor) -> Tensor:
        """Read cached prefixes before writing, as a prompt may take the row that has its prefix."""
        new = new.to(kept.dtype)
        if len(self._known_rows):
            new = torch.cat([new, kept[self._known_rows, :, self._known_positions]])
        kept[self._rows, :, : self._prompts.size(1)] = new[self._prompts].transpose(1, 2)
        return new


class Decode(AttentionBackend):
    """A pass with one new token for each of the first `rows` rows."""

    def __init__(self, cache: KVCache, rows: int, device: torch.device) -> None:
        self._cache = cache
        lengths = cache.lengths[:rows]
        self.positions = torch.tensor(lengths)[:, None].to(device, non_blocking=True)
        self._key_length = aligned(max(lengths) + 1)
        self._biases: dict[AttentionSpec, Tensor] = {}

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec
    ) -> Tensor:
        rows, _, heads, width = key.shape
        kept = self._cache.layer(layer, value)[:, :rows, :, : self._key_length]
        if spec not in self._biases:
            self._biases[spec] = dense_bias(spec, self.positions, self._key_length, kept.dtype)
        new = torch.stack([key, value]).transpose(2, 3).to(kept.dtype)
        kept.scatter_(3, self.positions.view(1, -1, 1, 1, 1).expand_as(new), new)
        # Treat the query heads that share a key head as its queries, so that no key is copied.
        grouped = query.reshape(rows, heads, -1, width)
        keys, values = kept
        output = sdpa(grouped, keys, values, self._biases[spec], spec)
        return output.reshape(rows, 1, -1, width)
