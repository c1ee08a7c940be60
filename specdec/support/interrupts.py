"""Handle Ctrl-C and SIGTERM in the command line."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from specdec.errors import SpecdecError

INTERRUPTED = 130
"""The exit status after Ctrl-C."""
GRACE_SECONDS = 2
"""How long the process has to exit by itself after Ctrl-C."""
_exit_lock = threading.Lock()


def install_sigint_handler() -> None:
    """Install a SIGINT handler that raises `KeyboardInterrupt`, and forces an exit soon after.

    A handler other than Python's default is left in place.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _handle_sigint)


def _handle_sigint(*_: object) -> NoReturn:
    """Raise `KeyboardInterrupt`, and start a timer that ends the process after `GRACE_SECONDS`.

    Without the timer, a library could wait for ever on threads that are stuck in a download.
    """
    timer = threading.Timer(GRACE_SECONDS, _force_exit)
    timer.daemon = True
    timer.start()
    raise KeyboardInterrupt


def _force_exit() -> None:
    """End the process without cleanup, as soon as no `saving` block is running."""
    with _exit_lock:
        os._exit(INTERRUPTED)


@contextmanager
def unmask_interrupts() -> Iterator[None]:
    """Re-raise a `KeyboardInterrupt` in place of an exception that occurred while handling it.

    An interrupt can land where cleanup then fails, as between two steps of a lock. A
    `SpecdecError` or an `OSError` in the chain is a real failure, and is not replaced.
    """
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while isinstance(cause, Exception) and not isinstance(cause, SpecdecError | OSError):
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise


@contextmanager
def delay_forced_exit() -> Iterator[None]:
    """Delay the forced exit that follows Ctrl-C until this block has ended."""
    with _exit_lock:
        yield


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Make SIGTERM raise `KeyboardInterrupt` within the block. It works only in the main thread."""
    previous_handler = None
    if threading.current_thread() is threading.main_thread():
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)
