"""The settings for generating text."""

from dataclasses import dataclass
from typing import Literal

from lit_sft.errors import at_least, require

# Switches sampling off. `Generation` then refuses any sampling setting that is not neutral.
GREEDY = {"do_sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
TOKENS_WITHOUT_DATA = 512  # the value of `max_new_tokens: auto` when there are no reference answers


@dataclass
class Generation:
    """How to decode. The model's own generation_config.json gives only its stop tokens.

    Args:
        max_new_tokens: The longest answer. auto leaves room for twice the longest in the data.
        do_sample: Sample, in place of taking the likeliest token.
        temperature: For sampling.
        top_k: Sample from this many tokens; 0 is all.
        top_p: Sample from the tokens that hold this much probability.
        num_beams: More than 1 is beam search.
        length_penalty: For beam search.
        repetition_penalty: 1 is none.
        no_repeat_ngram_size: 0 is none.
    """

    max_new_tokens: int | Literal["auto"] = "auto"
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    def __post_init__(self) -> None:
        key = "model.generation"
        at_least(1, key, max_new_tokens=self.token_limit, num_beams=self.num_beams)
        at_least(0, key, top_k=self.top_k, no_repeat_ngram_size=self.no_repeat_ngram_size)
        at_least(
            1e-3, key, temperature=self.temperature, repetition_penalty=self.repetition_penalty
        )
        require(0 < self.top_p <= 1, f"{key}.top_p is {self.top_p}. Set it in (0, 1].")
        require(
            self.do_sample or (self.temperature, self.top_k, self.top_p) == (1, 0, 1),
            f"temperature, top_k and top_p need sampling. Add --{key}.do_sample true.",
        )

    @property
    def token_limit(self) -> int:
        """`max_new_tokens` as a number. A job with data resolves auto before reading this."""
        return TOKENS_WITHOUT_DATA if self.max_new_tokens == "auto" else self.max_new_tokens
