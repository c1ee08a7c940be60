"""The HTTP connection to a serving engine: its secrets, retries and user-facing errors."""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from time import time
from typing import Any, TypeVar

import httpx
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    wait_random_exponential,
)

from specdec.errors import SpecdecError, first_line
from specdec.serving_engines.server_api import UnfinishedRequest
from specdec.support.urls import without_secrets

T = TypeVar("T")

KEY_VARIABLE = "SPECDEC_SERVER_API_KEY"
"""The environment variable with the server's API key.

OPENAI_API_KEY is not used, because it usually holds a key that only OpenAI may see.
"""
CONNECT_TIMEOUT_SECONDS = 10
GET_TIMEOUT_SECONDS = 30
CANCEL_POLL_SECONDS = 0.5
ATTEMPTS = 6
"""How many times a request is sent before its error is raised."""
FIRST_WAIT = 0.5
"""The upper bound, in seconds, of the first random backoff. It doubles with each retry."""
MAX_BACKOFF_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 600
"""A request is not retried if the server's Retry-After header asks for a longer wait."""
RETRYABLE_STATUS_CODES = {408, 429, 500, 502, 503, 504}
SERVER_DOWN_STATUS_CODES = {502, 503, 504}
BAD_REQUEST_STATUS_CODES = {400, 422}
_KEY_REMEDY = f"Set {KEY_VARIABLE} to its key."
_LOAD_REMEDY = "It is overloaded or limits its rate. Lower the concurrency, or run again later."
STATUS_REMEDIES = {401: _KEY_REMEDY, 403: _KEY_REMEDY, 429: _LOAD_REMEDY, 503: _LOAD_REMEDY}
DEFAULT_REMEDY = "Check the server's log, and that the prompts fit its max model length."


class ServerDown(SpecdecError):
    """The server cannot be reached, or its proxy reports that it is down."""


class RequestRejected(SpecdecError):
    """The server rejected this request as invalid, and may still accept others."""


