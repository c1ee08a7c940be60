"""Read CSV, TSV and Excel workbooks as rows, which are dicts from column name to cell."""

import csv
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.dialects import parse_printed_messages
from specdec.prompts.messages import normalize_name
from specdec.prompts.readers.containers import reporting_read_errors
from specdec.prompts.readers.headers import (
    HEADER_SEARCH_LINES,
    MAX_HEADER_CHARACTERS,
    Header,
    require_header,
)
from specdec.prompts.readers.lines import SEPARATORS, TOO_LARGE, BrokenRow, LineReader
from specdec.prompts.reading import MAX_ROW_CHARACTERS, Reading, option_hint
from specdec.support.extras import require_extra

log = logging.getLogger(__name__)

WORKBOOK_ERRORS = (ValueError, LookupError, TypeError, SyntaxError, RuntimeError)
"""What openpyxl raises for a damaged workbook."""


def read_csv_rows(
    reader: LineReader, reading: Reading, default_delimiter: str
) -> Iterator[tuple[int, Any]]:
    """Yield each row of a CSV or TSV file, as a dict, with the line number that it starts on.

    The header shows the delimiter. Without one it is guessed, or else is `default_delimiter`.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top_lines = []
    for line in islice(reader, HEADER_SEARCH_LINES):
        top_lines.append(line)
        if len(line) > MAX_HEADER_CHARACTERS:
            break
    if not any(line.strip() for line in top_lines):
        return

    header = require_header(top_lines, reading)
    if header.line:
        space_after_delimiter = f"{header.delimiter} " in top_lines[header.line - 1]
    else:
        space_after_delimiter = False
        header = header._replace(delimiter=_guess_delimiter(top_lines, default_delimiter))
    quoting: Any = csv.QUOTE_MINIMAL if reading.quoting else csv.QUOTE_NONE
    row_line = header.line + 1
    row_characters = 0

    def body_lines() -> Iterator[str]:
        """Yield the lines below the header, and raise once they add up to too large a row."""
        nonlocal row_characters
        for line in chain(top_lines[header.line :], reader):
            row_characters += len(line)
            if row_characters > MAX_ROW_CHARACTERS:
                raise BrokenRow(row_line, TOO_LARGE)
            yield line

    def numbered_rows() -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the cells of each row below the header."""
        nonlocal row_line, row_characters
        csv_reader = csv.reader(
            body_lines(),
            delimiter=header.delimiter,
            quoting=quoting,
            skipinitialspace=space_after_delimiter,
            strict=True,
        )
        for cells in csv_reader:
            yield row_line, cells
            row_line = header.line + csv_reader.line_num + 1
            row_characters = 0

    try:
        yield from _name_cells(numbered_rows(), header)
    except csv.Error as error:
        raise BrokenRow(
            row_line,
            f"starts a row whose quotation marks do not pair up ({error}). Quote the whole cell "
            "and double the marks inside it; or, if no cell is quoted, use "
            f"{option_hint('quoting', False)}.",
        ) from error


def _guess_delimiter(lines: list[str], default: str) -> str:
    """Return the delimiter that `csv.Sniffer` detects in `lines`, or else `default`."""
    try:
        return csv.Sniffer().sniff("".join(lines)[:8192], SEPARATORS).delimiter
    except csv.Error:
        return default


def read_workbook_rows(file: Any, path: PurePath, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Yield (row number, row) from each visible sheet of an Excel workbook that has a header.

    A sheet without a header gets a warning, or an error if no sheet has one.
    """
    openpyxl = require_extra("openpyxl", "xlsx", f"Reading the workbook {path}")
    unescape = require_extra("openpyxl.utils.escape", "xlsx", "Reading a workbook").unescape

    header_errors: dict[str, BrokenRow] = {}
    with reporting_read_errors(path, *WORKBOOK_ERRORS):
        # openpyxl warns of the styles and extensions that it leaves out.
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(workbook):
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                rows = _read_sheet_cells(sheet, unescape)
                top_rows = list(islice(rows, HEADER_SEARCH_LINES))
                if not any(map(any, top_rows)):
                    continue
                try:
                    header = require_header([_to_csv_line(cells) for cells in top_rows], reading)
                except BrokenRow as error:
                    header_errors[sheet.title] = error
                    continue
                # A note beside the table is no part of it.
                num_columns = len(header.names) or None
                body = (cells[:num_columns] for cells in chain(top_rows[header.line :], rows))
                yield from _name_cells(enumerate(body, header.line + 1), header)
    if header_errors and len(header_errors) == len(sheets):
        raise next(iter(header_errors.values()))
    if header_errors:
        titles = ", ".join(header_errors)
        log.warning("No column of prompts was found on these sheets of %s: %s.", path, titles)


def _read_sheet_cells(sheet: Any, unescape: Callable[[str], str]) -> Iterator[list[str]]:
    """Yield each row of an openpyxl worksheet as unescaped strings, with "" for an empty cell."""
    sheet.reset_dimensions()  # Some writers state too small a size.
    for row in sheet.values:
        yield ["" if cell is None else unescape(str(cell)) for cell in row]


def _to_csv_line(cells: list[str]) -> str:
    """Format cells as one line of CSV, with each run of whitespace reduced to a space."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(" ".join(cell.split()) for cell in cells)
    return line.getvalue()


def _name_cells(rows: Iterable[tuple[int, list[str]]], header: Header) -> Iterator[tuple[int, Any]]:
    """Turn numbered lists of cells into numbered dicts, keyed by the header's column names.

    Without a header the keys are "1", "2" and so on. Blank rows and repeated headers are skipped.
    """
    num_columns = len(header.names)
    for line, cells in rows:
        if not "".join(cells).strip():
            continue
        num_columns = num_columns or len(cells)
        if len(cells) > num_columns and "".join(cells[num_columns:]).strip():
            raise BrokenRow(
                line,
                f"has {len(cells)} cells, and the table has {num_columns} columns. Put quotation "
                f"marks around a cell that holds {header.delimiter!r}.",
            )
        if len(cells) == num_columns and [normalize_name(cell) for cell in cells] == header.names:
            continue  # Concatenated tables repeat their header.
        names = header.names or map(str, range(1, num_columns + 1))
        row = {name: _parse_cell(cell) for name, cell in zip(names, cells, strict=False) if name}
        yield line, row


def _parse_cell(text: str) -> Any:
    """Return the list of messages that a cell spells out, or else its text.

    A malformed list stays text. That matters only if it is the prompt, which is checked later.
    """
    if "[" in text[:8]:
        with suppress(SpecdecError):
            return parse_printed_messages(text)
    return text
