"""Read a file's text line by line, with line numbers and limits on a row's size."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from specdec.prompts.reading import (
    MAX_BLANK_CHARACTERS,
    MAX_BLANK_LINES,
    MAX_ROW_CHARACTERS,
    MAX_ROW_SEPARATORS,
    option_hint,
)

SEPARATORS = ",;\t|"
BLANK = re.compile(rf'[\s"{SEPARATORS}]*+')
TOO_LARGE = (
    f"is a row of more than {MAX_ROW_CHARACTERS:,} characters or {MAX_ROW_SEPARATORS:,} "
    "separators. Remove it; or, if it holds many prompts, write each as a row of its own, as "
    "pandas does with orient='records'."
)
TOO_BLANK = (
    f"ends a stretch of more than {MAX_BLANK_LINES:,} lines or {MAX_BLANK_CHARACTERS:,} "
    "characters that holds nothing but blanks and separators. Remove them."
)


class BrokenRow(Exception):
    """A file cannot be parsed at `line`. The message completes "FILE, line N, ..."."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def require_row_size(row: str, line: int) -> None:
    """Raise `BrokenRow` for `line` if a row's text has too many characters or separators."""
    if len(row) > MAX_ROW_CHARACTERS:
        raise BrokenRow(line, TOO_LARGE)
    if len(row) > MAX_ROW_SEPARATORS and max(map(row.count, SEPARATORS)) > MAX_ROW_SEPARATORS:
        raise BrokenRow(line, TOO_LARGE)


class LineReader:
    """Decodes a binary stream into lines, and counts them.

    LF, CRLF and CR all read as a newline. U+2028 and similar characters do not end a line.
    """

    def __init__(self, file: Any, encoding: str | None) -> None:
        """Wrap `file`. Without an `encoding`, detect UTF-8, UTF-16 or UTF-32."""
        self._file = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)[:4]))
        self._at_line_start = True
        self._blank_lines = 0
        self._blank_characters = 0
        self.line = 0
        """The number of the line that was last read from, counted from 1."""

    def read(self, max_characters: int) -> str:
        """Return the rest of the current line, up to `max_characters`, or "" at the end of file.

        Raises `BrokenRow` for undecodable bytes, and for a huge stretch of blank lines.
        """
        try:
            text = self._file.readline(max_characters)
        except UnicodeError as error:
            raise self._encoding_error(error) from error
        if text and self._at_line_start:
            self.line += 1
            # Concatenated files keep their byte-order marks.
            text = text.removeprefix("\ufeff")
        self._at_line_start = text.endswith("\n")
        if BLANK.fullmatch(text):
            self._blank_lines += 1
            self._blank_characters += len(text)
            if self._blank_lines > MAX_BLANK_LINES or self._blank_characters > MAX_BLANK_CHARACTERS:
                raise BrokenRow(self.line, TOO_BLANK)
        else:
            self._blank_lines = self._blank_characters = 0
        return text

    def _encoding_error(self, error: UnicodeError) -> BrokenRow:
        """Return the error that names the line with the undecodable bytes."""
        line = self.line + self._at_line_start
        if isinstance(error, UnicodeDecodeError):
            # Bytes are decoded a block ahead of the lines.
            line += error.object[: error.start].count(b"\n")
        return BrokenRow(
            line,
            f"is not {self._file.encoding} text. Save it as UTF-8, or name its encoding, as in "
            f"{option_hint('encoding', 'cp1252')}.",
        )

    def __iter__(self) -> Iterator[str]:
        """Yield the remaining lines, and raise `BrokenRow` at one that is too large."""
        while line := self.read(MAX_ROW_CHARACTERS + 1):
            require_row_size(line, self.line)
            yield line
