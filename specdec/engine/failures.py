"""Track the prompts of a batch job whose schema failed, so that the job can go on without them."""

import logging
from collections.abc import Iterable

log = logging.getLogger(__name__)

SCHEMA_FAILED = "whose schema could not be followed"
"""The skip reason that such prompts are counted under."""
MAX_WARNINGS = 10


class Failures:
    """The set of skipped prompts, each identified by its location, such as a file and a line."""

    def __init__(self) -> None:
        self.places: set[str] = set()

    def __len__(self) -> int:
        return len(self.places)

    def add(self, place: str, error: Exception) -> None:
        """Record that the prompt at `place` failed, and warn once about each of the first few."""
        if place not in self.places and len(self.places) < MAX_WARNINGS:
            log.warning("Skipped %s. %s", place, error)
        self.places.add(place)

    def merge(self, places: Iterable[str]) -> None:
        """Add the failures of other processes, which have already warned about them."""
        self.places.update(places)
