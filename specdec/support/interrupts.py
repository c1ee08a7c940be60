"""Ctrl-C in the command line."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from specdec.errors import SpecdecError

INTERRUPTED = 130
GRACE_SECONDS = 2
_saving = threading.Lock()


def leave_promptly_when_interrupted() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)


def _interrupt(*_: object) -> NoReturn:
    """Unwind as usual, but leave all the same if a library then waits for threads that are stuck in a download."""
    timer = threading.Timer(GRACE_SECONDS, _leave)
    timer.daemon = True
    timer.start()
    raise KeyboardInterrupt


def _leave() -> None:
    with _saving:
        os._exit(INTERRUPTED)


@contextmanager
def interrupts_unmasked() -> Iterator[None]:
    """An interrupt can land where cleaning up then fails, as between two steps of a lock. It is still an interrupt."""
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
def saving() -> Iterator[None]:
    """After an interrupt, the process does not leave until this block has ended."""
    with _saving:
        yield


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    in_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if in_main else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
