"""A head on its way out: found, fitted to its target, and read with every tensor checked."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.config import PORTABLE_ROPE, HeadConfig, origin_for
from specdec.heads.io import HeadSource, find_head, trained_target
from specdec.publish.launch import Deployment
from specdec.publish.tool_parsers import tool_parser
from specdec.support.hardware import dtype_name
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo, describe_target
from specdec.target.layerless import LayerlessTarget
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
            info = describe_target(target)
        elif origin.target is None or (is_local(origin.target) and not Path(origin.target).exists()):
            raise SpecdecError(f"The target of {head} is not known on this machine. Name it with --target.")
        else:
            info = trained_target(origin)
        return cls(source.fitted(info), info)

    @property
    def config(self) -> HeadConfig:
        return self.source.config

    def load(self) -> tuple[Head, torch.dtype]:
        """The head, and the type that it was saved in."""
        origin = self.config.specdec
        dtype = next((t.dtype for t in self.source.read().values() if t.ndim == 2), torch.float32)
        if origin.target_layers is not None:
            head = self.source.load(MetaTarget(self.info))
        else:
            # Other trainers leave out tensors that equal the target's, or keep copies of them.
            head = self.source.load(LayerlessTarget(self.info, None, torch.device("cpu")))
            own = head.config.specdec.model_dump(include={"own_embedding", "own_output"})
            known = origin_for(self.info, origin.kind, origin.depth, **own)
            head.config = head.config.model_copy(update={"specdec": known})
        head.config = _reaching_the_context(head.config, self.info)
        return head, dtype

    @property
    def serving_dtype(self) -> torch.dtype:
        return _serving_dtype(self.info)

    def deployment(self, head: str, draft_tokens: int | None) -> Deployment:
        """`draft_tokens` defaults to the trained depth."""
        if draft_tokens is not None and draft_tokens < 1:
            raise SpecdecError(f"draft-tokens is {draft_tokens}. Use a whole number, 1 or more.")
        origin = self.config.specdec
        plan = deployment_of(self.info, head, draft_tokens or origin.depth, origin.chat_options)
        return plan._replace(taps=self.config.taps)


def _reaching_the_context(config: HeadConfig, info: TargetInfo) -> HeadConfig:
    """SGLang does not start if a head states fewer positions than its target has. Many published heads state 2,048."""
    rope = config.rope_parameters
    if rope["rope_type"] != "default" and not (rope["rope_type"] in PORTABLE_ROPE and rope.get("factor")):
        return config  # Its frequencies follow from that number.
    positions = max(config.max_position_embeddings, info.config.max_position_embeddings)
    if rope["rope_type"] == "yarn":
        rope = {"original_max_position_embeddings": config.max_position_embeddings} | rope
    grown = {"max_position_embeddings": positions, "rope_parameters": rope}
    return config if positions == config.max_position_embeddings else config.model_copy(update=grown)


def deployment_of(info: TargetInfo, head: str, draft_tokens: int, chat_options: Mapping[str, Any]) -> Deployment:
    images = ImageProcessor(info).options_among(chat_options) if chat_options and info.sees_images else {}
    template = {name: value for name, value in chat_options.items() if name not in images}
    revision = None if info.adapter or is_local(info.name) else info.revision
    target = MERGED_TARGET if info.adapter else info.name
    return Deployment(
        target,
        revision,
        head,
        (),
        draft_tokens,
        dtype_name(_serving_dtype(info)),
        None,
        tool_parser(info),
        template,
        images,
    )


def _serving_dtype(info: TargetInfo) -> torch.dtype:
    """What a GPU engine runs the target in."""
    return torch.float16 if (info.whole_config.dtype or info.config.dtype) == torch.float16 else torch.bfloat16


def is_local(name: str) -> bool:
    """Of a target's or an adapter's name, which is a Hub id or an absolute path."""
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
