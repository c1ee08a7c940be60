"""Find a model's files in a folder or on the Hugging Face Hub, and fingerprint them."""

import hashlib
from pathlib import Path

from huggingface_hub import snapshot_download

from specdec.errors import SpecdecError
from specdec.support.hub_errors import raise_if_hub_outage

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
DIGEST_CHUNKS = 256
DIGEST_CHUNK_BYTES = 4096


def fetch(
    name: str | Path, files: list[str] | None, what: str, revision: str | None = None
) -> Path:
    """Return the local folder for `name`, downloading it from the Hub unless it is a local path.

    `files` holds the patterns of the files to download, or is None for all. `what` names the thing
    in error messages, as in `target` or `head`.
    """
    folder = Path(name).expanduser()
    if folder.exists():
        return folder
    try:
        return Path(snapshot_download(str(name), revision=revision, allow_patterns=files))
    except Exception as error:
        raise_if_hub_outage(error, name)
        if not isinstance(error, OSError | ValueError):
            raise
        raise SpecdecError(
            f"The {what} {name} is neither a folder nor a Hub repository that can be reached. "
            "Check the path or id; for a private or gated repository, run `hf auth login` first."
        ) from error


def weights_digest(folder: Path) -> str:
    """Return a quick fingerprint of the safetensors files in `folder`, from samples of them."""
    return files_digest(sorted(folder.glob("*.safetensors")))


def files_digest(paths: list[Path]) -> str:
    """Return a quick fingerprint of files: a hash of 256 evenly spaced chunks of each.

    That is enough to notice other weights under the same path, and is instant at any size.
    """
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for chunk in range(DIGEST_CHUNKS):
                file.seek(size * chunk // DIGEST_CHUNKS)
                digest.update(file.read(DIGEST_CHUNK_BYTES))
    return digest.hexdigest()[:40]
