"""uvicorn, with time limits on peers that stop reading or sending, and on shutting down."""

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
"""A peer loses its connection if it takes none of its reply for this long, or sends no request."""
EXIT_SECONDS = 10.0
"""How long the process may take to exit, once the open requests have had their time."""


class _Connection(H11Protocol):
    """Drops a stalled peer. The application sees that as a client that has left, and frees its rows."""

    _stall_timer: asyncio.TimerHandle | None = None
    _request_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that writing pauses whenever the socket is full.
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._stall_timer)
        _cancel(self._request_timer)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reader()

    def resume_writing(self) -> None:
        _cancel(self._stall_timer)
        super().resume_writing()

    def _await_reader(self) -> None:
        unsent = self.transport.get_write_buffer_size()

        def check() -> None:
            if self.transport.get_write_buffer_size() < unsent:
                self._await_reader()
            else:
                self.transport.abort()

        self._stall_timer = self.loop.call_later(STALL_SECONDS, check)

    def _await_request(self) -> None:
        def check() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        _cancel(self._request_timer)
        self._request_timer = self.loop.call_later(STALL_SECONDS, check)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()


class HttpServer(uvicorn.Server):
    """After a signal, the open requests have `shutdown_seconds` to finish. Call `disarm` once all else has ended."""

    def __init__(self, app: ASGIApp, shutdown_seconds: float) -> None:
        super().__init__(uvicorn.Config(app, http=_Connection, log_level="warning", lifespan="off", ws="none"))
        self._shutdown_seconds = shutdown_seconds
        self._last_resort = threading.Timer(shutdown_seconds + EXIT_SECONDS, _exit_now)
        self._last_resort.daemon = True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            self._last_resort.start()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._shutdown_seconds, self._drop_connections)
        await super().shutdown(sockets)

    def disarm(self) -> None:
        self._last_resort.cancel()

    def _drop_connections(self) -> None:
        connections = list(self.server_state.connections)
        log.warning("%d requests were cut off, as --shutdown-timeout has passed.", len(connections))
        for connection in connections:
            connection.transport.abort()


def _exit_now() -> None:
    log.error("A step or a write is still under way, and the server exits without it.")
    os._exit(1)
