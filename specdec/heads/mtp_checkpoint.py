"""MTP weights that ship inside a target's checkpoint: finding them, and writing them back."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import TensorMismatch, require_match
from specdec.heads.mtp_layouts import LAYOUTS
from specdec.support.hub import fetch, weight_files
from specdec.support.tensor_files import read_metadata, read_tensors
from specdec.target.info import TargetInfo
from specdec.target.quantized import like_originals
from specdec.target.weights import read_plain, read_saved, tensor_files


class MissingMtp(SpecdecError):
    """A config promises MTP weights that the files lack, as after a fine-tune that transformers saved."""


def _prefix(layout: str, info: TargetInfo) -> str:
    return LAYOUTS[layout].prefix.format(layers=info.layers)


def native_layout(info: TargetInfo) -> str | None:
    """The layout of the target's own MTP module, or None if it neither has one nor claims to."""
    names = tensor_files(info)
    found = next((layout for layout in LAYOUTS if any(name.startswith(_prefix(layout, info)) for name in names)), None)
    if found is None and info.promises_mtp:
        raise MissingMtp(
            f"The config of {info.name} promises MTP weights, but its files have none; saving a model with "
            "transformers drops them. Use the original checkpoint, or set head.init to random to train a new head."
        )
    return found


def read_native(info: TargetInfo, layout: str) -> dict[str, Tensor]:
    return read_plain(info, _names(info, layout))


def _names(info: TargetInfo, layout: str) -> list[str]:
    return [name for name in tensor_files(info) if name.startswith(_prefix(layout, info))]


def write_back(info: TargetInfo, layout: str, tensors: Mapping[str, Tensor], out: Path) -> None:
    """Copy the target's checkpoint into `out`, with `tensors` in place of their originals, in the originals' types."""
    copies = LAYOUTS[layout].copies
    try:
        require_match(tensors, {name: t for name, t in read_native(info, layout).items() if not name.endswith(copies)})
    except TensorMismatch as error:
        raise SpecdecError(f"The head is not the MTP module of {info.name}: {error}. Name its own target.") from error
    tensors = like_originals(tensors, read_saved(info, _names(info, layout)), info)
    source = fetch(info.name, None, "target", info.revision)
    changed = {file for name, file in weight_files(source).items() if name in tensors}
    for path in source.iterdir():
        if path.name in changed:
            merged = {name: tensors.get(name, old) for name, old in read_tensors(path).items()}
            save_file(merged, out / path.name, read_metadata(path))
        elif path.is_file():
            shutil.copyfile(path, out / path.name)
