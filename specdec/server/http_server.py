"""Run uvicorn with timeouts for clients that stop reading or sending, and for shutting down."""

import asyncio
import logging
import os
import socket
import threading
from types import FrameType

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

STALL_SECONDS = 30.0
"""A client is disconnected if it reads none of its response, or sends no request, for this long."""
EXIT_SECONDS = 10.0
"""How long the process may take to exit, once the open requests have had their time."""


class _StallGuardedProtocol(H11Protocol):
    """uvicorn's HTTP/1.1 protocol, extended to drop a client that stalls for `STALL_SECONDS`.

    The application sees that as a disconnect, and aborts the client's requests.
    """

    _read_timer: asyncio.TimerHandle | None = None
    _request_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        """Set up the connection, and start the timeout for its first request."""
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that writing pauses whenever the socket is full.
        self._start_request_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        """Cancel both timeouts, and tear the connection down."""
        _cancel_timer(self._read_timer)
        _cancel_timer(self._request_timer)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        """Finish a response, and start the timeout for the next request."""
        super().on_response_complete()
        self._start_request_timer()

    def pause_writing(self) -> None:
        """Pause writing to a full socket, and start the timeout for the client to read."""
        super().pause_writing()
        self._start_read_timer()

    def resume_writing(self) -> None:
        """Cancel the timeout for the client to read, since the socket has drained, and resume."""
        _cancel_timer(self._read_timer)
        super().resume_writing()

    def _start_read_timer(self) -> None:
        """Abort the connection after `STALL_SECONDS`, unless the client reads: then wait again."""
        unsent_bytes = self.transport.get_write_buffer_size()

        def abort_if_stalled() -> None:
            if self.transport.get_write_buffer_size() < unsent_bytes:
                self._start_read_timer()
            else:
                self.transport.abort()

        self._read_timer = self.loop.call_later(STALL_SECONDS, abort_if_stalled)

    def _start_request_timer(self) -> None:
        """Close the connection after `STALL_SECONDS`, unless a request is in progress by then."""

        def close_if_idle() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        _cancel_timer(self._request_timer)
        self._request_timer = self.loop.call_later(STALL_SECONDS, close_if_idle)


def _cancel_timer(timer: asyncio.TimerHandle | None) -> None:
    """Cancel `timer`, if there is one."""
    if timer is not None:
        timer.cancel()


class HttpServer(uvicorn.Server):
    """A uvicorn server whose shutdown takes a bounded time.

    After a signal, the open requests have `shutdown_seconds` to finish. `EXIT_SECONDS` later the
    process is forced to exit, unless `cancel_forced_exit` has been called.
    """

    def __init__(self, app: ASGIApp, shutdown_seconds: float) -> None:
        config = uvicorn.Config(
            app, http=_StallGuardedProtocol, log_level="warning", lifespan="off", ws="none"
        )
        super().__init__(config)
        self._shutdown_seconds = shutdown_seconds
        self._forced_exit_timer = threading.Timer(shutdown_seconds + EXIT_SECONDS, _force_exit)
        self._forced_exit_timer.daemon = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Handle a signal to exit. The first one also starts the countdown to a forced exit."""
        if not self.should_exit:
            self._forced_exit_timer.start()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Shut down gracefully, but drop the connections still open after `shutdown_seconds`."""
        asyncio.get_running_loop().call_later(self._shutdown_seconds, self._drop_connections)
        await super().shutdown(sockets)

    def cancel_forced_exit(self) -> None:
        """Stop the countdown to a forced exit. Call this once all other cleanup has ended."""
        self._forced_exit_timer.cancel()

    def _drop_connections(self) -> None:
        """Abort every open connection, with a warning."""
        connections = list(self.server_state.connections)
        log.warning("%d requests were cut off, as --shutdown-timeout has passed.", len(connections))
        for connection in connections:
            connection.transport.abort()


def _force_exit() -> None:
    """End the process at once with status 1, without waiting for any thread."""
    log.error("An engine step or a log write is still running, and the server exits without it.")
    os._exit(1)
