"""A request: one prompt, its settings, and the answer that an engine generates for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from lit_sft.data.sample import Sample
from lit_sft.errors import UserError
from lit_sft.models.generation import Generation

# "stop" means that the answer is complete, and "length" that it has reached `max_tokens`.
FinishReason = Literal["stop", "length", "cancelled"]
_SEED_STRIDE = 2654435761  # large, so that nearby job seeds give their records different seeds


class ScoredToken(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at its position, with their logprobs

    def with_top(self, count: int) -> "ScoredToken":
        return self._replace(top=self.top[:count])


class Constraint(Protocol):
    """Limits one answer to the tokens that keep it in a required form."""

    def forbidden(self) -> Tensor:
        """A boolean for each token of the vocabulary, on the host."""

    def advance(self, token: int) -> bool:
        """Take the answer's next token, and return whether the answer can grow no further."""

    def check_complete(self) -> None:
        """Raise if an answer has stopped without completing the required form."""


@dataclass(eq=False)
class Request:
    sample: Sample  # the prompt; its labelled tokens, such as a reference answer, are scored
    settings: Generation
    seed: int = 0
    stop: Sequence[int] = ()  # the tokens that end the answer
    adapter: int = 0  # for a model with several adapters, where 0 is the base
    constraint: Constraint | None = None
    # OpenAI's changes to the logits. Its penalties count only the answer's tokens.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0
    presence_penalty: float = 0
    top_logprobs: int | None = None  # a number asks for scores, with that many alternatives each
    only_scores: bool = False  # whether to score the labelled tokens, and generate nothing
    on_token: Callable[[], object] | None = None  # called after `tokens` has grown

    # The engine sets these fields.
    max_tokens: int = 0  # the limit on new tokens, given the settings and the model's context
    tokens: list[int] = field(default_factory=list)  # without the stop token
    scores: list[ScoredToken] = field(default_factory=list)  # of `tokens`, and of the stop token
    losses: Tensor = field(default_factory=lambda: torch.zeros(0))  # of the labelled tokens
    prompt_scores: list[ScoredToken] = field(default_factory=list)  # of the labelled tokens
    finish_reason: FinishReason | None = None
    stop_token: int | None = None  # the token that ended the answer, if one did
    was_scored_apart: bool = False  # whether its labelled tokens have had a pass of their own

    @property
    def prompt(self) -> list[int]:
        return self.sample.prompt

    @property
    def all_tokens(self) -> list[int]:
        """The prompt and the answer so far, from which an engine can resume the request."""
        return self.prompt + self.tokens

    @property
    def written(self) -> list[int]:
        """The answer's tokens, including the stop token."""
        return self.tokens if self.stop_token is None else [*self.tokens, self.stop_token]

    @property
    def max_length(self) -> int:
        return self.sample.prompt_length + self.max_tokens

    @property
    def is_scored(self) -> bool:
        """Whether a further prefill of this request needs no scores of its labelled tokens."""
        return bool(self.tokens) or self.was_scored_apart

    def cancel(self) -> None:
        """Any thread may call this. The engine drops the request at its next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def forget_unfinished_scores(self) -> None:
        """Call this before each attempt to prefill the prompt."""
        if not self.is_scored:
            self.losses, self.prompt_scores = torch.zeros(0), []

    def add_token(self, token: int, score: ScoredToken | None = None) -> None:
        """Record the model's next token, and finish the request at a stop token or the limit."""
        if self.finish_reason:
            return
        if self.only_scores:
            self.finish_reason = "length"
            return
        if score and self.top_logprobs is not None:
            self.scores.append(score.with_top(self.top_logprobs))
        if token in self.stop:
            self.finish_reason, self.stop_token = "stop", token
            return
        self.tokens.append(token)
        if self.constraint and self.constraint.advance(token):
            self.finish_reason = "stop"  # this saves the pass that would give the stop token
        elif len(self.tokens) >= self.max_tokens:
            self.finish_reason = "length"
        if self.on_token:
            self.on_token()


def record_seed(seed: int, index: int) -> int:
    """The sampling seed for a job's record. The first record uses the job's seed."""
    return (seed + index * _SEED_STRIDE) % 2**32


class RequestTooLarge(UserError):
    """Memory ran out for a single request. The engine has dropped it, and can continue."""

    def __init__(self, request: Request) -> None:
        super().__init__(
            f"Memory ran out for one prompt of {request.sample.prompt_length:,} tokens with up to "
            f"{request.max_tokens:,} new ones. Shorten it, or lower max_new_tokens. In a job, "
            "--data.max_length cuts prompts, and --config tp splits their memory over devices."
        )
        self.request = request
