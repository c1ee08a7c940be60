"""Balance requests over several servers of one target, and wait for a server that restarts."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from time import monotonic
from typing import Generic, Protocol, TypeVar

from specdec.clients.connection import ATTEMPTS, ServerDown, concurrently
from specdec.errors import SpecdecError

log = logging.getLogger(__name__)

POLL_SECONDS = 5
"""How often a server that is down is checked."""
CLOSING_SECONDS = 10
"""How long `close` waits for requests in flight, so that a stalled server cannot block the exit."""


class PoolMember(Protocol):
    """What a pool needs of each server's client."""

    url: str

    def check(self) -> None:
        """Raise a `SpecdecError` unless the server is up and serves the right model."""


ServerT = TypeVar("ServerT", bound=PoolMember)
T = TypeVar("T")


class ServerPool(Generic[ServerT]):
    """Runs up to `concurrency` requests at once, each on the least busy server that is up.

    `patience` is how many seconds requests wait while all servers are down. If it is 0, any server
    that is down is a fatal error.
    """

    def __init__(self, servers: Sequence[ServerT], concurrency: int, patience: float = 0) -> None:
        self.servers = servers
        self._concurrency = concurrency
        self._patience = patience
        self._in_flight: Counter[ServerT] = Counter()
        self._down: set[ServerT] = set()
        self._fatal_error: SpecdecError | None = None
        self._state_changed = threading.Condition()
        self._closed = threading.Event()

    def map_unordered(
        self, work: Callable[[ServerT, int], T], count: int
    ) -> Iterator[tuple[int, T]]:
        """Call `work(server, index)` for each index below `count`, and yield `(index, result)`.

        Results come in the order in which they finish.
        """
        return concurrently(
            lambda index: self._run(work, index),
            count,
            self._concurrency,
            self._closed,
        )

    def close(self) -> None:
        """Start no further requests, and wait up to `CLOSING_SECONDS` for those in flight.

        They are allowed to finish, because each must delete its file of hidden states.
        """
        with self._state_changed:
            self._closed.set()
            self._state_changed.notify_all()
            self._state_changed.wait_for(lambda: not self._in_flight.total(), CLOSING_SECONDS)

    def _run(self, work: Callable[[ServerT, int], T], index: int) -> T:
        """Return `work(server, index)`, retrying on the next available server if one is down."""
        for attempt in range(ATTEMPTS):
            server = self._acquire()
            try:
                result = work(server, index)
                break
            except ServerDown:
                if not self._patience or attempt == ATTEMPTS - 1:
                    raise
                self._mark_down(server)
            finally:
                self._release(server)
        return result

    def _acquire(self) -> ServerT:
        """Reserve and return the least busy server that is up, waiting for one if all are down.

        Raises `ServerDown` once the pool's patience runs out, and `CancelledError` if it is closed.
        """

        def can_proceed() -> bool:
            any_is_up = len(self._down) < len(self.servers)
            return any_is_up or bool(self._fatal_error) or self._closed.is_set()

        with self._state_changed:
            if not self._state_changed.wait_for(can_proceed, self._patience):
                urls = " or ".join(server.url for server in self.servers)
                self._fatal_error = ServerDown(
                    f"No server has answered for {self._patience / 60:g} minutes. Start {urls} "
                    "again, and rerun, which keeps the work so far."
                )
                self._state_changed.notify_all()
            if self._fatal_error:
                raise self._fatal_error
            if self._closed.is_set():
                raise CancelledError
            available = [server for server in self.servers if server not in self._down]
            server = min(available, key=self._in_flight.__getitem__)
            self._in_flight[server] += 1
            return server

    def _release(self, server: ServerT) -> None:
        """Record that one of a server's requests has ended."""
        with self._state_changed:
            self._in_flight[server] -= 1
            self._state_changed.notify_all()

    def _mark_down(self, server: ServerT) -> None:
        """Stop sending requests to a server, and start a thread that waits for it to come back."""
        with self._state_changed:
            if server in self._down:
                return
            self._down.add(server)
            log.warning(
                "%s does not answer. Its requests go to another server, or wait for it.", server.url
            )
            threading.Thread(target=self._poll_until_up, args=(server,), daemon=True).start()

    def _poll_until_up(self, server: ServerT) -> None:
        """Poll a server that is down, and return it to the pool once it passes its `check`.

        It may have been restarted with other settings. If it is up but fails the check, the whole
        pool fails with that error.
        """
        start = monotonic()
        check_error = None
        while not self._closed.wait(POLL_SECONDS):
            with self._state_changed:
                if self._fatal_error or self._closed.is_set():
                    return
                self._in_flight[server] += 1
            try:
                server.check()
            except ServerDown:
                continue
            except SpecdecError as error:
                check_error = ServerDown(str(error))
            else:
                log.info("%s is back after %.0f seconds.", server.url, monotonic() - start)
            finally:
                self._release(server)
            with self._state_changed:
                self._fatal_error = self._fatal_error or check_error
                self._down.discard(server)
                self._state_changed.notify_all()
            return
