"""Read JSON as rows: JSON Lines, an array, multi-line objects, or a whole table in one object."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.columns import PROMPT_COLUMNS, TEXT_COLUMNS
from specdec.prompts.messages import is_message, normalize_name
from specdec.prompts.readers.lines import BrokenRow, LineReader, require_row_size
from specdec.prompts.readers.values import TOO_DEEP, parse_json, require_depth
from specdec.prompts.reading import MAX_ROW_CHARACTERS, Reading

CHUNK_CHARACTERS = 2**14
WHITESPACE = re.compile(r"\s*")
WRAPPER_KEYS = {"data", "rows", "items", "records", "prompts", "questions", "examples", "requests"}
"""A file that is one object may hold its rows in a list under one of these keys."""


def read_json_rows(reader: LineReader, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Detect a JSON file's layout, and yield each row with the line number that it starts on."""
    start = reader.read(CHUNK_CHARACTERS)
    while start.isspace():
        start = reader.read(CHUNK_CHARACTERS)
    if start.lstrip().startswith("["):
        yield from _read_top_level_values(_JsonCursor(start, reader))
        return

    if not start.endswith("\n"):
        start += reader.read(MAX_ROW_CHARACTERS)
    require_row_size(start, reader.line)
    if _opens_multiline_object(start):
        rows = _read_top_level_values(_JsonCursor(start, reader))
    else:
        rows = _read_json_lines(start, reader)

    first_rows = list(islice(rows, 2))
    if len(first_rows) == 1:
        line, only_value = first_rows[0]
        if isinstance(only_value, dict):
            first_rows = [(line, row) for row in _unpack_table(only_value, reading)]
    yield from chain(first_rows, rows)


def _opens_multiline_object(line: str) -> bool:
    """Return whether a line is the valid beginning of a JSON object that it does not close."""
    try:
        parse_json(line)
    except json.JSONDecodeError as error:
        return line.lstrip().startswith("{") and not line[error.pos :].strip()
    except ValueError:
        pass
    return False


def _unpack_table(document: dict[str, Any], reading: Reading) -> list[Any]:
    """Return the rows of a file that is a single JSON object.

    They may be in a list under a wrapper key, or in one of the orients of pandas' `to_json`.
    Any other object is itself the only row.
    """
    names = set(map(normalize_name, document))
    values = list(document.values())

    wrapped = [
        value
        for key, value in document.items()
        if normalize_name(key) in WRAPPER_KEYS and isinstance(value, list) and value
    ]
    if len(wrapped) == 1:
        (rows,) = wrapped
        header = document.get("columns")
        if isinstance(header, list) and all(isinstance(row, list) for row in rows):  # "split"
            return [dict(zip(map(str, header), row, strict=False)) for row in rows]
        return rows

    if values and all(
        isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values
    ):
        if all(map(str.isdecimal, names)):  # "index"
            return values
        labels = set(map(normalize_name, values[0]))
        keyed_by_column = names & set(TEXT_COLUMNS) and not labels & PROMPT_COLUMNS
        if all(map(str.isdecimal, labels)) or (keyed_by_column and not reading.column):  # "columns"
            return [
                {name: column[label] for name, column in document.items()} for label in values[0]
            ]

    are_columns = all(
        isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values
    )
    if are_columns and any(
        normalize_name(name) in TEXT_COLUMNS and all(isinstance(cell, str) for cell in column)
        for name, column in document.items()
    ):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [document]


def _read_json_lines(first_line: str, reader: LineReader) -> Iterator[tuple[int, Any]]:
    """Parse `first_line` and the remaining lines as JSON Lines. Yield (line number, row)."""
    for line in chain([first_line], reader):
        line = line.strip()
        if not line:
            continue
        try:
            row = parse_json(line)
        except SpecdecError as error:
            raise BrokenRow(reader.line, str(error)) from error
        except ValueError as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg} (column {error.colno})"
            raise BrokenRow(
                reader.line,
                f"is not valid JSON: {cause}. Fix or remove it, so that each line is one whole "
                "object.",
            ) from error
        yield reader.line, row


