"""Several servers of one target: each request goes to the least busy, and one that restarts is waited for."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from time import monotonic
from typing import Generic, Protocol, TypeVar

from specdec.clients.connection import ATTEMPTS, Result, ServerDown, concurrently
from specdec.errors import SpecdecError

log = logging.getLogger(__name__)

POLL_SECONDS = 5
CLOSING_SECONDS = 10
"""How long `close` waits for the requests in flight. A stalled server must not keep a run from ending."""


class Member(Protocol):
    url: str

    def check(self) -> None:
        """Raises a `SpecdecError` unless the server is up and serves what it must."""


Server = TypeVar("Server", bound=Member)


class ServerPool(Generic[Server]):
    """`patience` is how many seconds requests wait while no server is up. With none, a server that is down is fatal."""

    def __init__(self, servers: Sequence[Server], concurrency: int, patience: float = 0) -> None:
        self.servers, self._concurrency, self._patience = servers, concurrency, patience
        self._busy: Counter[Server] = Counter()
        self._down: set[Server] = set()
        self._fault: SpecdecError | None = None
        self._changed, self._closed = threading.Condition(), threading.Event()

    def each(self, work: Callable[[Server, int], Result], count: int) -> Iterator[tuple[int, Result]]:
        """Each number below `count` with its result, as they finish."""
        return concurrently(lambda number: self._run(work, number), count, self._concurrency, self._closed)

    def close(self) -> None:
        """No further request starts. Those in flight may finish, since each must delete the file that it causes."""
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._busy.total(), CLOSING_SECONDS)

    def _run(self, work: Callable[[Server, int], Result], number: int) -> Result:
        for attempt in range(ATTEMPTS):
            server = self._take()
            try:
                result = work(server, number)
                break
            except ServerDown:
                if not self._patience or attempt == ATTEMPTS - 1:
                    raise
                self._set_aside(server)
            finally:
                self._release(server)
        return result

    def _take(self) -> Server:
        def settled() -> bool:
            return bool(self._fault) or self._closed.is_set() or len(self._down) < len(self.servers)

        with self._changed:
            if not self._changed.wait_for(settled, self._patience):
                urls = " or ".join(server.url for server in self.servers)
                self._fault = ServerDown(
                    f"No server has answered for {self._patience / 60:g} minutes. Start {urls} again, and rerun, "
                    "which keeps the work so far."
                )
                self._changed.notify_all()
            if self._fault:
                raise self._fault
            if self._closed.is_set():
                raise CancelledError
            server = min((each for each in self.servers if each not in self._down), key=self._busy.__getitem__)
            self._busy[server] += 1
            return server

    def _release(self, server: Server) -> None:
        with self._changed:
            self._busy[server] -= 1
            self._changed.notify_all()

    def _set_aside(self, server: Server) -> None:
        with self._changed:
            if server not in self._down:
                self._down.add(server)
                log.warning("%s does not answer. Its requests go to another server, or wait for it.", server.url)
                threading.Thread(target=self._await, args=(server,), daemon=True).start()

    def _await(self, server: Server) -> None:
        """A server that comes back is checked anew, since it may have been started with other settings."""
        start, fault = monotonic(), None
        while not self._closed.wait(POLL_SECONDS):
            with self._changed:
                if self._fault or self._closed.is_set():
                    return
                self._busy[server] += 1
            try:
                server.check()
            except ServerDown:
                continue
            except SpecdecError as error:
                fault = ServerDown(str(error))
            else:
                log.info("%s is back after %.0f seconds.", server.url, monotonic() - start)
            finally:
                self._release(server)
            with self._changed:
                self._fault = self._fault or fault
                self._down.discard(server)
                self._changed.notify_all()
            return
