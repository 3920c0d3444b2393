"""One sequence of tokens, and which of them are learned."""

from dataclasses import dataclass

IGNORE = -100


@dataclass
class Sample:
    ids: list[int]
    labels: list[int]  # what to predict in place of ids[i], or IGNORE
    prompt_length: int  # of its last answer

    @classmethod
    def of_prompt(cls, ids: list[int]) -> "Sample":
        """One with no answer, so that nothing of it is learned."""
        return cls(ids, [IGNORE] * len(ids), len(ids))

    @property
    def inputs(self) -> list[int]:
        return self.ids[: input_length(len(self.ids), self.prompt_length)]


def input_length(length: int, prompt_length: int) -> int:
    """The end token predicts nothing, so it is only a target."""
    return max(length - 1, prompt_length)
