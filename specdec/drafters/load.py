"""The drafter that runs each kind of head."""

from specdec.drafters.head import HeadDrafter
from specdec.drafters.parallel import ParallelDrafter
from specdec.drafters.sequential import SequentialDrafter
from specdec.heads.base import Head
from specdec.target.model import Target

DRAFTERS: dict[str, type[HeadDrafter]] = {
    "eagle3": SequentialDrafter,
    "peagle": ParallelDrafter,
    "mtp": SequentialDrafter,
}


def drafter_for(head: Head, target: Target) -> HeadDrafter:
    return DRAFTERS[head.config.specdec.kind](head, target)
