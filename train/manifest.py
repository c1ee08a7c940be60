"""What a stage's files were made from. They are reused only for the same settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError
from specdec.formats import Format

NAME = "manifest.json"


def require_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], folder: Path) -> None:
    """Keys that only a later release knows are not compared, so older runs still resume."""
    changed = [key for key in wanted if key in stored and stored[key] != wanted[key]]
    if changed:
        details = "; ".join(f"{key} was {stored[key]!r} and is now {wanted[key]!r}" for key in changed)
        raise SpecdecError(
            f"{folder} was made with other settings: {details}. Restore them, or start a new run with another --output."
        )


def read_manifest(kind: Format, folder: Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """The manifest in `folder`, or None before the stage has begun."""
    if not (folder / NAME).exists():
        return None
    manifest = kind.read(folder / NAME)
    require_same(manifest["settings"], settings, folder)
    return manifest
