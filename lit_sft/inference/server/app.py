"""The routes, and the limits that keep one client from holding up the others."""

import asyncio
import json
import secrets
import time
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lit_sft.inference.loaded import LoadedModel
from lit_sft.inference.server.prompts import Prompter
from lit_sft.inference.server.protocol import ApiError, Body, ChatBody, CompletionBody
from lit_sft.inference.server.responses import ChatResponder, CompletionResponder, Responder
from lit_sft.inference.server.worker import Job, Worker

_BODY_TIMEOUT = 30  # seconds


@dataclass(eq=False)
class Api:
    model: LoadedModel
    worker: Worker
    name: str  # what clients call the model
    api_key: str | None = field(repr=False)
    max_queue: int
    max_body_bytes: int

    def __post_init__(self) -> None:
        self.prompter = Prompter(self.model)
        self._max_clients = self.model.capacity.rows + self.max_queue
        self._clients: set[asyncio.Task[None]] = set()  # one watcher task per waiting client
        self._started = int(time.time())

    def app(self) -> FastAPI:
        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._check_key)])
        v1.post("/chat/completions")(self._chat)
        v1.post("/completions")(self._completion)
        v1.get("/models")(self._models)
        v1.get("/models/{name:path}")(self._model)
        app = FastAPI(openapi_url=None)
        app.include_router(v1)
        app.get("/health")(self._health)
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    # Routes

    async def _health(self) -> dict[str, Any]:
        return {"status": "ok"} | self.worker.counts()

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self._model(self.name)]}

    async def _model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        facts = {"id": name, "object": "model", "created": self._started, "owned_by": "lit_sft"}
        return facts | {"max_model_len": self.prompter.context}

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatResponder)

    async def _completion(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionResponder)

    async def _generate(
        self, request: Request, body_class: type[Body], responder_class: type[Responder]
    ) -> Response:
        body = body_class.parse(await self._read_body(request))
        self._check_name(body.model or self.name)
        job = Job()
        watcher = self._admit(request)
        on_piece = job.send if body.stream else None
        job.transcript = await run_in_threadpool(self.prompter.transcript, body, on_piece)
        watcher.add_done_callback(lambda _: job.transcript.request.cancel())
        self.worker.submit(job)

        responder = responder_class(job, self.name)
        if not body.stream:
            return _json_response(await responder.response())
        events = responder.events(body.stream_options.include_usage)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # no proxy buffering
        return StreamingResponse(events, media_type="text/event-stream", headers=headers)

    # Limits

    async def _check_key(self, request: Request) -> None:
        if not self.api_key:
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode(), self.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "The API key is wrong or missing. Send it as Authorization: Bearer KEY."
            raise ApiError(401, message, code="invalid_api_key")

    def _check_name(self, name: str) -> None:
        if name != self.name:
            message = f"There is no model {name[:200]!r}. This server has {self.name!r}."
            raise ApiError(404, message, "model", "model_not_found")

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
                    if len(content) > limit:
                        raise ApiError(413, too_large)
        except TimeoutError as error:
            raise ApiError(408, f"The body took over {_BODY_TIMEOUT} s. Send again.") from error
        return bytes(content)

    def _admit(self, request: Request) -> asyncio.Task[None]:
        """Count a new client. Return a task that ends when the client has disconnected."""
        if len(self._clients) >= self._max_clients:
            message = f"{self._max_clients} requests are under way. Wait, or raise --max_queue."
            raise ApiError(503, message, code="queue_full")

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass

        watcher = asyncio.create_task(watch())
        self._clients.add(watcher)
        watcher.add_done_callback(self._clients.discard)
        return watcher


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
