"""From what a user names as a drafter to the drafter itself, checked before any weights load."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specdec.drafters.base import Drafter
from specdec.drafters.sequential import SequentialDrafter
from specdec.heads.config import HeadConfig
from specdec.heads.io import find_head, load_head, read_config
from specdec.target.model import Target

DRAFTERS = {"eagle3": SequentialDrafter}


@dataclass(frozen=True)
class DrafterSource:
    name: str
    folder: Path
    config: HeadConfig

    def load(self, target: Target) -> Drafter[Any]:
        return DRAFTERS[self.config.specdec.kind](load_head(self.folder), target)


def find_drafter(name: str | Path) -> DrafterSource:
    folder = find_head(name)
    return DrafterSource(str(name), folder, read_config(folder))
