"""The one prompt reader: sources are streamed, mixed and cleared of repeats, and what is left out is counted."""

import heapq
import logging
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

from specdec.errors import MissingExtra, SpecdecError
from specdec.prompts.images import COLUMNS, Access, column_images, with_images_read
from specdec.prompts.messages import NOT_TEXT, UnusableRow
from specdec.prompts.readers.locate import BUILTIN, SELF, Part, is_builtin, locate
from specdec.prompts.reading import MAX_ROWS_BEFORE_A_PROMPT, Reading, option
from specdec.prompts.rows import NO_COLUMN, Prompt, read_requests
from specdec.prompts.screening import NO_ANSWER, NameTest, Screen, remedy_for

__all__ = ["BUILTIN", "NO_ANSWER", "SELF", "PromptSet", "PromptStream", "is_builtin", "read_prompts"]

log = logging.getLogger(__name__)

Item = TypeVar("Item")
RESUMED: Any = object()
"""Stands in the order of turns, and against the limit, for a prompt that a run holds already."""
IMAGE_COLUMNS = {spelling for name in COLUMNS for spelling in (name, name.title(), name.upper())}
OPEN_FILES = 16
"""A folder's files take turns in groups of this many."""


class Earlier(Protocol):
    """The prompts that an earlier reading of the same sources took."""

    def is_next(self, prompt: Prompt) -> bool: ...

    def advance(self) -> None: ...

    def admit(self, skipped: int) -> None:
        """Called for any other usable prompt, with the number of skips so far. It raises if that is not a new one."""


@dataclass
class PromptSet:
    name: str
    prompts: Sequence[Prompt]
    skipped: Counter[str] = field(default_factory=Counter)
    """Rows left out, by reason."""
    cut: Counter[str] = field(default_factory=Counter)
    """Rows kept with a part left out, by reason."""
    resumed: int = 0
    """Prompts that were passed over because an earlier reading took them."""

    def remedy(self) -> str | None:
        """What to do if every prompt was skipped for its answer or as a placeholder."""
        return remedy_for(self.skipped)

    def skipped_text(self) -> str:
        return _counts(self.skipped) + (f"; cut: {_counts(self.cut)}" if self.cut else "")

    def converted(self, convert: Callable[[Prompt], Item], is_target: NameTest | None = None) -> Iterator[Item]:
        """`convert` may raise `UnusableRow`, to have a prompt skipped and counted. `is_target` judges kept answers."""
        for prompt in self.prompts:
            try:
                yield convert(prompt)
            except UnusableRow as reason:
                self.skipped[str(reason)] += 1


