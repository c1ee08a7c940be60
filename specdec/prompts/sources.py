"""Stream prompts from their sources: mix them, drop duplicates, and count the skipped rows."""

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
from specdec.prompts.columns import NO_COLUMN
from specdec.prompts.images import IMAGE_COLUMNS, ImageAccess, column_images, load_prompt_images
from specdec.prompts.messages import NOT_TEXT, UnusableRow
from specdec.prompts.readers.locate import BUILTIN, SELF, SourceFile, is_builtin, locate
from specdec.prompts.reading import MAX_ROWS_BEFORE_A_PROMPT, Reading, option_hint
from specdec.prompts.rows import Prompt, read_requests
from specdec.prompts.screening import NameTest, PromptFilter, remedy_for

__all__ = ["BUILTIN", "SELF", "PromptSet", "PromptStream", "is_builtin", "read_prompts"]

log = logging.getLogger(__name__)

Item = TypeVar("Item")
RESUMED: Any = object()
"""Stands in for a prompt that a resumed run already holds, in the mix and against the limit."""
IMAGE_COLUMN_SPELLINGS = {
    spelling for name in IMAGE_COLUMNS for spelling in (name, name.title(), name.upper())
}
MAX_OPEN_FILES = 16
"""A folder's files are interleaved in groups of this many."""


class ResumeTracker(Protocol):
    """Follows a second pass over the sources through the prompts that a run stored in the first."""

    def is_next(self, prompt: Prompt) -> bool:
        """Return whether `prompt` is the next of the stored prompts."""

    def advance(self) -> None:
        """Move on to the next stored prompt."""

    def require_new(self, num_skipped: int) -> None:
        """Raise unless a usable prompt that is not the next stored one may be added to the run.

        `num_skipped` is the number of rows that this pass has skipped so far.
        """


