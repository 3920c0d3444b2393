"""The keys and values of a batch that is being continued."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.data.packing import Pack
from lit_sft.models.layouts import Layout
from lit_sft.ops.attention import Scoring, aligned, dense_bias, sdpa


class KVCache(Layout):
    """Each call to the model brings one new token for each row, which attends to these keys."""

    _GROWTH = 32

    def __init__(self, pack: Pack) -> None:
        self.lengths = pack.prompt_lengths
        self.positions = torch.tensor(self.lengths).to(pack.ids.device)  # of each row's next token
        # Past a row's own prompt these name other tokens, which its mask hides.
        self._prompts = pack.paths[:, : max(self.lengths)]
        self._layers: dict[nn.Module, Tensor] = {}  # [key or value, rows, heads, room, width]
        self._biases: dict[Scoring, Tensor] = {}

    def fill(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """Keep the prompts' part of a packed pass, which may have run over answers too."""
        (rows, longest), (_, heads, width) = self._prompts.shape, key.shape
        kept = value.new_zeros(2, rows, heads, aligned(longest + self._GROWTH), width)
        kept[0, :, :, :longest] = key[self._prompts].transpose(1, 2)
        kept[1, :, :, :longest] = value[self._prompts].transpose(1, 2)
        self._layers[layer] = kept

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        seen, kept = aligned(max(self.lengths) + 1), self._layers[layer]
        if kept.size(3) < seen:
            kept = self._layers[layer] = F.pad(kept, (0, 0, 0, self._GROWTH))
        if scoring not in self._biases:
            self._biases[scoring] = dense_bias(scoring, self.positions[:, None], seen, kept.dtype)
        rows, _, heads, width = key.shape
        new = torch.stack([key, value]).transpose(2, 3).to(kept.dtype)
        kept.scatter_(3, self.positions.view(1, -1, 1, 1, 1).expand_as(new), new)
        # Query heads that share a key head pose as its several queries, so no key is copied.
        grouped = query.reshape(rows, heads, -1, width)
        keys, values = kept[:, :, :, :seen]
        output = sdpa(grouped, keys, values, self._biases[scoring], scoring)
        return output.reshape(rows, 1, -1, width)

    def advance(self) -> None:
        self.lengths = [length + 1 for length in self.lengths]
        self.positions = self.positions + 1
        self._biases.clear()

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows. `rows[i]` moves to place i, so list those that stay in place."""
        moves = [(place, row) for place, row in enumerate(rows) if place != row]
        for layer, kept in self._layers.items():
            for place, row in moves:
                kept[:, place] = kept[:, row]
            self._layers[layer] = kept[:, : len(rows)]
        self.lengths = [self.lengths[row] for row in rows]
        self.positions = self.positions[rows]
        self._biases.clear()
