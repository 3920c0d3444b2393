"""One prompt on its way through an engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from lit_sft.data.sample import Sample
from lit_sft.errors import UserError
from lit_sft.models.generation import Generation

# "stop" is the model's own end, and "length" the end of its room.
FinishReason = Literal["stop", "length", "cancelled"]
_SEED_STRIDE = 2654435761  # far apart, so that seeds 1 and 2 share no record's draws


@dataclass(eq=False)
class Request:
    sample: Sample  # the prompt; any answers that it has only give `losses`
    settings: Generation
    seed: int = 0
    on_token: Callable[[], object] | None = None  # called after `tokens` has grown

    # What the engine fills in
    room: int = 0  # the most new tokens, given the model's context
    tokens: list[int] = field(default_factory=list)  # without the stop token
    losses: Tensor = field(default_factory=lambda: torch.zeros(0))
    finish_reason: FinishReason | None = None

    @property
    def prompt(self) -> list[int]:
        return self.sample.ids[: self.sample.prompt_length]

    @property
    def so_far(self) -> list[int]:
        """The prompt and the answer up to now, from which an engine can take the request up."""
        return self.prompt + self.tokens

    @property
    def most_length(self) -> int:
        return self.sample.prompt_length + self.room

    def cancel(self) -> None:
        """Any thread may call this. The engine lets go of the request at its next step."""
        self.finish_reason = self.finish_reason or "cancelled"

    def take(self, token: int, stop: list[int]) -> None:
        """The model's next token."""
        if self.finish_reason:
            return
        if token in stop:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        if len(self.tokens) >= self.room:
            self.finish_reason = "length"
        if self.on_token:
            self.on_token()


def record_seed(seed: int, index: int) -> int:
    """The seed of a job's record. That of the first is the job's own."""
    return (seed + index * _SEED_STRIDE) % 2**32


class RequestTooLarge(UserError):
    """Memory ran out for a request that was alone. The engine has dropped it, and can go on."""

    def __init__(self, request: Request) -> None:
        super().__init__(
            f"Memory ran out for one prompt of {request.sample.prompt_length:,} tokens with up to "
            f"{request.room:,} new ones. Shorten it, or lower max_new_tokens. In a job, "
            "--data.max_length cuts prompts, and --config tp splits their memory over devices."
        )
        self.request = request
