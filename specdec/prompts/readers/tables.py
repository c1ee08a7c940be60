"""CSV, TSV and workbooks as rows. The header is the first line that names a prompt column, and shows the delimiter."""

import csv
import io
import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.prompts.dialects import printed_messages
from specdec.prompts.messages import column_name
from specdec.prompts.readers.containers import explaining_damage
from specdec.prompts.readers.lines import SEPARATORS, TOO_LARGE, BrokenRow, Text
from specdec.prompts.reading import ANY_COLUMN, MAX_ROW_CHARACTERS, Reading, option
from specdec.prompts.rows import COLUMNS

log = logging.getLogger(__name__)

WHOLE_LINE = "\x1f"
"""The delimiter of a table with one column, whose commas are text."""
TITLE_LINES = 30
LONGEST_HEADER = 2**18


class Header(NamedTuple):
    line: int
    """0 for a table without one."""
    names: list[str]
    delimiter: str


def table_rows(text: Text, reading: Reading, delimiter: str) -> Iterator[tuple[int, Any]]:
    """Each row, with the line that it starts on. `delimiter` serves a table without a header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = []
    for line in islice(text, TITLE_LINES):
        top.append(line)
        if len(line) > LONGEST_HEADER:
            break
    if not any(line.strip() for line in top):
        return
    header = _header(top, reading)
    if header.line:
        delimiter = header.delimiter
    else:
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff("".join(top)[:8192], SEPARATORS).delimiter
    spaced = bool(header.line) and f"{delimiter} " in top[header.line - 1]
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    start, size = header.line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in chain(top[header.line :], text):
            if (size := size + len(line)) > MAX_ROW_CHARACTERS:
                raise BrokenRow(start, TOO_LARGE)
            yield line

    def numbered() -> Iterator[tuple[int, list[str]]]:
        nonlocal start, size
        reader = csv.reader(lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
        for cells in reader:
            yield start, cells
            start, size = header.line + reader.line_num + 1, 0

    try:
        yield from _named_cells(numbered(), header._replace(delimiter=delimiter))
    except csv.Error as error:
        raise BrokenRow(
            start,
            f"starts a row whose quotation marks do not pair up ({error}). Quote the whole cell and double the marks "
            f"inside it; or, if no cell is quoted, use {option('quoting', False)}.",
        ) from error


def sheet_rows(file: Any, path: PurePath, reading: Reading) -> Iterator[tuple[int, Any]]:
    """The rows of each visible sheet that has a header."""
    import openpyxl  # Slow to import, and needed only here.
    from openpyxl.utils.escape import unescape

    faults: dict[str, BrokenRow] = {}
    with explaining_damage(path, ValueError, LookupError, TypeError, SyntaxError, RuntimeError):
        with warnings.catch_warnings(action="ignore"):  # It warns of styles and extensions that it leaves out.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # Some writers state too small a size.
                rows = (["" if cell is None else unescape(str(cell)) for cell in row] for row in sheet.values)
                top = list(islice(rows, TITLE_LINES))
                if not any(map(any, top)):
                    continue
                try:
                    header = _header([_as_line(cells) for cells in top], reading)
                except BrokenRow as fault:
                    faults[sheet.title] = fault
                    continue
                width = len(header.names) or None  # A note beside the table is no part of it.
                below = (cells[:width] for cells in chain(top[header.line :], rows))
                yield from _named_cells(enumerate(below, header.line + 1), header)
    if faults and len(faults) == len(sheets):
        raise next(iter(faults.values()))
    if faults:
        log.warning("No column of prompts was found on these sheets of %s: %s.", path, ", ".join(faults))


def _as_line(cells: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(" ".join(cell.split()) for cell in cells)
    return line.getvalue()


def _named_cells(rows: Iterable[tuple[int, list[str]]], header: Header) -> Iterator[tuple[int, Any]]:
    width = len(header.names)
    for line, cells in rows:
        if not "".join(cells).strip():
            continue
        width = width or len(cells)
        if len(cells) > width and "".join(cells[width:]).strip():
            raise BrokenRow(
                line,
                f"has {len(cells)} cells, and the table has {width} columns. Put quotation marks around a cell "
                f"that holds {header.delimiter!r}.",
            )
        # Tables that were joined repeat their header.
        if len(cells) != width or [column_name(cell) for cell in cells] != header.names:
            names = header.names or map(str, range(1, width + 1))
            yield line, {name: _cell(cell) for name, cell in zip(names, cells, strict=False) if name}


def _cell(text: str) -> Any:
    """A cell has no type. One that is broken matters only if it is the prompt, which is checked later."""
    if "[" in text[:8]:
        with suppress(SpecdecError):
            return printed_messages(text)
    return text


def _header(top: list[str], reading: Reading) -> Header:
    if header := find_header(top, reading):
        repeated = [name for name, count in Counter(header.names).items() if count > 1 and name in _wanted(reading)]
        if repeated:
            raise BrokenRow(header.line, f"has two columns named {repeated[0]}. Rename the one that is not the prompt.")
        return header
    if reading.column and all(name.isdecimal() for name in reading.column):
        return Header(0, [], ",")
    number, first = next((number, line.strip()) for number, line in enumerate(top, 1) if line.strip())
    raise BrokenRow(
        number,
        f"reads '{first[:200]}', and no line near the top is clearly a header with the column "
        f"{' or '.join(reading.column) or 'of prompts'}. Name it with {option('column', 'NAME')}; without a "
        "header, give its number, or use --format text if each whole line is a prompt.",
    )


def find_header(top: list[str], reading: Reading) -> Header | None:
    found = []
    for number, line in enumerate(top, 1):
        for delimiter in (*SEPARATORS, WHOLE_LINE):
            names = _names(line, delimiter)
            if _wanted(reading) & set(names) and (len(names) > 1 or delimiter == WHOLE_LINE):
                found.append(Header(number, names, delimiter))
                break
    if len(found) > 1:
        # A title may be a column's name too, such as "Prompt", with the real header next.
        between = "".join(top[found[0].line : found[1].line - 1]).strip(SEPARATORS + " \n")
        if sum(map(bool, found[0].names)) == 1 < sum(map(bool, found[1].names)) and not between:
            del found[0]
    if not found or (set(found[0].names).isdisjoint(map(column_name, reading.column)) and _is_data(found[0], top)):
        return None
    return found[0]


def _is_data(header: Header, top: list[str]) -> bool:
    """Whether a line may be a row that only happens to hold a word such as `question` or `text`."""
    names, before = header.names, top[: header.line - 1]
    if "".join(before).count('"') % 2 and any(line.count('"') % 2 for line in top[header.line - 1 :]):
        return True  # It is inside a quoted cell.
    if len(names) == 1:
        return len(before) > 1 and all(line.strip() for line in before[-2:])
    if names[0].isdecimal():
        return True
    adjacent = True
    for line in reversed(before):
        cells = _names(line, header.delimiter)
        adjacent &= any(cells)
        # A title may have commas too, but with spaces after them.
        prose = f"{header.delimiter} " in line and f"{header.delimiter} " not in top[header.line - 1]
        is_row = len(cells) >= len(names) and sum(map(bool, cells)) > 1 and not prose
        if is_row and (adjacent or all(map(str.isidentifier, filter(None, cells)))):
            return True
    # In a column of labels the word comes again, or only single words stand below it and a sentence beside it.
    column = next(index for index, name in enumerate(names) if name in COLUMNS)
    below = (_names(line, header.delimiter) for line in top[header.line :])
    values = [cells[column] for cells in below if len(cells) == len(names) and cells != names]
    labels = bool(values) and all(value.isidentifier() for value in values)
    return labels and (names[column] in values or any(name.count(" ") > 1 for name in names))


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
    return [column_name(cell) for cell in cells]


def _wanted(reading: Reading) -> set[str]:
    named = [column_name(name) for name in reading.column]
    wanted = {part for name in named if not name.isdecimal() for part in (name, name.split(".")[0])}
    return wanted | COLUMNS if not named or ANY_COLUMN in named else wanted
