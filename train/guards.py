"""What keeps a long run safe from a second job, a signal and a lack of memory."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from specdec.errors import SpecdecError, first_line

TO_LOAD = "Spread the target with target.gpus, or use a quantised one"
TO_ANSWER = "Lower data.batch_tokens"
TO_TRAIN = "Lower train.pack_rows, or set train.checkpoint_activations"


@contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """The system releases the lock however its holder ends, so none is ever stale."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise SpecdecError(
            f"Another job is using {folder}. Wait for it, stop it, or give this one another --output."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C in the list, so that the step in hand can finish. A second Ctrl-C acts at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        # A launcher passes the terminal's Ctrl-C on, so its processes get each one twice.
        if number == signal.SIGINT and received and not torch.distributed.is_initialized():
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def leave_as_signalled(number: int | None) -> None:
    """None stands for a signal that another process got."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + signal.SIGTERM)


@contextmanager
def explaining_memory(work: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise SpecdecError(
            f"Memory ran out while {work}. {remedy}; then rerun, which keeps the work so far."
        ) from error


@contextmanager
def explaining_compilation() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise
        raise SpecdecError(
            f"The training step did not compile: {first_line(error)}. Set train.compile to false, and rerun."
        ) from error
