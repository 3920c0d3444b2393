"""The loop that runs the engine, and the jobs that the event loop submits to it."""

import asyncio
import queue
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

from lit_sft.console import log
from lit_sft.data.chat.replies import Reply
from lit_sft.errors import UserError, first_line
from lit_sft.inference.engine import Engine, engine_class
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.request import Request, RequestTooLarge
from lit_sft.inference.server.protocol import ApiError
from lit_sft.inference.transcript import Transcript


class Event(NamedTuple):
    """A streamed piece of one of a job's answers, or that entire answer when it has finished."""

    answer: int  # its index
    reply: Reply
    scores: int  # how many of the answer's tokens had been scored by then
    is_final: bool


class Job:
    """One client's request. The worker sends events, and the event loop reads them."""

    transcripts: list[Transcript]  # one for each answer

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | ApiError] = asyncio.Queue()

    def send(self, answer: int, reply: Reply, is_final: bool = False) -> None:
        self._put(Event(answer, reply, len(self.transcripts[answer].request.scores), is_final))

    def fail(self, error: ApiError) -> None:
        self._put(error)
        self.cancel()

    def cancel(self) -> None:
        for transcript in self.transcripts:
            transcript.request.cancel()

    async def events(self) -> AsyncIterator[Event]:
        """Yield the events until every answer has finished."""
        unfinished = len(self.transcripts)
        while unfinished:
            if isinstance(event := await self._events.get(), ApiError):
                raise event
            unfinished -= event.is_final
            yield event

    def _put(self, event: Event | ApiError) -> None:
        with suppress(RuntimeError):  # the client has left, and the event loop has since closed
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class Worker:
    """Steps the engines in the thread that calls `run`. Any thread may submit jobs."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._engines: dict[type[Engine], Engine] = {}  # beam search needs an engine of its own
        self._answers: dict[Request, tuple[Job, int]] = {}  # the job and index of each open request
        self._new: queue.SimpleQueue[Job | None] = queue.SimpleQueue()

    def submit(self, job: Job) -> None:
        self._new.put(job)

    def close(self) -> None:
        self._new.put(None)

    def counts(self) -> dict[str, int]:
        waiting = sum(len(engine.waiting) for engine in list(self._engines.values()))
        return {"running": max(0, len(self._answers) - waiting), "waiting": waiting}

    def run(self) -> None:
        """Work on the submitted jobs until `close` is called."""
        while self._take_new_jobs():
            try:
                for engine in self._engines.values():
                    for request in engine.step() if engine.is_busy() else ():
                        self._finish(request)
            except RequestTooLarge as error:
                job, _ = self._answers.pop(error.request)
                job.fail(ApiError(400, str(error)))
            except Exception as error:
                self._fail(error)

    def _take_new_jobs(self) -> bool:
        """Add new jobs to the engine, waiting for one if it is idle. Return False once closed."""
        while not (self._answers and self._new.empty()):
            if (job := self._new.get()) is None:
                return False
            for index, transcript in enumerate(job.transcripts):
                self._answers[transcript.request] = job, index
                self._engine_for(transcript.request).add(transcript.request)
        return True

    def _engine_for(self, request: Request) -> Engine:
        kind = engine_class(self._model.lm, request.settings)
        if kind not in self._engines:
            self._engines[kind] = self._model.new_engine(request.settings)
        return self._engines[kind]

    def _finish(self, request: Request) -> None:
        job, index = self._answers[request]
        try:
            job.send(index, job.transcripts[index].finish(), is_final=True)
        except UserError as error:  # its schema has turned out too complex
            job.fail(ApiError(400, str(error)))
        del self._answers[request]

    def _fail(self, error: Exception) -> None:
        """Fail all current jobs and drop the engines, because a cache may be corrupt."""
        log.error(f"Generating failed: {error}", exc_info=not isinstance(error, UserError))
        for job in {job for job, _ in self._answers.values()}:
            job.fail(ApiError(500, f"Generating failed: {first_line(error)}"))
        self._answers, self._engines = {}, {}
