"""A request's text, whole or in pieces as its tokens come."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from lit_sft.data.chat.calls import without_start_of
from lit_sft.data.chat.format import ChatFormat
from lit_sft.data.chat.replies import Reply
from lit_sft.data.records.record import Tools
from lit_sft.inference.request import Request

_PROMPT_ENDS = (4, 5, 6, 7)  # tokens; one of these starts on a whole character


class Transcript:
    """An answer in a chat format. It ends before the first of the `stop` texts.

    `on_piece` gets what is new of the text and the reasoning. What a later token could still change
    is held back: part of a character, of a tag or of a stop text.
    """

    def __init__(
        self,
        form: ChatFormat,
        request: Request,
        on_piece: Callable[[Reply], object] | None = None,
        stop: Sequence[str] = (),
        tools: Tools = (),
    ) -> None:
        self.request = request
        self.has_met_stop = False
        self._form, self._on_piece, self._stop, self._tools = form, on_piece, stop, tools
        self._sent = Reply("")
        if on_piece or stop:
            request.on_token = self._follow

    def finish(self) -> Reply:
        """The whole reply, once the request has finished. Its last piece is sent too."""
        self.request.on_token = None  # or the two would keep each other alive
        reply = self._until_stop(self._read())
        self._send(reply)
        return reply

    def _read(self) -> Reply:
        request = self.request
        has_stopped = request.finish_reason == "stop"
        return self._form.read(request.tokens, request.prompt, has_stopped, self._tools)

    def _read_so_far(self) -> Reply:
        return self._form.read_so_far(self.request.tokens, self.request.prompt, self._tools)

    def _follow(self) -> None:
        reply = self._until_stop(self._read_so_far())
        if self.has_met_stop:
            self.request.cancel()
            return
        sure = (without_start_of(reply.text, stop) for stop in self._stop)
        self._send(replace(reply, text=min(sure, key=len, default=reply.text)))

    def _until_stop(self, reply: Reply) -> Reply:
        ends = [reply.text.index(stop) for stop in self._stop if stop in reply.text]
        if not ends:
            return reply
        self.has_met_stop = True
        return Reply(reply.text[: min(ends)], reply.reasoning)

    def _send(self, reply: Reply) -> None:
        sent = self._sent
        piece = Reply(reply.text[len(sent.text) :], reply.reasoning[len(sent.reasoning) :])
        self._sent = Reply(sent.text + piece.text, sent.reasoning + piece.reasoning)
        if self._on_piece and (piece.text or piece.reasoning):
            self._on_piece(piece)


class RawTranscript(Transcript):
    """What follows a raw text, with no chat format."""

    def _read(self) -> Reply:
        """After the prompt's end, since some tokenizers drop the space at the start of a text."""
        tokens, prompt = self._form.tokens, self.request.prompt
        for size in _PROMPT_ENDS:
            before = tokens.unguard(tokens.decode(prompt[-size:]))
            if not before.startswith("\ufffd"):
                break
        whole = tokens.unguard(tokens.decode(prompt[-size:] + self.request.tokens))
        return Reply(whole[len(before) :])

    def _read_so_far(self) -> Reply:
        return Reply(self._read().text.rstrip("\ufffd"))
