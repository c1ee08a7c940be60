"""One cache for a long job of plain calls, which holds short prompts as many rows and long ones as few."""

from typing import NamedTuple

from specdec.engine.runner import PLAIN_SCRATCH, Batch, Room, capacity_for, new_runners
from specdec.target.model import Target


class Job(NamedTuple):
    """What is known of all the calls in advance. Lengths count a prompt with its longest possible answer."""

    tokens: int
    """The size of the cache. It grows to hold the longest row, and shrinks to what a call can fill."""
    prompts: int
    """The most in one call."""
    shortest: int
    longest: int


class SharedCache:
    """The memory is allocated once, and each division of it into rows keeps its graphs."""

    def __init__(self, target: Target, job: Job, graphs: bool) -> None:
        self._target, self._job, self._graphs = target, job, graphs
        least, most = self._capacity(job.shortest), self._capacity(job.longest)
        rows, slots = self._rows(least), min(max(job.tokens, most), job.prompts * most)
        self._memory = target.new_cache(rows, -(-slots // rows))
        self._runners = new_runners(target.device) if graphs else None
        self._batches: dict[int, Batch] = {}

    def batch(self, length: int) -> Batch:
        """As many rows of this length as fit."""
        capacity = self._capacity(length)
        if capacity not in self._batches:
            room = Room(self._rows(capacity), length, 0, {})
            self._batches[capacity] = Batch(self._target, {}, room, self._runners, self._memory)
        return self._batches[capacity]

    def _capacity(self, length: int) -> int:
        return capacity_for(min(length, self._target.context) + PLAIN_SCRATCH, self._graphs)

    def _rows(self, capacity: int) -> int:
        return min(max(1, self._job.tokens // capacity), self._job.prompts)