@dataclass
class PromptSet:
    """A named list of prompts, with counts of the rows that were skipped or cut on the way."""

    name: str
    prompts: Sequence[Prompt]
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of rows left out, by reason."""
    cut: Counter[str] = field(default_factory=Counter)
    """The number of rows kept with a piece left out, by reason."""
    resumed: int = 0
    """The number of prompts that were passed over because a resumed run already holds them."""

    def remedy(self) -> str | None:
        """Return advice for rows skipped for their completion, images or placeholder text."""
        return remedy_for(self.skipped)

    def skipped_text(self) -> str:
        """Return the counts of skipped and cut rows as text, such as "3 empty, 1 repeated"."""
        text = _format_counts(self.skipped)
        return f"{text}; cut: {_format_counts(self.cut)}" if self.cut else text

    def converted(
        self, convert: Callable[[Prompt], Item], is_target: NameTest | None = None
    ) -> Iterator[Item]:
        """Yield `convert(prompt)` for each prompt. Skip and count it if that raises `UnusableRow`.

        `is_target` says whether a logged model name is the target's. Only a `PromptStream` uses it.
        """
        for prompt in self.prompts:
            try:
                yield convert(prompt)
            except UnusableRow as reason:
                self.skipped[str(reason)] += 1


class PromptStream(PromptSet):
    """Reads prompts lazily from their sources, in constant memory and in a fixed order.

    The counts are complete once iteration ends. With a limit, weights or `mixed`, the sources and
    their files are interleaved, so that each is represented and a larger limit only adds to the
    end. Otherwise each is read to its end before the next.
    """

    def __init__(
        self,
        sources: str | Sequence[str],
        limit: int | None = None,
        unique: bool = False,
        reading: Reading | None = None,
        mixed: bool = False,
        resume: ResumeTracker | None = None,
        as_served: bool = False,
    ) -> None:
        """Prepare to read up to `limit` prompts. Nothing is opened yet.

        `unique` drops duplicates. With `as_served`, equal prompts that differ in their sampling
        parameters are not duplicates. `resume` recognizes the prompts that a run already holds.
        """
        self.sources = [sources] if isinstance(sources, str) else list(sources)
        super().__init__(", ".join(self.sources), ())
        self.limit = limit
        self.unique = unique
        self.reading = reading or Reading()
        self.mixed = mixed or limit is not None or bool(self.reading.weights)
        self.resume = resume
        self.as_served = as_served
        self.formats: dict[str, None] = {}
        """The descriptions of the formats that the files were read as, as an ordered set."""
        self.first_skipped: dict[str, str] = {}
        """For each skip reason, the file and line of the first such row."""
        self.log_part: SourceFile | None = None
        """The new rows of a live log, newest first, which are read in place of the source. Logged
        completions are then read, and a row that would be an error is skipped, since nobody is at
        hand to fix it."""
        self.takes_images = True
        """Whether the target takes images. If not, a prompt with image parts is skipped, and an
        image column is ignored."""
        if limit is not None and limit < 1:
            raise SpecdecError(
                f"The limit is {limit}. Use 1 or more, or leave it out to take every prompt."
            )
        if len(self.reading.weights) not in (0, len(self.sources)):
            raise SpecdecError(
                f"There are {len(self.reading.weights)} weights for {len(self.sources)} prompt "
                "sources. Give one for each source, or none."
            )

    def __iter__(self) -> Iterator[Prompt]:
        return self.converted(lambda prompt: prompt)

    def converted(
        self, convert: Callable[[Prompt], Item], is_target: NameTest | None = None
    ) -> Iterator[Item]:
        """Read the sources, and yield `convert(prompt)` for each usable prompt, up to the limit.

        If `convert` raises `UnusableRow`, the prompt is skipped and does not count against the
        limit. `is_target` says whether the model name of a logged completion is the target's.
        """
        self.skipped.clear()
        self.cut.clear()
        prompt_filter = PromptFilter(self.name, self.reading, is_target)
        resume = self.resume
        with ExitStack() as stack:
            # An unnamed database lives on disk with a small cache, so memory stays constant.
            seen = stack.enter_context(closing(sqlite3.connect("")))
            seen.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID")

            def accept(prompt: Prompt) -> Item:
                """Filter, deduplicate and convert a prompt. Return `RESUMED` for a stored one."""
                is_stored = resume is not None and resume.is_next(prompt)
                if not is_stored:
                    prompt_filter.check(prompt)
                if self.unique:
                    digest = _duplicate_digest(prompt, self.as_served)
                    insertion = seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", [digest])
                    if not insertion.rowcount:
                        raise UnusableRow("repeated")
                if resume and is_stored:
                    resume.advance()
                    self.resumed += 1
                    return RESUMED
                item = convert(prompt)
                if resume:
                    resume.require_new(self.skipped.total())
                return item

            streams = [self._read_source(name, accept, stack) for name in self.sources]
            if self.reading.weights:
                items = self._mix_by_weight(streams)
            elif self.mixed:
                items = _round_robin(streams)
            else:
                items = chain(*streams)
            yield from (item for item in islice(items, self.limit) if item is not RESUMED)
        prompt_filter.log_warnings()

    def _mix_by_weight(self, streams: list[Iterator[Item]]) -> Iterator[Item]:
        """Interleave the sources' streams in proportion to their weights, until one runs out."""
        weights = self.reading.weights
        # A heap of (when the source is next due, its index, how many items it has given).
        schedule = sorted((0.5 / weight, index, 0) for index, weight in enumerate(weights))
        while True:
            _, index, num_taken = schedule[0]
            item = next(streams[index], None)
            if item is None:
                log.warning(
                    "%s ran out after %d prompts, so the mix ends there. Lower its weight to take "
                    "more of the others.",
                    self.sources[index],
                    num_taken,
                )
                return
            yield item
            next_due = (num_taken + 1.5) / weights[index]
            heapq.heapreplace(schedule, (next_due, index, num_taken + 1))

    def _read_source(
        self, name: str, accept: Callable[[Prompt], Item], stack: ExitStack
    ) -> Iterator[Item]:
        """Yield `accept(prompt)` for the prompts in all files of one source.

        A file without a usable prompt gets a warning, or an error if no file has one.
        """
        reading = self.reading
        if is_builtin(name):
            reading = replace(reading, column=(), raw=False)
        if self.log_part:
            reading = replace(reading, keep_answers=True)
            parts = [self.log_part]
        else:
            parts = locate(name, reading, stack)
        empty_file_errors: list[str] = []
        streams = [self._read_part(part, reading, accept, empty_file_errors) for part in parts]
        group_size = MAX_OPEN_FILES if self.mixed else 1
        for start in range(0, len(streams), group_size):
            yield from _round_robin(streams[start : start + group_size])
        if len(empty_file_errors) == len(parts):
            raise SpecdecError(empty_file_errors[0])
        for message in empty_file_errors:
            log.warning("%s", message)

    def _read_part(
        self,
        part: SourceFile,
        reading: Reading,
        accept: Callable[[Prompt], Item],
        empty_file_errors: list[str],
    ) -> Iterator[Item]:
        """Yield `accept(prompt)` for the prompts in one file, and count the rows that are skipped.

        If no row holds a prompt, a message that says why is appended to `empty_file_errors`.
        """
        has_prompt = False
        cause = "it has no rows. Give a file with prompts in it"
        for num_rows, (number, row) in enumerate(part.rows, 1):
            self.formats[part.description] = None
            place = f"{part.label}, {part.unit} {number}"
            try:
                prompts = read_requests(row, reading)
            except UnusableRow as reason:
                self._count_skip(reason, place)
                if not has_prompt:
                    cause = _explain_skipped_row(row, str(reason))
                    if num_rows == MAX_ROWS_BEFORE_A_PROMPT:
                        raise SpecdecError(
                            f"{part.label} has no usable prompt in its first {num_rows:,} rows: "
                            f"{cause}."
                        ) from reason
                continue
            except SpecdecError as error:
                self._raise_or_skip(error, place)
                continue

            has_prompt = True
            if prompts[0].cut:
                self.cut[prompts[0].cut] += 1
            has_image_column = isinstance(row, dict) and not IMAGE_COLUMN_SPELLINGS.isdisjoint(row)
            image_sources = column_images(row) if has_image_column else []
            for prompt in reversed(prompts) if self.log_part else prompts:
                prompt.place = place
                try:
                    if image_sources or prompt.images:
                        prompt = self._load_images(prompt, image_sources, part)
                    yield accept(prompt)
                except UnusableRow as reason:
                    self._count_skip(reason, place)
                except SpecdecError as error:
                    self._raise_or_skip(error, place)
        if not has_prompt:
            empty_file_errors.append(f"{part.label} has no usable prompt: {cause}.")

    def _load_images(self, prompt: Prompt, image_sources: list[Any], part: SourceFile) -> Prompt:
        """Return the prompt with its images loaded, including the image column's `image_sources`.

        For a text-only target or a raw prompt, the column is dropped and counted, and image parts
        raise `UnusableRow`.
        """
        if self.takes_images and not prompt.raw:
            folders = [part.folder] if part.folder else []
            if self.reading.image_folder:
                folders.append(Path(self.reading.image_folder).expanduser())
            access = ImageAccess(tuple(folders), remote=self.reading.remote_images)
            return load_prompt_images(prompt, image_sources, access)
        if prompt.images:
            raise UnusableRow(NOT_TEXT)
        self.cut["images that the target cannot read"] += 1
        return prompt

    def _raise_or_skip(self, error: SpecdecError, place: str) -> None:
        """Raise a row's error with its file and line, or in a live log count the row as skipped."""
        if self.log_part is None or isinstance(error, MissingExtra):
            raise SpecdecError(f"{place}, {error}") from error
        first_sentence = str(error).partition(". ")[0]
        self._count_skip(UnusableRow(f"a row that {first_sentence[:100]}"), place)

    def _count_skip(self, reason: UnusableRow, place: str) -> None:
        """Count a skipped row, and remember its `place` if it is the first with that reason."""
        self.skipped[str(reason)] += 1
        self.first_skipped.setdefault(str(reason), place)


