"""The one HTTP client for serving engines: the address and its secrets, retries, and errors that a user can act on."""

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
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from specdec.errors import SpecdecError, first_line
from specdec.support.urls import without_secrets

Result = TypeVar("Result")
KEY_VARIABLE = "SPECDEC_SERVER_API_KEY"
"""Not OPENAI_API_KEY, which in most shells holds a key that only OpenAI may see."""
CONNECT_SECONDS, LIST_SECONDS, CANCEL_SECONDS = 10, 30, 0.5
ATTEMPTS, FIRST_WAIT, LONGEST_WAIT = 6, 0.5, 30
LONGEST_RETRY_AFTER = 600
"""A server that asks for a longer wait than this is not waited for."""
RETRYABLE_STATUS_CODES = {408, 429, 500, 502, 503, 504}
NOT_UP, REFUSALS = {502, 503, 504}, {400, 422}
REMEDIES = {
    **dict.fromkeys((401, 403), f"Set {KEY_VARIABLE} to its key."),
    **dict.fromkeys((429, 503), "It is overloaded or limits its rate. Lower the concurrency, or run again later."),
}


class Unfinished(Exception):
    """The server gave up on an answer, which is worth asking for again."""


class ServerDown(SpecdecError):
    """The server cannot be reached, or its proxy says so."""


class RequestRefused(SpecdecError):
    """The server finds fault with this request, and may well answer others."""


class Connection:
    """`seconds` is how long a reply may take. Call `close` when done."""

    def __init__(self, url: str, seconds: float) -> None:
        self.url = without_secrets(url).rstrip("/").removesuffix("/v1")
        """The address without its password or query, for messages and reports."""
        try:
            given, address = httpx.URL(url), httpx.URL(self.url)
        except httpx.InvalidURL:
            given = address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise SpecdecError(f"The server '{self.url}' is not a URL. Write it as http://HOST:PORT.")
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise SpecdecError(f"{KEY_VARIABLE} holds characters that no key has. Set it to the key alone.")
        self._secrets = [secret for secret in (key, given.password, *given.params.values()) if secret]
        self.retries = 0
        self.http = httpx.Client(
            base_url=address,
            params=given.params,
            auth=(given.username, given.password) if given.userinfo else None,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(seconds, connect=CONNECT_SECONDS),
            # Each request gets a connection of its own, because the engines drop idle ones unannounced.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )

    def close(self) -> None:
        self.http.close()

    def models(self) -> dict[str, dict[str, Any]]:
        """The card of each served model, by its name."""
        return self.get("v1/models", "list of models", lambda reply: {m["id"]: m for m in reply.json()["data"]})

    def get(
        self, path: str, expected: str, read: Callable[[httpx.Response], Result], remedy: str = "", **query: str
    ) -> Result:
        """Read a small document. A server that is not there at all is tried only twice."""

        def attempt() -> Result:
            return read(
                self.http.get(path, params=self.http.params.merge(query), timeout=LIST_SECONDS).raise_for_status()
            )

        return self.ask(attempt, expected, remedy, tries_if_down=2)

    def ask(
        self, attempt: Callable[[], Result], expected: str, remedy: str = "", tries_if_down: int = ATTEMPTS
    ) -> Result:
        """Run a request, again after faults that may pass. What is `expected` is named if the reply lacks it."""

        def gives_up(state: RetryCallState) -> bool:
            unreachable = state.outcome is not None and isinstance(state.outcome.exception(), httpx.TransportError)
            return stop_after_attempt(tries_if_down if unreachable else ATTEMPTS)(state)

        retrying = Retrying(retry=retry_if_exception(_may_pass), stop=gives_up, wait=self._wait, reraise=True)
        with self._explaining_errors(expected, remedy):
            return retrying(attempt)

    def _wait(self, state: RetryCallState) -> float:
        self.retries += 1
        asked = _retry_after(state.outcome.exception() if state.outcome else None)
        return asked + wait_random_exponential(FIRST_WAIT, FIRST_WAIT if asked else LONGEST_WAIT)(state)

    @contextmanager
    def _explaining_errors(self, expected: str, remedy: str) -> Iterator[None]:
        kind = SpecdecError
        try:
            yield
        except httpx.HTTPStatusError as error:
            status, path = error.response.status_code, error.request.url.path
            kind = ServerDown if status in NOT_UP else RequestRefused if status in REFUSALS else SpecdecError
            remedy = REMEDIES.get(status) or remedy or "Check the server's log, and that the prompts fit its context."
            fault = f"{self.url} answered {path} with status {status}: {self._shown(error.response.text)}. {remedy}"
        except httpx.HTTPError as error:
            cause, kind = self._shown(first_line(error)), ServerDown
            fault = f"The connection to {self.url} failed: {cause}. Check the URL, and that the server is up."
        except Unfinished as error:
            fault = f"{self.url} did not finish a request ({self._shown(str(error))}). Check its log, and run again."
        except SpecdecError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            fault = (
                f"The reply of {self.url} lacks the {expected} ({self._shown(first_line(error))}). Check the server's "
                "log, and use a recent version, with no proxy that drops fields."
            )
        else:
            return
        # The cause's own text may hold the URL's query.
        raise kind(fault) from None

    def _shown(self, text: str) -> str:
        """The start of a server's text, which may repeat a secret that it was sent."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return " ".join(text.split())[:300]


def _retry_after(error: BaseException | None) -> float:
    """The seconds that a reply asks us to wait, as a number or as a date."""
    text = error.response.headers.get("Retry-After", "").strip() if isinstance(error, httpx.HTTPStatusError) else ""
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    return max(0.0, mktime_tz(date) - time()) if (date := parsedate_tz(text)) else 0.0


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in RETRYABLE_STATUS_CODES and _retry_after(error) <= LONGEST_RETRY_AFTER
    return isinstance(error, httpx.TransportError | Unfinished)


def concurrently(
    work: Callable[[int], Result], count: int, threads: int, cancelled: threading.Event | None = None
) -> Iterator[tuple[int, Result]]:
    """Yield each number below `count` with its result, as they finish. The first error ends it.

    The threads wait for a slow reader, so that no more results pile up than there are threads.
    A thread pool would be joined at exit, so a stalled server would keep it alive. These threads are not.
    """
    numbers, ended = iter(range(count)), threading.Event()
    room = threading.Semaphore(threads + 1)
    finished: queue.SimpleQueue[tuple[int, Result] | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            for number in numbers:
                room.acquire()
                if ended.is_set():
                    return
                finished.put((number, work(number)))
        except Exception as error:
            finished.put(error)

    try:
        for _ in range(min(threads, count)):
            threading.Thread(target=run, daemon=True).start()
        for _ in range(count):
            outcome = None
            while outcome is None:
                if cancelled and cancelled.is_set():
                    raise CancelledError
                with suppress(queue.Empty):
                    outcome = finished.get(timeout=CANCEL_SECONDS)
            if isinstance(outcome, Exception):
                raise outcome
            room.release()
            yield outcome
    finally:
        ended.set()
        room.release(threads)
