"""`Sample`, a sequence of tokens with its labels, and `Example`, all that a loss is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # the processes that tokenise import this file, and have no need of torch
    from torch import Tensor

IGNORE = -100


@dataclass
class Sample:
    ids: list[int]
    labels: list[int]  # labels[i] is ids[i] if that token is learned, and otherwise IGNORE
    prompt_length: int  # the number of tokens before the last answer

    @classmethod
    def of_prompt(cls, ids: list[int]) -> "Sample":
        """A sample with no answer, of which nothing is learned."""
        return cls(ids, [IGNORE] * len(ids), len(ids))

    @classmethod
    def of_answer(cls, prompt: list[int], answer: list[int]) -> "Sample":
        return cls(prompt + answer, [IGNORE] * len(prompt) + answer, len(prompt))

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.prompt_length]

    @property
    def answer_tokens(self) -> int:
        return len(self.labels) - self.labels.count(IGNORE)

    @property
    def inputs(self) -> list[int]:
        return self.ids[: input_length(len(self.ids), self.prompt_length)]


class TeacherOutput(NamedTuple):
    """A teacher's logits in a form that takes little memory: its head's input, and that head."""

    hidden: "Tensor"  # [answer tokens, the teacher's width]
    head: "Callable[[Tensor], Tensor]"


@dataclass
class Example:
    """Sequences that always share a pack, with all else that their loss needs.

    An example is a record of preference data, or one sequence for an objective that samples or has
    a teacher.

    Attributes:
        sequences: The prompt with each answer, from the best answer to the worst.
        has_chosen: False if the record's only answer is rated as bad.
        mismatched: The prompt with another record's answer, if the objective asks for that.
        reference_logprobs: The reference model's log-probability of each sequence's answer, if the
            objective has a reference model.
        weight: The weight that the objective's `judge` has given a sampled answer.
        teacher: The teacher's output for each answer token, if the objective has a teacher.
        step_values: What the objective's `prepare` has returned for this step.
    """

    sequences: list[Sample]
    has_chosen: bool = True
    mismatched: Sample | None = None
    reference_logprobs: list[float] | None = None
    weight: float = 1.0
    teacher: TeacherOutput | None = None
    step_values: dict[str, float] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The total length of the sequences, with their prompt counted once."""
        answers = sum(len(sequence.ids) - sequence.prompt_length for sequence in self.sequences)
        return self.sequences[0].prompt_length + answers


def input_length(length: int, prompt_length: int) -> int:
    """How many tokens the model reads. An answer's end token is only a target, never an input."""
    return max(length - 1, prompt_length)
