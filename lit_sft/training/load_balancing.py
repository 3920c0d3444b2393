"""The loss that keeps an MoE's routers from favouring some experts, and how evenly they route.

The usual loss is taken over all tokens of a micro-batch, and so changes with the devices. Here each
sequence has a loss of its own, as in DeepSeek-V3. For one layer, it is

    experts * sum over the experts of (choices per token) * (mean probability)

which is the number of experts per token if the router is even. transformers has the same scale, so
a config's coefficient keeps its meaning. The layers' losses are averaged. A sequence then counts as
much as it does in the objective: under SFT, by its answer tokens.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_sft.data.batches.packing import Pack
from lit_sft.metrics.scoring import Scores
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.families import family_of
from lit_sft.objectives import Objective


class LoadBalancing:
    """Watches the routers of a model with `moe_blocks` during a step's forward passes.

    Args:
        lm: The model. A pipeline's stage runs only some of its blocks.
        objective: Tells how much each sequence counts.
        coefficient: The factor on the loss. It has no effect unless the routers train.
        device: The model's.
    """

    def __init__(
        self, lm: CausalLM, objective: Objective, coefficient: float, device: torch.device
    ) -> None:
        family = family_of(lm.config)
        assert family is not None
        self._blocks, self._router_output = lm.moe_blocks, family.router_output
        self._context_group = lm.context_group
        self._objective, self._coefficient = objective, coefficient if lm.trains_routers else 0
        experts = self._blocks[0].experts
        # For each block, how often each expert was chosen in this step
        self._choices = torch.zeros(len(self._blocks), experts, dtype=torch.float64, device=device)
        self._loss = torch.zeros((), dtype=torch.float64, device=device)

    def begin_passes(self) -> None:
        self._choices.zero_()
        self._loss.zero_()

    def run(self, pack: Pack, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The result of the pack's `forward` pass, and the term to add to the sum of its losses."""
        with self._watching() as routed:
            result = forward()
        total = torch.zeros((), device=pack.ids.device)
        members, lengths, weights = self._sequences(pack)
        for block, tiles in routed.items():
            # An empty tile runs a token that it then drops, and such tiles come first.
            output, chosen = (torch.cat(x)[-len(pack.ids) :] for x in zip(*tiles, strict=True))
            is_chosen = torch.zeros_like(output, dtype=torch.float32).scatter_(1, chosen, 1)
            counts = members @ is_chosen
            self._choices[block] += counts.sum(0)
            if self._coefficient:
                # Each rank adds its own tokens' term to the loss of the entire sequence.
                if self._context_group:
                    counts = self._context_group.all_gather(counts[None]).sum(0)
                products = counts * (members @ self._probabilities(output)) / lengths.square()
                total = total + (weights * products).sum() * output.size(1) / len(self._blocks)
        self._loss += total.detach()
        return result, self._coefficient * total

    def step_scores(self, count: int, summed: Callable[[Tensor], Tensor]) -> Scores:
        """`summed` adds a tensor up over all processes, and `count` is the step's divisor."""
        totals = summed(torch.cat([self._choices.flatten(), self._loss[None]]))
        choices = totals[:-1].view_as(self._choices)
        shares = choices / choices.sum(1, keepdim=True)
        # The number of equally used experts that would have the same entropy, as a share of all
        evenness = torch.special.entr(shares).sum(1).exp().mean() / shares.size(1)
        scores = {"expert_evenness": float(evenness)}
        if self._coefficient:
            scores["balancing_loss"] = float(totals[-1]) / count
        return scores

    @contextmanager
    def _watching(self) -> Iterator[dict[int, list[tuple[Tensor, Tensor]]]]:
        """Yields, by block, what its router returns. Each tile of an MLP adds an entry.

        Only the forward pass is watched, and not its recomputation in the backward pass.
        """
        routed: dict[int, list[tuple[Tensor, Tensor]]] = {}

        def note(block: int, _router: nn.Module, _inputs: Any, returned: Any) -> None:
            output, _weights, chosen = returned
            routed.setdefault(block, []).append((output, chosen))

        with ExitStack() as hooks:
            for index, block in enumerate(self._blocks):
                hooks.enter_context(block.router.register_forward_hook(partial(note, index)))
            yield routed

    def _sequences(self, pack: Pack) -> tuple[Tensor, Tensor, Tensor]:
        """A [sequences, tokens] matrix that is 1 at each sequence's tokens, and each sequence's
        length and weight, as columns."""
        count = self._objective.count
        weights: list[float] = [count(0, answer) for answer in pack.answer_lengths]
        if pack.examples:  # a record's sequences share its weight
            answers = iter(pack.answer_lengths)
            sizes = [len(example.sequences) for example in pack.examples]
            by_record = [count(1, sum(next(answers) for _ in range(size))) for size in sizes]
            weights = [
                w / size for w, size in zip(by_record, sizes, strict=True) for _ in range(size)
            ]
        # The paths are padded with -1, which lands in an extra first column.
        members = pack.ids.new_zeros(len(pack.paths), pack.tokens + 1, dtype=torch.float32)
        members = members.scatter_(1, pack.paths + 1, 1)[:, 1:]
        column = torch.tensor(weights, dtype=torch.float32)[:, None]
        column = column.to(members.device, non_blocking=True)
        lengths = members.sum(1, keepdim=True)
        if split := pack.split:
            members = members[:, split.rank :: split.ranks]
        # A filler has no weight, and must not count as a use of the experts either.
        return members * (column > 0), lengths, column

    def _probabilities(self, output: Tensor) -> Tensor:
        if self._router_output == "softmax":
            return output.softmax(1, dtype=torch.float32)
        scores = output.float().sigmoid() if self._router_output == "sigmoid" else output.float()
        return scores / scores.sum(1, keepdim=True)
