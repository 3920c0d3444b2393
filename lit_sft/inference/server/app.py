"""The routes, and the limits that keep one client from holding up the others."""

import asyncio
import json
import socket
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.server.access import Access
from lit_sft.inference.server.prompts import Prompter
from lit_sft.inference.server.protocol import ApiError, Body, ChatBody, CompletionBody
from lit_sft.inference.server.responses import ChatResponder, CompletionResponder, Responder
from lit_sft.inference.server.worker import Job, Worker

_HEADERS_TIMEOUT = 10  # seconds
_BODY_TIMEOUT = 30  # seconds
# Bodies that are still arriving may together hold as much as this many of the largest. A small body
# is always read, so that a few slow senders cannot lock the usual clients out.
_UNFINISHED_BODIES = 16
_SMALL_BODY = 1 << 16  # bytes
_SPARE_CONNECTIONS = 256  # besides those of admitted clients


@dataclass(eq=False)
class Api:
    """OpenAI's API for a loaded model and its adapters."""

    model: LoadedModel
    access: Access
    max_queue: int
    max_body_bytes: int

    def __post_init__(self) -> None:
        self.worker = Worker(self.model)
        self.prompters = {each.name: Prompter(self.model, each) for each in self.model.variants}
        self._max_answers = self.model.capacity.rows + self.max_queue
        # For each waiting client, the task that watches it, and how many answers it has asked for
        self._clients: dict[asyncio.Task[None], int] = {}
        self._unfinished_bytes = 0
        self._started = int(time.time())
        self._http = self._http_server()

    def run(self, listener: socket.socket) -> None:
        """Serve until `stop` is called. Call this in the thread that has loaded the model.

        That thread runs the engine, and a new one the HTTP server. A second thread that computes
        would get OpenMP threads of its own. Once those outnumber the cores, they sleep between ops,
        which halves the speed of decoding on a CPU.
        """

        def serve_http() -> None:
            with closing(self.worker):
                self._http.run([listener])

        thread = threading.Thread(target=serve_http, name="lit_sft-http", daemon=True)
        thread.start()
        self.worker.run()
        thread.join()
        if not self._http.should_exit:
            raise RuntimeError("The HTTP server has failed, with the error that is printed above.")

    def stop(self) -> None:
        """Take no more requests, and let `run` return once those under way have finished."""
        self._http.should_exit = True

    def _http_server(self) -> uvicorn.Server:
        config = uvicorn.Config(
            self._app(),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            limit_concurrency=self._max_answers + _SPARE_CONNECTIONS,
        )
        return uvicorn.Server(config)

    def _app(self) -> FastAPI:
        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        v1.post("/chat/completions")(self._chat)
        v1.post("/completions")(self._completion)
        v1.get("/models")(self._models)
        v1.get("/models/{name:path}")(self._model)
        app = FastAPI(openapi_url=None, dependencies=[Depends(self._check_sender)])
        if origins := self.access.origins:  # without these headers, a browser hides the answers
            app.add_middleware(
                CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
            )
        app.include_router(v1)
        app.get("/health")(self._health)
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    # Routes

    async def _health(self) -> dict[str, Any]:
        return {"status": "ok"} | self.worker.counts()

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self._model(name) for name in self.prompters]}

    async def _model(self, name: str) -> dict[str, Any]:
        facts = {"id": name, "object": "model", "created": self._started, "owned_by": "lit_sft"}
        return facts | {"max_model_len": self._prompter(name).context}

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatResponder)

    async def _completion(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionResponder)

    async def _generate(
        self, request: Request, body_class: type[Body], responder_class: type[Responder]
    ) -> Response:
        body = body_class.parse(await self._read_body(request))
        prompter = self._prompter(body.model)
        job = Job()
        watcher = self._admit(request, body.answer_count)
        on_piece = job.send if body.stream else None
        job.transcripts = await run_in_threadpool(prompter.transcripts, body, on_piece)
        watcher.add_done_callback(lambda _: job.cancel())
        self.worker.submit(job)

        responder = responder_class(job, body, prompter.variant)
        if not body.stream:
            return _json_response(await responder.response())
        events = responder.events()
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # no proxy buffering
        return StreamingResponse(events, media_type="text/event-stream", headers=headers)

    # Limits

    async def _check_sender(self, request: Request) -> None:
        self.access.check_sender(request.headers)

    async def _check_key(self, request: Request) -> None:
        self.access.check_key(request.headers)

    def _prompter(self, name: str | None) -> Prompter:
        if not name and len(self.prompters) == 1:
            return next(iter(self.prompters.values()))
        if name in self.prompters:
            return self.prompters[name]
        names = f"This server has {', '.join(map(repr, self.prompters))}."
        if not name:
            raise ApiError(400, f"The request names no model. {names}", "model")
        raise ApiError(
            404, f"There is no model {name[:200]!r}. {names}", "model", "model_not_found"
        )

    async def _read_body(self, request: Request) -> bytes:
        limit = self.max_body_bytes
        too_large = f"The body is over {limit:,} bytes. Shorten it, or raise --max_body_bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, too_large)
        content = bytearray()
        try:
            async with asyncio.timeout(_BODY_TIMEOUT):
                async for chunk in request.stream():
                    content += chunk
                    self._unfinished_bytes += len(chunk)
                    if len(content) > limit:
                        raise ApiError(413, too_large)
                    is_crowded = self._unfinished_bytes > _UNFINISHED_BODIES * limit
                    if is_crowded and len(content) > _SMALL_BODY:
                        message = "Too many large bodies are being sent at once. Send again."
                        raise ApiError(503, message, code="queue_full")
            return bytes(content)
        except TimeoutError as error:
            raise ApiError(408, f"The body took over {_BODY_TIMEOUT} s. Send again.") from error
        finally:
            self._unfinished_bytes -= len(content)
            content.clear()  # an error's traceback would keep it

    def _admit(self, request: Request, answers: int) -> asyncio.Task[None]:
        """Count a new client. Return a task that ends when the client has disconnected."""
        if (count := sum(self._clients.values())) >= self._max_answers:
            message = f"{count} requests are under way. Wait, or raise --max_queue."
            raise ApiError(503, message, code="queue_full")

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        watcher = asyncio.create_task(watch())
        self._clients[watcher] = answers
        watcher.add_done_callback(self._clients.pop)
        return watcher


class _Connection(H11Protocol):
    """An HTTP connection that closes if a request's headers do not arrive in time.

    uvicorn's own timeout ends at the first byte, so a client could stay connected for ever.
    """

    _timer: asyncio.TimerHandle

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def on_response_complete(self) -> None:
        self._timer.cancel()
        self._start_timer()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        self._timer = self.loop.call_later(_HEADERS_TIMEOUT, self._close_if_waiting)

    def _close_if_waiting(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


async def _error_response(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):  # no such route
        headers.update(error.headers or {})
        error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server has failed. Its log says why.")
    if error.status == 503:
        headers["Retry-After"] = "1"
    return _json_response(error.body(), error.status, headers)


def _json_response(value: Any, status: int = 200, headers: dict | None = None) -> Response:
    """A tool call may hold a lone surrogate, which is written back as a JSON escape."""
    content = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    return Response(content, status, headers, "application/json")
