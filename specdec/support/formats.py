"""Stored files: versioned JSON formats, and atomic writes."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from specdec.errors import SpecdecError, first_line

OWNER_ONLY = 0o600
"""The file mode that lets only the owner read and write."""
DEFAULT_MODE = 0o666
"""The file mode that leaves the permissions to the umask."""


@dataclass(frozen=True)
class Format:
    """A named and versioned JSON format. A document states both, as `format` and `version`."""

    name: str
    version: int
    """The version that is written, and the newest that can be read."""

    def stamp(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `fields` with the `format` and `version` keys added at the front."""
        return {"format": self.name, "version": self.version, **fields}

    def parse(self, text: str | bytes, path: Path) -> dict[str, Any]:
        """Parse a JSON document of this format, and return its fields but `format` and `version`.

        Invalid JSON, another format or a newer version raises a `SpecdecError` that names `path`.
        """
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SpecdecError(
                f"{path} is damaged: {first_line(error)}. Restore it from a copy."
            ) from error
        if not isinstance(fields, dict) or fields.pop("format", None) != self.name:
            raise SpecdecError(
                f"{path} is not in the {self.name} format. Give a path that `specdec train` wrote."
            )
        version = fields.pop("version", None)
        if not isinstance(version, int):
            raise SpecdecError(
                f"{path} has {version!r} as its version, which is no integer. "
                "Restore it from a copy."
            )
        if version > self.version:
            raise SpecdecError(
                f"{path} has {self.name} version {version}, and this release reads up to "
                f"{self.version}. Upgrade specdec."
            )
        return fields

    def read(self, path: Path) -> dict[str, Any]:
        """Read a JSON file, check that it is of this format, and return its other fields."""
        return self.parse(path.read_bytes(), path)

    def write(self, path: Path, fields: Mapping[str, Any], private: bool = False) -> None:
        """Write `fields` atomically as JSON, with this format's name and version.

        Only its owner can read a `private` file.
        """
        document = json.dumps(self.stamp(fields), indent=2, allow_nan=False)
        write_text(path, document + "\n", private)


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Return the records of a training run's metrics.jsonl, or none if the file does not exist.

    Lines that a killed process or a full disk has damaged are skipped.
    """
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        has_step = isinstance(record, dict) and "step" in record
        if has_step and all(isinstance(value, int | float) for value in record.values()):
            records.append(record)
    return records


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, and move it over `path` after the block.

    Missing folders are created. If the block raises, `path` is left as it was. Only its owner can
    read a `private` file, which should be any that holds prompts or completions. Other files
    follow the umask.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    try:
        temporary.unlink(missing_ok=True)
        temporary.touch(OWNER_ONLY if private else DEFAULT_MODE)
        mode = temporary.stat().st_mode
        yield temporary
        # safetensors replaces the temporary file with a new one, which has another mode.
        if temporary.stat().st_mode != mode:
            temporary.chmod(mode)
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {first_line(error)}") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str, private: bool = False) -> None:
    """Write `text` to `path` atomically, as UTF-8. Only its owner can read a `private` file."""
    with atomic_write(path, private) as temporary:
        temporary.write_text(text, encoding="utf-8")
