"""A replica of what one device runs: the model's real code and shapes, without its weights.

A replica communicates with no other process, and shares nothing with the model that trains.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Shard

from lit_sft.data.batches.packing import Pack, pack
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.models import build, quantization
from lit_sft.models.causal_lm import CausalLM
from lit_sft.models.nn.answers import Answers
from lit_sft.models.pretrained.loader import materialize
from lit_sft.parallel.dims import ParallelDims
from lit_sft.parallel.mesh import tensor
from lit_sft.parallel.mesh.groups import Group

Loss = Callable[[Answers], Tensor]
Convert = Callable[[Tensor], Tensor]
# Builds the user's loss for a replica, from the replica, its device, and a function that copies a
# tensor there. The loss gets its own copy of any state.
MakeLoss = Callable[[CausalLM, torch.device, Convert], Loss]


@dataclass(frozen=True)
class PackShape:
    """The properties of a pack that decide its memory use."""

    tokens: int
    keys: int  # keys that attention gathers; more than `tokens` if sequences share a prefix
    length: int  # the length of its longest sequence
    answer_share: float = 1.0  # the share of answer tokens among a sequence's unshared tokens

    def example(self, dims: ParallelDims = ParallelDims()) -> Pack:  # noqa: B008
        """A pack of this shape, padded and split as the first device would get it."""
        length = min(self.length, self.tokens)
        others = math.ceil(max(self.keys, self.tokens) / length) - 1
        prefix = min(length - 1, max(0, self.keys - self.tokens) // others) if others else 0
        samples = []
        for number, start in enumerate(range(prefix, self.tokens, length - prefix)):
            own = min(length - prefix, self.tokens - start)
            answers = math.ceil(self.answer_share * own)
            ids = [0] * (prefix + own + 1)  # the last token is only a target
            labels = [IGNORE] * (len(ids) - answers) + [0] * answers
            # Distinct dropout keys keep the sequences from merging.
            keys = torch.tensor([0] * prefix + [number + 1] * own, dtype=torch.int32).numpy()
            samples.append((Sample(ids, labels, len(ids) - answers), keys))
        sequences, dropout_keys = zip(*samples, strict=True)
        # A rotation takes the same memory whether it is the long or the short one.
        result = pack(sequences, dropout_keys, is_long=[False] * len(samples))
        return dims.train_shard().pad_and_split([result])[0]


def as_on_one_device(lm: CausalLM, dims: ParallelDims) -> CausalLM:
    """Give an empty model the shapes, dtypes and optimisations that it has under a strategy."""
    # An adapter's matrices are cast once per step, so they are already cast when a pack runs.
    already_cast = lm.trainable.values() if dims.casts_weights else lm.lora_matrices
    for parameter in already_cast:
        if parameter.dtype != lm.dtype:
            materialize(parameter, torch.empty(parameter.shape, dtype=lm.dtype, device="meta"))
    if dims.tensor > 1:
        tensor.split(lm, _SimulatedGroup(dims.tensor), dims.sequence)
    if dims.context > 1:
        lm.context_group = _SimulatedGroup(dims.context)
    quantization.install(lm)
    build.skip_unread_tokens(lm)
    return lm


def fill(parameters: Iterable[nn.Parameter], weight_like: Convert, gradient_like: Convert) -> None:
    """Give the parameters values, and trainable ones a gradient, as after a step's first pack."""
    for parameter in parameters:
        materialize(parameter, weight_like(parameter))
        if parameter.requires_grad:
            parameter.grad = gradient_like(parameter)


class _SimulatedGroup(Group):
    """Acts as a group's first rank, and makes up the data that the others would send."""

    def __init__(self, size: int) -> None:
        self.size, self.rank = size, 0

    def move(
        self, x: Tensor, source: Placement, target: Placement, gradient: Placement | None = None
    ) -> Tensor:
        if isinstance(source, Shard):
            return torch.cat([x] * self.size, source.dim)
        if isinstance(target, Shard):
            return x.chunk(self.size, target.dim)[0].clone()
        return x if source == target else x.clone()

    def all_to_all(self, x: Tensor) -> Tensor:
        return x.contiguous().clone()
