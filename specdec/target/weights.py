"""Read a few tensors from a target's checkpoint, downloading only the files that hold them."""

from collections.abc import Sequence

from torch import Tensor

from specdec.support.hub import fetch
from specdec.support.tensor_files import open_safetensors
from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors
from specdec.target.model_files import weight_map
from specdec.target.quantized import expanded


def tensor_files(info: TargetInfo) -> dict[str, str]:
    """Map each of the target's tensor names to its safetensors file. A GGUF target has none."""
    with explaining_load_errors(info.name):
        return {} if info.is_gguf else weight_map(info.name, info.hub_revision)


def read_saved(info: TargetInfo, names: Sequence[str]) -> dict[str, Tensor]:
    """Read the named tensors from the target's checkpoint, exactly as they are stored.

    A tensor that the index lists and its file lacks is left out.
    """
    file_by_tensor = tensor_files(info)
    wanted = set(names)
    filenames = sorted({file_by_tensor[name] for name in wanted})
    folder = fetch(info.name, filenames, "target", info.revision)
    tensors: dict[str, Tensor] = {}
    for filename in filenames:
        with open_safetensors(folder / filename, "Fetch it again") as file:
            tensors |= {name: file.get_tensor(name) for name in wanted.intersection(file.keys())}
    return tensors


def read_dequantized(info: TargetInfo, names: Sequence[str]) -> dict[str, Tensor]:
    """Read the named tensors from the target's checkpoint, and dequantise them.

    `names` must include the scales of any quantised weights. The result leaves those out.
    """
    return expanded(read_saved(info, names), info)
