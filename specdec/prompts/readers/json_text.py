"""JSON text as rows: JSON Lines, an array, objects that span lines, or a whole table in one object."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.messages import column_name, is_message
from specdec.prompts.readers.lines import BrokenRow, Text, require_row_size
from specdec.prompts.readers.values import TOO_DEEP, parse_json, within_depth
from specdec.prompts.reading import MAX_ROW_CHARACTERS, Reading
from specdec.prompts.rows import COLUMNS, TEXTS

PIECE = 2**14
SPACE = re.compile(r"\s*")
WRAPPERS = {"data", "rows", "items", "records", "prompts", "questions", "examples", "requests"}
"""A file that is one object may hold its rows in a list under one of these."""


def json_rows(text: Text, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Each row, with the line that it starts on."""
    start = text.read(PIECE)
    while start.isspace():
        start = text.read(PIECE)
    if start.lstrip().startswith("["):
        yield from _values(_Cursor(start, text))
        return
    if not start.endswith("\n"):
        start += text.read(MAX_ROW_CHARACTERS)
    require_row_size(start, text.line)
    rows = _values(_Cursor(start, text)) if _is_unfinished(start) else _lines(start, text)
    first = list(islice(rows, 2))
    if len(first) == 1 and isinstance(first[0][1], dict):
        first = [(first[0][0], row) for row in _table_rows(first[0][1], reading)]
    yield from chain(first, rows)


def _is_unfinished(line: str) -> bool:
    try:
        parse_json(line)
    except json.JSONDecodeError as error:
        return line.lstrip().startswith("{") and not line[error.pos :].strip()
    except ValueError:
        pass
    return False


def _table_rows(whole: dict[str, Any], reading: Reading) -> list[Any]:
    """The rows of a file that is one object: in a list under one key, as pandas orients a table, or itself alone."""
    names, values = set(map(column_name, whole)), list(whole.values())
    lists = [value for key, value in whole.items() if column_name(key) in WRAPPERS and isinstance(value, list)]
    if len(lists := list(filter(None, lists))) == 1:
        if isinstance(header := whole.get("columns"), list) and all(isinstance(row, list) for row in lists[0]):
            return [dict(zip(map(str, header), row, strict=False)) for row in lists[0]]
        return lists[0]
    if values and all(isinstance(value, dict) and value and value.keys() == values[0].keys() for value in values):
        labels = set(map(column_name, values[0]))
        if all(map(str.isdecimal, names)):
            return values
        if all(map(str.isdecimal, labels)) or (names & set(TEXTS) and not labels & COLUMNS and not reading.column):
            return [{name: column[label] for name, column in whole.items()} for label in values[0]]
    if all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values) and any(
        column_name(name) in TEXTS and all(isinstance(cell, str) for cell in column) for name, column in whole.items()
    ):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    return [whole]


def _lines(start: str, text: Text) -> Iterator[tuple[int, Any]]:
    for line in chain([start], text):
        if not (line := line.strip()):
            continue
        try:
            row = parse_json(line)
        except SpecdecError as error:
            raise BrokenRow(text.line, str(error)) from error
        except ValueError as error:
            cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
            raise BrokenRow(
                text.line, f"is not valid JSON: {cause}. Mend or remove it, so that each line is one whole object."
            ) from error
        yield text.line, row


def _values(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    """The items of outermost arrays, and outermost objects. An outermost array of messages is one conversation."""
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.value()
            continue
        items = _items(cursor)
        for line, item in items:
            if not is_message(item):
                yield line, item
                continue
            messages, begun = [item], cursor.passed
            for _, message in items:
                messages.append(message)
                if cursor.passed - begun > MAX_ROW_CHARACTERS:
                    raise BrokenRow(line, "starts a conversation that is too long for one row. Split or remove it.")
            yield line, messages


def _items(cursor: "_Cursor") -> Iterator[tuple[int, Any]]:
    more = cursor.peek() != "]"
    while more:
        yield cursor.value()
        more = cursor.take(",")
    if not cursor.take("]"):
        raise BrokenRow(cursor.last_line(), "is not valid JSON: a comma or the closing ] is missing. Mend the file.")


class _Cursor:
    """Hands Python's JSON decoder one value at a time, so that only a row or two are ever in memory."""

    def __init__(self, start: str, text: Text) -> None:
        self._text, self._buffer, self._at, self._line = text, start, 0, text.line
        self._decode = json.JSONDecoder().raw_decode
        self.passed = 0

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while True:
            self._move(SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._move(self._at + found)
        return found

    def last_line(self) -> int:
        return min(self._line, self._text.line)

    def value(self) -> tuple[int, Any]:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = self._decode(self._buffer, self._at)
                if len(self._buffer) - end > 2 or not self._read_more():  # A number may go on.
                    require_row_size(written := self._buffer[self._at : end], line)
                    self._move(end)
                    return line, within_depth(value, written)
            except json.JSONDecodeError as error:
                # An error close to the buffer's end may only mean that the rest is yet to be read.
                cut = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < 16
                if not (cut and self._read_more()):
                    self._move(error.pos)
                    begun = f", in the row that starts on line {line}" if line < self.last_line() else ""
                    cause = f"is not valid JSON{begun}: {error.msg.removesuffix(' at')}. Mend or remove that row."
                    raise BrokenRow(self.last_line(), cause) from error
            except (RecursionError, SpecdecError) as error:
                raise BrokenRow(line, TOO_DEEP) from error
            except ValueError as error:
                raise BrokenRow(line, "holds a number with thousands of digits. Remove that row.") from error

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at, self.passed = to, self.passed + to - self._at

    def _read_more(self) -> bool:
        """Double what is left of the buffer, so that a long row is decoded only a few times."""
        require_row_size(rest := self._buffer[self._at :], self._line)
        pieces, wanted = [], min(max(PIECE, len(rest)), MAX_ROW_CHARACTERS // 8)
        while wanted > 0 and (piece := self._text.read(wanted)):
            pieces.append(piece)
            wanted -= len(piece)
        if pieces:
            self._buffer, self._at = "".join([rest, *pieces]), 0
        return bool(pieces)
