"""The rows of one file, whatever its format and compression."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.readers.json_text import json_rows
from specdec.prompts.readers.lines import BrokenRow, Text
from specdec.prompts.readers.tables import find_header, table_rows
from specdec.prompts.reading import FORMATS, Reading, option

EXTENSIONS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **{".csv": "csv", ".tsv": "tsv", ".parquet": "parquet", ".txt": "text"},
}
ARCHIVES: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def format_of(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in ARCHIVES else path
    return EXTENSIONS.get(inner.suffix.lower())


def file_rows(path: Path, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Each row with its line, or in Parquet its number."""
    kind = reading.format or format_of(path)
    if kind is None:
        raise SpecdecError(
            f"The name of {path} does not show its format. If it is one of {', '.join(FORMATS)}, say so with "
            f"{option('format', 'json')}. Save a spreadsheet as CSV."
        )
    try:
        with ARCHIVES.get(path.suffix.lower(), open)(path, "rb") as file:
            if kind == "parquet":
                yield from without_nulls(_parquet_rows(file, path))
            elif kind == "json":
                yield from json_rows(Text(file, reading.encoding))
            elif kind == "text":
                yield from _text_rows(Text(file, reading.encoding), reading)
            else:
                yield from table_rows(Text(file, reading.encoding), reading, "\t" if kind == "tsv" else ",")
    except BrokenRow as error:
        raise SpecdecError(f"{path}, line {error.line}, {error}") from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise SpecdecError(f"{path} cannot be read: {error.strerror}. Check the path and permissions.") from error
        raise _damaged(path, error) from error


def without_nulls(rows: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Number a typed table's rows. It gives every object every field, so a null one was never there."""

    def present(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: present(inner) for key, inner in value.items() if inner is not None}
        return [present(inner) for inner in value] if isinstance(value, list) else value

    return enumerate(map(present, rows), 1)


def _parquet_rows(file: Any, path: Path) -> Iterator[Any]:
    import pyarrow.parquet  # Slow to import, and needed only here.

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(256, use_threads=False):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, ValueError) as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> SpecdecError:
    return SpecdecError(
        f"{path} is cut short, damaged or not what its name says: {first_line(error)}. Copy or export it again."
    )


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
            if header and (header[2] == "\t" or all(name.isidentifier() for name in header[1])):
                raise BrokenRow(text.line, _either("the header of a table", "csv"))
            if line in "[{" or line.replace(" ", "").startswith(('{"', '[{"', '["')):
                raise BrokenRow(text.line, _either("JSON", "json"))
        yield text.line, line


def _either(looks: str, kind: str) -> str:
    return f"looks like {looks}. If so, use {option('format', kind)}; if each line is a prompt, use --format text."
