"""Stored files: each names its format and version, and appears on disk whole or not at all."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from specdec.errors import SpecdecError, first_line

OWNER_ONLY, BY_UMASK = 0o600, 0o666


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"format": self.name, "version": self.version, **fields}

    def parse(self, text: str | bytes, path: Path) -> dict[str, Any]:
        """The fields of a stamped JSON document that came from `path`."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SpecdecError(f"{path} is damaged: {first_line(error)}. Restore it from a copy.") from error
        if not isinstance(fields, dict) or fields.pop("format", None) != self.name:
            raise SpecdecError(f"{path} is not in the {self.name} format. Give a path that `specdec train` wrote.")
        version = fields.pop("version", None)
        if not isinstance(version, int):
            raise SpecdecError(f"{path} has {version!r} as its version, which is no integer. Restore it from a copy.")
        if version > self.version:
            raise SpecdecError(
                f"{path} has {self.name} version {version}, and this release reads up to {self.version}. "
                "Upgrade specdec."
            )
        return fields

    def read(self, path: Path) -> dict[str, Any]:
        return self.parse(path.read_bytes(), path)

    def write(self, path: Path, fields: Mapping[str, Any], private: bool = False) -> None:
        write_text(path, json.dumps(self.stamp(fields), indent=2, allow_nan=False) + "\n", private)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines of a metrics.jsonl. A kill or a full disk may have spoilt some, which are left out."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, RecursionError):
            line = json.loads(text)
            if isinstance(line, dict) and "step" in line and all(isinstance(x, int | float) for x in line.values()):
                lines.append(line)
    return lines


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path, and move it over `path` once it is fully written.

    Only its owner can read a `private` file, which is any that holds prompts or answers. Others follow the umask.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.unlink(missing_ok=True)
        scratch.touch(OWNER_ONLY if private else BY_UMASK)
        mode = scratch.stat().st_mode
        yield scratch
        if scratch.stat().st_mode != mode:  # safetensors puts a file of its own in the scratch file's place.
            scratch.chmod(mode)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {first_line(error)}") from error
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str, private: bool = False) -> None:
    with replacing(path, private) as scratch:
        scratch.write_text(text, encoding="utf-8")
