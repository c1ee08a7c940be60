"""Files of a folder or a Hub repository."""

import hashlib
from pathlib import Path

from huggingface_hub import snapshot_download

from specdec.errors import SpecdecError
from specdec.support.hub_errors import require_hub_up

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch(name: str | Path, files: list[str] | None, what: str, revision: str | None = None) -> Path:
    """`name` if it is a folder; otherwise a local copy of those files of the Hub repository, or of all of them."""
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    try:
        return Path(snapshot_download(str(name), revision=revision, allow_patterns=files))
    except Exception as error:
        require_hub_up(error, name)
        if not isinstance(error, OSError | ValueError):
            raise
        raise SpecdecError(
            f"The {what} {name} is neither a folder nor a Hub repository that can be reached. Check the path or id; "
            "for a private or gated repository, run `hf auth login` first."
        ) from error


def weights_digest(folder: Path) -> str:
    return files_digest(sorted(folder.glob("*.safetensors")))


def files_digest(paths: list[Path]) -> str:
    """Reads 256 spots of each file: enough to notice other weights under the same path, and instant at any size."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for spot in range(256):
                file.seek(size * spot // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()[:40]
