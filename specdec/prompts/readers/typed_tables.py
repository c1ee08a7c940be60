"""Read Parquet, Arrow and saved data sets as rows of plain Python values.

pyarrow and datasets are slow to import, so each function imports what it needs.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.readers.containers import reporting_read_errors
from specdec.prompts.readers.lines import TOO_LARGE
from specdec.prompts.readers.values import parse_json
from specdec.prompts.reading import MAX_ROW_CHARACTERS

BATCH_ROWS = 256


def read_arrow_rows(file: Any, path: PurePath, file_format: str) -> Iterator[tuple[int, Any]]:
    """Yield (row number, row) from an open "parquet" or "arrow" file, without its null fields."""
    import pyarrow.ipc
    import pyarrow.parquet

    with reporting_read_errors(path, pyarrow.ArrowException, ValueError, OverflowError):
        if file_format == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(BATCH_ROWS, use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:  # datasets writes Arrow's streaming format.
            batches = pyarrow.ipc.open_stream(file)
        yield from enumerate_without_nulls(_batches_to_rows(batches, path))


def read_saved_dataset(folder: Path) -> Iterator[tuple[int, Any]]:
    """Yield (row number, row) from a folder that `Dataset.save_to_disk` wrote."""
    import datasets
    import pyarrow

    with reporting_read_errors(folder, pyarrow.ArrowException, ValueError, LookupError, TypeError):
        dataset = datasets.Dataset.load_from_disk(str(folder)).with_format("arrow")
        yield from enumerate_without_nulls(_batches_to_rows(dataset.iter(BATCH_ROWS), folder))


def enumerate_without_nulls(rows: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Number rows from 1, and remove their null fields at every depth.

    A table with a schema gives every object every field, so a null one was never there.
    """
    return enumerate(map(_drop_null_fields, rows), 1)


def _drop_null_fields(value: Any) -> Any:
    """Return a copy of `value` in which no dict, at any depth, has a None entry."""
    if isinstance(value, dict):
        return {key: _drop_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_drop_null_fields(item) for item in value]
    return value


def _batches_to_rows(batches: Iterable[Any], path: PurePath) -> Iterator[Any]:
    """Validate Arrow record batches and yield their rows as dicts. An oversized row is an error."""
    import pyarrow

    rows_read = 0
    for stored_batch in batches:
        # pyarrow trusts the offsets in a file, and damaged ones could crash the process.
        stored_batch.validate(full=True)
        row_type = pyarrow.struct(list(stored_batch.schema))
        needs_decoding = any(word in str(row_type) for word in ("binary", "map<", "arrow.json"))
        for start in range(0, stored_batch.num_rows, BATCH_ROWS):
            batch = stored_batch.slice(start, BATCH_ROWS)
            if batch.nbytes > MAX_ROW_CHARACTERS:
                for index in range(batch.num_rows):
                    if batch.slice(index, 1).nbytes > 4 * MAX_ROW_CHARACTERS:
                        raise SpecdecError(f"{path}, row {rows_read + index + 1}, {TOO_LARGE}")
            rows_read += batch.num_rows
            if needs_decoding:
                yield from (_decode_value(row, row_type) for row in batch.to_pylist())
            else:
                yield from batch.to_pylist()


def _decode_value(value: Any, arrow_type: Any) -> Any:
    """Convert an Arrow value recursively: UTF-8 bytes to text, maps to dicts, JSON to values.

    Some writers store text as bytes, objects as maps, and values of mixed types as JSON.
    """
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Other bytes, such as an image's, stay as they are.
            return value.decode()
    elif isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return parse_json(value)
    elif isinstance(value, dict) and hasattr(arrow_type, "fields"):
        return {field.name: _decode_value(value[field.name], field.type) for field in arrow_type}
    elif isinstance(value, list) and hasattr(arrow_type, "item_type"):
        return {
            str(_decode_value(key, arrow_type.key_type)): _decode_value(item, arrow_type.item_type)
            for key, item in value
        }
    elif isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decode_value(item, arrow_type.value_type) for item in value]
    return value
