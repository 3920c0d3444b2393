"""The parameters that a request may have, and errors in OpenAI's format."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from lit_sft.models.generation import GREEDY, UNCONSTRAINED, Generation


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


MAX_CALLS = 1000  # in all messages together
MAX_ANSWERS = 128  # `n` times the number of prompts
_MAX_MESSAGES = 1000
_MAX_PARTS = 4000  # content parts and tool calls, in all messages together
_MAX_TOP_LOGPROBS = 20
_MIN_TEMPERATURE = 1e-3  # below this, sampling takes the likeliest token anyway

# Parameters that cannot change an answer: they identify the caller, or tune OpenAI's own service.
_WITHOUT_EFFECT = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Unsupported parameters that clients often send by default, with the value that has no effect.
_NEUTRAL_VALUES: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "min_p": 0,
    "modalities": ["text"],
    "response_format": {"type": "text"},
    "suffix": "",
}

Json = dict[str, Any]
StopText = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]  # a key of a JSON object is text


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool | None = None  # has no effect


class TemplateOptions(_Strict):
    enable_thinking: bool | None = None


class SchemaFormat(_Strict):
    """The schema is enforced, whatever `strict` says."""

    name: str | None = None
    description: str | None = None
    definition: Json = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("give json_schema if, and only if, the type is json_schema")
        return self

    @property
    def definition(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Body(_Strict):
    """The parameters of both kinds of request. None stands for the run's setting."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)  # both -1 and 0 mean all tokens
    num_beams: Literal[1] | None = None  # switches a run's beams off
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = None
    stop: list[StopText] = Field([], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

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
        message = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
        raise ApiError(400, f"{'.'.join(location)[:200]}: {message}.", location[0])

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_parameters(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {k: v for k, v in values.items() if v is not None and k not in _WITHOUT_EFFECT}
        for name in sorted(given.keys() & _NEUTRAL_VALUES.keys() - cls.model_fields.keys()):
            if given.pop(name) != (neutral := _NEUTRAL_VALUES[name]):
                raise unsupported(name, f"Leave it out, or set it to {json.dumps(neutral)}")
        return given

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def top_count(self) -> int | None:
        """How many alternatives to give for each token, or None for no log-probabilities."""
        raise NotImplementedError

    @property
    def answer_count(self) -> int:
        return self.n

    def settings(self, defaults: Generation) -> Generation:
        """The run's settings, `defaults`, with the request's changes to how tokens are chosen."""
        changes: Json = {"repetition_penalty": self.repetition_penalty, "num_beams": self.num_beams}
        top_k = self.top_k and max(self.top_k, 0)
        if self.temperature is not None and self.temperature < _MIN_TEMPERATURE:
            changes |= GREEDY
        else:
            changes |= {"temperature": self.temperature, "top_k": top_k, "top_p": self.top_p}
            if self.temperature or top_k or self.top_p not in (None, 1):
                changes["do_sample"] = True
        given = {key: value for key, value in changes.items() if value is not None}
        return defaults.changed(**given, **UNCONSTRAINED)


class ChatBody(Body):
    messages: list[Json] = Field(min_length=1, max_length=_MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)  # the newer name of max_tokens
    logprobs: bool = False
    top_logprobs: TopCount = 0
    response_format: ResponseFormat | None = None
    tools: list[Json] = Field([], max_length=128)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @field_validator("messages")
    @classmethod
    def _check_size(cls, messages: list[Json]) -> list[Json]:
        lists = (value for each in messages for value in each.values() if isinstance(value, list))
        if (count := sum(map(len, lists))) > _MAX_PARTS:
            raise ValueError(
                f"they have {count:,} content parts and tool calls, and the limit is "
                f"{_MAX_PARTS:,}. Send fewer"
            )
        return messages

    @field_validator("tool_choice")
    @classmethod
    def _check_tool_choice(cls, choice: Any) -> Any:
        match choice:
            case "auto" | "none" | "required" | {"type": "function", "function": {"name": str()}}:
                return choice
        raise ValueError(
            'give auto, none, required, or {"type": "function", "function": {"name": ...}}'
        )

    @property
    def chosen_tool(self) -> str | None:
        return self.tool_choice["function"]["name"] if isinstance(self.tool_choice, dict) else None

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class CompletionBody(Body):
    prompt: list[Any] = Field(max_length=MAX_ANSWERS)  # each is a text, or a list of token ids
    max_tokens: int | None = Field(None, ge=0)  # with 0, `echo` scores the prompt alone
    logprobs: TopCount | None = None
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> list[Any]:
        def is_prompt(value: Any) -> bool:
            has_ids = isinstance(value, list) and all(type(each) is int for each in value)
            return isinstance(value, str) or (has_ids and bool(value))

        if is_prompt(prompt):
            return [prompt]
        if not (isinstance(prompt, list) and prompt and all(map(is_prompt, prompt))):
            raise ValueError("give a text, a list of token ids, or a list of those")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_as_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    @property
    def top_count(self) -> int | None:
        return self.logprobs

    @property
    def answer_count(self) -> int:
        return self.n * len(self.prompt)
