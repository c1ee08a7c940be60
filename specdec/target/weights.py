"""A few tensors out of a target's checkpoint. Only the files that hold them are downloaded."""

from collections.abc import Sequence

from torch import Tensor

from specdec.support.hub import fetch
from specdec.support.tensor_files import opened
from specdec.target.info import TargetInfo, explaining_load_errors
from specdec.target.model_files import weight_map
from specdec.target.quantized import expanded


def tensor_files(info: TargetInfo) -> dict[str, str]:
    """Each tensor's name, and the file that holds it."""
    with explaining_load_errors(info.name):
        return {} if info.is_gguf else weight_map(info.name, info.hub_revision)


def read_saved(info: TargetInfo, names: Sequence[str]) -> dict[str, Tensor]:
    """A tensor that the index lists and its file lacks is left out."""
    files, wanted, tensors = tensor_files(info), set(names), dict[str, Tensor]()
    needed = sorted({files[name] for name in wanted})
    folder = fetch(info.name, needed, "target", info.revision)
    for name in needed:
        with opened(folder / name, "Fetch it again") as file:
            tensors |= {key: file.get_tensor(key) for key in wanted.intersection(file.keys())}
    return tensors


def read_plain(info: TargetInfo, names: Sequence[str]) -> dict[str, Tensor]:
    """Quantised weights are expanded, so the `names` must include their scales."""
    return expanded(read_saved(info, names), info)
