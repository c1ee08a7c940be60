"""Reading and writing safetensors files."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.support.formats import replacing


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, mapped from the file."""
    with opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if name.startswith(prefix)}


def read_metadata(path: Path) -> dict[str, str] | None:
    with opened(path) as file:
        return file.metadata()


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as scratch:
        save_file(tensors, scratch, metadata)


def opened(path: Path, remedy: str = "Restore it from a copy") -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise SpecdecError(f"{path} is damaged: {first_line(error)}. {remedy}.") from error
