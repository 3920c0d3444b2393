"""A request: one prompt, its settings, and the answer that an engine generates for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from lit_sft.data.sample import Sample
from lit_sft.errors import UserError
from lit_sft.models.generation import Generation

# "stop" means that the model produced a stop token, and "length" that it reached `max_tokens`.
FinishReason = Literal["stop", "length", "cancelled"]
_SEED_STRIDE = 2654435761  # large, so that nearby job seeds give their records different seeds


@dataclass(eq=False)
class Request:
    sample: Sample  # the prompt; reference answers in it are used only to compute `losses`
    settings: Generation
    seed: int = 0
    on_token: Callable[[], object] | None = None  # called after `tokens` has grown

    # The engine sets these fields.
    max_tokens: int = 0  # the limit on new tokens, given the settings and the model's context
    tokens: list[int] = field(default_factory=list)  # without the stop token
    losses: Tensor = field(default_factory=lambda: torch.zeros(0))
    finish_reason: FinishReason | None = None

    @property
    def prompt(self) -> list[int]:
        return self.sample.ids[: self.sample.prompt_length]

    @property
    def all_tokens(self) -> list[int]:
        """The prompt and the answer so far, from which an engine can resume the request."""
        return self.prompt + self.tokens

    @property
    def max_length(self) -> int:
        return self.sample.prompt_length + self.max_tokens

    def cancel(self) -> None:
        """Any thread may call this. The engine drops the request at its next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def add_token(self, token: int, stop: list[int]) -> None:
        """Record the model's next token, and finish the request at a stop token or the limit."""
        if self.finish_reason:
            return
        if token in stop:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        if len(self.tokens) >= self.max_tokens:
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
