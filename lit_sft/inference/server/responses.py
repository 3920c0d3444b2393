"""Formatting a job's answer as OpenAI does: as one JSON object, or as server-sent events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any
from uuid import uuid4

from lit_sft.data.chat.replies import Reply
from lit_sft.inference.server.protocol import ApiError
from lit_sft.inference.server.worker import Job

Json = dict[str, Any]


class Responder(ABC):
    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, job: Job, model: str) -> None:
        self._job = job
        identifier = f"{self.id_prefix}-{uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}

    @abstractmethod
    def content(self, reply: Reply) -> Json:
        """The fields of an entry in `choices` that hold an entire reply."""

    @abstractmethod
    def delta(self, piece: Reply, is_first: bool = False) -> Json:
        """The fields of an entry in `choices` that hold one streamed piece of a reply."""

    async def response(self) -> Json:
        async for _ in self._job.pieces():
            pass
        choice = _choice(self.content(self._job.reply), self._finish_reason())
        return self._head | {
            "object": self.response_object,
            "choices": [choice],
            "usage": self._usage(),
        }

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        head = self._head | {"object": self.chunk_object}

        def chunk(delta: Json, finish_reason: str | None = None) -> str:
            return _event(head | {"choices": [_choice(delta, finish_reason)]})

        yield chunk(self.delta(Reply(""), is_first=True))
        try:
            async for piece in self._job.pieces():
                yield chunk(self.delta(piece))
        except ApiError as error:  # the status is already sent, but clients raise this event
            yield _event(error.body())
            return
        if calls := self._job.reply.calls:
            yield chunk(self.delta(Reply("", calls=calls)))
        yield chunk(self.delta(Reply("")), self._finish_reason())
        if include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _finish_reason(self) -> str:
        transcript = self._job.transcript
        if transcript.request.finish_reason == "length" and not transcript.hit_stop_text:
            return "length"
        return "tool_calls" if self._job.reply.calls else "stop"

    def _usage(self) -> Json:
        request = self._job.transcript.request
        prompt = request.sample.prompt_length
        written = len(request.tokens) + (request.finish_reason == "stop")  # counts a stop token
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
        }


class ChatResponder(Responder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, reply: Reply) -> Json:
        text = None if reply.calls and not reply.text else reply.text
        return {"message": {"role": "assistant", "content": text} | _message_fields(reply)}

    def delta(self, piece: Reply, is_first: bool = False) -> Json:
        delta = _message_fields(piece)
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        return {"delta": {"role": "assistant", "content": ""} if is_first else delta}


class CompletionResponder(Responder):
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def delta(self, piece: Reply, is_first: bool = False) -> Json:
        return self.content(piece)


def _message_fields(reply: Reply) -> Json:
    """The reply's text, reasoning and tool calls, without those that are empty."""
    calls = [
        {
            "id": f"call_{uuid4().hex[:24]}",
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for call in reply.calls
    ]
    parts = {"content": reply.text, "reasoning_content": reply.reasoning, "tool_calls": calls}
    return {name: part for name, part in parts.items() if part}


def _choice(fields: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **fields, "logprobs": None, "finish_reason": finish_reason}


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"  # ASCII, as some clients end a line at U+2028