def read_prompts(
    sources: str | Sequence[str],
    limit: int | None = None,
    unique: bool = False,
    reading: Reading | None = None,
) -> PromptSet:
    """Read up to `limit` prompts from the sources into memory. `unique` drops duplicates."""
    stream = PromptStream(sources, limit, unique, reading)
    return PromptSet(stream.name, list(stream), stream.skipped, stream.cut)


def _round_robin(streams: Iterable[Iterator[Item]]) -> Iterator[Item]:
    """Yield one item from each stream in turn, until all have run out."""
    active = list(streams)
    while active:
        for stream in list(active):
            item = next(stream, None)
            if item is None:
                active.remove(stream)
            else:
                yield item


def _duplicate_digest(prompt: Prompt, as_served: bool) -> bytes:
    """Return a hash that duplicate prompts share. With `as_served` it covers sampling settings."""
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


def _explain_skipped_row(row: Any, reason: str) -> str:
    """Return the cause and remedy for a file without prompts, from its last row's skip reason."""
    keys = f" (keys: {', '.join(map(str, islice(row, 20)))})" if isinstance(row, dict) else ""
    if reason == NO_COLUMN:
        remedy = (
            "Give each row one of the keys messages, prompt or question, or name yours with "
            f"{option_hint('column', 'NAME')}"
        )
    else:
        remedy = "A prompt is some text, or a list of messages with a role and text content"
    return f"its last row{keys} was skipped as '{reason}'. {remedy}"


def _format_counts(counts: Counter[str]) -> str:
    """Format counts as "3 empty, 1 repeated", the largest first, or as "none"."""
    return ", ".join(f"{count} {reason}" for reason, count in counts.most_common()) or "none"
