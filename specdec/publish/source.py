"""Load a head for exporting or publishing, and create the folder that it is written to."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.config import PORTABLE_ROPE, HeadConfig, provenance_for
from specdec.heads.io import HeadSource, find_head, trained_target
from specdec.serving_engines.deployment import Deployment, is_local, make_deployment
from specdec.target.describe import describe_target
from specdec.target.info import TargetInfo
from specdec.target.layerless import LayerlessTarget
from specdec.target.meta import MetaTarget


@dataclass(frozen=True)
class ExportSource:
    """A saved head that is to be exported or published, with the target that it is fitted to."""

    files: HeadSource
    info: TargetInfo

    @classmethod
    def find(
        cls, head: str | Path, target: str | Path | None = None, allow_pickle: bool = False
    ) -> "ExportSource":
        """Locate a head and fit its config to a target, without reading any weights.

        `target` defaults to the one that the head was trained for, at that revision.
        """
        files = find_head(head, allow_pickle)
        provenance = files.config.specdec
        if target is not None:
            info = describe_target(target)
        elif provenance.target is None or _is_missing_path(provenance.target):
            raise SpecdecError(
                f"The target of {head} is not known on this machine. Name it with --target."
            )
        else:
            info = trained_target(provenance)
        return cls(files.fitted(info), info)

    @property
    def config(self) -> HeadConfig:
        """The head's config, fitted to the target."""
        return self.files.config

    def load(self) -> tuple[Head, torch.dtype]:
        """Load the head with every tensor checked, and return it with the dtype it was saved in."""
        provenance = self.config.specdec
        matrix_dtypes = (tensor.dtype for tensor in self.files.read().values() if tensor.ndim == 2)
        saved_dtype = next(matrix_dtypes, torch.float32)
        if provenance.target_layers is not None:
            head = self.files.load(MetaTarget(self.info))
        else:
            # Other trainers leave out tensors that equal the target's, or keep copies of them.
            head = self.files.load(LayerlessTarget(self.info, None, torch.device("cpu")))
            ownership = head.config.specdec.model_dump(include={"own_embedding", "own_output"})
            provenance = provenance_for(self.info, provenance.kind, provenance.depth, **ownership)
            head.config = head.config.model_copy(update={"specdec": provenance})
        head.config = _extend_max_positions(head.config, self.info)
        return head, saved_dtype

    def deployment(self, head: str, draft_tokens: int | None) -> Deployment:
        """Describe how to serve this head from the path or Hub id `head`.

        `draft_tokens` defaults to the trained depth.
        """
        if draft_tokens is not None and draft_tokens < 1:
            raise SpecdecError(f"draft-tokens is {draft_tokens}. Use a whole number, 1 or more.")
        provenance = self.config.specdec
        draft_tokens = draft_tokens or provenance.depth
        deployment = make_deployment(self.info, head, draft_tokens, provenance.chat_options)
        return deployment._replace(taps=self.config.taps)


def _is_missing_path(target: str) -> bool:
    """Return whether a target's name is a local path that does not exist on this machine."""
    return is_local(target) and not Path(target).exists()


def _extend_max_positions(config: HeadConfig, info: TargetInfo) -> HeadConfig:
    """Raise the head's `max_position_embeddings` to the target's, unless that changes its RoPE.

    SGLang does not start if a head states fewer positions than its target, and many published
    heads state 2,048.
    """
    rope = config.rope_parameters
    has_fixed_scaling = rope["rope_type"] in PORTABLE_ROPE and rope.get("factor")
    if rope["rope_type"] != "default" and not has_fixed_scaling:
        return config  # Its frequencies are computed from that number.
    target_positions = info.config.max_position_embeddings
    if target_positions <= config.max_position_embeddings:
        return config
    if rope["rope_type"] == "yarn":
        rope = {"original_max_position_embeddings": config.max_position_embeddings} | rope
    update = {"max_position_embeddings": target_positions, "rope_parameters": rope}
    return config.model_copy(update=update)


def require_vacant(path: Path) -> None:
    """Raise a `SpecdecError` unless `path` does not exist or is an empty folder."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise SpecdecError(f"{path} already exists. Name a new or empty folder.")


@contextmanager
def creating_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder, which is renamed to the vacant `path` if the block succeeds."""
    require_vacant(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as scratch:
        staged = Path(scratch) / "folder"
        staged.mkdir()
        yield staged
        staged.replace(path)
