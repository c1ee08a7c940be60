"""Parquet, Arrow and saved data sets as rows of plain Python values. pyarrow and datasets are slow to import."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.readers.containers import explaining_damage
from specdec.prompts.readers.lines import TOO_LARGE
from specdec.prompts.readers.values import parse_json
from specdec.prompts.reading import MAX_ROW_CHARACTERS

BATCH = 256


def typed_rows(file: Any, path: PurePath, kind: str) -> Iterator[tuple[int, Any]]:
    import pyarrow.ipc
    import pyarrow.parquet

    with explaining_damage(path, pyarrow.ArrowException, ValueError, OverflowError):
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(BATCH, use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:  # datasets writes Arrow's other form, a stream.
            batches = pyarrow.ipc.open_stream(file)
        yield from without_nulls(_rows(batches, path))


def saved_rows(folder: Path) -> Iterator[tuple[int, Any]]:
    """The rows of a folder that `Dataset.save_to_disk` wrote."""
    import datasets
    import pyarrow

    with explaining_damage(folder, pyarrow.ArrowException, ValueError, LookupError, TypeError):
        saved = datasets.Dataset.load_from_disk(str(folder)).with_format("arrow")
        yield from without_nulls(_rows(saved.iter(BATCH), folder))


def without_nulls(rows: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Number a typed table's rows. It gives every object every field, so a null one was never there."""

    def present(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: present(inner) for key, inner in value.items() if inner is not None}
        return [present(inner) for inner in value] if isinstance(value, list) else value

    return enumerate(map(present, rows), 1)


def _rows(batches: Iterable[Any], path: PurePath) -> Iterator[Any]:
    import pyarrow

    count = 0
    for whole in batches:
        whole.validate(full=True)  # pyarrow trusts the offsets in a file, and damaged ones could crash the process.
        kind = pyarrow.struct(list(whole.schema))
        encoded = any(word in str(kind) for word in ("binary", "map<", "arrow.json"))
        for start in range(0, whole.num_rows, BATCH):
            batch = whole.slice(start, BATCH)
            for index in range(batch.num_rows if batch.nbytes > MAX_ROW_CHARACTERS else 0):
                if batch.slice(index, 1).nbytes > 4 * MAX_ROW_CHARACTERS:
                    raise SpecdecError(f"{path}, row {count + index + 1}, {TOO_LARGE}")
            count += batch.num_rows
            yield from (_decoded(row, kind) for row in batch.to_pylist()) if encoded else batch.to_pylist()


def _decoded(value: Any, kind: Any) -> Any:
    """Some writers store text as bytes, objects as maps, and values of mixed types as JSON."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):  # Other bytes, such as an image's, are no prompt.
            return value.decode()
    elif isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json(value)
    elif isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    elif isinstance(value, list) and hasattr(kind, "item_type"):
        return {str(_decoded(key, kind.key_type)): _decoded(item, kind.item_type) for key, item in value}
    elif isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    return value
