"""Reading and writing safetensors files."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.support.formats import replacing

CHECKSUM = "crc32"


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, mapped from the file."""
    with opened(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if name.startswith(prefix)}


def read_metadata(path: Path) -> dict[str, str] | None:
    with opened(path) as file:
        return file.metadata()


def write_tensors(
    path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None, private: bool = True
) -> None:
    """Write the file whole or not at all, with a checksum of its tensors and its `metadata`.

    Most such files hold token ids, so only weights that a server must read are not `private`.
    """
    metadata = metadata or {}
    with replacing(path, private) as scratch:
        save_file(tensors, scratch, metadata | {CHECKSUM: _checksum(sorted(tensors), tensors.__getitem__, metadata)})
        _sort_metadata(scratch)


def _sort_metadata(path: Path) -> None:
    """safetensors writes the keys in a random order, so equal tensors would give files that differ."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode().ljust(size))


def is_intact(path: Path) -> bool:
    """Whether the file opens and matches its checksum. One that was written without a checksum need only open."""
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            stored = metadata.pop(CHECKSUM, None)
            return stored is None or stored == _checksum(sorted(file.keys()), file.get_tensor, metadata)
    except (SafetensorError, FileNotFoundError):
        return False


def _checksum(names: list[str], read: Callable[[str], Tensor], metadata: dict[str, str]) -> str:
    total = zlib.crc32(json.dumps([names, metadata], sort_keys=True).encode())
    for name in names:
        if (tensor := read(name)).numel():
            total = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def opened(path: Path, remedy: str = "Restore it from a copy") -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise SpecdecError(f"{path} is damaged: {first_line(error)}. {remedy}.") from error
