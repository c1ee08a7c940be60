"""Heads on disk: saving ours in the plain layout that engines load, and finding anyone's."""

import json
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.heads.base import CONFIG, Head, TensorMismatch
from specdec.heads.config import HeadConfig, HeadProvenance
from specdec.heads.foreign_config import translate_config
from specdec.heads.kinds import saved_kind
from specdec.heads.peagle import SPECFORGE
from specdec.support.formats import Format, write_text
from specdec.support.hardware import dtype_name
from specdec.support.hub import INDEX, WEIGHTS, fetch, weights_digest
from specdec.support.tensor_files import read_tensors, write_tensors
from specdec.target.info import TargetInfo, describe_target
from specdec.target.model import Target
from specdec.target.model_files import model_files

FORMAT = Format("specdec-head", 1)
PICKLE = "pytorch_model.bin"
NATIVE = "mtp"
"""The name that stands for the MTP weights in the target's own checkpoint."""


@dataclass(frozen=True)
class HeadSource:
    """A head that has been found, and whose weights have not been read."""

    name: str
    config: HeadConfig
    read: Callable[[], dict[str, Tensor]]
    digest: str | None = None
    """Of its safetensors files, by which a report knows the head that it measured."""
    is_in_target: bool = False

    def fitted(self, info: TargetInfo) -> "HeadSource":
        return replace(self, config=self.config.fitted(info, self.name))

    def load(self, target: Target) -> Head:
        """In float32 on the CPU."""
        head = new_head(self.config, target)
        try:
            head.from_files(self.read())
        except TensorMismatch as error:
            raise SpecdecError(
                f"The weights of {self.name} do not match its config: {error}. Use a whole, unquantised copy."
            ) from error
        if broken := [name for name, tensor in head.state_dict().items() if not tensor.isfinite().all()]:
            raise SpecdecError(
                f"The head {self.name} has NaN or infinite values in {', '.join(broken[:3])}. Use an undamaged copy."
            )
        return head


def new_head(config: HeadConfig, target: Target) -> Head:
    return saved_kind(config.specdec.kind)(config, target)


def save_head(head: Head, folder: Path, dtype: torch.dtype) -> None:
    # Token maps keep their type. So do buffers such as a router's bias, whose precision is the family's choice.
    buffers, tensors = {buffer.data_ptr() for buffer in head.buffers()}, {}
    for name, tensor in head.to_files().items():
        is_weight = tensor.is_floating_point() and tensor.data_ptr() not in buffers
        tensors[name] = tensor.to("cpu", dtype if is_weight else tensor.dtype, copy=True).contiguous()
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt"}, private=False)
    documents = head.documents(dtype_name(dtype))
    FORMAT.write(folder / CONFIG, documents.pop(CONFIG))
    for name, fields in documents.items():
        write_text(folder / name, json.dumps(fields, indent=2) + "\n")


def find_head(name: str | Path, allow_pickle: bool = False) -> HeadSource:
    """A head of ours or a published one, in a folder or on the Hub."""
    folder = fetch(name, [CONFIG], "head")
    if not (folder / CONFIG).is_file():
        guess = folder / "head" if (folder / "head").is_dir() else "<output>/head"
        raise SpecdecError(f"{name} is not a head: it has no {CONFIG}. Give a folder such as {guess}.")
    config = _read_config(folder / CONFIG, str(name))
    folder = fetch(name, [WEIGHTS, INDEX, "model-*.safetensors"], "head")
    if files := model_files(str(folder)):
        read, digest = partial(_read_files, folder, files), weights_digest(folder)
    elif allow_pickle and (path := fetch(name, [PICKLE], "head") / PICKLE).is_file():
        read, digest = partial(_read_pickle, path), None
    else:
        raise SpecdecError(
            f"The head {name} has no {WEIGHTS}. If it has a {PICKLE} instead, and you trust its author, "
            "pass --allow-pickle (in a recipe, head.allow_pickle: true)."
        )
    return HeadSource(str(name), saved_kind(config.specdec.kind).completed(config, str(name), read), read, digest)


def trained_target(origin: HeadProvenance, adapter: str | Path | None = None) -> TargetInfo:
    """Find the target that a head names, at the commit that it was trained on. `adapter` replaces the head's own."""
    assert origin.target is not None
    if origin.revision and not Path(origin.target).exists():
        # If that commit is gone, or is not in an offline cache, `fitted` compares the newest one's weights with it.
        with suppress(SpecdecError):
            return describe_target(origin.target, origin.revision, adapter or origin.adapter)
    return describe_target(origin.target, None, adapter or origin.adapter)


def find_native_head(info: TargetInfo, kind: str = NATIVE) -> HeadSource | None:
    """The target's own head of this kind, if it ships one."""
    shipped = saved_kind(kind).shipped(info)
    return None if shipped is None else HeadSource(kind, *shipped, is_in_target=True)


def _read_config(path: Path, name: str) -> HeadConfig:
    try:
        document: Any = json.loads(path.read_bytes())
        fields = FORMAT.read(path) if "format" in document else translate_config(document, name)
        kind = saved_kind(HeadProvenance.model_validate(fields.get("specdec")).kind)
        config = kind.config_class.model_validate(fields)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise SpecdecError(f"{path} is incomplete or damaged ({faults}). Restore it from a copy.") from error
    except (json.JSONDecodeError, UnicodeError, TypeError, AttributeError) as error:
        raise SpecdecError(f"{path} is damaged: {first_line(error)}. Restore it from a copy.") from error
    # SpecForge leaves it out, and `fitted` then finds it as that trainer does.
    is_specforge = document.get("architectures") == [SPECFORGE]
    if "mask_token" in kind.recipe_keys and config.mask_token_id is None and not is_specforge:
        raise SpecdecError(f"{path} lacks the mask_token_id that a {kind.title} head needs. Restore it from a copy.")
    return config


def _read_files(folder: Path, files: list[str]) -> dict[str, Tensor]:
    return {name: tensor for file in files for name, tensor in read_tensors(folder / file).items()}


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise SpecdecError(f"{path} is damaged, or holds more than tensors. Use another copy.") from error
