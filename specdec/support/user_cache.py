"""The folder for what specdec keeps between runs, and can always make again."""

import hashlib
import os
from functools import cache
from pathlib import Path

VARIABLE = "SPECDEC_CACHE"


def cache_path(kind: str, key: object, suffix: str) -> Path:
    """The file for whatever `key` describes. The key's `repr` must hold all that the file's contents depend on."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (`Path` needs a home)
    folder = Path(os.environ.get(VARIABLE) or Path(base, "specdec"))
    return folder / kind / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}{suffix}"


@cache
def source_digest() -> str:
    """Changes whenever specdec's code does, also in a checkout, whose version number stays the same."""
    root = Path(__file__).parents[1]
    files = sorted(path for path in root.rglob("*") if path.suffix in (".py", ".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
