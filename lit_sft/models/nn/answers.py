"""What a loss is computed from: the model's output at the answer tokens of a pack."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from lit_sft.data.batches.packing import Pack
from lit_sft.models.nn.head import CHUNK_LOGITS, Head, TokenLoss
from lit_sft.models.nn.token_rows import uncut
from lit_sft.ops import fused


class Answers:
    """A model's output for one pack, with a row for each answer token.

    Attributes:
        targets: The id of each answer token.
        lengths: How many of the rows belong to each sequence, in order.
        examples: The examples that those sequences belong to, if the objective has examples.
    """

    def __init__(
        self,
        pack: Pack,
        output: Tensor,
        head: Head | None = None,
        all_gather: Callable[[Tensor], Tensor] = uncut,
    ) -> None:
        """`output` is the input of `head`. With no head, `output` is the logits.

        If the pack is one rank's part, `output` has only that rank's rows, and each method joins
        the ranks' results with `all_gather`.
        """
        self.targets, self.lengths, self.examples = pack.targets, pack.answer_lengths, pack.examples
        self._output = output
        self._head = head
        self._split, self._all_gather = pack.split, all_gather

    def cross_entropy(self, temperature: float = 1.0) -> Tensor:
        """One value for each row. The head works in chunks, so it never holds all the logits."""
        if self._head is None:
            logits = self._output if temperature == 1 else self._output.float() / temperature
            return fused.token_losses(logits, self.targets)
        if temperature == 1:
            return self._in_head(self.targets, None)
        return self._in_head(self.targets, partial(_tempered_cross_entropy, temperature))

    def token_losses(self, loss: TokenLoss, targets: Tensor) -> Tensor:
        """Any loss on the logits, computed in chunks. `targets` has whatever each row needs."""
        if self._head is not None:
            return self._in_head(targets, loss)
        logits = self._output
        with torch.no_grad():
            losses, gradient = loss(logits, targets)
        # The second term is 0, and gives autograd the gradient that `loss` has computed.
        return losses + ((logits - logits.detach()) * gradient).sum(-1)

    def _in_head(self, targets: Tensor, loss: TokenLoss | None) -> Tensor:
        assert self._head is not None
        if split := self._split:
            targets = targets.index_select(0, split.answers.items[split.rank])
        return self._of_all_ranks(self._head(self._output, targets, loss))

    def logits(self) -> Tensor:
        """[rows, vocabulary] in fp32. They take much more memory than `cross_entropy` does."""
        return self._of_all_ranks(self._logits_of(self._output))

    def in_chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits and the targets, a few rows at a time unless ranks split the pack."""
        if self._split:
            yield self.logits(), self.targets
            return
        rows = self._head.chunk_rows if self._head else max(1, CHUNK_LOGITS // self._output.size(1))
        for start in range(0, len(self.targets), rows):
            chunk = slice(start, start + rows)
            yield self._logits_of(self._output[chunk]), self.targets[chunk]

    def _of_all_ranks(self, own: Tensor) -> Tensor:
        if self._split is None:
            return own
        return self._all_gather(own).index_select(0, self._split.answers.places)

    def _logits_of(self, output: Tensor) -> Tensor:
        if self._head is None:
            return output.float()
        return self._head.transform(self._head(output)).float()


def _tempered_cross_entropy(
    temperature: float, logits: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    losses, gradient = fused.fast_cross_entropy(fused.eager, logits.float() / temperature, targets)
    return losses, gradient.div_(temperature).to(logits.dtype)
