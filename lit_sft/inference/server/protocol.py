"""The parameters that a request may have. Any other is refused."""

import json
import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lit_sft.models.generation import GREEDY, Generation


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}

    @classmethod
    def of(cls, error: ValidationError) -> "ApiError":
        """For the first fault in a request's body."""
        fault = error.errors()[0]
        if not fault["loc"]:
            return cls(400, f"The body must be a JSON object. {fault['msg']}.")
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            return unsupported(".".join(map(str, fault["loc"])))
        return cls(400, f"{name}: {fault['msg']}.", name)


def unsupported(name: str, fix: str = "Leave it out") -> ApiError:
    return ApiError(400, f"This server cannot honour {name}. {fix}.", name, "unsupported_parameter")


MOST_MESSAGES = 1000
_LEAST_TEMPERATURE = 1e-3  # below this, sampling takes the likeliest token anyway

# Clients often send these unasked, with the one value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "echo": False,
    "suffix": "",
    "store": False,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "service_tier": "auto",
}

StopText = Annotated[str, Field(min_length=1, max_length=256)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False


class TemplateOptions(_Strict):
    enable_thinking: bool | None = None


class Body(_Strict):
    """What both kinds of request have. None is the run's own setting."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # it names the caller, and asks for nothing

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise ApiError.of(error) from error

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
        for name in sorted(given.keys() & _NEUTRAL.keys()):
            value, neutral = given.pop(name), _NEUTRAL[name]
            # `logprobs: 0` asks for those of the chosen tokens, though in Python 0 == False.
            if value != neutral or isinstance(value, bool) != isinstance(neutral, bool):
                raise unsupported(name, f"Leave it out, or set it to {json.dumps(neutral)}")
        return given

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def most_tokens(self) -> int | None:
        return self.max_tokens

    def seed_or_random(self) -> int:
        return secrets.randbits(32) if self.seed is None else self.seed % 2**32

    def settings(self, own: Generation) -> Generation:
        """The run's `own`, with what the request changes."""
        changes: dict[str, Any] = {
            "max_new_tokens": self.most_tokens,
            "repetition_penalty": self.repetition_penalty,
        }
        if self.temperature is not None and self.temperature < _LEAST_TEMPERATURE:
            changes |= GREEDY
        else:
            changes |= {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
            if self.temperature or self.top_k or self.top_p not in (None, 1):
                changes["do_sample"] = True
        return replace(own, **{key: value for key, value in changes.items() if value is not None})


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)  # the newer name of max_tokens
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @property
    def most_tokens(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


class CompletionBody(Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]

    @property
    def text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[0]
