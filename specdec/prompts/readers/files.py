"""The rows of one file, whatever its format and compression."""

from collections.abc import Iterator
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.readers.containers import File
from specdec.prompts.readers.json_text import json_rows
from specdec.prompts.readers.lines import BrokenRow, Text
from specdec.prompts.readers.tables import find_header, sheet_rows, table_rows
from specdec.prompts.readers.typed_tables import typed_rows
from specdec.prompts.reading import FORMATS, Reading, option

EXTENSIONS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **{".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".xlsx": "xlsx", ".txt": "text"},
}
BINARY = ("parquet", "arrow", "xlsx")


def file_rows(source: File, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Each row with its line, or in a binary format its number."""
    kind, path = reading.format or EXTENSIONS.get(source.extension), source.path
    if kind is None:
        raise SpecdecError(
            f"The name of {path} does not show its format. If it is one of {', '.join(FORMATS)}, say so with "
            f"{option('format', 'json')}. Save any other table as CSV."
        )
    try:
        with source.opened(seekable=kind in BINARY) as file:
            if kind == "xlsx":
                yield from sheet_rows(file, path, reading)
            elif kind in BINARY:
                yield from typed_rows(file, path, kind)
            elif kind == "json":
                yield from json_rows(Text(file, reading.encoding), reading)
            elif kind == "text":
                yield from _text_rows(Text(file, reading.encoding), reading)
            else:
                yield from table_rows(Text(file, reading.encoding), reading, "\t" if kind == "tsv" else ",")
    except BrokenRow as error:
        raise SpecdecError(f"{path}, {'row' if kind in BINARY else 'line'} {error.line}, {error}") from error


def _text_rows(text: Text, reading: Reading) -> Iterator[tuple[int, str]]:
    doubt = reading.format is None
    for line in text:
        if "\0" in line:
            raise BrokenRow(text.line, "holds a zero byte, so this is not plain text. Save it as UTF-8.")
        if not (line := line.strip()):
            continue
        if doubt:
            doubt, header = False, find_header([line[:4096]], reading)
            # A sentence may hold a column's name between two commas, but not between tabs.
            if header and (header.delimiter == "\t" or all(name.isidentifier() for name in header.names)):
                raise BrokenRow(text.line, _either("the header of a table", "csv"))
            if line in "[{" or line.replace(" ", "").startswith(('{"', '[{"', '["')):
                raise BrokenRow(text.line, _either("JSON", "json"))
        yield text.line, line


def _either(looks: str, kind: str) -> str:
    return f"looks like {looks}. If so, use {option('format', kind)}; if each line is a prompt, use --format text."
