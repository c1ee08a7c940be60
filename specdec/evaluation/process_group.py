"""The interface through which several processes share one evaluation."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class ProcessGroup(Protocol):
    """The processes that share an evaluation."""

    @property
    def is_main(self) -> bool:
        """Return whether this is the main process, which shows the progress."""

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's share of `items`."""

    def all_gather(self, items: list[Item]) -> list[Item]:
        """Return the concatenation of every process's `items`. All processes must call it."""


class SingleProcess:
    """The `ProcessGroup` of an evaluation that runs in one process."""

    is_main = True

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return all `items`, since there is no other process to share them with."""
        return items

    def all_gather(self, items: list[Item]) -> list[Item]:
        """Return `items` unchanged, since there is no other process to gather from."""
        return items
