"""One sequence of tokens, with labels for the tokens that are learned."""

from dataclasses import dataclass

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


def input_length(length: int, prompt_length: int) -> int:
    """How many tokens the model reads. An answer's end token is only a target, never an input."""
    return max(length - 1, prompt_length)
