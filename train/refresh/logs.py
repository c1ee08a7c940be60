"""What is new in the logs. A log is known by its content, so it may be renamed, compressed or truncated meanwhile."""

import glob
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel

from specdec.errors import SpecdecError
from specdec.prompts.readers.containers import COMPRESSIONS, DAMAGE, File
from specdec.prompts.readers.files import EXTENSIONS
from specdec.prompts.readers.values import parse_json
from specdec.prompts.reading import MAX_ROW_CHARACTERS, Reading
from specdec.support.hub import files_digest

log = logging.getLogger(__name__)

WINDOW = 4096
"""A cursor holds digests of so many bytes at a log's start, and before the place that it was read to."""
LONGEST_LINE = 4 * MAX_ROW_CHARACTERS


class Cursor(BaseModel):
    offset: int
    first: str
    last: str


class NewTraffic:
    """Copies the new lines of JSON logs to `scratch`. A file of another format is new as a whole, once it changes."""

    def __init__(self, names: Sequence[str], reading: Reading, cursors: Sequence[Cursor], scratch: Path) -> None:
        self.cursors: list[Cursor] = []
        self.sources: list[tuple[Path, Path]] = []
        """Each file to read, oldest first, with the folder of the log that it comes from."""
        self.broken = 0
        for number, path in enumerate(log_files(names)):
            try:
                if reading.encoding is None and _has_json_lines(path):
                    self._copy_new(path, scratch / f"{number}.jsonl", [*cursors, *self.cursors])
                else:
                    self.cursors.append(cursor := Cursor(offset=0, first=files_digest([path]), last=""))
                    self.sources += [(path, path.parent)] * (cursor not in cursors)
            except DAMAGE as error:  # It may be half compressed, or gone by now.
                log.warning("%s is left for next time, as it cannot be read: %s", path, error)
        if self.broken:
            log.warning("%d lines of the logs are not whole JSON objects, and were left out.", self.broken)

    def _copy_new(self, path: Path, copy: Path, known: Sequence[Cursor]) -> None:
        with _opened(path) as file, copy.open("wb") as out:
            first = file.read(WINDOW)
            own = [each for each in known if each.offset and each.first == _digest(first[: each.offset])]
            offset = max((each.offset for each in own if each.last == _before(file, each.offset)), default=0)
            file.seek(offset)
            for line in _whole_lines(file):
                offset += len(line)
                if isinstance(_parsed(line), dict):
                    out.write(line.removeprefix(b"\xef\xbb\xbf"))
                else:
                    self.broken += bool(line.strip())
            self.cursors.append(Cursor(offset=offset, first=_digest(first[:offset]), last=_before(file, offset)))
            self.sources += [(copy, path.parent)] * bool(out.tell())


def log_files(names: Sequence[str]) -> list[Path]:
    """With the rotated copies beside each, such as `NAME.1` and `NAME-20260101.gz`."""
    found: list[Path] = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir():
            inside = [each for each in path.rglob("*") if not each.name.startswith(".")]
            own = [each for each in inside if {*map(str.lower, each.suffixes)} & {*EXTENSIONS, ".log"} - {".txt"}]
        else:
            own = [path, *path.parent.glob(f"{glob.escape(path.name)}[.-][0-9]*")]
            own += [path.with_name(path.name + ending) for ending in COMPRESSIONS]
        if not (own := [each for each in own if each.is_file()]) and not path.is_dir():
            raise SpecdecError(f"The log {name} does not exist. Give a file of requests, or a folder of them.")
        found += own
    return sorted({each.resolve() for each in found}, key=lambda each: (each.stat().st_mtime_ns, each))


def _opened(path: Path) -> Any:
    return File.on_disk(path).opened(seekable=True)


def _has_json_lines(path: Path) -> bool:
    """A file that is empty, or has only the start of a line, counts too."""
    with _opened(path) as file:
        lines = [line for line in (file.readline(LONGEST_LINE) for _ in range(3)) if line.strip()]
    if any(b"\0" in line for line in lines) or b"".join(lines).removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"[":
        return False
    named = not {".jsonl", ".ndjson", ".log"}.isdisjoint(each.partition("-")[0].lower() for each in path.suffixes)
    return named or not lines or isinstance(_parsed(lines[0]), dict)


def _whole_lines(file: IO[bytes]) -> Iterator[bytes]:
    """A last line that has no newline may still be growing, unless it is a whole object already."""
    while line := file.readline(LONGEST_LINE):
        if not (line.endswith(b"\n") or len(line) == LONGEST_LINE or isinstance(_parsed(line), dict)):
            return
        yield line


def _parsed(line: bytes) -> Any:
    try:
        return parse_json(line.decode("utf-8-sig"))
    except ValueError:
        return None


def _before(file: IO[bytes], offset: int) -> str:
    file.seek(max(0, offset - WINDOW))
    return _digest(file.read(min(offset, WINDOW)))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
