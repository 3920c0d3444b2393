"""Decoding a request's tokens to text, either at the end or in pieces while they are generated."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lit_sft.data.chat.calls import strip_partial_suffix
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.replies import Reply
from lit_sft.data.records.record import Tools
from lit_sft.inference.request import Request

_PROMPT_TAIL_LENGTHS = (4, 5, 6, 7)  # in tokens; one of these tails starts at a character boundary


class Transcript:
    """The text of an answer in a chat format. It ends before the first of the `stop` texts.

    `on_piece` receives each new piece of the text and of the reasoning. Anything that a later token
    could still change is held back, such as part of a character, of a tag or of a stop text.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        request: Request,
        on_piece: Callable[[Reply], object] | None = None,
        stop: Sequence[str] = (),
        tools: Tools = (),
    ) -> None:
        self.request = request
        self.hit_stop_text = False
        self._format, self._on_piece, self._stop, self._tools = chat_format, on_piece, stop, tools
        self._sent = Reply("")
        if on_piece or stop:
            request.on_token = self._on_token

    def finish(self) -> Reply:
        """Send the last piece and return the entire reply, once the request has finished."""
        self.request.on_token = None  # breaks the reference cycle
        if self.request.constraint and self.request.finish_reason == "stop":
            self.request.constraint.check_complete()
        reply = self._until_stop(self._read())
        self._send(reply)
        return reply

    def _read(self) -> Reply:
        request = self.request
        has_stopped = request.finish_reason == "stop"
        return self._format.read(request.tokens, request.prompt, has_stopped, self._tools)

    def _read_so_far(self) -> Reply:
        return self._format.read_so_far(self.request.tokens, self.request.prompt, self._tools)

    def _on_token(self) -> None:
        reply = self._until_stop(self._read_so_far())
        if self.hit_stop_text:
            self.request.cancel()
            return
        settled = (strip_partial_suffix(reply.text, stop) for stop in self._stop)
        self._send(replace(reply, text=min(settled, key=len, default=reply.text)))

    def _until_stop(self, reply: Reply) -> Reply:
        ends = [reply.text.index(stop) for stop in self._stop if stop in reply.text]
        if not ends:
            return reply
        self.hit_stop_text = True
        return Reply(reply.text[: min(ends)], reply.reasoning)

    def _send(self, reply: Reply) -> None:
        sent = self._sent
        piece = Reply(reply.text[len(sent.text) :], reply.reasoning[len(sent.reasoning) :])
        self._sent = Reply(sent.text + piece.text, sent.reasoning + piece.reasoning)
        if self._on_piece and (piece.text or piece.reasoning):
            self._on_piece(piece)


class RawTranscript(Transcript):
    """The continuation of a raw text, which has no chat format."""

    def _read(self) -> Reply:
        """Decode with the prompt's tail, as some tokenizers drop the space that starts a text."""
        tokens, prompt = self._format.tokens, self.request.prompt
        for size in _PROMPT_TAIL_LENGTHS:
            before = tokens.unguard(tokens.decode(prompt[-size:]))
            if not before.startswith("\ufffd"):
                break
        text = tokens.unguard(tokens.decode(prompt[-size:] + self.request.tokens))
        return Reply(text[len(before) :])

    def _read_so_far(self) -> Reply:
        return Reply(self._read().text.rstrip("\ufffd"))
