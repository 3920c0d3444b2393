"""Formatting a job's answers as OpenAI does: as one JSON object, or as server-sent events."""

import codecs
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Any
from uuid import uuid4

from fastapi.concurrency import run_in_threadpool

from lit_sft.data.chat.replies import Reply
from lit_sft.data.chat.tokens import BREAK
from lit_sft.inference.request import ScoredToken
from lit_sft.inference.server.protocol import ApiError, Json
from lit_sft.inference.server.worker import Event, Job
from lit_sft.inference.token_bytes import token_text
from lit_sft.inference.variant import Variant


class Responder(ABC):
    """Writes the response to one job. Each of the two endpoints has a subclass."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, job: Job, body: Any, variant: Variant) -> None:
        self._job, self._body, self._variant = job, body, variant
        self._requests = [transcript.request for transcript in job.transcripts]
        self._scores_sent = [0] * len(self._requests)
        identifier = f"{self.id_prefix}-{uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": variant.name}

    @abstractmethod
    def content(self, index: int, reply: Reply) -> Json:
        """The fields of an entry in `choices` that hold an entire reply."""

    @abstractmethod
    def delta(self, index: int, piece: Reply, is_first: bool) -> Json:
        """The fields of an entry in `choices` that hold one streamed piece of a reply."""

    @abstractmethod
    def logprobs(self, index: int, start: int, end: int) -> Json:
        """The log-probabilities of an answer's scored tokens from `start` to `end`."""

    async def response(self) -> Json:
        finished = sorted([event async for event in self._job.events()], key=lambda e: e.answer)

        def choices() -> list[Json]:
            return [self._choice(self.content(e.answer, e.reply), e) for e in finished]

        # Log-probabilities of long prompts would keep the event loop from the other clients.
        body = {"object": self.response_object, "choices": await run_in_threadpool(choices)}
        return self._head | body | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        head, nothing = self._head | {"object": self.chunk_object}, Reply("")

        def chunk(piece: Reply, event: Event, is_first: bool = False) -> str:
            choice = self._choice(self.delta(event.answer, piece, is_first), event)
            return _event(head | {"choices": [choice]})

        for index in range(len(self._requests)):
            yield chunk(nothing, Event(index, nothing, 0, is_final=False), is_first=True)
        try:
            async for event in self._job.events():
                if event.reply.calls:
                    yield chunk(Reply("", calls=event.reply.calls), event._replace(is_final=False))
                yield chunk(nothing if event.is_final else event.reply, event)
        except ApiError as error:  # the status is already sent, but clients raise this event
            yield _event(error.body())
            return
        if self._body.stream_options.include_usage:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, fields: Json, event: Event) -> Json:
        index, logprobs = event.answer, None
        start, self._scores_sent[index] = self._scores_sent[index], event.scores
        if self._body.top_count is not None and (event.scores > start or event.is_final):
            logprobs = self.logprobs(index, start, event.scores)
        reason = self._finish_reason(event) if event.is_final else None
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": reason}

    def _finish_reason(self, event: Event) -> str:
        transcript = self._job.transcripts[event.answer]
        if transcript.request.finish_reason == "length" and not transcript.hit_stop_text:
            return "length"
        return "tool_calls" if event.reply.calls else "stop"

    def _usage(self) -> Json:
        prompts = sum(request.sample.prompt_length for request in self._requests[:: self._body.n])
        written = sum(len(request.written) for request in self._requests)
        return {
            "prompt_tokens": prompts,
            "completion_tokens": written,
            "total_tokens": prompts + written,
        }

    def _bytes(self, token: int) -> bytes:
        return self._variant.constrainer.token_bytes[token]


class ChatResponder(Responder):
    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def content(self, index: int, reply: Reply) -> Json:
        text = None if reply.calls and not reply.text else reply.text
        return {"message": {"role": "assistant", "content": text} | _message_fields(reply)}

    def delta(self, index: int, piece: Reply, is_first: bool) -> Json:
        delta = _message_fields(piece)
        for number, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = number
        return {"delta": {"role": "assistant", "content": ""} if is_first else delta}

    def logprobs(self, index: int, start: int, end: int) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelled = self._bytes(token)
            return {"token": token_text(spelled), "logprob": logprob, "bytes": list(spelled)}

        request = self._requests[index]
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, logprob, top in request.scores[start : min(end, len(request.tokens))]
        ]
        return {"content": content, "refusal": None}


class CompletionResponder(Responder):
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, body: Any, variant: Variant) -> None:
        super().__init__(job, body, variant)
        self._offsets = [_Offsets() for _ in self._requests]

    def content(self, index: int, reply: Reply) -> Json:
        return {"text": self._echo(index) + reply.text}

    def delta(self, index: int, piece: Reply, is_first: bool) -> Json:
        return {"text": self._echo(index) if is_first else piece.text}

    def logprobs(self, index: int, start: int, end: int) -> Json:
        """These include the stop token, as lm-eval takes the last entry for the generated one."""
        request = self._requests[index]
        scored: list[Any] = request.scores[start:end]
        if self._body.echo and not start:
            # A prompt's first token has no log-probability. If the prompt was given as text, the
            # server has added that token, so it is not listed.
            is_text = isinstance(self._given_prompt(index), str)
            first = [] if is_text else [(request.prompt[0], None, None)]
            scored = [*first, *request.prompt_scores, *scored]
        spelled = [self._bytes(token) for token, _, _ in scored]
        return {
            "tokens": list(map(token_text, spelled)),
            "token_logprobs": [logprob for _, logprob, _ in scored],
            "top_logprobs": [None if each[1] is None else self._top(each) for each in scored],
            "text_offset": self._offsets[index].of(spelled),
        }

    def _top(self, scored: ScoredToken) -> dict[str, float]:
        """As in OpenAI's API, these include the token itself."""
        top: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            top.setdefault(token_text(self._bytes(token)), logprob)
        return top

    def _given_prompt(self, index: int) -> str | list[int]:
        return self._body.prompt[index // self._body.n]

    def _echo(self, index: int) -> str:
        if not self._body.echo:
            return ""
        prompt, tokens = self._given_prompt(index), self._variant.format.tokens
        return prompt if isinstance(prompt, str) else tokens.decode(prompt).replace(BREAK, "")


class _Offsets:
    """Counts the characters before each token of one answer, which may come in several parts."""

    def __init__(self) -> None:
        self._decoder, self._length = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def of(self, tokens: Sequence[bytes]) -> list[int]:
        lengths = (len(self._decoder.decode(token)) for token in tokens)
        *offsets, self._length = accumulate(lengths, initial=self._length)
        return offsets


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


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"  # ASCII, as some clients end a line at U+2028
