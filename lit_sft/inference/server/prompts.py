"""Turning an HTTP request's body into a request for the engine. A prompt is never truncated."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from lit_sft.data.chat.replies import Reply
from lit_sft.data.records.record import BadRecord, Message, Tools
from lit_sft.data.sample import Sample
from lit_sft.data.tokenize.encoder import first_token
from lit_sft.data.tokenize.truncation import clip
from lit_sft.errors import UserError
from lit_sft.inference.loaded import LoadedModel, read_messages
from lit_sft.inference.request import Request
from lit_sft.inference.server.protocol import ApiError, Body, ChatBody, CompletionBody, unsupported
from lit_sft.inference.transcript import RawTranscript, Transcript


@dataclass
class Prompter:
    model: LoadedModel

    @property
    def context(self) -> int:
        """The limit on a prompt plus its answer, set by the model's context or by the memory."""
        beams = self.model.settings.generation.num_beams
        return min(self.model.context, self.model.capacity.cache_tokens // beams)

    def transcript(self, body: Body, on_piece: Callable[[Reply], object] | None) -> Transcript:
        field = "messages" if isinstance(body, ChatBody) else "prompt"
        chat_format = self.model.format
        try:
            if isinstance(body, ChatBody):
                ids, tools = self._dialogue(body)
                request = self._request(body, ids, field)
                return Transcript(chat_format, request, on_piece, body.stop_texts, tools)
            assert isinstance(body, CompletionBody)
            request = self._request(body, self._raw_text(body.text), field)
            return RawTranscript(chat_format, request, on_piece, body.stop_texts)
        except BadRecord as error:  # without its `option_advice`, which a client cannot follow
            raise ApiError(400, f"The prompt cannot be made: {error.message}.", field) from error
        except UserError as error:
            raise ApiError(400, f"The prompt cannot be made: {error}", field) from error

    def _dialogue(self, body: ChatBody) -> tuple[list[int], Tools]:
        chat_format = self.model.format
        tools = body.tools if body.tool_choice == "auto" else []
        self._check_tools(tools)
        record = self.model.record(read_messages(body.messages), tools)
        self._refuse_far_too_long(record.messages, "messages")
        thinks = body.chat_template_kwargs.enable_thinking
        if thinks is None:
            thinks = self.model.settings.thinks
        elif thinks and not chat_format.template.has_switch:
            raise unsupported("enable_thinking", "The model's chat template has no such switch")
        ids = chat_format.prompt(record, thinks).ids
        if len(ids) < self.context:  # the check is slow, and a longer prompt is refused anyway
            chat_format.template.check(record)
        return ids, record.tools

    def _check_tools(self, tools: list[dict]) -> None:
        if tools and not self.model.format.replies.call_syntax:
            raise unsupported("tools", "It cannot read the calls of this model's chat template")
        for tool in tools:
            function = tool.get("function")
            if tool.get("type", "function") != "function":
                raise unsupported("tools.type", "Give only functions")
            if isinstance(function, dict) and function.get("strict"):
                raise unsupported("tools.function.strict", "Leave it out: no schema is enforced")

    def _raw_text(self, text: str) -> list[int]:
        """Start with the same token as a raw document does in training."""
        self._refuse_far_too_long([Message("user", text)], "prompt")
        tokens = self.model.format.tokens
        return [first_token(tokens), *tokens.ids(tokens.guard(text))]

    def _refuse_far_too_long(self, messages: Iterable[Message], field: str) -> None:
        """Refuse a very long message without tokenising all of it."""
        tokens = self.model.format.tokens
        if any(clip(tokens, message, self.context) is not message for message in messages):
            raise self._too_long_error(f"over {2 * self.context:,}", field)

    def _request(self, body: Body, ids: list[int], field: str) -> Request:
        if len(ids) >= self.context:
            raise self._too_long_error(f"{len(ids):,}", field)
        self.model.encoder.check_ids([ids], "it")
        settings = body.settings(self.model.settings.generation)
        max_tokens = min(settings.token_limit, self.context - len(ids))
        seed = secrets.randbits(32) if body.seed is None else body.seed % 2**32
        return Request(Sample.of_prompt(ids), replace(settings, max_new_tokens=max_tokens), seed)

    def _too_long_error(self, tokens: str, field: str) -> ApiError:
        message = (
            f"The prompt has {tokens} tokens, but this model's maximum context length is "
            f"{self.context:,}, with the answer. Shorten it."
        )
        return ApiError(400, message, field, "context_length_exceeded")
