"""Guard a long run against a second job, signals, a lack of memory and compiler errors."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from specdec.errors import SpecdecError, first_line

LOADING_OOM_REMEDY = "Split the target over more GPUs with target.gpus, or use a quantised one"
GENERATION_OOM_REMEDY = "Lower data.batch_tokens"
TRAINING_OOM_REMEDY = "Lower train.pack_rows, or set train.checkpoint_activations"


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Hold an exclusive lock on the folder, and raise at once if another job holds it.

    The operating system releases the lock however its holder ends, so a lock is never stale.
    """
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise SpecdecError(
            f"Another job is using {folder}. "
            "Wait for it, stop it, or give this one another --output."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Record SIGTERM and SIGINT in the yielded list, so that the current step can finish.

    In a single process, a Ctrl-C after an earlier signal interrupts at once. Outside the main
    thread, nothing is recorded.
    """
    received: list[int] = []

    def record_signal(number: int, _frame: Any) -> None:
        # A launcher passes the terminal's Ctrl-C on, so its processes get each one twice.
        if number == signal.SIGINT and received and not torch.distributed.is_initialized():
            raise KeyboardInterrupt
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous_handlers = {number: signal.signal(number, record_signal) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def exit_for_signal(number: int | None) -> None:
    """Raise `KeyboardInterrupt` for SIGINT, and otherwise exit with the status of a SIGTERM.

    `number` is None if it was another process that received the signal.
    """
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + signal.SIGTERM)


@contextmanager
def explain_oom(work: str, remedy: str) -> Iterator[None]:
    """Turn an out-of-memory error into a `SpecdecError` that names the `work` and the `remedy`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator raises a plain RuntimeError.
        is_cpu_oom = "allocate memory" in str(error)
        if not (is_cpu_oom or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise SpecdecError(
            f"Memory ran out while {work}. {remedy}; then rerun, which keeps the work so far."
        ) from error


@contextmanager
def explain_compile_errors() -> Iterator[None]:
    """Turn an error of `torch.compile` into a `SpecdecError` that says how to train without it."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise
        raise SpecdecError(
            f"The training step did not compile: {first_line(error)}. "
            "Set train.compile to false, and rerun."
        ) from error
