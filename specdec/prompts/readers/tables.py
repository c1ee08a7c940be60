"""CSV and TSV as rows. The header is the first line that names a prompt column, and it shows the delimiter."""

import csv
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from specdec.prompts.messages import column_name, structured
from specdec.prompts.readers.json_text import is_message
from specdec.prompts.readers.lines import TOO_LARGE, BrokenRow, Text
from specdec.prompts.reading import MAX_ROW_CHARACTERS, Reading, option
from specdec.prompts.rows import COLUMNS

DELIMITERS = ",;\t|"
WHOLE_LINE = "\x1f"
"""The delimiter of a table with one column, whose commas are text."""
TITLE_LINES = 30


def table_rows(text: Text, reading: Reading, delimiter: str) -> Iterator[tuple[int, Any]]:
    """Each row, with the line that it starts on. `delimiter` serves a table without a header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(text, TITLE_LINES))
    if not any(line.strip() for line in top):
        return
    header: list[str] = []
    if found := find_header(top, reading):
        above, header, delimiter = found
        spaced = f"{delimiter} " in top[above - 1]
    elif reading.column and all(name.isdecimal() for name in reading.column):
        above, spaced = 0, False
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff("".join(top)[:8192], DELIMITERS).delimiter
    else:
        number, first = next((number, line.strip()) for number, line in enumerate(top, 1) if line.strip())
        raise BrokenRow(
            number,
            f"reads '{first[:200]}', and no line near the top names the column "
            f"{' or '.join(reading.column) or 'with the prompts'}. Name it with {option('column', 'NAME')}; without a "
            "header, give its number, or use --format text if each whole line is a prompt.",
        )
    if repeated := [name for name, count in Counter(header).items() if count > 1 and name in _wanted(reading)]:
        raise BrokenRow(above, f"has two columns named {repeated[0]}. Rename the one that is not the prompt.")
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    reader = csv.reader(
        chain(top[above:], text), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    line, width = above + 1, len(header)
    try:
        for cells in reader:
            width = width or len(cells)
            if any(cell.strip() for cell in cells[width:]):
                raise BrokenRow(
                    line,
                    f"has {len(cells)} cells, and the table has {width} columns. Put quotation marks around a cell "
                    f"that holds {delimiter!r}.",
                )
            # Tables that were joined repeat their header.
            if any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != header:
                names = header or map(str, range(1, width + 1))
                yield line, {name: _cell(cell) for name, cell in zip(names, cells, strict=False) if name}
            line = above + reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"starts a row whose quotation marks do not pair up ({error}). Quote the whole cell and double the marks "
            f"inside it; or, if no cell is quoted, use {option('quoting', False)}."
        )
        raise BrokenRow(line, TOO_LARGE if "field limit" in str(error) else cause) from error


def find_header(top: list[str], reading: Reading) -> tuple[int, list[str], str] | None:
    """Its line number, its names and the delimiter."""
    found = []
    for number, line in enumerate(top, 1):
        for delimiter in (*DELIMITERS, WHOLE_LINE):
            names = [column_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            if _wanted(reading) & set(names) and (len(names) > 1 or delimiter == WHOLE_LINE):
                found.append((number, names, delimiter))
                break
    if len(found) > 1:
        (first, title, _), (second, header, _) = found[:2]
        # A title may be a column's name too, such as "Prompt", with the real header next.
        between = "".join(top[first : second - 1]).strip(DELIMITERS + " \n")
        if sum(map(bool, title)) == 1 < sum(map(bool, header)) and not between:
            return found[1]
    return next(iter(found), None)


def _wanted(reading: Reading) -> set[str]:
    named = [column_name(name) for name in reading.column]
    return {part for name in named if not name.isdecimal() for part in (name, name.split(".")[0])} if named else COLUMNS


def _cell(text: str) -> Any:
    """A cell has no type, so a list of messages is known by its looks."""
    if text.lstrip().startswith("["):
        with suppress(ValueError):
            if (value := structured(text)) and is_message(value[0]):
                return value
    return text
