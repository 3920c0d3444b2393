"""A split of preference data as `Example`s, which is how an objective sees its records."""

import numpy as np

from lit_sft.data.sample import Example, Sample
from lit_sft.data.tokenize.cache import Samples


class Examples:
    """With a `seed`, each example also has a *mismatched* sequence of at most `max_length` tokens:
    its prompt with the answer of a partner record. The seed alone decides the partners, so the
    reference model has to score each such sequence only once."""

    def __init__(self, samples: Samples, max_length: int, seed: int | None = None) -> None:
        self._samples, self._max_length = samples, max_length
        self._is_rejected = samples.column("is_rejected")
        self._partners = None
        if seed is not None:
            cycle = np.random.RandomState([seed, 0, 2]).permutation(len(samples))
            self._partners = np.roll(cycle, 1)[cycle.argsort()]

    def __getitem__(self, index: int) -> Example:
        example = Example(self._answered(index), not self._is_rejected[index])
        if self._partners is not None:
            others = self._answered(self._partners[index])
            example.mismatched = self._joined(example.sequences[0], others[index % len(others)])
        return example

    def _answered(self, index: int) -> list[Sample]:
        """A split that is evaluated also has each prompt alone, to generate from."""
        return [s for s in self._samples.sequences(index) if len(s.ids) > s.prompt_length]

    def _joined(self, with_prompt: Sample, with_answer: Sample) -> Sample:
        prompt = with_prompt.prompt
        answer = with_answer.ids[with_answer.prompt_length :][: self._max_length - len(prompt)]
        return Sample.of_answer(prompt, answer)