class Connection:
    """An HTTP client for one server, which retries transient errors. Call `close` when done.

    `url` may contain a user name, a password and a query. They are sent, but never shown.
    `timeout_seconds` is how long a response may take.
    """

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self.url = without_secrets(url).rstrip("/").removesuffix("/v1")
        """The URL without its password or query, for messages and reports."""
        try:
            full_url = httpx.URL(url)
            base_url = httpx.URL(self.url)
        except httpx.InvalidURL:
            full_url = base_url = httpx.URL()
        if base_url.scheme not in ("http", "https") or not base_url.host:
            raise SpecdecError(
                f"The server '{self.url}' is not a URL. Write it as http://HOST:PORT."
            )
        api_key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise SpecdecError(
                f"{KEY_VARIABLE} holds characters that no key has. Set it to the key alone."
            )
        secrets = (api_key, full_url.password, *full_url.params.values())
        self._secrets = [secret for secret in secrets if secret]
        self.retries = 0
        """How many retries there have been so far."""
        self.http = httpx.Client(
            base_url=base_url,
            params=full_url.params,
            auth=(full_url.username, full_url.password) if full_url.userinfo else None,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(timeout_seconds, connect=CONNECT_TIMEOUT_SECONDS),
            # Connections are not reused, because the engines drop idle ones without notice.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        """Close the underlying HTTP client."""
        self.http.close()

    def list_models(self) -> dict[str, dict[str, Any]]:
        """Return the server's `/v1/models` entry for each served model, by the model's name."""

        def parse(response: httpx.Response) -> dict[str, dict[str, Any]]:
            return {model["id"]: model for model in response.json()["data"]}

        return self.get("v1/models", "list of models", parse)

    def get(
        self, path: str, expected: str, parse: Callable[[httpx.Response], T], remedy: str = ""
    ) -> T:
        """GET a small document, and return what `parse` makes of the response.

        An unreachable server is tried only twice. `expected` and `remedy` are as in `with_retries`.
        """

        def attempt() -> T:
            response = self.http.get(path, timeout=GET_TIMEOUT_SECONDS)
            return parse(response.raise_for_status())

        return self.with_retries(attempt, expected, remedy, attempts_if_down=2)

    def with_retries(
        self,
        attempt: Callable[[], T],
        expected: str,
        remedy: str = "",
        attempts_if_down: int = ATTEMPTS,
    ) -> T:
        """Call `attempt`, which makes a request, and retry it after transient errors.

        The final error is raised as a `SpecdecError`. Its message names `expected` if the response
        lacks that content, and ends with `remedy` after an HTTP error status. `attempts_if_down`
        limits the attempts while the server is unreachable.
        """

        def should_stop(state: RetryCallState) -> bool:
            error = state.outcome.exception() if state.outcome else None
            is_unreachable = isinstance(error, httpx.TransportError)
            return stop_after_attempt(attempts_if_down if is_unreachable else ATTEMPTS)(state)

        retrying = Retrying(
            retry=retry_if_exception(_is_transient),
            stop=should_stop,
            wait=self._backoff_seconds,
            reraise=True,
        )
        with self._explaining_errors(expected, remedy):
            return retrying(attempt)

    def _backoff_seconds(self, state: RetryCallState) -> float:
        """Count a retry, and return the wait: Retry-After with jitter, or exponential backoff."""
        self.retries += 1
        requested = _retry_after_seconds(state.outcome.exception() if state.outcome else None)
        max_jitter = FIRST_WAIT if requested else MAX_BACKOFF_SECONDS
        return requested + wait_random_exponential(FIRST_WAIT, max_jitter)(state)

    @contextmanager
    def _explaining_errors(self, expected: str, remedy: str) -> Iterator[None]:
        """Convert HTTP and parsing errors in the block to `SpecdecError`s that show no secrets."""
        try:
            yield
        except httpx.HTTPStatusError as error:
            explained = self._status_error(error, remedy)
        except httpx.HTTPError as error:
            explained = ServerDown(
                f"The connection to {self.url} failed: {self._redact(first_line(error))}. "
                "Check the URL, and that the server is up."
            )
        except UnfinishedRequest as error:
            explained = SpecdecError(
                f"{self.url} did not finish a request ({self._redact(str(error))}). Check its log, "
                "and run again."
            )
        except SpecdecError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            explained = SpecdecError(
                f"The reply of {self.url} lacks the {expected} "
                f"({self._redact(first_line(error))}). Check the server's log, and use a recent "
                "version, with no proxy that drops fields."
            )
        else:
            return
        # The original error is not chained, because its text may contain the URL's query.
        raise explained from None

    def _status_error(self, error: httpx.HTTPStatusError, remedy: str) -> SpecdecError:
        """Return the error for an HTTP status: `ServerDown`, `RequestRejected` or a plain one."""
        status = error.response.status_code
        remedy = STATUS_REMEDIES.get(status) or remedy or DEFAULT_REMEDY
        message = (
            f"{self.url} answered {error.request.url.path} with status {status}: "
            f"{self._redact(error.response.text)}. {remedy}"
        )
        if status in SERVER_DOWN_STATUS_CODES:
            return ServerDown(message)
        if status in BAD_REQUEST_STATUS_CODES:
            return RequestRejected(message)
        return SpecdecError(message)

    def _redact(self, text: str) -> str:
        """Return the start of a server's `text` on one line, with any echoed secret masked."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:300]


def _retry_after_seconds(error: BaseException | None) -> float:
    """Return the wait that an error response's Retry-After number or date asks for, or 0."""
    if not isinstance(error, httpx.HTTPStatusError):
        return 0.0
    header = error.response.headers.get("Retry-After", "").strip()
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    date = parsedate_tz(header)
    return max(0.0, mktime_tz(date) - time()) if date else 0.0


def _is_transient(error: BaseException) -> bool:
    """Return whether a request that failed with `error` is worth retrying."""
    if isinstance(error, httpx.HTTPStatusError):
        is_retryable = error.response.status_code in RETRYABLE_STATUS_CODES
        return is_retryable and _retry_after_seconds(error) <= MAX_RETRY_AFTER_SECONDS
    return isinstance(error, httpx.TransportError | UnfinishedRequest)


def concurrently(
    work: Callable[[int], T], count: int, threads: int, cancelled: threading.Event | None = None
) -> Iterator[tuple[int, T]]:
    """Call `work(index)` for each index below `count` in threads, and yield `(index, result)`.

    Results come in the order in which they finish, and the first error is raised. The threads
    wait for a slow consumer, so that no more results pile up than there are threads. Setting
    `cancelled` raises `CancelledError`.
    """
    indices = iter(range(count))
    stopped = threading.Event()
    free_slots = threading.Semaphore(threads + 1)
    outcomes: queue.SimpleQueue[tuple[int, T] | Exception] = queue.SimpleQueue()

    def worker() -> None:
        try:
            for index in indices:
                free_slots.acquire()
                if stopped.is_set():
                    return
                outcomes.put((index, work(index)))
        except Exception as error:
            outcomes.put(error)

    try:
        # A thread pool is joined at exit, so a stalled server would keep the process alive.
        for _ in range(min(threads, count)):
            threading.Thread(target=worker, daemon=True).start()
        for _ in range(count):
            outcome = None
            while outcome is None:
                if cancelled and cancelled.is_set():
                    raise CancelledError
                with suppress(queue.Empty):
                    outcome = outcomes.get(timeout=CANCEL_POLL_SECONDS)
            if isinstance(outcome, Exception):
                raise outcome
            free_slots.release()
            yield outcome
    finally:
        stopped.set()
        free_slots.release(threads)
