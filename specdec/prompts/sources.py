"""Read prompts from JSONL files, folders of them, Hub data sets and the packaged set."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.rows import COLUMNS, Prompt, Unusable, read_row

BUILTIN, SELF = "builtin", "self"
HUB_SOURCE = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^@]+))?(?:@(?P<split>.+))?")
FILE_SUFFIXES = {".jsonl", ".ndjson", ".json"}
OTHER_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".gz"}


@dataclass
class PromptSet:
    name: str
    prompts: list[Prompt]
    skipped: Counter[str] = field(default_factory=Counter)
    """Rows left out, by reason."""

    def skipped_text(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.skipped.most_common()) or "none"


def read_prompts(sources: str | Sequence[str], limit: int | None = None, unique: bool = False) -> PromptSet:
    """Prompts in the order of their files. A `limit` is shared evenly between the files, so that each is heard."""
    names = [sources] if isinstance(sources, str) else list(sources)
    if limit is not None and limit < 1:
        raise SpecdecError(f"The limit is {limit}. Use 1 or more, or leave it out to take every prompt.")
    found = PromptSet(", ".join(names), [])
    seen: set[str] | None = set() if unique else None
    streams = [_usable(rows, label, found.skipped, seen) for name in names for label, rows in _open(name)]
    taken = sorted(islice(_in_turns(streams), limit), key=lambda pair: pair[0])
    found.prompts = [prompt for _, prompt in taken]
    return found


def _in_turns(streams: list[Iterator[Prompt]]) -> Iterator[tuple[int, Prompt]]:
    running = dict(enumerate(streams))
    while running:
        for index in list(running):
            if (prompt := next(running[index], None)) is None:
                del running[index]
            else:
                yield index, prompt


def _usable(rows: Iterable[Any], label: str, skipped: Counter[str], seen: set[str] | None) -> Iterator[Prompt]:
    usable, cause = 0, "it has no rows"
    for row in rows:
        try:
            prompt = read_row(row)
        except Unusable as reason:
            skipped[str(reason)] += 1
            keys = f" (keys: {', '.join(row)})" if isinstance(row, dict) else ""
            cause = f"its last row{keys} was skipped as '{reason}'"
            continue
        usable += 1
        if seen is not None:
            key = json.dumps([prompt.messages, prompt.tools], sort_keys=True, default=str)
            if key in seen:
                skipped["repeated"] += 1
                continue
            seen.add(key)
        yield prompt
    if not usable:
        raise SpecdecError(
            f"{label} has no usable prompt: {cause}. Give each row one of the keys {', '.join(COLUMNS)}."
        )


def _open(name: str) -> list[tuple[str, Iterable[Any]]]:
    """A source's parts, each as a label and its rows."""
    if name.partition(":")[0] == BUILTIN:
        return [(name, _builtin_rows(name.partition(":")[2]))]
    if name == SELF:
        raise SpecdecError("`self` prompts are written by a target. Give `self` alone, to `train` or `eval`.")
    path = Path(name).expanduser()
    if path.is_dir():
        paths = [file for file in sorted(path.rglob("*")) if file.suffix.lower() in FILE_SUFFIXES]
        # Hidden files are editors' backups and macOS's resource forks.
        paths = [file for file in paths if not any(part.startswith(".") for part in file.relative_to(path).parts)]
        if not paths:
            raise SpecdecError(f"The folder {name} has no .jsonl file. Put the prompts in one, a JSON object a line.")
        return [(str(file), _file_rows(file)) for file in paths]
    if path.exists():
        return [(name, _file_rows(path))]
    hub = HUB_SOURCE.fullmatch(name)
    if hub is None or path.suffix.lower() in FILE_SUFFIXES | OTHER_SUFFIXES:
        raise SpecdecError(
            f"The prompt source {name} does not exist. Give a JSONL file, a folder of them, a Hub data set as "
            "OWNER/NAME, `builtin` or `self`."
        )
    return [(name, _hub_rows(name, **hub.groupdict()))]


def _builtin_rows(wanted: str) -> list[dict[str, str]]:
    lines = files(__package__).joinpath("builtin.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    known = list(dict.fromkeys(row["category"] for row in rows))
    categories = wanted.split("+") if wanted else known
    if not set(categories) <= set(known):
        raise SpecdecError(f"`builtin` has no category in '{wanted}'. Join any of these with +: {', '.join(known)}.")
    return [row for row in rows if row["category"] in categories]


def _file_rows(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as start:
            encoding = json.detect_encoding(start.read(4))
        with path.open(encoding=encoding) as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _parse_line(line.strip(), f"{path}, line {number},")
    except UnicodeError as error:
        raise SpecdecError(f"{path} is not Unicode text: {first_line(error)}. Save it as UTF-8 JSONL.") from error
    except OSError as error:
        raise SpecdecError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error


def _parse_line(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise SpecdecError(
            f"{place} is not valid JSON: {error.msg} (column {error.colno}). "
            "Write the file as JSONL, with one whole JSON object on each line."
        ) from error


def _hub_rows(name: str, repo: str, config: str | None, split: str | None) -> Iterable[Any]:
    import datasets  # Slow to import, and needed only here.

    try:
        splits = datasets.load_dataset(repo, config, streaming=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise SpecdecError(
            f"The prompt source {name} is neither a path nor a Hub data set that loads: {first_line(error)}. Check the "
            "name, written OWNER/NAME[:CONFIG][@SPLIT]; for a private or gated one, run `hf auth login` first."
        ) from error
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise SpecdecError(f"{repo} has no split '{split}'. Name one of {', '.join(splits)}, as in {repo}@SPLIT.")
    return splits[split]
