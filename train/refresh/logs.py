"""Find what is new in the logs, and read it newest first.

A log is known by its content, so it may be renamed, compressed or truncated between two refreshes.
"""

import glob
import hashlib
import io
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from pydantic import BaseModel

from specdec.errors import SpecdecError
from specdec.prompts.readers.containers import COMPRESSIONS, DAMAGE, File
from specdec.prompts.readers.files import EXTENSIONS
from specdec.prompts.readers.locate import Part, locate
from specdec.prompts.readers.values import parse_json
from specdec.prompts.reading import MAX_ROW_CHARACTERS, Reading
from specdec.support.hub import files_digest

log = logging.getLogger(__name__)

WINDOW = 4096
"""A cursor holds digests of so many bytes at a log's start, and before the place that it was read to."""
LONGEST_LINE = 4 * MAX_ROW_CHARACTERS
BLOCK_BYTES = 2**20


class Cursor(BaseModel):
    offset: int
    first: str
    last: str
    stamp: str = ""
    """The file's size and time of change. A file that still has them is not opened, nor decompressed, again."""


class NewTraffic:
    """The rows that the `cursors` have not passed. A file that is not JSON Lines is new as a whole, once it changes.

    Of such a file, only the last `most_rows` rows are kept.
    """

    def __init__(self, names: Sequence[str], reading: Reading, cursors: Sequence[Cursor], most_rows: int) -> None:
        self._reading, self._earlier, self._most_rows = reading, cursors, most_rows
        self._unopened = log_files(names)
        self._cursors: list[Cursor] = []
        self.broken_lines = 0

    def parts(self) -> Iterator[Part]:
        """Yield the new rows of each file, with the newest file and the newest row first. Rows are read on demand."""
        while self._unopened:
            with ExitStack() as stack:
                yield from self._open(self._unopened.pop(), stack)

    def cursors(self) -> list[Cursor]:
        """Return the cursors at the end of every log, which also pass the older rows that were never read."""
        while self._unopened:
            path = self._unopened.pop()
            with ExitStack() as stack:
                self._open(path, stack, reading_rows=False)
        return self._cursors

    def _open(self, path: Path, stack: ExitStack, reading_rows: bool = True) -> list[Part]:
        """Note a file's cursor, and return what is new in it. It stays open until `stack` closes."""
        try:
            status = path.stat()
            stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
            if unchanged := [cursor for cursor in self._earlier if cursor.stamp == stamp]:
                self._cursors += unchanged
                return []
            if not reading_rows and path.suffix.lower() in COMPRESSIONS:
                self._cursors.append(Cursor(offset=0, first="", last="", stamp=stamp))
                return []
            file = stack.enter_context(File.on_disk(path).opened(seekable=True))
            if self._reading.encoding is None and _has_json_lines(file, path):
                return self._new_lines(file, path, stamp)
            digest = files_digest([path])
            known = any((cursor.offset, cursor.first) == (0, digest) for cursor in self._earlier)
            parts = [] if known or not reading_rows else locate(str(path), self._reading, stack)
            self._cursors.append(Cursor(offset=0, first=digest, last="", stamp=stamp))
            return [part._replace(rows=self._last_rows(part)) for part in reversed(parts)]
        except (*DAMAGE, SpecdecError) as error:  # It may be half compressed, or gone by now.
            log.warning("%s is left for next time, as it cannot be read: %s", path, error)
            return []

    def _new_lines(self, file: IO[bytes], path: Path, stamp: str) -> list[Part]:
        file.seek(0)
        first = file.read(WINDOW)
        passed = [cursor for cursor in (*self._earlier, *self._cursors) if cursor.offset]
        own = [cursor for cursor in passed if cursor.first == _digest(first[: cursor.offset])]
        start = max((cursor.offset for cursor in own if cursor.last == _before(file, cursor.offset)), default=0)
        end = file.seek(0, os.SEEK_END)
        # A last line that has no newline may still be growing, unless it is a whole object already.
        offset, line = next(_lines_backwards(file, start, end), (end, b""))
        end = end if line.endswith(b"\n") or isinstance(_parsed(line), dict) else offset
        self._cursors.append(Cursor(offset=end, first=_digest(first[:end]), last=_before(file, end), stamp=stamp))
        return [Part(str(path), "JSON", "byte", self._rows(file, start, end), path.parent)] if start < end else []

    def _rows(self, file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, Any]]:
        for offset, line in _lines_backwards(file, start, end):
            if isinstance(row := _parsed(line), dict):
                yield offset, row
            else:
                self.broken_lines += bool(line.strip())

    def _last_rows(self, part: Part) -> Iterator[tuple[int, Any]]:
        yield from reversed(deque(part.rows, maxlen=self._most_rows))


def _lines_backwards(file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield the lines between two offsets, each with its own, from the last on. An overlong line comes in pieces."""
    unfinished = b""
    while end > start:
        size = min(max(BLOCK_BYTES, len(unfinished)), end - start)
        end = file.seek(end - size)
        if len(block := file.read(size)) < size:
            return  # The log was truncated meanwhile.
        lines = io.BytesIO(block + unfinished).readlines()
        offset = end + size + len(unfinished)
        unfinished = lines.pop(0) if end > start and len(lines[0]) < LONGEST_LINE else b""
        for line in reversed(lines):
            offset -= len(line)
            yield offset, line


def log_files(names: Sequence[str]) -> list[Path]:
    """List the logs, oldest first, with the rotated copies beside each, such as `NAME.1` and `NAME-20260101.gz`."""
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


def _has_json_lines(file: IO[bytes], path: Path) -> bool:
    """A file that is empty, or has only the start of a line, counts too."""
    lines = [line for line in (file.readline(LONGEST_LINE) for _ in range(3)) if line.strip()]
    if any(b"\0" in line for line in lines) or b"".join(lines).removeprefix(b"\xef\xbb\xbf").lstrip()[:1] == b"[":
        return False
    named = not {".jsonl", ".ndjson", ".log"}.isdisjoint(each.partition("-")[0].lower() for each in path.suffixes)
    return named or not lines or isinstance(_parsed(lines[0]), dict)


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
