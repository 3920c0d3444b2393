"""Several LoRA adapters on one base model, for inference. Each row of a pass chooses its own."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_sft.models.nn.token_context import TokenContext

Update = tuple[Tensor, Tensor]  # a layer's A, and its B times the adapter's scale


class MultiLoraLinear(nn.Module):
    """The adapters' matrices stand side by side, as one adapter whose rank is the sum of theirs.

    Each row keeps only its own adapter's part of the low-rank product. So a batch of any mix of
    adapters has the same shapes and runs the same two extra products.
    """

    def __init__(
        self,
        base: nn.Module,
        updates: Mapping[int, Update],
        context: TokenContext,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`updates` maps each adapter's number to its matrices for this layer."""
        super().__init__()
        self.base, self.context = base, context
        a, b = zip(*updates.values(), strict=True)
        self.a = nn.Parameter(torch.cat(a).to(device, dtype), requires_grad=False)
        self.b = nn.Parameter(torch.cat(b, 1).to(device, dtype), requires_grad=False)
        owners = [number for number, (own_a, _) in updates.items() for _ in own_a]
        self.owners: Tensor = nn.Buffer(torch.tensor(owners).to(device), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        output, adapters = self.base(x), self.context.adapters
        if adapters is None:
            return output
        low_rank = F.linear(x.flatten(0, -2), self.a)
        own = torch.where(adapters[:, None] == self.owners, low_rank, 0)
        return output + F.linear(own, self.b).view_as(output)
