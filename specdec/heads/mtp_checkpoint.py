"""MTP weights that ship inside a target's checkpoint: finding them, and writing them back."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import TensorMismatch, require_match
from specdec.heads.mtp_layouts import LAYOUTS
from specdec.support.formats import replacing, write_text
from specdec.support.hub import INDEX, WEIGHTS, fetch
from specdec.support.tensor_files import read_metadata, read_tensors
from specdec.target.info import TargetInfo
from specdec.target.layerless import LayerlessTarget
from specdec.target.model_files import CONFIG, LEFTOVERS, read_json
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
            "transformers drops them. Set head.init to a head that was trained from its base model's, or to random."
        )
    return found


def read_native(info: TargetInfo, layout: str) -> dict[str, Tensor]:
    return read_plain(info, _names(info, layout))


def _names(info: TargetInfo, layout: str) -> list[str]:
    return [name for name in tensor_files(info) if name.startswith(_prefix(layout, info))]


def write_back(info: TargetInfo, layout: str, tensors: Mapping[str, Tensor], out: Path) -> None:
    """Copy the target's checkpoint into `out`, with `tensors` as its MTP module.

    They replace the target's own, in those tensors' types. A fine-tune that lost its module gets one again.
    """
    files, has_module = tensor_files(info), bool(_names(info, layout))
    tensors = _replacing(info, layout, tensors) if has_module else _added(info, layout, tensors)
    places = dict.fromkeys(tensors, max(files.values())) | files
    source = fetch(info.name, None, "target", info.revision)
    for path in source.iterdir():
        if own := {name: tensor for name, tensor in tensors.items() if places[name] == path.name}:
            with replacing(out / path.name) as scratch:
                save_file(read_tensors(path) | own, scratch, read_metadata(path))
        elif path.is_file() and (path.name in files.values() or not any(map(path.match, LEFTOVERS))):
            shutil.copyfile(path, out / path.name)
    if places == (read_json(str(source), INDEX) or {}).get("weight_map"):
        shutil.copyfile(source / INDEX, out / INDEX)
    elif set(places.values()) != {WEIGHTS}:
        size = sum((out / file).stat().st_size for file in set(places.values()))
        write_text(out / INDEX, json.dumps({"metadata": {"total_size": size}, "weight_map": places}, indent=2))
    if not (has_module or info.promises_mtp):
        config = json.loads((out / CONFIG).read_bytes())
        config.get("text_config", config)[LAYOUTS[layout].count_key] = 1
        write_text(out / CONFIG, json.dumps(config, indent=2))


def _replacing(info: TargetInfo, layout: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    copies = LAYOUTS[layout].copies
    try:
        require_match(tensors, {name: t for name, t in read_native(info, layout).items() if not name.endswith(copies)})
    except TensorMismatch as error:
        raise SpecdecError(f"The head is not the MTP module of {info.name}: {error}. Name its own target.") from error
    return like_originals(tensors, read_saved(info, _names(info, layout)), info)


def _added(info: TargetInfo, layout: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if info.quantization:
        raise SpecdecError(
            f"{info.name} is quantised and has no MTP weights, and an engine would read new ones as quantised too. "
            "Export to the unquantised checkpoint with --target, and quantise the result."
        )
    if not (copies := LAYOUTS[layout].copies):
        return dict(tensors)
    target = LayerlessTarget(info, None, torch.device("cpu"))
    tables = zip(copies, (target.embedding, target.output.linear.weight), strict=True)
    return {**tensors, **{_prefix(layout, info) + name: table.detach().clone() for name, table in tables}}
