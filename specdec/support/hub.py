"""Files of a folder or a Hub repository."""

import hashlib
import json
import re
from pathlib import Path

from huggingface_hub import snapshot_download

from specdec.errors import SpecdecError, first_line
from specdec.support.tensor_files import opened

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
BROKEN = re.compile("Consistency check failed|CAS service error|CAS Client Error")
"""How the Hub's client words a download that ended early."""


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


def require_hub_up(error: BaseException, name: str | Path) -> None:
    """Raise a `SpecdecError` if `error` comes from the Hub or the network, and so says nothing about `name`.

    The Hub's client has changed its HTTP library before, so that library's errors are known by their names.
    """
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 429 or (isinstance(status, int) and status >= 500):
            fault = f"The Hub is busy or down (status {status})"
        elif "TransportError" in (kind.__name__ for kind in type(cause).__mro__) or BROKEN.search(str(cause)):
            fault = f"The connection to the Hub failed ({first_line(cause)[:200]})"
        else:
            cause = cause.__cause__ or cause.__context__
            continue
        raise SpecdecError(
            f"{fault}, so {name} could not be fetched. Run the same command again later; finished downloads are kept."
        ) from error


def weight_files(folder: Path) -> dict[str, str]:
    """Each tensor's name, and the safetensors file that holds it. Empty if there are none."""
    if (folder / INDEX).is_file():
        return json.loads((folder / INDEX).read_bytes())["weight_map"]
    if not (folder / WEIGHTS).is_file():
        return {}
    with opened(folder / WEIGHTS) as file:
        return dict.fromkeys(file.keys(), WEIGHTS)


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
