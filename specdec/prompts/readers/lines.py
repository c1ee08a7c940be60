"""A file's text, a line at a time, with the number of each line."""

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
    option,
)

SEPARATORS = ",;\t|"
BLANK = re.compile(rf'[\s"{SEPARATORS}]*+')
TOO_LARGE = (
    f"is a row of more than {MAX_ROW_CHARACTERS:,} characters or {MAX_ROW_SEPARATORS:,} separators. Remove it; or, if "
    "it holds many prompts, write each as a row of its own, as pandas does with orient='records'."
)
TOO_BLANK = (
    f"ends a stretch of more than {MAX_BLANK_LINES:,} lines or {MAX_BLANK_CHARACTERS:,} characters that holds nothing "
    "but blanks and separators. Remove them."
)


class BrokenRow(Exception):
    """The cause finishes a sentence that begins with the file and the line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def require_row_size(row: str, line: int) -> None:
    if len(row) > MAX_ROW_CHARACTERS or (
        len(row) > MAX_ROW_SEPARATORS and max(map(row.count, SEPARATORS)) > MAX_ROW_SEPARATORS
    ):
        raise BrokenRow(line, TOO_LARGE)


class Text:
    """Every kind of line ending reads as a newline. U+2028 and its like do not end a line."""

    def __init__(self, file: Any, encoding: str | None) -> None:
        self._file = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)[:4]))
        self._ended = True
        self._blank_lines = self._blank_characters = 0
        self.line = 0
        """The line that was last read from."""

    def read(self, most: int) -> str:
        """The rest of the line, or `most` characters of it."""
        try:
            piece = self._file.readline(most)
        except UnicodeError as error:
            # Bytes are decoded a block ahead of the lines.
            ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise BrokenRow(
                self.line + self._ended + ahead,
                f"is not {self._file.encoding} text. Save it as UTF-8, or name its encoding, as in "
                f"{option('encoding', 'cp1252')}.",
            ) from error
        if piece and self._ended:
            self.line += 1
            # Files that were joined keep their byte-order marks.
            piece = piece.removeprefix("\ufeff")
        self._ended = piece.endswith("\n")
        if BLANK.fullmatch(piece):
            self._blank_lines += 1
            self._blank_characters += len(piece)
            if self._blank_lines > MAX_BLANK_LINES or self._blank_characters > MAX_BLANK_CHARACTERS:
                raise BrokenRow(self.line, TOO_BLANK)
        else:
            self._blank_lines = self._blank_characters = 0
        return piece

    def __iter__(self) -> Iterator[str]:
        while line := self.read(MAX_ROW_CHARACTERS + 1):
            require_row_size(line, self.line)
            yield line
