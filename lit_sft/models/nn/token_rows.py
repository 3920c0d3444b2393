"""The trainable rows of an embedding or a head that is otherwise frozen."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS = "token_adapter.trainable_tokens_delta"  # peft's name for `TokenRows`, within a module
Cut = Callable[[Tensor], Tensor]  # takes this rank's shard of a tensor


def uncut(tensor: Tensor) -> Tensor:
    return tensor


class TokenRows(nn.Module):
    """Trainable rows for some tokens, as with peft's `trainable_token_indices`.

    Despite peft's name "delta", they replace the frozen rows and are not added to them.
    """

    def __init__(self, ids: Sequence[int], frozen: Tensor) -> None:
        super().__init__()
        vocabulary, width = frozen.shape
        self.trainable_tokens_delta = nn.Parameter(torch.empty(len(ids), width, device="meta"))
        self.ids: Tensor = nn.Buffer(torch.tensor(ids), persistent=False)
        slots = torch.full((vocabulary,), -1).index_copy(0, self.ids, torch.arange(len(ids)))
        self.slots: Tensor = nn.Buffer(slots, persistent=False)  # each token's row here, or -1
        self.cut: Cut = uncut  # tensor parallelism uses some of the columns

    @property
    def weight(self) -> Tensor:
        return self.cut(self.trainable_tokens_delta)

    def attach(self, module: Any) -> None:
        """`Head` reads its `token_adapter` itself. Any other module needs a hook."""
        module.token_adapter = self
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(self._embed)
        elif isinstance(module, nn.Linear):
            module.register_forward_hook(self._project)

    def _embed(self, embedding: nn.Module, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        slots = self.slots[arguments[0]]
        own = F.embedding(slots.clamp(min=0), self.weight).to(output.dtype)
        if (scale := getattr(embedding, "embed_scale", None)) is not None:  # Gemma's
            own = own * torch.as_tensor(scale).to(output.dtype)
        return torch.where(slots[..., None] >= 0, own, output)

    def _project(self, head: Any, arguments: tuple[Tensor], logits: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias[self.ids]
        return logits.index_copy(-1, self.ids, F.linear(arguments[0], self.weight, bias))
