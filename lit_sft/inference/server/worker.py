"""The thread that runs the engine, and the jobs that the event loop submits to it."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator

from lit_sft.console import log
from lit_sft.data.chat.replies import Reply
from lit_sft.errors import UserError, first_line
from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.request import Request, RequestTooLarge
from lit_sft.inference.server.protocol import ApiError
from lit_sft.inference.transcript import Transcript


class Job:
    """One client's request. The worker thread sends events, and the event loop reads them."""

    transcript: Transcript
    reply: Reply  # set when the job has finished

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Reply | ApiError | None] = asyncio.Queue()

    def send(self, event: Reply | ApiError | None) -> None:
        """Send a piece of the reply, an error, or None to mark the end."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def pieces(self) -> AsyncIterator[Reply]:
        """Yield the streamed pieces, if there are any, until the job has finished."""
        while (event := await self._events.get()) is not None:
            if isinstance(event, ApiError):
                raise event
            yield event


class Worker:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._engine = model.new_engine(model.settings.generation)
        self._jobs: dict[Request, Job] = {}  # the jobs that the engine is working on
        self._new: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="lit_sft-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        self._new.put(job)

    def close(self) -> None:
        self._new.put(None)
        self._thread.join()

    def counts(self) -> dict[str, int]:
        waiting = len(self._engine.waiting)
        return {"running": max(0, len(self._jobs) - waiting), "waiting": waiting}

    def _work(self) -> None:
        while self._take_new_jobs():
            try:
                self._step()
            except RequestTooLarge as error:
                self._jobs.pop(error.request).send(ApiError(400, str(error)))
            except Exception as error:
                self._fail(error)

    def _take_new_jobs(self) -> bool:
        """Add new jobs to the engine, waiting for one if it is idle. Return False once closed."""
        while not (self._jobs and self._new.empty()):
            if (job := self._new.get()) is None:
                return False
            self._jobs[job.transcript.request] = job
            self._engine.add(job.transcript.request)
        return True

    def _step(self) -> None:
        for request in self._engine.step():
            job = self._jobs[request]
            job.reply = job.transcript.finish()
            del self._jobs[request]
            job.send(None)

    def _fail(self, error: Exception) -> None:
        """Fail all current jobs and replace the engine, because its cache may be corrupt."""
        log.error(f"Generating failed: {error}", exc_info=not isinstance(error, UserError))
        for job in self._jobs.values():
            job.send(ApiError(500, f"Generating failed: {first_line(error)}"))
        self._jobs.clear()
        self._engine = self._model.new_engine(self._model.settings.generation)
