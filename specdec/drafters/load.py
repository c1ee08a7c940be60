"""From a drafter's name to the parts that the engine runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from specdec.drafters.ahead import Place
from specdec.drafters.assistant import AssistantDrafter
from specdec.drafters.block import BlockDrafter
from specdec.drafters.head import HeadDrafter
from specdec.drafters.parallel import ParallelDrafter
from specdec.drafters.parse import SYNTHETIC, Build, Proposer, kind_of, training_free
from specdec.drafters.sequential import SequentialDrafter
from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.io import HeadSource
from specdec.target.info import TargetInfo
from specdec.target.model import Target

DRAFTERS: dict[str, type[HeadDrafter]] = {
    "sequential": SequentialDrafter,
    "parallel": ParallelDrafter,
    "block": BlockDrafter,
    "assistant": AssistantDrafter,
}


def drafter_for(head: Head, target: Target) -> HeadDrafter:
    return DRAFTERS.get(head.drafter, head.drafter)(head, target)


def part_names(name: str) -> list[str]:
    """The drafters in a mix. A folder's name may hold a plus sign too, so the longest existing path counts as one."""
    pieces, parts = name.split("+"), []
    while pieces:
        joins = ("+".join(pieces[:count]) for count in range(len(pieces), 1, -1))
        parts.append(next((join for join in joins if Path(join.removeprefix("model:")).is_dir()), pieces[0]))
        del pieces[: parts[-1].count("+") + 1]
    if not all(part.strip() for part in parts):
        raise SpecdecError(f"The drafter '{name}' has an empty part. Write a mix as A+B, as in HEAD+suffix.")
    return [part.strip() for part in parts]


@dataclass(frozen=True)
class DrafterSource:
    """A drafter or a mix that has been found and checked against its target, with no weights loaded yet."""

    name: str
    parts: dict[str, Build]
    heads: tuple[HeadSource, ...] = ()
    """The trained heads in it."""
    ahead: bool = False
    """Whether it drafts while the target verifies."""
    sparse_verify: int = 0

    @classmethod
    def of(
        cls,
        name: str,
        heads: Mapping[str, HeadSource],
        info: TargetInfo,
        place: Place | None = None,
        sparse_verify: int = 0,
    ) -> "DrafterSource":
        """`heads` holds each part that is a head, fitted to the target."""
        names = part_names(name)
        if place and list(map(kind_of, names)) != ["model"]:
            raise SpecdecError(f"--draft-device is for a draft model, which '{name}' is not. Give --drafter model:ID.")
        parts = {part: _loader(heads[part]) if part in heads else training_free(part, info, place) for part in names}
        return cls(name, parts, tuple(heads[part] for part in parts if part in heads), bool(place), sparse_verify)

    @classmethod
    def of_head(cls, head: HeadSource) -> "DrafterSource":
        return cls(head.name, {head.name: _loader(head)}, (head,))

    @property
    def exact(self) -> bool:
        """False if its output is not the target's."""
        return not self.sparse_verify and all(kind_of(part) != SYNTHETIC for part in self.parts)

    def build(self, target: Target) -> list[Proposer]:
        return [build(target) for build in self.parts.values()]


def _loader(head: HeadSource) -> Build:
    return lambda target: drafter_for(head.load(target), target)
