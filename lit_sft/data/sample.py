"""A sequence of tokens with labels for those that are learned, and the sequences of one record."""

from dataclasses import dataclass, field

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

    @property
    def inputs(self) -> list[int]:
        return self.ids[: input_length(len(self.ids), self.prompt_length)]


@dataclass
class Example:
    """A record of preference data. Its sequences always share a pack.

    Attributes:
        sequences: The prompt with each answer, from the best answer to the worst.
        has_chosen: False if its only answer is rated as bad.
        mismatched: The prompt with another record's answer, if the objective asks for that.
        reference_logprobs: Of each sequence's answer, if the objective has a reference model.
        step_values: What the objective's `prepare` has returned for this step.
    """

    sequences: list[Sample]
    has_chosen: bool = True
    mismatched: Sample | None = None
    reference_logprobs: list[float] | None = None
    step_values: dict[str, float] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        """The length of its sequences, with their prompt counted once."""
        answers = sum(len(sequence.ids) - sequence.prompt_length for sequence in self.sequences)
        return self.sequences[0].prompt_length + answers


def input_length(length: int, prompt_length: int) -> int:
    """How many tokens the model reads. An answer's end token is only a target, never an input."""
    return max(length - 1, prompt_length)
