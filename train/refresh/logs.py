"""Find what is new in the request logs, and read it newest first.

A log is recognised by its content, so it may be renamed, compressed or truncated between two
refreshes.
"""

import codecs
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
from specdec.prompts.readers.containers import COMPRESSIONS, READ_ERRORS, File
from specdec.prompts.readers.files import EXTENSIONS
from specdec.prompts.readers.locate import SourceFile, locate
from specdec.prompts.readers.values import parse_json
from specdec.prompts.reading import MAX_ROW_CHARACTERS, Reading
from specdec.support.hub import files_digest

log = logging.getLogger(__name__)

DIGEST_WINDOW_BYTES = 4096
"""How many bytes each of a cursor's two digests covers."""
MAX_LINE_BYTES = 4 * MAX_ROW_CHARACTERS
BLOCK_BYTES = 2**20


class Cursor(BaseModel):
    """How far one log has been read, with digests by which that log is recognised again."""

    offset: int
    """The byte that a JSON Lines file was read up to. It is 0 for any other file."""
    first: str
    """The digest of the start of a JSON Lines file, or of the whole of any other file."""
    last: str
    """The digest of the bytes just before `offset`."""
    stamp: str = ""
    """The file's inode, size and modification time. A file that still has them is not opened, nor
    decompressed, again."""


class NewTraffic:
    """Reads the rows of the logs in `names` that the earlier `cursors` have not passed.

    A file that is not JSON Lines counts as new as a whole once it changes, and only its last
    `max_rows` rows are read. `broken_lines` counts the lines that were not JSON objects.
    """

    def __init__(
        self, names: Sequence[str], reading: Reading, cursors: Sequence[Cursor], max_rows: int
    ) -> None:
        self._reading = reading
        self._earlier_cursors = cursors
        self._max_rows = max_rows
        self._unopened = find_log_files(names)
        self._cursors: list[Cursor] = []
        self.broken_lines = 0

    def parts(self) -> Iterator[SourceFile]:
        """Yield each file's new rows, read on demand: newest file and newest row first."""
        while self._unopened:
            with ExitStack() as stack:
                yield from self._open(self._unopened.pop(), stack)

    def cursors(self) -> list[Cursor]:
        """Return a cursor at the end of every log, even past older rows that were never read."""
        while self._unopened:
            with ExitStack() as stack:
                self._open(self._unopened.pop(), stack, read_rows=False)
        return self._cursors

    def _open(self, path: Path, stack: ExitStack, read_rows: bool = True) -> list[SourceFile]:
        """Record a file's new cursor and return its new rows. It stays open until `stack` closes.

        Without `read_rows`, only the cursor matters, so a compressed file is not opened. A file
        that cannot be read is left for the next refresh, with a warning.
        """
        try:
            status = path.stat()
            stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
            if unchanged := [cursor for cursor in self._earlier_cursors if cursor.stamp == stamp]:
                self._cursors += unchanged
                return []
            if not read_rows and path.suffix.lower() in COMPRESSIONS:
                self._cursors.append(Cursor(offset=0, first="", last="", stamp=stamp))
                return []
            file = stack.enter_context(File.on_disk(path).opened(seekable=True))
            if self._reading.encoding is None and _is_json_lines(file, path):
                return self._find_new_lines(file, path, stamp)
            digest = files_digest([path])
            was_read = any(
                cursor.offset == 0 and cursor.first == digest for cursor in self._earlier_cursors
            )
            parts = locate(str(path), self._reading, stack) if read_rows and not was_read else []
            self._cursors.append(Cursor(offset=0, first=digest, last="", stamp=stamp))
            return [part._replace(rows=self._last_rows(part)) for part in reversed(parts)]
        except (*READ_ERRORS, SpecdecError) as error:  # It may be half compressed, or gone by now.
            log.warning("%s is left for next time, as it cannot be read: %s", path, error)
            return []

    def _find_new_lines(self, file: IO[bytes], path: Path, stamp: str) -> list[SourceFile]:
        """Record a JSON Lines file's new cursor, and return its rows after the furthest old one."""
        file.seek(0)
        first_bytes = file.read(DIGEST_WINDOW_BYTES)
        matching_offsets = [
            cursor.offset
            for cursor in (*self._earlier_cursors, *self._cursors)
            if cursor.offset
            and cursor.first == _digest(first_bytes[: cursor.offset])
            and cursor.last == _digest_before(file, cursor.offset)
        ]
        start = max(matching_offsets, default=0)
        end = file.seek(0, os.SEEK_END)
        # A last line that has no newline may still be growing, unless it is a whole object already.
        last_offset, last_line = next(_read_lines_backwards(file, start, end), (end, b""))
        if not last_line.endswith(b"\n") and not isinstance(_parse_line(last_line), dict):
            end = last_offset
        first_digest = _digest(first_bytes[:end])
        last_digest = _digest_before(file, end)
        self._cursors.append(Cursor(offset=end, first=first_digest, last=last_digest, stamp=stamp))
        if start >= end:
            return []
        return [
            SourceFile(str(path), "JSON", "byte", self._json_rows(file, start, end), path.parent)
        ]

    def _json_rows(self, file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, Any]]:
        """Yield (offset, object) for the lines in a byte range, last first; count broken ones."""
        for offset, line in _read_lines_backwards(file, start, end):
            row = _parse_line(line)
            if isinstance(row, dict):
                yield offset, row
            elif line.strip():
                self.broken_lines += 1

    def _last_rows(self, part: SourceFile) -> Iterator[tuple[int, Any]]:
        """Yield the last `max_rows` rows of a file that can only be read forwards, last first."""
        yield from reversed(deque(part.rows, maxlen=self._max_rows))