class PromptStream(PromptSet):
    """Reads as it is iterated, in flat memory and a fixed order. The counts are whole once it ends.

    With a limit, weights or `mixed`, sources and their files take turns, so that each is heard; a larger limit then
    only adds to the end. Otherwise each is read to its end before the next.
    """

    def __init__(
        self,
        sources: str | Sequence[str],
        limit: int | None = None,
        unique: bool = False,
        reading: Reading | None = None,
        mixed: bool = False,
        earlier: Earlier | None = None,
        as_served: bool = False,
    ) -> None:
        self.sources = [sources] if isinstance(sources, str) else list(sources)
        super().__init__(", ".join(self.sources), ())
        self.limit, self.unique, self.reading = limit, unique, reading or Reading()
        self.mixed = mixed or limit is not None or bool(self.reading.weights)
        self.earlier, self.as_served = earlier, as_served
        """As served, equal prompts with other settings are no repeats."""
        self.formats: dict[str, None] = {}
        """What the files were read as."""
        self.first_skipped: dict[str, str] = {}
        """For each reason, the place of the first row."""
        self.log_part: Part | None = None
        """The new rows of a live log, newest first, which are read in place of the source. Any logged answer is read,
        and a row that would be an error is skipped, since nobody is at hand to mend it."""
        self.takes_images = True
        """If not, a prompt with image parts is skipped, and an image column is left out."""
        if limit is not None and limit < 1:
            raise SpecdecError(f"The limit is {limit}. Use 1 or more, or leave it out to take every prompt.")
        if len(self.reading.weights) not in (0, len(self.sources)):
            raise SpecdecError(
                f"There are {len(self.reading.weights)} weights for {len(self.sources)} prompt sources. "
                "Give one for each source, or none."
            )

    def __iter__(self) -> Iterator[Prompt]:
        return self.converted(lambda prompt: prompt)

    def converted(self, convert: Callable[[Prompt], Item], is_target: NameTest | None = None) -> Iterator[Item]:
        self.skipped.clear()
        self.cut.clear()
        screen, earlier = Screen(self.name, self.reading, is_target), self.earlier
        with ExitStack() as stack:
            # An unnamed database lives on disk and keeps only a small cache, so repeats are found in flat memory.
            seen = stack.enter_context(closing(sqlite3.connect("")))
            seen.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID")

            def take(prompt: Prompt) -> Item:
                resumed = earlier is not None and earlier.is_next(prompt)
                if not resumed:
                    screen.check(prompt)
                if self.unique:
                    digest = _digest(prompt, self.as_served)
                    new = seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [digest]).rowcount
                    if not new:
                        raise UnusableRow("repeated")
                if earlier and resumed:
                    earlier.advance()
                    self.resumed += 1
                    return RESUMED
                item = convert(prompt)
                if earlier:
                    earlier.admit(self.skipped.total())
                return item

            streams = [self._source(name, take, stack) for name in self.sources]
            if self.reading.weights:
                items = self._by_weight(streams)
            else:
                items = _in_turns(streams) if self.mixed else chain(*streams)
            yield from (item for item in islice(items, self.limit) if item is not RESUMED)
        screen.finish()

    def _by_weight(self, streams: list[Iterator[Item]]) -> Iterator[Item]:
        weights = self.reading.weights
        due = sorted((0.5 / weight, index, 0) for index, weight in enumerate(weights))
        while True:
            _, index, taken = due[0]
            if (item := next(streams[index], None)) is None:
                log.warning(
                    "%s ran out after %d prompts, so the mix ends there. Lower its weight to take more of the others.",
                    *(self.sources[index], taken),
                )
                return
            yield item
            heapq.heapreplace(due, ((taken + 1.5) / weights[index], index, taken + 1))

    def _source(self, name: str, take: Callable[[Prompt], Item], stack: ExitStack) -> Iterator[Item]:
        reading = self.reading
        if is_builtin(name):
            reading = replace(reading, column=(), raw=False)
        reading = replace(reading, keep_answers=True) if self.log_part else reading
        parts, barren = [self.log_part] if self.log_part else locate(name, reading, stack), list[str]()
        streams, width = [self._part(part, reading, take, barren) for part in parts], OPEN_FILES if self.mixed else 1
        for start in range(0, len(streams), width):
            yield from _in_turns(streams[start : start + width])
        if len(barren) == len(parts):
            raise SpecdecError(barren[0])
        for message in barren:
            log.warning("%s", message)

    def _part(self, part: Part, reading: Reading, take: Callable[[Prompt], Item], barren: list[str]) -> Iterator[Item]:
        usable, cause = False, "it has no rows. Give a file with prompts in it"
        for count, (number, row) in enumerate(part.rows, 1):
            self.formats[part.description] = None
            place = f"{part.label}, {part.unit} {number}"
            try:
                requests = read_requests(row, reading)
            except UnusableRow as reason:
                self._skip(reason, place)
                cause = cause if usable else _why_barren(row, str(reason))
                if not usable and count == MAX_ROWS_BEFORE_A_PROMPT:
                    raise SpecdecError(
                        f"{part.label} has no usable prompt in its first {count:,} rows: {cause}."
                    ) from reason
                continue
            except SpecdecError as error:
                self._refuse(error, place)
                continue
            usable = True
            if requests[0].cut:
                self.cut[requests[0].cut] += 1
            column = column_images(row) if isinstance(row, dict) and not IMAGE_COLUMNS.isdisjoint(row) else []
            for prompt in reversed(requests) if self.log_part else requests:
                prompt.place = place
                try:
                    yield take(self._with_images(prompt, column, part) if column or prompt.images else prompt)
                except UnusableRow as reason:
                    self._skip(reason, place)
                except SpecdecError as error:
                    self._refuse(error, place)
        if not usable:
            barren.append(f"{part.label} has no usable prompt: {cause}.")

    def _with_images(self, prompt: Prompt, column: list[Any], part: Part) -> Prompt:
        if self.takes_images and not prompt.raw:
            given = self.reading.image_folder
            folders = tuple(filter(None, (part.folder, Path(given).expanduser() if given else None)))
            return with_images_read(prompt, column, Access(folders, remote=self.reading.remote_images))
        if prompt.images:
            raise UnusableRow(NOT_TEXT)
        self.cut["images that the target cannot read"] += 1
        return prompt

    def _refuse(self, error: SpecdecError, place: str) -> None:
        if self.log_part is None or isinstance(error, MissingExtra):
            raise SpecdecError(f"{place}, {error}") from error
        self._skip(UnusableRow(f"a row that {str(error).partition('. ')[0][:100]}"), place)

    def _skip(self, reason: UnusableRow, place: str) -> None:
        self.skipped[str(reason)] += 1
        self.first_skipped.setdefault(str(reason), place)


def read_prompts(
    sources: str | Sequence[str], limit: int | None = None, unique: bool = False, reading: Reading | None = None
) -> PromptSet:
    """A `PromptStream`, read into memory."""
    stream = PromptStream(sources, limit, unique, reading)
    return PromptSet(stream.name, list(stream), stream.skipped, stream.cut)


def _in_turns(streams: Iterable[Iterator[Item]]) -> Iterator[Item]:
    running = list(streams)
    while running:
        for stream in list(running):
            if (item := next(stream, None)) is None:
                running.remove(stream)
            else:
                yield item


def _digest(prompt: Prompt, as_served: bool) -> bytes:
    request = [
        prompt.messages,
        prompt.tools,
        prompt.options,
        prompt.follow_ups,
        prompt.request,
        as_served and prompt.served,
        prompt.images,
    ]
    return blake2b(ascii(request).encode(), digest_size=16).digest()


def _why_barren(row: Any, reason: str) -> str:
    keys = f" (keys: {', '.join(map(str, islice(row, 20)))})" if isinstance(row, dict) else ""
    remedy = (
        f"Give each row one of the keys messages, prompt or question, or name yours with {option('column', 'NAME')}"
        if reason == NO_COLUMN
        else "A prompt is some text, or a list of messages with a role and text content"
    )
    return f"its last row{keys} was skipped as '{reason}'. {remedy}"


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in counts.most_common()) or "none"
