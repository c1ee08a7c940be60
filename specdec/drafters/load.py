"""Resolve a drafter's name, and build the proposers that the engine runs."""

from collections.abc import Mapping
from dataclasses import dataclass

from specdec.drafters.assistant import AssistantDrafter
from specdec.drafters.block import BlockDrafter
from specdec.drafters.draft_device import DraftDevice
from specdec.drafters.head import HeadDrafter
from specdec.drafters.names import drafter_kind, split_drafter_name
from specdec.drafters.parallel import ParallelDrafter
from specdec.drafters.parse import SYNTHETIC, Proposer, ProposerFactory, training_free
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
    """Wrap a head in the drafter that `head.drafter` gives, as a class or a key of `DRAFTERS`."""
    drafter_class = DRAFTERS.get(head.drafter, head.drafter)
    return drafter_class(head, target)


@dataclass(frozen=True)
class DrafterSource:
    """A drafter or a mix that has been found and checked against its target, but not loaded."""

    name: str
    parts: dict[str, ProposerFactory]
    """The function that builds each proposer, by the proposer's name."""
    heads: tuple[HeadSource, ...] = ()
    """The trained heads among the proposers."""
    has_draft_device: bool = False
    """Whether it drafts on a separate device, while the target verifies."""
    sparse_verify: int = 0
    """The token budget of sparse verification, or 0 for dense verification."""

    @classmethod
    def of(
        cls,
        name: str,
        heads: Mapping[str, HeadSource],
        info: TargetInfo,
        draft_device: DraftDevice | None = None,
        sparse_verify: int = 0,
    ) -> "DrafterSource":
        """Parse and check a drafter's name for the target that `info` describes.

        `heads` maps each proposer name that is a head to that head, already fitted to the target.
        """
        names = split_drafter_name(name)
        if draft_device and list(map(drafter_kind, names)) != ["model"]:
            raise SpecdecError(
                f"--draft-device is for a draft model, which '{name}' is not. "
                "Give --drafter model:ID."
            )
        factories = {}
        for proposer_name in names:
            if proposer_name in heads:
                factories[proposer_name] = _head_factory(heads[proposer_name])
            else:
                factories[proposer_name] = training_free(proposer_name, info, draft_device)
        used_heads = tuple(heads[head_name] for head_name in factories if head_name in heads)
        return cls(name, factories, used_heads, bool(draft_device), sparse_verify)

    @classmethod
    def of_head(cls, head: HeadSource) -> "DrafterSource":
        """Return the source of a drafter that consists of this one head."""
        return cls(head.name, {head.name: _head_factory(head)}, (head,))

    @property
    def exact(self) -> bool:
        """Whether the output is the target's, which sparse verification and `synthetic` break."""
        return not self.sparse_verify and all(
            drafter_kind(name) != SYNTHETIC for name in self.parts
        )

    def build(self, target: Target) -> list[Proposer]:
        """Load the weights of every proposer, and return the proposers."""
        return [factory(target) for factory in self.parts.values()]


def _head_factory(head: HeadSource) -> ProposerFactory:
    """Return a function that loads the head for a target and wraps it in its drafter."""
    return lambda target: drafter_for(head.load(target), target)
