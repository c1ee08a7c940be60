"""The drafter that runs each kind of head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from specdec.drafters.base import Drafter
from specdec.drafters.head import HeadDrafter
from specdec.drafters.parallel import ParallelDrafter
from specdec.drafters.sequential import SequentialDrafter
from specdec.heads.base import Head
from specdec.heads.io import HeadSource
from specdec.target.model import Target

DRAFTERS: dict[str, type[HeadDrafter]] = {
    "eagle3": SequentialDrafter,
    "peagle": ParallelDrafter,
    "mtp": SequentialDrafter,
}


def drafter_for(head: Head, target: Target) -> HeadDrafter:
    return DRAFTERS[head.config.specdec.kind](head, target)


@dataclass(frozen=True)
class DrafterSource:
    """A drafter that has been found and checked against its target, with no weights loaded yet."""

    name: str
    build: Callable[[Target], Drafter[Any]]
    heads: tuple[HeadSource, ...] = ()
    """The trained heads in it."""
    exact: bool = True
    """False if its output is not the target's."""

    @classmethod
    def of_head(cls, head: HeadSource) -> "DrafterSource":
        return cls(head.name, lambda target: drafter_for(head.load(target), target), (head,))
