"""Work that the loss does not need, in models that keep the layers of transformers."""

from torch import Tensor, nn

from lit_sft.models.token_context import TokenContext


class WhereRead(nn.Module):
    """The last MLP. No attention follows it, so it runs only where the head will look."""

    def __init__(self, mlp: nn.Module, context: TokenContext) -> None:
        super().__init__()
        self.mlp, self.context = mlp, context

    def forward(self, hidden: Tensor) -> Tensor:
        read_at = self.context.read_at
        if read_at is None:
            return self.mlp(hidden)
        with self.context.only(read_at):
            part = self.mlp(hidden.index_select(1, read_at))
        return part.new_zeros(hidden.shape).index_copy_(1, read_at, part)
