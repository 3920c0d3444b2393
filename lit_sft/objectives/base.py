"""The interface between a training step and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

from torch import Tensor

from lit_sft.data.records.record import RecordKind
from lit_sft.data.sample import Example, Sample
from lit_sft.errors import UserError
from lit_sft.metrics.names import DIVERGENCE
from lit_sft.metrics.rewards import Reward
from lit_sft.models.nn.answers import Answers
from lit_sft.models.quantization import Quantization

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


@dataclass(frozen=True)
class Rollout:
    """An answer that the model has written for a training step.

    Attributes:
        sequence: The prompt and the answer, with the token that has ended it.
        text: The answer, without its reasoning.
        is_cut_off: Whether max_new_tokens or the model's context has ended it.
        scores: Its reward and that reward's parts, if the objective has `rewards`.
        weight: The factor on its loss. With 0, it counts in the step's mean, but is not computed.
    """

    sequence: Sample
    text: str
    is_cut_off: bool
    scores: Mapping[str, float] = field(default_factory=dict)
    weight: float = 1.0


class Objective(ABC):
    """A loss, and what a run needs to know of it.

    A run stores each argument of the constructor from the attribute of the same name, so a
    dataclass needs nothing more.
    """

    # Whether the loss compares the model with the one that the run has started from
    uses_reference: ClassVar[bool] = False
    uses_mismatched: ClassVar[bool] = False  # whether `prepare` reads `Example.mismatched`
    # The scores that `compute_loss` returns, and for each whether more is better, if either is
    scores: ClassVar[Mapping[str, bool | None]] = {}
    # The validation score by which a run and `tune`'s trials are judged: the loss, the
    # divergence or the reward
    goal: ClassVar[str] = "loss"

    # A step first has the model write `samples` answers, for this share of its records.
    on_policy: float = 0.0
    samples: int = 1
    temperature: float = 1.0
    # A model or a run, whose output a step then leaves in each `Example.teacher`
    teacher: str | None = None
    teacher_quantization: Quantization | None = None

    # These decide the settings that are `auto`.
    monitor: ClassVar[str | None] = None  # chooses best.ckpt; None leaves that to the data
    learning_rate_factor: ClassVar[float] = 1.0  # on the rate that SFT would get
    epochs: ClassVar[tuple[int, int]] = (2, 4)  # the fewest and the most

    @property
    def learns_from(self) -> RecordKind:
        return "answers"

    @property
    def rewards(self) -> Reward | None:
        """What scores each answer that the model writes, in training and in evaluations."""
        return None

    @property
    def evaluation_scores(self) -> list[str]:
        """The names of the scores that an evaluation has because of this objective."""
        rewards = self.rewards.names if self.rewards else []
        return [*rewards, DIVERGENCE] if self.teacher else rewards

    @property
    def higher_is_better(self) -> dict[str, bool]:
        """Those of `scores` that state a direction."""
        return {name: value for name, value in self.scores.items() if value is not None}

    def judge(self, group: Sequence[Rollout]) -> list[Rollout]:
        """Give weights to the answers that the model has written to one prompt."""
        return list(group)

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


def check_one_loss_each(losses: Tensor, count: int, method: str, item: str) -> None:
    """Refuse a user's `method` that has returned a mean, which would scale the gradient wrongly."""
    if losses.shape != (count,):
        raise UserError(
            f"{method} returned the shape {list(losses.shape)} for {count} {item}(s). Return one "
            "loss for each; the step takes their mean."
        )