def _read_lines_backwards(file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, line) for the lines between two byte offsets, from the last to the first.

    A line of more than `MAX_LINE_BYTES` comes in pieces.
    """
    line_tail = b""  # The end of a line that begins in a block that has not been read yet.
    while end > start:
        size = min(max(BLOCK_BYTES, len(line_tail)), end - start)
        end = file.seek(end - size)
        block = file.read(size)
        if len(block) < size:
            return  # The log was truncated meanwhile.
        lines = io.BytesIO(block + line_tail).readlines()
        offset = end + size + len(line_tail)
        line_tail = lines.pop(0) if end > start and len(lines[0]) < MAX_LINE_BYTES else b""
        for line in reversed(lines):
            offset -= len(line)
            yield offset, line


def find_log_files(names: Sequence[str]) -> list[Path]:
    """Return the logs that `names` give as files or folders, oldest first.

    A file brings its rotated copies, such as `NAME.1` and `NAME-20260101.gz`. Raises if a name
    matches nothing.
    """
    log_files: set[Path] = set()
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir():
            candidates = [child for child in path.rglob("*") if _has_log_name(child)]
        else:
            rotated = path.parent.glob(f"{glob.escape(path.name)}[.-][0-9]*")
            compressed = [path.with_name(path.name + suffix) for suffix in COMPRESSIONS]
            candidates = [path, *rotated, *compressed]
        files = [candidate.resolve() for candidate in candidates if candidate.is_file()]
        if not files and not path.is_dir():
            raise SpecdecError(
                f"The log {name} does not exist. Give a file of requests, or a folder of them."
            )
        log_files.update(files)
    return sorted(log_files, key=lambda file: (file.stat().st_mtime_ns, file))


def _has_log_name(path: Path) -> bool:
    """Return whether a path is not hidden, and has `.log` or a prompt file's suffix but `.txt`."""
    log_suffixes = {*EXTENSIONS, ".log"} - {".txt"}
    has_log_suffix = any(suffix.lower() in log_suffixes for suffix in path.suffixes)
    return has_log_suffix and not path.name.startswith(".")


def _is_json_lines(file: IO[bytes], path: Path) -> bool:
    """Return whether a file is JSON Lines, by its first three lines and its name.

    An empty file counts, and so does one with such a name that has only the start of a line.
    """
    first_lines = [file.readline(MAX_LINE_BYTES) for _ in range(3)]
    lines = [line for line in first_lines if line.strip()]
    text = b"".join(lines).removeprefix(codecs.BOM_UTF8).lstrip()
    if b"\0" in text or text.startswith(b"["):
        return False
    suffixes = {suffix.partition("-")[0].lower() for suffix in path.suffixes}
    if suffixes & {".jsonl", ".ndjson", ".log"} or not lines:
        return True
    return isinstance(_parse_line(lines[0]), dict)


def _parse_line(line: bytes) -> Any:
    """Return a line's JSON value, or None if it is not valid JSON in UTF-8."""
    try:
        return parse_json(line.decode("utf-8-sig"))
    except ValueError:
        return None


def _digest_before(file: IO[bytes], offset: int) -> str:
    """Return the digest of up to `DIGEST_WINDOW_BYTES` that end at `offset` in the file."""
    file.seek(max(0, offset - DIGEST_WINDOW_BYTES))
    return _digest(file.read(min(offset, DIGEST_WINDOW_BYTES)))


def _digest(data: bytes) -> str:
    """Return the first 32 hex digits of the data's SHA-256."""
    return hashlib.sha256(data).hexdigest()[:32]
