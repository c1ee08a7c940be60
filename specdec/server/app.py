"""The HTTP routes, and a request's life: read it, queue it, respond, or abort on a disconnect."""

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
from specdec.limits import MAX_BODY_BYTES
from specdec.server.api_error import ApiError
from specdec.server.jobs import Body, ChatBody, Job, JobReader, TextBody
from specdec.server.parser_choice import ParserChoice
from specdec.server.records import Metrics, RequestLog
from specdec.server.replies import ResponseBuilder
from specdec.server.worker import Worker
from specdec.support.threads import start_thread_pool
from specdec.support.urls import is_loopback

BODY_TIMEOUT_SECONDS = 60
NUM_READER_THREADS = 8
MAX_UPDATES_PER_TURN = 64
"""One client's backlog holds the event loop for at most this many updates before others run."""
EVENT_STREAM_HEADERS = ((b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"))


class Policy(NamedTuple):
    """Who may use the server, and how many requests it takes at once."""

    max_running: int
    max_waiting: int
    api_key: str | None
    local_only: bool
    """Whether to reject a `Host` or `Origin` of another machine, as a web page would send it
    through its reader's browser."""


class _EventLoopOutbox(deque[Update]):
    """A request's outbox that stores nothing, but passes each update to the event loop.

    The engine's thread appends, and `on_update` then runs on the loop that created the outbox.
    """

    def __init__(self, on_update: Callable[[Update], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_update = on_update

    def append(self, update: Update) -> None:
        """Schedule `on_update(update)` on the event loop, from any thread."""
        with suppress(RuntimeError):  # The loop has closed, since the server is shutting down.
            self._loop.call_soon_threadsafe(self._on_update, update)


class Api:
    """The OpenAI-compatible API of one model: its routes, its queue and its metrics."""

    def __init__(
        self,
        model: Model,
        reader: JobReader,
        worker: Worker,
        policy: Policy,
        log: RequestLog | None,
    ) -> None:
        self._model = model
        self._reader = reader
        self._worker = worker
        self._policy = policy
        self._log = log
        self._parsers = ParserChoice(model.chat, model.engine.target.info.whole_config)
        self._parsers.log_formats()
        self._running_slots = asyncio.Semaphore(policy.max_running)
        self._num_open_requests = 0
        self._reader_threads = start_thread_pool("reader", NUM_READER_THREADS)
        self._metrics = Metrics()
        self._metrics.swaps.set_function(lambda: worker.watch.swaps)

    def app(self) -> Starlette:
        """Build the ASGI application."""
        routes = [
            Route("/health", lambda _: Response()),
            Route("/metrics", self._get_metrics),
            Route("/v1/models", self._get_models),
            Route("/v1/models/{name:path}", self._get_models),
            Route("/v1/chat/completions", partial(self._complete, ChatBody), methods=["POST"]),
            Route("/v1/completions", partial(self._complete, TextBody), methods=["POST"]),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _error_response)
        return Starlette(routes=routes, exception_handlers=handlers)

    def _authorize(self, http: HttpRequest) -> None:
        """Raise an `ApiError` for a wrong API key (401), or a forbidden host or origin (403)."""
        api_key = self._policy.api_key
        bearer_token = http.headers.get("authorization", "").partition(" ")[2]
        if api_key and not secrets.compare_digest(bearer_token.encode("latin-1"), api_key.encode()):
            message = "The API key is missing or wrong. Send it as a bearer token."
            raise ApiError(401, message, "invalid_api_key")
        host = http.headers.get("host", "localhost")
        origin = http.headers.get("origin", "//localhost")
        if self._policy.local_only and not (_is_local_url(f"//{host}") and _is_local_url(origin)):
            raise ApiError(
                403,
                "This server answers only to localhost. For other names, start it with an API key.",
            )

    async def _get_metrics(self, http: HttpRequest) -> Response:
        """Serve `/metrics`, in Prometheus's text format."""
        self._authorize(http)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _get_models(self, http: HttpRequest) -> Response:
        """Serve `/v1/models`, which lists the one model, and `/v1/models/NAME`."""
        self._authorize(http)
        name = http.path_params.get("name")
        self._reader.require_model(name)
        target = self._model.engine.target
        card = {
            "id": self._reader.name,
            "object": "model",
            "created": 0,
            "owned_by": "specdec",
            "root": target.info.name,
            "max_model_len": target.max_model_len,
        }
        return _json_response(card if name else {"object": "list", "data": [card]})

    async def _complete(self, body_type: type[Body], http: HttpRequest) -> ASGIApp:
        """Serve a completion route: authorise the client, and return the ASGI app that responds.

        That app raises a 429 `ApiError` if the queue is full, and stops if the client disconnects.
        """
        self._authorize(http)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            num_open = self._num_open_requests
            if num_open >= self._policy.max_running + self._policy.max_waiting:
                message = f"The queue is full, with {num_open} open requests. Try again soon."
                raise ApiError(429, message, "queue_full")
            self._num_open_requests += 1
            try:
                # The raw body gets no variable, so that it is freed once it has been parsed.
                preparing = self._reader_threads.submit(
                    self._prepare_response, await _read_body(http), body_type
                )
                builder = await asyncio.wrap_future(preparing)
                send_response = partial(self._send_response, builder, scope, receive, send)
                await _run_until_disconnect(receive, send_response)
            except ClientDisconnect:
                pass
            finally:
                self._num_open_requests -= 1

        return respond

    def _prepare_response(self, data: bytearray, body_type: type[Body]) -> ResponseBuilder:
        """Parse and tokenise a body, and return the builder of its response.

        This is all the work whose time grows with the body's size, so it runs in a reader thread.
        """
        job = self._reader.read(data, body_type)
        return ResponseBuilder(job, self._model.chat, self._parsers, self._reader.name)

    async def _send_response(
        self, builder: ResponseBuilder, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Run the builder's job, log it, and send the response, whole or as server-sent events.

        An error after a stream has begun is sent as the stream's last event.
        """
        job = builder.job
        is_stream = job.body.stream
        if is_stream:
            headers = list(EVENT_STREAM_HEADERS)
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(self._run_job(job)) as updates:
                async for update in updates:
                    chunk = builder.add_update(update)
                    if chunk and is_stream:
                        await _send_event(send, chunk)
        except ApiError as error:
            if not is_stream:
                raise
            await _send_event(send, error.body, more_body=False)
            return
        if self._log:
            await self._log.record(job, builder.full_response(with_ids=True), self._model.chat)
        if not is_stream:
            response = builder.full_response(with_ids=bool(job.body.return_token_ids))
            await _json_response(response)(scope, receive, send)
            return
        if job.body.stream_options and job.body.stream_options.include_usage:
            await _send_event(send, builder.usage_chunk())
        await _send_event(send, "[DONE]", more_body=False)

    async def _run_job(self, job: Job) -> AsyncGenerator[Update, None]:
        """Submit a job's requests as running slots come free, and yield the engine's updates.

        Raises an `ApiError` if a request fails. Closing the generator aborts those still running.
        """
        engine = self._model.engine
        updates = asyncio.Queue[Update]()
        running = set[Request]()

        def on_update(update: Update) -> None:
            # A slot is free once the engine is done with it, however slowly the client reads.
            if update.finish and update.request in running:
                release_slot(update.request)
            updates.put_nowait(update)

        async def submit_requests() -> None:
            for request in job.requests:
                with self._metrics.waiting.track_inprogress():
                    await self._running_slots.acquire()
                request.outbox = _EventLoopOutbox(on_update)
                running.add(request)
                self._metrics.running.inc()
                self._worker.add(request)

        def release_slot(request: Request) -> None:
            running.remove(request)
            self._running_slots.release()
            self._metrics.running.dec()
            self._metrics.record(request.output, has_drafter=bool(engine.proposers))

        submitting = asyncio.create_task(submit_requests())
        num_unfinished = len(job.requests)
        try:
            for num_updates in itertools.count(1):
                update = await updates.get()
                _raise_if_failed(update)
                yield update
                if update.finish:
                    num_unfinished -= 1
                if not num_unfinished:
                    return
                if num_updates % MAX_UPDATES_PER_TURN == 0:
                    await asyncio.sleep(0)
        finally:
            submitting.cancel()
            for request in list(running):
                engine.abort(request)
                release_slot(request)


def _raise_if_failed(update: Update) -> None:
    """Raise an `ApiError` if the update ends in an error: 400 if the request caused it, or 500."""
    error = update.output.error
    if not (update.finish and error):
        return
    if isinstance(error, SpecdecError):
        raise ApiError(400, str(error)) from error
    raise ApiError(500, f"Decoding failed: {first_line(error)}") from error


def _json_response(body: Any, status: int = 200) -> Response:
    """Return an HTTP response whose content is `body` as JSON."""
    return Response(json.dumps(body), status, media_type="application/json")


async def _error_response(_: HttpRequest, error: Exception) -> Response:
    """Convert any exception of a route to an error response in OpenAI's format."""
    if isinstance(error, ApiError):
        api_error = error
    elif isinstance(error, HTTPException):
        message = f"{error.detail}. Post to /v1/chat/completions or /v1/completions."
        api_error = ApiError(error.status_code, message)
    else:
        api_error = ApiError(500, f"The server failed: {first_line(error)}")
    return _json_response(api_error.body, api_error.status)


async def _send_event(send: Send, data: Any, more_body: bool = True) -> None:
    """Send one server-sent event: a string as it is, and anything else as JSON."""
    text = data if isinstance(data, str) else json.dumps(data)
    body = f"data: {text}\n\n".encode()
    await send({"type": "http.response.body", "body": body, "more_body": more_body})


def _is_local_url(url: str) -> bool:
    """Return whether the URL's host is a loopback address. A malformed URL is not local."""
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False


async def _read_body(http: HttpRequest) -> bytearray:
    """Receive a request's body. Raises an `ApiError` if it is too large (413) or too slow (408)."""
    too_large = ApiError(413, f"The body is larger than {MAX_BODY_BYTES:,} bytes. Send less.")
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for chunk in http.stream():
                data += chunk
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError as error:
        message = f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds. Send it again."
        raise ApiError(408, message) from error
    return data


async def _run_until_disconnect(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
    """Run `work`, and cancel it if the client disconnects first. Its exception is re-raised.

    The body must have been read already, so that the only ASGI message left is the disconnect.
    """
    working = asyncio.ensure_future(work())
    disconnected = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, disconnected], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnected.cancel()
        working.cancel()
    await asyncio.wait([working])
    if not working.cancelled():
        working.result()
