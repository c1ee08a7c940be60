"""Read and write safetensors files, with checksums."""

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
from specdec.support.formats import atomic_write

CHECKSUM_KEY = "crc32"
"""The metadata key under which a file's checksum is stored."""
HEADER_OFFSET = 8
"""A safetensors file begins with its JSON header's size, in this many bytes."""


def open_safetensors(path: Path, remedy: str = "Restore it from a copy") -> Any:
    """Open a safetensors file with `safe_open`, and return its handle.

    A damaged file raises a `SpecdecError` that ends with `remedy`.
    """
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise SpecdecError(f"{path} is damaged: {first_line(error)}. {remedy}.") from error


def read_tensors(path: Path, prefix: str = "") -> dict[str, Tensor]:
    """Return a file's tensors whose names start with `prefix`, memory-mapped, by full name."""
    with open_safetensors(path) as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names if name.startswith(prefix)}


def read_metadata(path: Path) -> dict[str, str] | None:
    """Return the metadata in a safetensors file's header, or None if it has none."""
    with open_safetensors(path) as file:
        return file.metadata()


def write_tensors(
    path: Path,
    tensors: dict[str, Tensor],
    metadata: dict[str, str] | None = None,
    private: bool = True,
) -> None:
    """Write a safetensors file atomically, with a checksum of its tensors and `metadata`.

    Only its owner can read a `private` file. That is the default, since most such files hold token
    ids. Weights that a server must read are the exception.
    """
    metadata = metadata or {}
    with atomic_write(path, private) as temporary:
        checksum = _checksum(sorted(tensors), tensors.__getitem__, metadata)
        save_file(tensors, temporary, metadata | {CHECKSUM_KEY: checksum})
        _sort_metadata(temporary)


def _sort_metadata(path: Path) -> None:
    """Sort the metadata keys in a safetensors file's header, in place.

    safetensors writes them in a random order, so equal contents would give files that differ.
    """
    with path.open("r+b") as file:
        header_size = int.from_bytes(file.read(HEADER_OFFSET), "little")
        header = json.loads(file.read(header_size))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        encoded = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        file.seek(HEADER_OFFSET)
        file.write(encoded.ljust(header_size))


def is_intact(path: Path) -> bool:
    """Return whether a safetensors file exists, opens and matches its checksum, if it has one."""
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            stored_checksum = metadata.pop(CHECKSUM_KEY, None)
            if stored_checksum is None:
                return True
            return stored_checksum == _checksum(sorted(file.keys()), file.get_tensor, metadata)
    except (SafetensorError, FileNotFoundError):
        return False


def _checksum(
    names: list[str], get_tensor: Callable[[str], Tensor], metadata: dict[str, str]
) -> str:
    """Return the CRC-32, in hex, of the tensors' `names`, the `metadata` and the tensors' bytes."""
    crc = zlib.crc32(json.dumps([names, metadata], sort_keys=True).encode())
    for name in names:
        tensor = get_tensor(name)
        if tensor.numel():
            tensor_bytes = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
            crc = zlib.crc32(tensor_bytes.numpy().data, crc)
    return f"{crc:08x}"
