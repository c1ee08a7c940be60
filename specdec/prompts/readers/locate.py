"""Resolve a source's name to its rows: a file, a folder, a Hub data set or the packaged prompts."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from importlib import resources
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from specdec.errors import SpecdecError, first_line
from specdec.prompts.readers.containers import ARCHIVES, COMPRESSIONS, File, open_archive
from specdec.prompts.readers.files import BINARY_FORMATS, EXTENSIONS, read_file_rows
from specdec.prompts.readers.typed_tables import enumerate_without_nulls, read_saved_dataset
from specdec.prompts.reading import Reading, option_hint
from specdec.support.hub_errors import raise_if_hub_outage

log = logging.getLogger(__name__)

BUILTIN = "builtin"
"""The name of the packaged prompts."""
SELF = "self"
"""The name of the prompts that the target generates itself."""
HUB_SOURCE = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
FORMAT_DESCRIPTIONS = {
    "json": "JSON",
    "csv": "a table with a header",
    "tsv": "a table with a header",
    "xlsx": "a workbook with a header on each sheet",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "text": "text, with one prompt on each line that is not blank",
}


class SourceFile(NamedTuple):
    """One file or data set of a prompt source. Nothing is read until `rows` is iterated."""

    label: str
    """Its path or name, for messages."""
    description: str
    """Its format in words, for messages."""
    unit: str
    """What the number beside each row counts, such as "line"."""
    rows: Iterable[tuple[int, Any]]
    folder: Path | None = None
    """The folder that holds it, if it is on disk."""


def is_builtin(name: str) -> bool:
    """Return whether a source is the packaged prompts, or some categories of them."""
    return name.partition(":")[0] == BUILTIN


def locate(name: str, reading: Reading, stack: ExitStack) -> list[SourceFile]:
    """Resolve a prompt source to lazy row readers, one for each of its files or data sets.

    `name` is a path, a Hub data set or `builtin`. Archives stay open until `stack` closes.
    """
    if is_builtin(name):
        rows = _read_builtin_rows(name.partition(":")[2])
        return [SourceFile(name, "the packaged prompts", "row", enumerate(rows, 1))]
    if name == SELF:
        raise SpecdecError(
            "`self` prompts are written by a target. Give `self` to `train` or `eval`."
        )
    path = Path(name).expanduser()
    if path.exists():
        return _locate_path(path, reading, stack)
    hub_match = HUB_SOURCE.fullmatch(name)
    if hub_match is None or path.suffix.lower() in {*EXTENSIONS, *ARCHIVES, *COMPRESSIONS}:
        raise SpecdecError(
            f"The prompt source {name} does not exist. Give a file, a folder, a Hub data set as "
            "OWNER/NAME, `builtin` or `self`."
        )
    hub_rows = _stream_hub_rows(name, **hub_match.groupdict())
    return [SourceFile(name, "a Hub data set", "row", enumerate_without_nulls(hub_rows))]


def _locate_path(path: Path, reading: Reading, stack: ExitStack) -> list[SourceFile]:
    """Return the row readers for a local file, archive, folder or `save_to_disk` data set."""
    if (path / "dataset_dict.json").is_file():
        splits = sorted(state.parent.name for state in path.glob("*/state.json"))
        split = _default_split(splits)
        if split not in splits:
            raise SpecdecError(
                f"{path} has the splits {', '.join(splits)}. Give the folder of one of them."
            )
        path /= split
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return [SourceFile(str(path), "a saved data set", "row", read_saved_dataset(path), path)]

    files = [File.on_disk(path)]
    if path.is_dir():
        candidates = [File.on_disk(child) for child in sorted(path.rglob("*")) if child.is_file()]
        files = _select_prompt_files(path, candidates, reading)
    parts = []
    for file in files:
        if file.extension in ARCHIVES:
            members = stack.enter_context(open_archive(file))
            members = [member for member in members if member.extension not in ARCHIVES]
            for member in _select_prompt_files(file.path, members, reading):
                parts.append(_file_part(member, reading))
        else:
            parts.append(_file_part(file, reading)._replace(folder=Path(file.path).parent))
    return parts


def _default_split(splits: list[str]) -> str:
    """Return the only split, or "train" if there is not exactly one."""
    return splits[0] if len(splits) == 1 else "train"


def _file_part(file: File, reading: Reading) -> SourceFile:
    """Return the lazy row reader for one file, with its label and the description of its format."""
    file_format = reading.format or EXTENSIONS.get(file.extension, "")
    description = FORMAT_DESCRIPTIONS.get(file_format, "")
    unit = "row" if file_format in BINARY_FORMATS else "line"
    return SourceFile(str(file.path), description, unit, read_file_rows(file, reading))


def _select_prompt_files(folder: PurePath, files: list[File], reading: Reading) -> list[File]:
    """Return the files of a folder or archive that hold prompts, and log which are left out.

    Raises `SpecdecError` if there are none.
    """
    files = [file for file in files if not _is_hidden(file.path.relative_to(folder))]
    formats = {file: EXTENSIONS[file.extension] for file in files if file.extension in EXTENSIONS}
    if reading.format:
        selected = [file for file in formats if formats[file] == reading.format] or files
    else:
        # Beside data files, a text file is a licence or a note, and an archive or a workbook is
        # likely what they were made from.
        data_files = [file for file in formats if formats[file] not in ("text", "xlsx")]
        bundles = [
            file for file in files if file.extension in ARCHIVES or formats.get(file) == "xlsx"
        ]
        selected = data_files or bundles or list(formats)
    if not selected:
        raise SpecdecError(
            f"{folder} has no file of prompts. Put in one of: {', '.join(EXTENSIONS)}; or say "
            f"what its files are with {option_hint('format', 'json')}."
        )
    ignored = sorted(file.path.relative_to(folder) for file in set(files) - set(selected))
    if ignored:
        names = ", ".join(map(str, ignored[:5])) + (", ..." if len(ignored) > 5 else "")
        log.info(
            "Not read in %s: %s. Name a file as a source of its own to read it.", folder, names
        )
    return selected


def _is_hidden(path: PurePath) -> bool:
    """Return whether a path is hidden, as backups, Excel's locks and macOS resource forks are."""
    return any(name.startswith((".", "~$")) for name in path.parts)


