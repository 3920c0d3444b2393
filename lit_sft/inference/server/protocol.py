"""The parameters that a request may have, and errors in OpenAI's format."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lit_sft.models.generation import GREEDY, Generation


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


def unsupported(name: str, fix: str = "Leave it out") -> ApiError:
    return ApiError(400, f"This server cannot honour {name}. {fix}.", name, "unsupported_parameter")


MAX_MESSAGES = 1000
_MIN_TEMPERATURE = 1e-3  # below this, sampling takes the likeliest token anyway

# Unsupported parameters that clients often send by default, with the value that has no effect.
_NEUTRAL_VALUES: dict[str, Any] = {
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
    """The parameters of both kinds of request. None stands for the run's setting."""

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
    user: str | None = None  # identifies the caller, and has no effect

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors()[0]
        location = list(map(str, problem["loc"]))
        if not location:
            raise ApiError(400, f"The body must be a JSON object. {problem['msg']}.")
        if problem["type"] == "extra_forbidden":
            raise unsupported(".".join(location))
        raise ApiError(400, f"{location[0]}: {problem['msg']}.", location[0])

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_parameters(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
        for name in sorted(given.keys() & _NEUTRAL_VALUES.keys()):
            value, neutral = given.pop(name), _NEUTRAL_VALUES[name]
            # `logprobs: 0` does ask for log-probabilities, although 0 == False in Python.
            if value != neutral or isinstance(value, bool) != isinstance(neutral, bool):
                raise unsupported(name, f"Leave it out, or set it to {json.dumps(neutral)}")
        return given

    @property
    def stop_texts(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    def settings(self, defaults: Generation) -> Generation:
        """The run's settings, `defaults`, with the request's changes."""
        changes: dict[str, Any] = {
            "max_new_tokens": self.token_limit,
            "repetition_penalty": self.repetition_penalty,
        }
        if self.temperature is not None and self.temperature < _MIN_TEMPERATURE:
            changes |= GREEDY
        else:
            changes |= {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
            if self.temperature or self.top_k or self.top_p not in (None, 1):
                changes["do_sample"] = True
        given = {key: value for key, value in changes.items() if value is not None}
        return replace(defaults, **given)


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)  # the newer name of max_tokens
    tools: list[dict[str, Any]] = Field([], max_length=128)
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


class CompletionBody(Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=1)]

    @property
    def text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[0]
