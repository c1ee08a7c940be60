"""Find the MTP weights inside a target's checkpoint, and write trained ones back."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import TensorMismatch, require_match
from specdec.heads.mtp_layouts import LAYOUTS
from specdec.support.formats import atomic_write, write_text
from specdec.support.hub import INDEX, WEIGHTS, fetch
from specdec.support.hub_lookups import CARD, HubLookups
from specdec.support.tensor_files import read_metadata, read_tensors
from specdec.target.ancestors import Relative, with_ancestors
from specdec.target.describe import describe_target
from specdec.target.info import TargetInfo
from specdec.target.layerless import LayerlessTarget
from specdec.target.model_files import ADAPTER_CONFIG, CONFIG, LEFTOVERS, model_files, read_json
from specdec.target.quantized import requantize_like
from specdec.target.snapshot import is_snapshot
from specdec.target.weights import read_dequantized, read_saved, tensor_files


class MissingMtp(SpecdecError):
    """A config declares MTP weights that the files lack, as after transformers saves a model."""


def detect_mtp_layout(info: TargetInfo) -> str | None:
    """Return the name of the layout of the target's MTP module, or None if it has no module.

    Raises `MissingMtp` if the target's config declares a module that its files lack.
    """
    names = tensor_files(info)
    for layout in LAYOUTS:
        prefix = _mtp_prefix(info, layout)
        if any(name.startswith(prefix) for name in names):
            return layout
    if info.declares_mtp:
        raise MissingMtp(
            f"The config of {info.name} promises MTP weights, but its files have none; saving a "
            "model with transformers drops them. Name its base model as base_model in its "
            "README.md, or set head.init to BASE:mtp, to another head, or to random."
        )
    return None


def find_mtp_lender(info: TargetInfo) -> str | None:
    """Return the target's nearest ancestor that has MTP weights of its sizes, or None."""
    lookups = HubLookups()
    ancestors = with_ancestors([Relative(info.name, 0, info.hub_revision)], lookups)[1:]
    return next((each.name for each in ancestors if mtp_files(each.name, info, lookups)), None)


def mtp_files(model: str, info: TargetInfo, lookups: HubLookups) -> list[str]:
    """List the files of another model that hold MTP weights for the target's sizes, if any.

    `model` is an absolute folder or a Hub id. No weights are downloaded, so a single file on the
    Hub is taken to hold them if its config declares them.
    """
    config_path, index_path = lookups.files(model, [CONFIG, INDEX])
    if config_path is None:
        return []
    folder = str(config_path.parent)
    with suppress(SpecdecError, OSError):
        if read_json(folder, ADAPTER_CONFIG) is not None and not model_files(folder):
            return []
        other = describe_target(folder)
        sizes = [(each.hidden_size, each.layers, each.vocab_size) for each in (info, other)]
        if sizes[0] != sizes[1]:
            return []
        if not index_path and not model_files(folder):
            return [WEIGHTS] if other.declares_mtp else []
        prefixes = tuple(_mtp_prefix(other, layout) for layout in LAYOUTS)
        files = tensor_files(other)
        return sorted({file for name, file in files.items() if name.startswith(prefixes)})
    return []


def read_mtp_tensors(info: TargetInfo, layout: str) -> dict[str, Tensor]:
    """Read the tensors of the target's MTP module, dequantised, by their checkpoint names."""
    return read_dequantized(info, _mtp_tensor_names(info, layout))


