"""Save a lookup's remembered answers to its cache file, in a thread, so that decoding never waits for the disk."""

import logging
import threading
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from specdec.errors import first_line

log = logging.getLogger(__name__)

SAVE_SECONDS = 1.0
"""The answers that finish within this time share one write."""


class CacheWriter:
    """Keeps the latest `capacity` tokens, and hands them to `write`. A write that fails gives a warning."""

    def __init__(self, name: str, tokens: Sequence[int], capacity: int, write: Callable[[bytes], None]) -> None:
        self._name, self._capacity, self._write = name, capacity, write
        self._tokens = array("i", tokens)
        self._thread = ThreadPoolExecutor(1, "lookup-cache")  # Python joins it at exit, so the last write is made.
        self._lock, self._hurry = threading.Lock(), threading.Event()
        self._saving: Future[None] | None = None
        self._unsaved = self._failing = False

    def add(self, tokens: Sequence[int]) -> None:
        with self._lock:
            self._tokens.extend(tokens)
            del self._tokens[: -self._capacity]
            if not self._unsaved:
                self._unsaved, self._saving = True, self._thread.submit(self._save)

    def flush(self) -> None:
        """Wait until the file holds every token that has been added, or the write has failed."""
        with self._lock:
            saving = self._saving
            if self._unsaved:
                self._hurry.set()
        if saving:
            saving.result()

    def _save(self) -> None:
        self._hurry.wait(SAVE_SECONDS)
        with self._lock:
            self._hurry.clear()
            self._unsaved, snapshot = False, self._tokens.tobytes()
        try:
            self._write(snapshot)
            self._failing = False
        except Exception as error:
            if not self._failing:
                log.warning(
                    "%s cannot be saved, and is tried again after each answer: %s", self._name, first_line(error)
                )
            self._failing = True
