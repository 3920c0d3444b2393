"""Turning an HTTP request's body into requests for the engine. A prompt is never truncated."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lit_sft.data.chat.replies import Reply
from lit_sft.data.records.record import BadRecord, Message, Tools
from lit_sft.data.sample import IGNORE, Sample
from lit_sft.data.tokenize.documents import first_token
from lit_sft.data.tokenize.truncation import clip
from lit_sft.errors import UserError
from lit_sft.inference.constraints.grammar import AnswerForm
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.request import Request, record_seed
from lit_sft.inference.server.protocol import (
    MAX_ANSWERS,
    MAX_CALLS,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    unsupported,
)
from lit_sft.inference.transcript import RawTranscript, Transcript
from lit_sft.inference.variant import Variant, read_messages
from lit_sft.models.generation import Generation
from lit_sft.models.json_schema import check_schema

OnPiece = Callable[[int, Reply], object]  # takes an answer's index, and a new piece of the answer


@dataclass
class Prompter:
    """Makes the engine's requests for one of the served models."""

    model: LoadedModel
    variant: Variant

    @property
    def context(self) -> int:
        """The limit on a prompt plus its answer, set by the model's context or by the memory."""
        beams = self.variant.settings.generation.num_beams
        return min(self.model.context, self.model.capacity.cache_tokens // beams)

    def transcripts(self, body: Body, on_piece: OnPiece | None) -> list[Transcript]:
        """One for each answer: `n` for the first prompt, then `n` for the next."""
        if body.answer_count > MAX_ANSWERS:
            message = f"That is {body.answer_count:,} answers, and the limit is {MAX_ANSWERS}."
            raise ApiError(400, f"{message} Send fewer prompts, or lower n.", "n")
        callbacks = [on_piece and partial(on_piece, index) for index in range(body.answer_count)]
        field = "messages" if isinstance(body, ChatBody) else "prompt"
        try:
            if isinstance(body, ChatBody):
                return self._chat(body, callbacks)
            assert isinstance(body, CompletionBody)
            prompts = [ids for ids in map(self._raw_prompt, body.prompt) for _ in range(body.n)]
            return [
                RawTranscript(self.variant.format, request, callback, body.stop)
                for request, callback in zip(self._requests(body, prompts), callbacks, strict=True)
            ]
        except BadRecord as error:  # without its `option_advice`, which a client cannot follow
            raise ApiError(400, f"The prompt cannot be made: {error.message}.", field) from error
        except UserError as error:
            raise ApiError(400, f"The prompt cannot be made: {error}", field) from error

    # Dialogues

    def _chat(
        self, body: ChatBody, callbacks: Sequence[Callable[[Reply], object] | None]
    ) -> list[Transcript]:
        thinks = self._thinks(body)
        ids, tools = self._dialogue(body, thinks)
        requests = self._requests(body, [ids] * body.n)
        field = "response_format" if body.response_format else "tools"
        try:
            form = self._form(body, tools)
            matcher = self.variant.constrainer.constraint(form, ids, thinks)
        except UserError as error:
            raise ApiError(400, str(error), field) from error
        if matcher:
            _refuse_beams(requests[0].settings, field)
            for request in requests:
                request.constraint = matcher.copy()
        return [
            Transcript(self.variant.format, request, callback, body.stop, tools)
            for request, callback in zip(requests, callbacks, strict=True)
        ]

    def _thinks(self, body: ChatBody) -> bool:
        thinks = body.chat_template_kwargs.enable_thinking
        if thinks and not self.variant.format.template.has_switch:
            raise unsupported("enable_thinking", "The model's chat template has no such switch")
        return self.variant.settings.thinks if thinks is None else thinks

    def _dialogue(self, body: ChatBody, thinks: bool) -> tuple[list[int], Tools]:
        chat_format = self.variant.format
        tools = [] if body.tool_choice == "none" else body.tools
        if tools and not chat_format.replies.call_syntax:
            raise unsupported("tools", "It cannot read the calls of this model's chat template")
        if any(tool.get("type", "function") != "function" for tool in tools):
            raise unsupported("tools.type", "Give only functions")
        messages = read_messages(body.messages)
        if (calls := sum(len(message.calls) for message in messages)) > MAX_CALLS:
            raise BadRecord(
                f"it has {calls:,} tool calls, and the limit is {MAX_CALLS:,}. Send fewer"
            )
        record = self.variant.record(messages, tools)
        self._refuse_far_too_long(record.messages, "messages")
        ids = chat_format.prompt(record, thinks).ids
        if len(ids) < self.context:  # the check is slow, and a longer prompt is refused anyway
            chat_format.template.check(record)
        return ids, record.tools

    def _form(self, body: ChatBody, tools: Tools) -> AnswerForm:
        """`response_format` takes the place of the run's own schema or choices."""
        form = AnswerForm.of(self.variant.settings.generation)
        if body.response_format:
            if (schema := body.response_format.definition) is not None:
                check_schema(schema, "The schema of response_format")
            form = AnswerForm(schema)
        must_call = body.tool_choice not in ("auto", "none")
        if (chosen := body.chosen_tool) is not None:
            tools = tuple(tool for tool in tools if tool["function"]["name"] == chosen)
        if must_call and not tools:
            message = "tool_choice asks for a tool that is not among the tools. Add it to them."
            raise ApiError(400, message, "tool_choice")
        is_parallel = body.parallel_tool_calls and chosen is None
        return replace(form, tools=tools, must_call=must_call, is_parallel=is_parallel)

    # Raw text

    def _raw_prompt(self, prompt: str | list[int]) -> list[int]:
        """A text starts with the same token as a raw document does in training."""
        if isinstance(prompt, list):
            self._check_token_ids(prompt, "prompt")
            return prompt
        self._refuse_far_too_long([Message("user", prompt)], "prompt")
        tokens = self.variant.format.tokens
        return [first_token(tokens), *tokens.ids(tokens.guard(prompt))]

    # Both kinds

    def _requests(self, body: Body, prompts: list[list[int]]) -> list[Request]:
        settings = body.settings(self.variant.settings.generation)
        bias = {int(token): value for token, value in body.logit_bias.items()}
        self._check_token_ids(bias, "logit_bias")
        options = {
            "logit_bias": bias,
            "frequency_penalty": body.frequency_penalty,
            "presence_penalty": body.presence_penalty,
        }
        for name in (name for name, value in options.items() if value):
            _refuse_beams(settings, name)
        if body.top_count is not None:
            _refuse_beams(settings, "logprobs")
            # The first use is slow, so make it here and not on the event loop.
            self.variant.constrainer.token_bytes  # noqa: B018
        seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
        return [
            self.variant.request(
                self._sample(body, ids),
                self._with_token_limit(body, settings, len(ids)),
                record_seed(seed, index),
                top_logprobs=body.top_count,
                only_scores=body.token_limit == 0,
                **options,
            )
            for index, ids in enumerate(prompts)
        ]

    def _sample(self, body: Body, ids: list[int]) -> Sample:
        if len(ids) + (body.token_limit != 0) > self.context:
            field = "messages" if isinstance(body, ChatBody) else "prompt"
            raise self._too_long_error(f"{len(ids):,}", field)
        self.variant.encoder.check_ids([ids], "it")
        if isinstance(body, CompletionBody) and body.echo and body.top_count is not None:
            return Sample(ids, [IGNORE, *ids[1:]], len(ids))
        return Sample.of_prompt(ids)

    def _with_token_limit(self, body: Body, settings: Generation, prompt: int) -> Generation:
        """If neither the request nor the run sets a limit, the answer may fill the context."""
        limit = self.context if settings.max_new_tokens == "auto" else settings.token_limit
        limit = min(body.token_limit or limit, self.context - prompt)
        return replace(settings, max_new_tokens=max(limit, 1))

    def _check_token_ids(self, ids: Iterable[int], field: str) -> None:
        size = self.variant.encoder.vocabulary
        if wrong := [token for token in ids if not 0 <= token < size]:
            message = f"{field} has the token {wrong[0]}, but this model's are 0 to {size - 1}."
            raise ApiError(400, f"{message} Use the model's own tokenizer.", field)

    def _refuse_far_too_long(self, messages: Iterable[Message], field: str) -> None:
        """Refuse a very long message without tokenising all of it."""
        tokens = self.variant.format.tokens
        if any(clip(tokens, message, self.context) is not message for message in messages):
            raise self._too_long_error(f"over {2 * self.context:,}", field)

    def _too_long_error(self, tokens: str, field: str) -> ApiError:
        message = (
            f"The prompt has {tokens} tokens, but this model's maximum context length is "
            f"{self.context:,}, with the answer. Shorten it."
        )
        return ApiError(400, message, field, "context_length_exceeded")


def _refuse_beams(settings: Generation, name: str) -> None:
    if settings.num_beams > 1:
        raise unsupported(name, "This model decodes with beams. Send num_beams: 1 as well")
