"""From a source's name to its rows: a file, a folder, a Hub data set or the packaged prompts."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from specdec.errors import SpecdecError, first_line
from specdec.prompts.readers.containers import ARCHIVES, COMPRESSIONS, File, members
from specdec.prompts.readers.files import BINARY, EXTENSIONS, file_rows
from specdec.prompts.readers.typed_tables import saved_rows, without_nulls
from specdec.prompts.reading import Reading, option
from specdec.support.hub_errors import require_hub_up

log = logging.getLogger(__name__)

BUILTIN, SELF = "builtin", "self"
HUB_SOURCE = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
DESCRIPTIONS = {
    "json": "JSON",
    "csv": "a table with a header",
    "tsv": "a table with a header",
    "xlsx": "a workbook with a header on each sheet",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "text": "text, with one prompt on each line that is not blank",
}


class Part(NamedTuple):
    """One file of a source. Nothing is read before `rows` is."""

    label: str
    description: str
    unit: str
    """What the number beside each row counts."""
    rows: Iterable[tuple[int, Any]]
    folder: Path | None = None
    """The one that it lies in, if it is on disk."""


def is_builtin(name: str) -> bool:
    """Whether a source is the packaged prompts, or some categories of them."""
    return name.partition(":")[0] == BUILTIN


def locate(name: str, reading: Reading, stack: ExitStack) -> list[Part]:
    """Archives stay open until `stack` closes."""
    if is_builtin(name):
        return [Part(name, "the packaged prompts", "row", enumerate(_builtin_rows(name.partition(":")[2]), 1))]
    if name == SELF:
        raise SpecdecError("`self` prompts are written by a target. Give `self` to `train` or `eval`.")
    path = Path(name).expanduser()
    if path.exists():
        return _path_parts(path, reading, stack)
    hub = HUB_SOURCE.fullmatch(name)
    if hub is None or path.suffix.lower() in {*EXTENSIONS, *ARCHIVES, *COMPRESSIONS}:
        raise SpecdecError(
            f"The prompt source {name} does not exist. Give a file, a folder, a Hub data set as OWNER/NAME, "
            "`builtin` or `self`."
        )
    return [Part(name, "a Hub data set", "row", without_nulls(_hub_rows(name, **hub.groupdict())))]


def _path_parts(path: Path, reading: Reading, stack: ExitStack) -> list[Part]:
    if (path / "dataset_dict.json").is_file():
        splits = sorted(each.parent.name for each in path.glob("*/state.json"))
        if (split := _default_split(splits)) not in splits:
            raise SpecdecError(f"{path} has the splits {', '.join(splits)}. Give the folder of one of them.")
        path /= split
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return [Part(str(path), "a saved data set", "row", saved_rows(path), path)]
    found = [File.on_disk(path)]
    if path.is_dir():
        below = [File.on_disk(each) for each in sorted(path.rglob("*")) if each.is_file()]
        found = _prompt_files(path, below, reading)
    parts = []
    for file in found:
        if file.extension in ARCHIVES:
            inside = [each for each in stack.enter_context(members(file)) if each.extension not in ARCHIVES]
            parts += [_file_part(each, reading) for each in _prompt_files(file.path, inside, reading)]
        else:
            parts.append(_file_part(file, reading)._replace(folder=Path(file.path).parent))
    return parts


def _default_split(splits: list[str]) -> str:
    return splits[0] if len(splits) == 1 else "train"


def _file_part(file: File, reading: Reading) -> Part:
    kind = reading.format or EXTENSIONS.get(file.extension, "")
    unit = "row" if kind in BINARY else "line"
    return Part(str(file.path), DESCRIPTIONS.get(kind, ""), unit, file_rows(file, reading))


def _prompt_files(folder: PurePath, found: list[File], reading: Reading) -> list[File]:
    """Those of a folder's or an archive's files that are to be read."""
    # Hidden files are editors' backups, Excel's locks and macOS's resource forks.
    found = [
        file for file in found if not any(part.startswith((".", "~$")) for part in file.path.relative_to(folder).parts)
    ]
    known = {file: kind for file in found if (kind := EXTENSIONS.get(file.extension))}
    if reading.format:
        chosen = [file for file in known if known[file] == reading.format] or found
    else:
        # Beside data files, a text file is a licence or a note, and an archive or a workbook is likely their source.
        chosen = [file for file in known if known[file] not in ("text", "xlsx")]
        chosen = chosen or [file for file in found if file.extension in ARCHIVES or known.get(file) == "xlsx"]
        chosen = chosen or list(known)
    if not chosen:
        raise SpecdecError(
            f"{folder} has no file of prompts. Put in one of: {', '.join(EXTENSIONS)}; or say what its files are with "
            f"{option('format', 'json')}."
        )
    if left := sorted(file.path.relative_to(folder) for file in set(found) - set(chosen)):
        names = ", ".join(map(str, left[:5])) + (", ..." if len(left) > 5 else "")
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
    except Exception as error:  # datasets passes on the errors of many libraries.
        require_hub_up(error, repo)
        raise SpecdecError(
            f"The prompt source {name} is neither a path nor a Hub data set that loads: {first_line(error)}. Check the "
            "name, written OWNER/NAME[:CONFIG][@SPLIT]; for a private or gated one, run `hf auth login` first."
        ) from error
    split = split or _default_split(list(splits))
    if split not in splits:
        raise SpecdecError(f"{repo} has no split '{split}'. Name one of {', '.join(splits)}, as in {repo}@SPLIT.")
    try:
        yield from splits[split]
    except Exception as error:
        require_hub_up(error, repo)
        raise SpecdecError(
            f"The data set {name} stopped streaming: {first_line(error)}. Run again, or fetch its files with "
            f"`hf download --repo-type dataset {repo}` and give their folder."
        ) from error