def write_mtp_checkpoint(
    info: TargetInfo, layout: str, tensors: Mapping[str, Tensor], out: Path
) -> None:
    """Copy the target's checkpoint into the folder `out`, with `tensors` as its MTP module.

    They replace the target's MTP tensors, in the same dtypes. A fine-tune that has lost its
    module gets one again.
    """
    original_weight_map = tensor_files(info)
    has_module = bool(_mtp_tensor_names(info, layout))
    if has_module:
        tensors = _prepare_replacement(info, layout, tensors)
    else:
        tensors = _prepare_new_module(info, layout, tensors)
    last_shard = max(original_weight_map.values())
    weight_map = dict.fromkeys(tensors, last_shard) | original_weight_map

    source = fetch(info.name, None, "target", info.revision)
    for path in source.iterdir():
        if path.name == CARD and is_snapshot(source):
            continue  # It may name the base model by a local path.
        updates = {name: tensors[name] for name in tensors if weight_map[name] == path.name}
        is_shard = path.name in original_weight_map.values()
        if updates:
            with atomic_write(out / path.name) as temporary_path:
                save_file(read_tensors(path) | updates, temporary_path, read_metadata(path))
        elif path.is_file() and (is_shard or not any(map(path.match, LEFTOVERS))):
            shutil.copyfile(path, out / path.name)
    _write_index(source, out, weight_map)

    if not (has_module or info.declares_mtp):
        config = json.loads((out / CONFIG).read_bytes())
        text_config = config.get("text_config", config)
        text_config[LAYOUTS[layout].count_key] = 1
        write_text(out / CONFIG, json.dumps(config, indent=2))


def _write_index(source: Path, out: Path, weight_map: dict[str, str]) -> None:
    """Write the safetensors index for `weight_map` into `out`, if its shards need one.

    The index in `source` is copied if it still holds.
    """
    source_index = read_json(str(source), INDEX) or {}
    shards = set(weight_map.values())
    if weight_map == source_index.get("weight_map"):
        shutil.copyfile(source / INDEX, out / INDEX)
    elif shards != {WEIGHTS}:
        total_size = sum((out / shard).stat().st_size for shard in shards)
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        write_text(out / INDEX, json.dumps(index, indent=2))


def _mtp_prefix(info: TargetInfo, layout: str) -> str:
    """Return the prefix that MTP tensors of this layout have in the target's checkpoint."""
    return LAYOUTS[layout].prefix.format(layers=info.layers)


def _mtp_tensor_names(info: TargetInfo, layout: str) -> list[str]:
    """Return the names of the target's tensors that belong to an MTP module of this layout."""
    prefix = _mtp_prefix(info, layout)
    return [name for name in tensor_files(info) if name.startswith(prefix)]


def _prepare_replacement(
    info: TargetInfo, layout: str, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Convert trained `tensors` to the dtypes and quantisation of the target's MTP module.

    Raises `SpecdecError` if their names or shapes are not that module's.
    """
    expected = {
        name: tensor
        for name, tensor in read_mtp_tensors(info, layout).items()
        if not name.endswith(LAYOUTS[layout].target_copies)
    }
    try:
        require_match(tensors, expected)
    except TensorMismatch as error:
        raise SpecdecError(
            f"The head is not the MTP module of {info.name}: {error}. Name its own target."
        ) from error
    del expected  # Free the dequantised copies before the originals are read.
    originals = read_saved(info, _mtp_tensor_names(info, layout))
    return requantize_like(tensors, originals, info)


def _prepare_new_module(
    info: TargetInfo, layout: str, tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Return all tensors to add to a target that has no MTP module.

    They are `tensors`, and copies of the target's embedding and output layer if the layout holds
    those. Raises `SpecdecError` for a quantised target.
    """
    if info.quantization:
        raise SpecdecError(
            f"{info.name} is quantised and has no MTP weights, and an engine would read new ones "
            "as quantised too. Export to the unquantised checkpoint with --target, and quantise "
            "the result."
        )
    module = dict(tensors)
    if copy_names := LAYOUTS[layout].target_copies:
        target = LayerlessTarget(info, None, torch.device("cpu"))
        originals = (target.embedding, target.output.linear.weight)
        for name, original in zip(copy_names, originals, strict=True):
            module[_mtp_prefix(info, layout) + name] = original.detach().clone()
    return module
