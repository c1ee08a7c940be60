"""A head on its way out: found, fitted to its target, and read with every tensor checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.config import HeadConfig, origin_for
from specdec.heads.io import HeadSource, find_head
from specdec.publish.launch import Deployment
from specdec.support.hardware import dtype_name
from specdec.target.info import TargetInfo, inspect_target
from specdec.target.load import load_target
from specdec.target.meta import MetaTarget

MERGED_TARGET = "TARGET_WITH_ADAPTER_MERGED"


@dataclass(frozen=True)
class ExportSource:
    source: HeadSource
    info: TargetInfo

    @classmethod
    def find(cls, head: str | Path, target: str | Path | None = None, allow_pickle: bool = False) -> "ExportSource":
        """Reads no weights. `target` defaults to the head's own, at the revision that it was trained on."""
        source = find_head(head, allow_pickle)
        origin = source.config.specdec
        if target is not None:
            info = inspect_target(target)
        elif origin.target is None or (is_local(origin.target) and not Path(origin.target).is_dir()):
            raise SpecdecError(f"The target of {head} is not known on this machine. Name it with --target.")
        else:
            info = inspect_target(origin.target, None if is_local(origin.target) else origin.revision, origin.adapter)
        return cls(source.fitted(info), info)

    @property
    def config(self) -> HeadConfig:
        return self.source.config

    def load(self) -> tuple[Head, torch.dtype]:
        """The head, and the type that it was saved in."""
        origin = self.config.specdec
        dtype = next((t.dtype for t in self.source.read().values() if t.ndim == 2), torch.float32)
        if origin.target_layers is not None:
            return self.source.load(MetaTarget(self.info)), dtype
        # Other trainers leave out tensors that equal the target's, or keep copies of them.
        head = self.source.load(load_target(self.info, dtype_name(self.target_dtype), "cpu", "eager"))
        own = head.config.specdec.model_dump(include={"own_embedding", "own_output"})
        known = origin_for(self.info, origin.kind, origin.depth, **own)
        head.config = head.config.model_copy(update={"specdec": known})
        return head, dtype

    @property
    def target_dtype(self) -> torch.dtype:
        return self.info.whole_config.dtype or torch.float32

    @property
    def serving_dtype(self) -> torch.dtype:
        return _serving_dtype(self.info)

    def deployment(self, head: str, draft_tokens: int | None) -> Deployment:
        """`draft_tokens` defaults to the trained depth."""
        if draft_tokens is not None and draft_tokens < 1:
            raise SpecdecError(f"draft-tokens is {draft_tokens}. Use a whole number, 1 or more.")
        plan = deployment_of(self.info, head, draft_tokens or self.config.specdec.depth)
        return plan._replace(taps=self.config.taps)


def deployment_of(info: TargetInfo, head: str, draft_tokens: int) -> Deployment:
    revision = None if info.adapter or is_local(info.name) else info.revision
    target = MERGED_TARGET if info.adapter else info.name
    return Deployment(target, revision, head, (), draft_tokens, dtype_name(_serving_dtype(info)))


def _serving_dtype(info: TargetInfo) -> torch.dtype:
    """What a GPU engine runs the target in."""
    return torch.float16 if info.whole_config.dtype == torch.float16 else torch.bfloat16


def is_local(name: str) -> bool:
    """Of a target's or an adapter's name, which is a Hub id or an absolute folder."""
    return Path(name).is_absolute()


def require_vacant(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise SpecdecError(f"{path} already exists. Name a new or empty folder.")


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder, which becomes `path` once it is fully written."""
    require_vacant(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        staged = Path(scratch) / "folder"
        staged.mkdir()
        yield staged
        staged.replace(path)
