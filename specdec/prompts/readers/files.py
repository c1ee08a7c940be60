"""Read the rows of one file, whatever its format and compression."""

from collections.abc import Iterator
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.readers.containers import File
from specdec.prompts.readers.headers import find_header
from specdec.prompts.readers.json_text import read_json_rows
from specdec.prompts.readers.lines import BrokenRow, LineReader
from specdec.prompts.readers.tables import read_csv_rows, read_workbook_rows
from specdec.prompts.readers.typed_tables import read_arrow_rows
from specdec.prompts.reading import FORMATS, Reading, option_hint

EXTENSIONS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".txt": "text",
}
"""The format that each file extension implies."""
BINARY_FORMATS = ("parquet", "arrow", "xlsx")


def read_file_rows(source: File, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Yield each row of a file with its line number, or in a binary format its row number."""
    path = source.path
    file_format = reading.format or EXTENSIONS.get(source.extension)
    if file_format is None:
        raise SpecdecError(
            f"The name of {path} does not show its format. If it is one of {', '.join(FORMATS)}, "
            f"say so with {option_hint('format', 'json')}. Save any other table as CSV."
        )
    is_binary = file_format in BINARY_FORMATS
    try:
        with source.opened(seekable=is_binary) as file:
            if file_format == "xlsx":
                yield from read_workbook_rows(file, path, reading)
            elif is_binary:
                yield from read_arrow_rows(file, path, file_format)
            elif file_format == "json":
                yield from read_json_rows(LineReader(file, reading.encoding), reading)
            elif file_format == "text":
                yield from _read_text_rows(LineReader(file, reading.encoding), reading)
            else:
                delimiter = "\t" if file_format == "tsv" else ","
                yield from read_csv_rows(LineReader(file, reading.encoding), reading, delimiter)
    except BrokenRow as error:
        unit = "row" if is_binary else "line"
        raise SpecdecError(f"{path}, {unit} {error.line}, {error}") from error


def _read_text_rows(reader: LineReader, reading: Reading) -> Iterator[tuple[int, str]]:
    """Yield each non-blank line of a plain text file, stripped, with its line number.

    Unless the user stated the format, a file that starts like a table or JSON is an error.
    """
    check_format = reading.format is None
    for line in reader:
        if "\0" in line:
            raise BrokenRow(
                reader.line, "holds a zero byte, so this is not plain text. Save it as UTF-8."
            )
        line = line.strip()
        if not line:
            continue
        if check_format:
            _require_plain_text(line, reader.line, reading)
            check_format = False
        yield reader.line, line


def _require_plain_text(line: str, line_number: int, reading: Reading) -> None:
    """Raise `BrokenRow` if a text file's first line looks like a table header or like JSON."""

    def error(looks_like: str, likely_format: str) -> BrokenRow:
        return BrokenRow(
            line_number,
            f"looks like {looks_like}. If so, use {option_hint('format', likely_format)}; "
            "if each line is a prompt, use --format text.",
        )

    header = find_header([line[:4096]], reading)
    # A sentence may hold a column's name between two commas, but not between tabs.
    if header and (header.delimiter == "\t" or all(name.isidentifier() for name in header.names)):
        raise error("the header of a table", "csv")
    if line in "[{" or line.replace(" ", "").startswith(('{"', '[{"', '["')):
        raise error("JSON", "json")
