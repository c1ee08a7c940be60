"""A file's text, a line at a time, with the number of each line."""

import io
import json
from collections.abc import Iterator
from typing import Any

from specdec.prompts.reading import MAX_ROW_CHARACTERS, option

TOO_LARGE = (
    f"is a row of more than {MAX_ROW_CHARACTERS:,} characters. Remove it; or, if it holds many prompts, write each as "
    "a row of its own."
)


class BrokenRow(Exception):
    """The cause finishes a sentence that begins with the file and the line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Text:
    """Every kind of line ending reads as a newline. U+2028 and its like do not end a line."""

    def __init__(self, file: Any, encoding: str | None) -> None:
        self._file = io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)[:4]))
        self._ended = True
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
        return piece

    def __iter__(self) -> Iterator[str]:
        while line := self.read(MAX_ROW_CHARACTERS + 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise BrokenRow(self.line, TOO_LARGE)
            yield line
