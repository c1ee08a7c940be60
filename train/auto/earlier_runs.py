"""List the heads of the other runs on this machine, and match them to the models they are for."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from specdec.heads.base import CONFIG
from specdec.heads.config import HeadProvenance
from specdec.target.ancestors import Relative
from specdec.target.model_files import folder_digest, model_files

HEAD_FOLDERS = ("head", "current")
"""Where a training run and a refresh keep their head."""


@dataclass
class EarlierRuns:
    """The heads of the runs under checkpoints/, and of those beside a run's own folder."""

    heads: dict[Path, HeadProvenance] = field(default_factory=dict)
    """Each head's provenance, by its absolute folder, the newest first."""
    damaged: list[Path] = field(default_factory=list)
    """The folders of the heads whose config cannot be read."""

    @classmethod
    def around(cls, output: Path) -> "EarlierRuns":
        """Read the config of each run's head, except that of the run in the folder `output`."""
        runs = cls()
        own_folder = output.resolve()
        modified_times = {}
        for parent in dict.fromkeys([Path("checkpoints").resolve(), own_folder.parent]):
            paths = [path for name in HEAD_FOLDERS for path in parent.glob(f"*/{name}/{CONFIG}")]
            for path in paths:
                run_folder = path.parents[1]
                if run_folder.resolve() == own_folder:
                    continue
                # A refresh moves its link `current`, and a resumed run must find the same head.
                folder = path.parent.resolve()
                try:
                    modified_times[folder] = path.stat().st_mtime
                    runs.heads[folder] = HeadProvenance(**json.loads(path.read_bytes())["specdec"])
                except (OSError, ValueError, KeyError, TypeError):
                    if (run_folder / "run.json").exists():
                        runs.damaged.append(folder)
        runs.heads = dict(sorted(runs.heads.items(), key=lambda head: -modified_times[head[0]]))
        return runs

    def heads_for(self, model: Relative) -> dict[Path, HeadProvenance]:
        """Select the heads for a model or for any LoRA of it, by its name or by its weights."""
        digest = None
        with suppress(OSError, ValueError):
            if self.heads and model.is_local and model_files(model.name):
                digest = folder_digest(Path(model.name))
        return {
            folder: provenance
            for folder, provenance in self.heads.items()
            if model.name in (provenance.target, provenance.adapter)
            or (digest and digest == provenance.revision)
        }