def _read_builtin_rows(selection: str) -> list[dict[str, str]]:
    """Return the packaged prompts in the categories of `selection` ("a+b"), or all if empty."""
    lines = resources.files("specdec.prompts").joinpath("builtin.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    available = list(dict.fromkeys(row["category"] for row in rows))
    categories = selection.split("+") if selection else available
    if not set(categories) <= set(available):
        raise SpecdecError(
            f"`builtin` has no category in '{selection}'. Join any of these with +: "
            f"{', '.join(available)}."
        )
    return [row for row in rows if row["category"] in categories]


def _stream_hub_rows(name: str, repo: str, config: str | None, split: str | None) -> Iterator[Any]:
    """Stream the rows of a Hub data set's split. `name` is the source as typed, for messages."""
    import datasets  # Slow to import, and needed only here.

    try:
        splits = datasets.load_dataset(repo, config, streaming=True)
    except Exception as error:  # datasets passes on the errors of many libraries.
        raise_if_hub_outage(error, repo)
        raise SpecdecError(
            f"The prompt source {name} is neither a path nor a Hub data set that loads: "
            f"{first_line(error)}. Check the name, written OWNER/NAME[:CONFIG][@SPLIT]; for a "
            "private or gated one, run `hf auth login` first."
        ) from error
    split = split or _default_split(list(splits))
    if split not in splits:
        raise SpecdecError(
            f"{repo} has no split '{split}'. Name one of {', '.join(splits)}, as in {repo}@SPLIT."
        )
    try:
        yield from splits[split]
    except Exception as error:
        raise_if_hub_outage(error, repo)
        raise SpecdecError(
            f"The data set {name} stopped streaming: {first_line(error)}. Run again, or fetch its "
            f"files with `hf download --repo-type dataset {repo}` and give their folder."
        ) from error