def _read_top_level_values(cursor: "_JsonCursor") -> Iterator[tuple[int, Any]]:
    """Yield each top-level object, and each item of a top-level array, with its line number.

    A top-level array of chat messages is one conversation, and so one row.
    """
    while cursor.peek():
        if not cursor.consume("["):
            yield cursor.read_value()
            continue
        items = _read_array_items(cursor)
        for line, item in items:
            if not is_message(item):
                yield line, item
                continue
            messages = [item]
            start_offset = cursor.offset
            for _, message in items:
                messages.append(message)
                if cursor.offset - start_offset > MAX_ROW_CHARACTERS:
                    raise BrokenRow(
                        line,
                        "starts a conversation that is too long for one row. Split or remove it.",
                    )
            yield line, messages


def _read_array_items(cursor: "_JsonCursor") -> Iterator[tuple[int, Any]]:
    """Yield (line number, item) for the array whose `[` was just read, and consume its `]`."""
    has_more = cursor.peek() != "]"
    while has_more:
        yield cursor.read_value()
        has_more = cursor.consume(",")
    if not cursor.consume("]"):
        raise BrokenRow(
            cursor.current_line(),
            "is not valid JSON: a comma or the closing ] is missing. Fix the file.",
        )


class _JsonCursor:
    """A streaming JSON parser, which decodes one value at a time and buffers only a row or two."""

    def __init__(self, start: str, reader: LineReader) -> None:
        """Begin with `start`, the text that was last read from `reader`."""
        self._reader = reader
        self._buffer = start
        self._position = 0
        self._line = reader.line
        self._decode = json.JSONDecoder().raw_decode
        self.offset = 0
        """The number of characters consumed so far."""

    def peek(self) -> str:
        """Skip whitespace and return the next character unconsumed, or "" at the end of file."""
        while True:
            blank = WHITESPACE.match(self._buffer, self._position)
            self._advance_to(blank.end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._position : self._position + 1]

    def consume(self, character: str) -> bool:
        """Consume `character` if it comes next after any whitespace, and return whether it did."""
        matches = self.peek() == character
        self._advance_to(self._position + matches)
        return matches

    def current_line(self) -> int:
        """Return the cursor's line number, which is never past the file's last line."""
        return min(self._line, self._reader.line)

    def read_value(self) -> tuple[int, Any]:
        """Parse the next JSON value, and return the line number that it starts on with it."""
        self.peek()
        line = self._line
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
                # A number at the buffer's end may have more digits.
                if len(self._buffer) - end > 2 or not self._fill_buffer():
                    text = self._buffer[self._position : end]
                    require_row_size(text, line)
                    self._advance_to(end)
                    return line, require_depth(value, text)
            except json.JSONDecodeError as error:
                # An error close to the buffer's end may only mean that the rest is yet to be read.
                near_end = len(self._buffer) - error.pos < 16
                may_continue = near_end or error.msg.startswith("Unterminated")
                if not (may_continue and self._fill_buffer()):
                    raise self._syntax_error(error, line) from error
            except (RecursionError, SpecdecError) as error:
                raise BrokenRow(line, TOO_DEEP) from error
            except ValueError as error:
                raise BrokenRow(
                    line, "holds a number with thousands of digits. Remove that row."
                ) from error

    def _syntax_error(self, error: json.JSONDecodeError, row_line: int) -> BrokenRow:
        """Move to a decoding error, and describe it for the row that starts on `row_line`."""
        self._advance_to(error.pos)
        error_line = self.current_line()
        row = f", in the row that starts on line {row_line}" if row_line < error_line else ""
        cause = error.msg.removesuffix(" at")
        return BrokenRow(error_line, f"is not valid JSON{row}: {cause}. Fix or remove that row.")

    def _advance_to(self, position: int) -> None:
        """Move forward to an index in the buffer, and update the line number and the offset."""
        self._line += self._buffer.count("\n", self._position, position)
        self.offset += position - self._position
        self._position = position

    def _fill_buffer(self) -> bool:
        """Read more of the file into the buffer, and return whether there was any.

        The unconsumed text doubles, so that a long row is decoded only a few times.
        """
        rest = self._buffer[self._position :]
        require_row_size(rest, self._line)
        chunks = []
        missing = min(max(CHUNK_CHARACTERS, len(rest)), MAX_ROW_CHARACTERS // 8)
        while missing > 0 and (chunk := self._reader.read(missing)):
            chunks.append(chunk)
            missing -= len(chunk)
        if chunks:
            self._buffer = "".join([rest, *chunks])
            self._position = 0
        return bool(chunks)
