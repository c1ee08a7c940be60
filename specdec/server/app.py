"""The routes, and the life of a request: read it, wait for a row, answer it, and let go if its client leaves."""

import asyncio
import itertools
import json
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec.api import Model
from specdec.engine.requests import Request, Update
from specdec.errors import SpecdecError, first_line
from specdec.limits import LARGEST_BODY
from specdec.server.jobs import ApiError, Body, ChatBody, Job, JobReader, TextBody
from specdec.server.records import Metrics, RequestLog
from specdec.server.replies import ResponseBuilder, response_template
from specdec.server.worker import Worker
from specdec.support.threads import side_threads
from specdec.support.urls import is_loopback

BODY_SECONDS = 60
READERS = 8
UPDATES_IN_A_ROW = 64
"""One client's backlog keeps the event loop from the others for no more than so many updates."""


class Policy(NamedTuple):
    max_running: int
    max_waiting: int
    api_key: str | None
    local_only: bool
    """Whether to refuse what a web page could send through its reader's browser."""


def as_json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


class _Outbox(deque[Update]):
    """Hands each update from the engine's thread to a function on the event loop."""

    def __init__(self, take: Callable[[Update], None]) -> None:
        self._loop, self._take = asyncio.get_running_loop(), take

    def append(self, update: Update) -> None:
        with suppress(RuntimeError):  # The loop has closed, since the server is shutting down.
            self._loop.call_soon_threadsafe(self._take, update)


class Api:
    def __init__(self, model: Model, reader: JobReader, worker: Worker, policy: Policy, log: RequestLog | None) -> None:
        self._model, self._reader, self._worker, self._policy, self._log = model, reader, worker, policy, log
        self._template = response_template(model.chat, model.engine.target.info.whole_config)
        self._rows, self._open, self._metrics = asyncio.Semaphore(policy.max_running), 0, Metrics()
        self._readers = side_threads("reader", READERS)
        self._metrics.swaps.set_function(lambda: worker.watch.swaps)

    def app(self) -> Starlette:
        async def explain(_: HttpRequest, error: Exception) -> Response:
            if isinstance(error, HTTPException):
                error = ApiError(error.status_code, f"{error.detail}. Post to /v1/chat/completions or /v1/completions.")
            refusal = error if isinstance(error, ApiError) else ApiError(500, f"The server failed: {first_line(error)}")
            return as_json(refusal.body, refusal.status)

        routes = [
            Route("/health", lambda _: Response()),
            Route("/metrics", self._counters),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, TextBody), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), explain))

    def _admit(self, http: HttpRequest) -> None:
        key, given = self._policy.api_key, http.headers.get("authorization", "").partition(" ")[2]
        if key and not secrets.compare_digest(given.encode("latin-1"), key.encode()):
            raise ApiError(401, "The API key is missing or wrong. Send it as a bearer token.", "invalid_api_key")
        places = [f"//{http.headers.get('host', 'localhost')}", http.headers.get("origin", "//localhost")]
        if self._policy.local_only and not all(map(_is_local, places)):
            raise ApiError(403, "This server answers only to localhost. For other names, start it with an API key.")

    async def _counters(self, http: HttpRequest) -> Response:
        self._admit(http)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, http: HttpRequest) -> Response:
        self._admit(http)
        self._reader.require_model(name := http.path_params.get("name"))
        card = {"id": self._reader.name, "object": "model", "created": 0, "owned_by": "specdec"}
        card |= {"root": self._model.engine.target.info.name, "max_model_len": self._model.engine.target.context}
        return as_json(card if name else {"object": "list", "data": [card]})

    async def _complete(self, kind: type[Body], http: HttpRequest) -> ASGIApp:
        self._admit(http)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            if self._open >= self._policy.max_running + self._policy.max_waiting:
                raise ApiError(429, f"{self._open} requests are open, which is the most. Try again soon.", "queue_full")
            self._open += 1
            try:
                reply = await asyncio.wrap_future(self._readers.submit(self._begin, await _body(http), kind))
                await _until_gone(receive, partial(self._answer, reply, scope, receive, send))
            except ClientDisconnect:
                pass
            finally:
                self._open -= 1

        return respond

    def _begin(self, data: bytearray, kind: type[Body]) -> ResponseBuilder:
        """Do all the work whose time follows the size of the body. This runs in a reader's thread."""
        return ResponseBuilder(self._reader.read(data, kind), self._model.chat, self._template, self._reader.name)

    async def _answer(self, reply: ResponseBuilder, scope: Scope, receive: Receive, send: Send) -> None:
        job, streams = reply.job, reply.job.body.stream

        async def event(data: Any, more: bool = True) -> None:
            text = data if isinstance(data, str) else json.dumps(data)
            await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": more})

        if streams:
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(self._updates(job)) as updates:
                async for update in updates:
                    if (chunk := reply.chunk(update)) and streams:
                        await event(chunk)
        except ApiError as refusal:
            if not streams:
                raise
            return await event(refusal.body, more=False)
        if self._log:
            await self._log.record(job, reply.whole(with_ids=True), self._model.chat)
        if not streams:
            return await as_json(reply.whole(bool(job.body.return_token_ids)))(scope, receive, send)
        if job.body.stream_options and job.body.stream_options.include_usage:
            await event(reply.usage_chunk())
        await event("[DONE]", more=False)

    async def _updates(self, job: Job) -> AsyncGenerator[Update, None]:
        queue, running, engine = asyncio.Queue[Update](), set[Request](), self._model.engine

        def take(update: Update) -> None:
            # A row is free once the engine is done with it, however slowly the client reads.
            if update.finish and update.request in running:
                release(update.request)
            queue.put_nowait(update)

        async def admit() -> None:
            for request in job.requests:
                with self._metrics.waiting.track_inprogress():
                    await self._rows.acquire()
                request.outbox = _Outbox(take)
                running.add(request)
                self._metrics.running.inc()
                self._worker.add(request)

        def release(request: Request) -> None:
            running.remove(request)
            self._rows.release()
            self._metrics.running.dec()
            self._metrics.count(request.answer, bool(engine.parts))

        admitting, left = asyncio.create_task(admit()), len(job.requests)
        try:
            for count in itertools.count(1):
                update = await queue.get()
                if update.finish and (error := update.answer.error):
                    if isinstance(error, SpecdecError):
                        raise ApiError(400, str(error)) from error
                    raise ApiError(500, f"Decoding failed: {first_line(error)}") from error
                yield update
                if not (left := left - bool(update.finish)):
                    return
                if count % UPDATES_IN_A_ROW == 0:
                    await asyncio.sleep(0)
        finally:
            admitting.cancel()
            for request in list(running):
                engine.abort(request)
                release(request)


def _is_local(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


async def _body(http: HttpRequest) -> bytearray:
    too_large = ApiError(413, f"The body is larger than {LARGEST_BODY:,} bytes. Send less.")
    if int(http.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in http.stream():
                data += piece
                if len(data) > LARGEST_BODY:
                    raise too_large
    except TimeoutError as error:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds. Send it again.") from error
    return data


async def _until_gone(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
    """Once the body has been read, the only message left is that the client has gone."""
    working, gone = asyncio.ensure_future(work()), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        working.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()
