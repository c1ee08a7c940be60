"""JSON text as rows: JSON Lines, an array, or objects that span lines, all within the limits on size and nesting."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import ijson

from specdec.errors import SpecdecError, first_line
from specdec.prompts.readers.lines import TOO_LARGE, BrokenRow, Text
from specdec.prompts.reading import MAX_DEPTH, MAX_ROW_CHARACTERS

PIECE, LARGEST_PIECE = 2**12, 2**20
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which no conversation is. Remove that row."
WRAPPERS = {"data", "rows", "items", "records", "prompts", "questions", "examples", "requests"}
"""A file that is one object may hold its rows in a list under one of these."""


def parse_json(text: str) -> Any:
    """Raises `ValueError` for what is not JSON; for too deep a nesting, the `SpecdecError` that ends a sentence."""
    try:
        value = json.loads(text)
    except RecursionError as error:
        raise SpecdecError(TOO_DEEP) from error
    if text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value] if isinstance(value, dict | list) else []
        for _ in range(MAX_DEPTH):
            inner = (item.values() if isinstance(item, dict) else item for item in level)
            level = [item for item in chain.from_iterable(inner) if isinstance(item, dict | list)]
        if level:
            raise SpecdecError(TOO_DEEP)
    return value


def is_message(value: Any) -> bool:
    keys = {str(key).strip().lower() for key in value} if isinstance(value, Mapping) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def json_rows(text: Text) -> Iterator[tuple[int, Any]]:
    """Each row, with the line that it starts on."""
    start = text.read(PIECE)
    while start.isspace():
        start = text.read(PIECE)
    if start.lstrip().startswith("["):
        yield from _values(start, text)
        return
    if not start.endswith("\n"):
        start += text.read(MAX_ROW_CHARACTERS)
    if len(start) > MAX_ROW_CHARACTERS:
        raise BrokenRow(text.line, TOO_LARGE)
    rows = _values(start, text) if _is_unfinished(start) else _lines(start, text)
    first = list(islice(rows, 2))
    yield from chain(_unwrapped(*first[0]) if len(first) == 1 else first, rows)


def _is_unfinished(line: str) -> bool:
    try:
        parse_json(line)
    except json.JSONDecodeError as error:
        return line.lstrip().startswith("{") and not line[error.pos :].strip()
    except ValueError:
        pass
    return False


def _unwrapped(line: int, row: Any) -> list[tuple[int, Any]]:
    fields = row.items() if isinstance(row, dict) else ()
    lists = [value for key, value in fields if key.strip().lower() in WRAPPERS and isinstance(value, list) and value]
    return [(line, each) for each in (lists[0] if len(lists) == 1 else [row])]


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


def _values(start: str, text: Text) -> Iterator[tuple[int, Any]]:
    """The items of outermost arrays, and outermost objects. An outermost array of messages is one conversation."""
    builder, depth, in_array, line, size = ijson.ObjectBuilder(), 0, False, text.line, 0
    messages: list[Any] = []
    piece = start
    with _parser() as parse:
        while True:
            size += len(piece)
            if size > MAX_ROW_CHARACTERS:
                raise BrokenRow(line, TOO_LARGE)
            try:
                events = parse(piece)
            except (ijson.JSONError, ValueError, ArithmeticError) as error:
                cause = first_line(error).rpartition(" at ")[0] or first_line(error)
                begun = f", in the row that starts on line {line}" if depth and line != text.line else ""
                raise BrokenRow(text.line, f"is not valid JSON{begun}: {cause}. Mend or remove that row.") from error
            for event, value in events:
                if not depth and event == ("end_array" if in_array else "start_array"):
                    yield from [(line, messages)] if messages else []
                    in_array, messages, size = not in_array, [], 0
                    continue
                line = line if depth or messages else text.line
                builder.event(event, float(value) if isinstance(value, Decimal) else value)
                depth += event.startswith("start") - event.startswith("end")
                if depth > MAX_DEPTH:
                    raise BrokenRow(line, TOO_DEEP)
                if not depth:
                    if in_array and (messages or is_message(builder.value)):
                        messages.append(builder.value)
                    else:
                        yield line, builder.value
                        size = 0
                    builder = ijson.ObjectBuilder()
            if not piece:
                return
            # The parser scans an unfinished string again with each piece, so pieces grow with the row.
            piece = text.read(min(max(PIECE, size // 8), LARGEST_PIECE))


@contextmanager
def _parser() -> Iterator[Callable[[str], list[tuple[str, Any]]]]:
    """A function from the next piece of text to its events. An empty piece ends the text."""
    events = ijson.sendable_list()
    # The C backend would replace half a character with a question mark, unannounced.
    parser = ijson.get_backend("python").basic_parse_coro(events, multiple_values=True)

    def parse(piece: str) -> list[tuple[str, Any]]:
        events.clear()
        if not piece:
            parser.close()
        # It frees the text that it has read only when a piece ends between two tokens.
        end = max(piece.rfind(f"{closer},") for closer in '"}]') + 2
        for part in filter(None, (piece[:end], piece[end:])):
            parser.send(part.encode())
        return events

    try:
        yield parse
    finally:
        with suppress(ijson.JSONError, ValueError):  # A limit or an error has stopped the reading.
            parser.close()
