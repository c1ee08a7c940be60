"""Save a lookup's cache file in a background thread, so that decoding never waits for the disk."""

import logging
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from specdec.errors import first_line

log = logging.getLogger(__name__)

SAVE_DELAY_SECONDS = 1.0
"""The outputs that finish within this time share one write."""


class CacheWriter:
    """Keeps the latest `capacity` tokens, and passes them to `write` as int32 bytes in a thread.

    A write that fails only logs a warning, in which `name` describes the file.
    """

    def __init__(
        self, name: str, tokens: Sequence[int], capacity: int, write: Callable[[bytes], None]
    ) -> None:
        self._name = name
        self._capacity = capacity
        self._write = write
        self._tokens = array("i", tokens)
        # Python joins the thread at exit, so the last write is always made.
        self._executor = ThreadPoolExecutor(1, "lookup-cache")
        self._lock = threading.Lock()
        self._flush_requested = threading.Event()
        self._latest_save: Future[None] | None = None
        self._has_unsaved = False
        self._last_write_failed = False

    def add(self, tokens: Sequence[int]) -> None:
        """Append tokens, drop the oldest beyond the capacity, and schedule a write."""
        with self._lock:
            self._tokens.extend(tokens)
            del self._tokens[: -self._capacity]
            if not self._has_unsaved:
                self._latest_save = self._executor.submit(self._save)
                self._has_unsaved = True

    def flush(self) -> None:
        """Wait until the file holds every token that has been added, or the write has failed."""
        with self._lock:
            latest_save = self._latest_save
            if self._has_unsaved:
                self._flush_requested.set()
        if latest_save:
            latest_save.result()

    def _save(self) -> None:
        """Wait for the delay or a flush, then write the tokens. Warn once per run of failures."""
        self._flush_requested.wait(SAVE_DELAY_SECONDS)
        with self._lock:
            self._flush_requested.clear()
            snapshot = self._tokens.tobytes()
            self._has_unsaved = False
        try:
            self._write(snapshot)
            self._last_write_failed = False
        except Exception as error:
            if not self._last_write_failed:
                log.warning(
                    "%s cannot be saved, and is tried again after each request: %s",
                    self._name,
                    first_line(error),
                )
            self._last_write_failed = True
