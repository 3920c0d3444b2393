"""What a loss is computed from."""

from torch import Tensor

from lit_sft.models.head import Head
from lit_sft.ops import cross_entropy


class Answers:
    """A model's output for one pack, with a row for each answer token.

    Attributes:
        targets: The id of each answer token.
        lengths: How many of the rows belong to each sequence, in order.
    """

    def __init__(
        self, targets: Tensor, lengths: list[int], output: Tensor, head: Head | None = None
    ) -> None:
        """`output` is the input of `head`. With no head, it is the logits already."""
        self.targets = targets
        self.lengths = lengths
        self._output = output
        self._head = head

    def cross_entropy(self) -> Tensor:
        """One value for each row. The head works in chunks, so the logits never exist at once."""
        if self._head is None:
            return cross_entropy.losses(self._output, self.targets)
        return self._head(self._output, self.targets)

    def logits(self) -> Tensor:
        """[rows, vocabulary] in fp32. They take much more memory than `cross_entropy` does."""
        if self._head is None:
            return self._output.float()
        return self._head.transform(self._head(self._output)).float()
