"""Find a table's header: the first line that names a prompt column. It also shows the delimiter."""

import csv
from collections import Counter
from typing import NamedTuple

from specdec.prompts.columns import PROMPT_COLUMNS
from specdec.prompts.messages import normalize_name
from specdec.prompts.readers.lines import SEPARATORS, BrokenRow
from specdec.prompts.reading import ANY_COLUMN, Reading, option_hint

WHOLE_LINE = "\x1f"
"""The delimiter of a table with one column, whose commas are text."""
HEADER_SEARCH_LINES = 30
"""How many lines at the top of a table are searched for its header."""
MAX_HEADER_CHARACTERS = 2**18


class Header(NamedTuple):
    """A table's header: its position, its normalized column names and its delimiter."""

    line: int
    """Its line number from 1, or 0 for a table without a header."""
    names: list[str]
    delimiter: str


def require_header(top_lines: list[str], reading: Reading) -> Header:
    """Return the header among a table's first lines, or raise `BrokenRow` if it has no clear one.

    A table needs no header if the user chose its columns by number, and then gets an empty one.
    """
    header = find_header(top_lines, reading)
    if header:
        prompt_columns = _prompt_column_names(reading)
        for name, count in Counter(header.names).items():
            if count > 1 and name in prompt_columns:
                raise BrokenRow(
                    header.line,
                    f"has two columns named {name}. Rename the one that is not the prompt.",
                )
        return header
    if reading.column and all(name.isdecimal() for name in reading.column):
        return Header(0, [], ",")
    number, line = next((number, line) for number, line in enumerate(top_lines, 1) if line.strip())
    raise BrokenRow(
        number,
        f"reads '{line.strip()[:200]}', and no line near the top is clearly a header with the "
        f"column {' or '.join(reading.column) or 'of prompts'}. Name it with "
        f"{option_hint('column', 'NAME')}; without a header, give its number, or use --format "
        "text if each whole line is a prompt.",
    )


def find_header(top_lines: list[str], reading: Reading) -> Header | None:
    """Return the first of a table's `top_lines` that names a prompt column, as a `Header`.

    Returns None if no line does, or if that line may be data and the user did not name the column.
    """
    prompt_columns = _prompt_column_names(reading)
    candidates = []
    for number, line in enumerate(top_lines, 1):
        for delimiter in (*SEPARATORS, WHOLE_LINE):
            names = _split_names(line, delimiter)
            if prompt_columns & set(names) and (len(names) > 1 or delimiter == WHOLE_LINE):
                candidates.append(Header(number, names, delimiter))
                break
    if not candidates:
        return None
    header = candidates[0]
    if len(candidates) > 1 and _is_title(header, candidates[1], top_lines):
        header = candidates[1]
    named_by_user = not set(header.names).isdisjoint(map(normalize_name, reading.column))
    if not named_by_user and _may_be_data(header, top_lines):
        return None
    return header


def _is_title(first: Header, second: Header, top_lines: list[str]) -> bool:
    """Return whether `first` is only a one-cell title, such as "Prompt", right above `second`."""
    between = "".join(top_lines[first.line : second.line - 1]).strip(SEPARATORS + " \n")
    return _count_filled(first.names) == 1 and _count_filled(second.names) > 1 and not between


def _may_be_data(header: Header, top_lines: list[str]) -> bool:
    """Return whether a candidate header may be a data row that holds a word such as `question`."""
    names = header.names
    above = top_lines[: header.line - 1]
    quote_is_open = "".join(above).count('"') % 2
    if quote_is_open and any(line.count('"') % 2 for line in top_lines[header.line - 1 :]):
        return True  # It is inside a quoted cell.
    if len(names) == 1:
        return len(above) > 1 and all(line.strip() for line in above[-2:])
    if names[0].isdecimal():
        return True
    return _has_data_above(header, top_lines) or _is_in_label_column(header, top_lines)


def _has_data_above(header: Header, top_lines: list[str]) -> bool:
    """Return whether a line above a candidate header looks like a row of the same table."""
    spaced_delimiter = f"{header.delimiter} "
    header_is_spaced = spaced_delimiter in top_lines[header.line - 1]
    adjacent = True
    for line in reversed(top_lines[: header.line - 1]):
        cells = _split_names(line, header.delimiter)
        adjacent &= any(cells)
        # A title may have commas too, but with spaces after them.
        is_prose = spaced_delimiter in line and not header_is_spaced
        is_row = len(cells) >= len(header.names) and _count_filled(cells) > 1 and not is_prose
        if is_row and (adjacent or all(cell.isidentifier() for cell in cells if cell)):
            return True
    return False


def _is_in_label_column(header: Header, top_lines: list[str]) -> bool:
    """Return whether a candidate header's prompt column name is only a value in a column of labels.

    In such a column only single words stand below it, and it recurs or has a sentence beside it.
    """
    names = header.names
    column = next(index for index, name in enumerate(names) if name in PROMPT_COLUMNS)
    rows_below = (_split_names(line, header.delimiter) for line in top_lines[header.line :])
    values = [cells[column] for cells in rows_below if len(cells) == len(names) and cells != names]
    if not values or not all(value.isidentifier() for value in values):
        return False
    return names[column] in values or any(name.count(" ") > 1 for name in names)


def _count_filled(cells: list[str]) -> int:
    """Return the number of cells that are not empty."""
    return sum(map(bool, cells))


def _split_names(line: str, delimiter: str) -> list[str]:
    """Split a CSV line into cells, stripped and in lower case, as column names are compared."""
    reader = csv.reader([line[:MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True)
    return [normalize_name(cell) for cell in next(reader, [])]


def _prompt_column_names(reading: Reading) -> set[str]:
    """Return the column names that mark a header: the user's `--column`, or else the usual ones."""
    requested = [normalize_name(name) for name in reading.column]
    names: set[str] = set()
    for name in requested:
        if not name.isdecimal():
            names.update((name, name.split(".")[0]))
    if not requested or ANY_COLUMN in requested:
        names |= PROMPT_COLUMNS
    return names
