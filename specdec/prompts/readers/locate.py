"""From a source's name to its rows: a file, a folder, a Hub data set or the packaged prompts."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from specdec.errors import SpecdecError, first_line
from specdec.prompts.readers.files import ARCHIVES, EXTENSIONS, file_rows, format_of, without_nulls
from specdec.prompts.reading import Reading

log = logging.getLogger(__name__)

BUILTIN, SELF = "builtin", "self"
HUB_SOURCE = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
DESCRIPTIONS = {
    "json": "JSON",
    "csv": "a table with a header",
    "tsv": "a table with a header",
    "parquet": "Parquet",
    "text": "text, with one prompt on each line that is not blank",
}


class Part(NamedTuple):
    """One file of a source. Nothing is read before `rows` is."""

    label: str
    description: str
    unit: str
    """What the number beside each row counts."""
    rows: Iterable[tuple[int, Any]]


def locate(name: str, reading: Reading) -> list[Part]:
    if name.partition(":")[0] == BUILTIN:
        return [Part(name, "the packaged prompts", "row", enumerate(_builtin_rows(name.partition(":")[2]), 1))]
    if name == SELF:
        raise SpecdecError("`self` prompts are written by a target. Give `self` alone, to `train` or `eval`.")
    path = Path(name).expanduser()
    if path.exists():
        return [_file_part(file, reading) for file in (_folder_files(path, reading) if path.is_dir() else [path])]
    hub = HUB_SOURCE.fullmatch(name)
    if hub is None or path.suffix.lower() in EXTENSIONS | ARCHIVES:
        raise SpecdecError(
            f"The prompt source {name} does not exist. Give a file, a folder, a Hub data set as OWNER/NAME, "
            "`builtin` or `self`."
        )
    return [Part(name, "a Hub data set", "row", without_nulls(_hub_rows(name, **hub.groupdict())))]


def _file_part(path: Path, reading: Reading) -> Part:
    kind = reading.format or format_of(path) or ""
    return Part(str(path), DESCRIPTIONS.get(kind, ""), "row" if kind == "parquet" else "line", file_rows(path, reading))


def _folder_files(folder: Path, reading: Reading) -> list[Path]:
    # Hidden files are editors' backups and macOS's resource forks.
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    paths = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    if reading.format:
        chosen = [path for path in paths if format_of(path) == reading.format] or paths
    else:
        # Beside data files, a text file is a licence or a note.
        known = [path for path in paths if format_of(path)]
        chosen = [path for path in known if format_of(path) != "text"] or known
    if not chosen:
        raise SpecdecError(f"The folder {folder} has no file of prompts. Put in one of: {', '.join(EXTENSIONS)}.")
    if left := sorted(set(paths) - set(chosen)):
        names = ", ".join(str(path.relative_to(folder)) for path in left[:5]) + (", ..." if len(left) > 5 else "")
        log.info("Not read in %s: %s. Name a file as a source of its own to read it.", folder, names)
    return chosen


def _builtin_rows(wanted: str) -> list[dict[str, str]]:
    lines = files("specdec.prompts").joinpath("builtin.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    known = list(dict.fromkeys(row["category"] for row in rows))
    categories = wanted.split("+") if wanted else known
    if not set(categories) <= set(known):
        raise SpecdecError(f"`builtin` has no category in '{wanted}'. Join any of these with +: {', '.join(known)}.")
    return [row for row in rows if row["category"] in categories]


def _hub_rows(name: str, repo: str, config: str | None, split: str | None) -> Iterator[Any]:
    import datasets  # Slow to import, and needed only here.

    try:
        splits = datasets.load_dataset(repo, config, streaming=True)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise SpecdecError(
            f"The prompt source {name} is neither a path nor a Hub data set that loads: {first_line(error)}. Check the "
            "name, written OWNER/NAME[:CONFIG][@SPLIT]; for a private or gated one, run `hf auth login` first."
        ) from error
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise SpecdecError(f"{repo} has no split '{split}'. Name one of {', '.join(splits)}, as in {repo}@SPLIT.")
    try:
        yield from splits[split]
    except (OSError, ValueError, RuntimeError, ImportError, TypeError) as error:
        raise SpecdecError(
            f"The data set {name} stopped streaming: {first_line(error)}. Run again, or fetch its files with "
            f"`hf download --repo-type dataset {repo}` and give their folder."
        ) from error
