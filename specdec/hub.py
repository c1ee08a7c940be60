"""Files of a folder or a Hub repository."""

import hashlib
import json
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from specdec.errors import SpecdecError, first_line
from specdec.formats import replacing

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch(name: str | Path, files: list[str] | None, what: str, revision: str | None = None) -> Path:
    """`name` if it is a folder; otherwise a local copy of those files of the Hub repository, or of all of them."""
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    try:
        return Path(snapshot_download(str(name), revision=revision, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise SpecdecError(
            f"The {what} {name} is neither a folder nor a Hub repository that can be reached. Check the path or id; "
            "for a private or gated repository, run `hf auth login` first."
        ) from error


def weight_files(folder: Path) -> dict[str, str]:
    """Each tensor's name, and the safetensors file that holds it. Empty if there are none."""
    if (folder / INDEX).is_file():
        return json.loads((folder / INDEX).read_bytes())["weight_map"]
    if not (folder / WEIGHTS).is_file():
        return {}
    with opened(folder / WEIGHTS) as file:
        return dict.fromkeys(file.keys(), WEIGHTS)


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


def weights_digest(folder: Path) -> str:
    """Reads 256 spots of each file: enough to notice other weights under the same path, and instant at any size."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for spot in range(256):
                file.seek(size * spot // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()[:40]
