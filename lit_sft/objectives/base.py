"""The interface between a training step and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Protocol

from torch import Tensor

from lit_sft.data.records.record import RecordKind
from lit_sft.data.sample import Example, Sample
from lit_sft.models.nn.head import Answers

# Values to log beside the losses, by name. Each is averaged over the step, without its NaNs.
ScoreTensors = dict[str, Tensor]


class Policy(Protocol):
    """The model that trains, as `Objective.prepare` sees it. No method computes gradients.

    Every process must make the same calls in the same order, even if it has no sequences.
    """

    def logprobs(self, sequences: Sequence[Sample]) -> Tensor:
        """The log-probability of each sequence's answer, under the present weights."""

    def reference_logprobs(self, sequences: Sequence[Sample]) -> Tensor:
        """The same under the weights that the run has started from."""

    def mean(self, values: Tensor) -> float:
        """The mean of the values that all processes pass for their shares of the step."""


class Objective(ABC):
    """A loss, and what a run needs to know of it.

    A run stores each argument of the constructor from the attribute of the same name, so a
    dataclass needs nothing more.
    """

    learns_from: ClassVar[RecordKind] = "answers"
    # Whether the loss compares the model with the one that the run has started from
    uses_reference: ClassVar[bool] = False
    uses_mismatched: ClassVar[bool] = False  # whether `prepare` reads `Example.mismatched`
    # The scores that `compute_loss` returns, and for each whether more is better, if either is
    scores: ClassVar[Mapping[str, bool | None]] = {}

    # What the settings that are `auto` come to
    monitor: ClassVar[str | None] = None  # chooses best.ckpt; None leaves that to the data
    learning_rate_factor: ClassVar[float] = 1.0  # on the rate that SFT would get
    epochs: ClassVar[tuple[int, int]] = (2, 4)  # the fewest and the most

    def prepare(self, examples: Sequence[Example], policy: Policy) -> dict[str, float]:
        """Compute what the loss needs to know of the entire step, before the step's first pack.

        `examples` are this process's. The result is logged, and given to each as `step_values`.
        """
        return {}

    def count(self, records: int, answer_tokens: int) -> int:
        """How many losses so much data gives. A step's loss is their mean over all devices."""
        return answer_tokens

    @abstractmethod
    def compute_loss(self, answers: Answers) -> tuple[Tensor, ScoreTensors]:
        """The losses of one pack, and not their mean, with the values of its `scores`.

        Let a loss depend on its own record only, since which records share a pack changes with the
        devices. A process that has run out of records gets a dummy pack, which has no answers.
        """
