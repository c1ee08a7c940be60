"""Count and name the rows of a batch job whose own schema failed, so that the job can go on without them."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)

FAILED = "whose schema could not be followed"
"""The reason that such rows are counted under."""
MOST_NAMED = 10


class Failures:
    """Warns of each of the first few rows, once."""

    def __init__(self) -> None:
        self.places: set[str] = set()

    def __len__(self) -> int:
        return len(self.places)

    def add(self, place: str, error: Exception) -> None:
        if place not in self.places and len(self.places) < MOST_NAMED:
            log.warning("Skipped %s. %s", place, error)
        self.places.add(place)

    def merge(self, places: Iterable[str]) -> None:
        """Count those of other processes, which have named them."""
        self.places.update(places)
