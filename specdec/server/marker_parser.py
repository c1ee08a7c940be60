"""Split a completion into reasoning, content and tool calls at its markers, as it arrives.

Nothing is decided on part of a marker, so the result does not depend on where the text is cut.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Protocol

from specdec.server.call_readers import ToolCall, ToolSchemas, Unfinished
from specdec.server.call_syntaxes import CallSyntax
from specdec.target.output_format import Thinking

Piece = tuple[str, str] | ToolCall
"""A finished call, or the message field `reasoning` or `content` with text to add to it."""
NEXT_CHARACTER = re.compile(r"\s*(\S)")


class OutputParser(Protocol):
    """Parses the text of one completion."""

    markers: Sequence[str]
    """The markup that it reads. Special tokens that are no part of it are not fed."""

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        """Take the next text, and yield the pieces that are now certain."""


class MarkerParser:
    """The `OutputParser` for a thought between two markers, followed by content and tool calls.

    Without `thinking` there is no thought, and without a `syntax` there are no calls. `in_thought`
    says that the prompt has opened the thought. With `call_ends_thought`, a model that forgets to
    close its thought still gets its call.
    """

    def __init__(
        self,
        thinking: Thinking | None,
        in_thought: bool,
        syntax: CallSyntax | None,
        tools: ToolSchemas,
        call_ends_thought: bool,
    ) -> None:
        self._thinking = thinking
        self._syntax = syntax
        self._tools = tools
        self._call_ends_thought = call_ends_thought
        self.markers: Sequence[str] = (
            *((thinking.start, thinking.end) if thinking else ()),
            *(syntax.markers if syntax else ()),
        )
        self._field = "reasoning" if in_thought else "content"
        self._may_open_thought = thinking is not None
        self._unread = ""
        self._held = ""
        """White space and wrappers, which are markup if a call follows and text otherwise."""
        self._call_length = 0
        """How much of `_unread` is known to lie within a call, or 0 outside one."""
        self._follows_call = False
        self._has_content = False

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        """Take the next text, and yield the pieces that are now certain."""
        self._unread += text
        if self._may_open_thought:
            self._read_thought_start(is_last)
        while not self._may_open_thought:
            before = (len(self._unread), self._call_length)
            if self._call_length:
                yield from self._read_call(is_last)
            else:
                yield from self._read_to_marker(is_last)
            if before == (len(self._unread), self._call_length):
                break
        if is_last and not self._follows_call:
            yield from self._release_held()

    def _read_thought_start(self, is_last: bool) -> None:
        """Decide, if there is enough text, whether the completion opens with the start marker."""
        assert self._thinking is not None
        start = self._thinking.start
        opening = self._unread.lstrip()
        if opening.startswith(start):
            self._field = "reasoning"
            self._unread = self._unread.replace(start, "", 1)
        elif start.startswith(opening) and not is_last:
            return
        self._may_open_thought = False

    def _active_markers(self) -> list[str]:
        """Return the markers that mean something at this point, outside a call."""
        in_thought = self._field == "reasoning"
        markers = [self._thinking.end] if self._thinking and in_thought else []
        syntax = self._syntax
        if syntax is None or (syntax.only_at_start and (in_thought or self._has_content)):
            return markers
        if self._call_ends_thought or not in_thought:
            markers += [syntax.opener, *syntax.wrappers]
        return markers

    def _read_to_marker(self, is_last: bool) -> Iterator[Piece]:
        """Yield the text before the next marker, or else act on the marker that comes first."""
        index, marker = find_marker(self._unread, self._active_markers(), is_last)
        if index:
            text, self._unread = self._unread[:index], self._unread[index:]
            yield from self._add_text(text)
        elif self._syntax and marker == self._syntax.opener:
            self._call_length = len(marker)
        elif marker:
            self._unread = self._unread.removeprefix(marker)
            if self._thinking and marker == self._thinking.end:
                yield from self._release_held()
                self._field = "content"
            elif not self._follows_call:
                self._held += marker

    def _add_text(self, text: str) -> Iterator[Piece]:
        """Yield `text` after what was held, and hold its trailing white space if calls may come."""
        if self._follows_call and self._syntax and self._syntax.drops_later_text:
            return
        visible = text.rstrip() if self._syntax else text
        if visible:
            self._follows_call = False
            self._has_content |= self._field == "content"
            self._held += visible
            yield from self._release_held()
        self._held += text[len(visible) :]

    def _release_held(self) -> Iterator[Piece]:
        """Yield the held text, which has turned out not to be markup."""
        text, self._held = self._held, ""
        if text:
            yield self._field, text

    def _read_call(self, is_last: bool) -> Iterator[Piece]:
        """Read the call that `_unread` begins with up to its next closer, if that has arrived."""
        syntax = self._syntax
        assert syntax is not None
        opener_length = len(syntax.opener)
        first = NEXT_CHARACTER.match(self._unread, opener_length)
        if first and syntax.first_character not in (None, first[1]):
            yield from self._reject_call(opener_length)
            return
        index, closer = find_marker(self._unread, syntax.closers, is_last, self._call_length)
        self._call_length = index + len(closer)
        if not closer:
            if is_last:
                # What a cut call quotes must not be taken for a call, but a thought may still end.
                in_thought = self._field == "reasoning"
                yield from self._reject_call(opener_length if in_thought else len(self._unread))
            return
        try:
            calls = syntax.read(self._unread[: self._call_length], self._tools)
        except Unfinished:
            return
        except (ValueError, RecursionError):
            yield from self._reject_call(opener_length)
            return
        if self._field == "reasoning":
            self._held = self._held.removesuffix(self._held.lstrip())
            yield from self._release_held()
        self._field = "content"
        self._held = ""
        self._unread = self._unread[self._call_length :]
        self._call_length = 0
        self._follows_call = True
        yield from calls

    def _reject_call(self, length: int) -> Iterator[Piece]:
        """Yield the first `length` characters of what looked like a call as text."""
        text, self._unread = self._unread[:length], self._unread[length:]
        self._call_length = 0
        self._follows_call = False
        yield from self._add_text(text)


def find_marker(
    text: str, markers: Sequence[str], is_last: bool, start: int = 0
) -> tuple[int, str]:
    """Return the index of the first marker in `text` from `start` on, and that marker.

    If there is none, the marker is "". The index is then where the text may end in part of one,
    unless it `is_last`, or else the text's length.
    """
    end = len(text)
    if not is_last:
        longest = max(map(len, markers), default=0)
        for index in range(max(start, len(text) - longest + 1), len(text)):
            tail = text[index:]
            if any(marker.startswith(tail) and marker != tail for marker in markers):
                end = index
                break
    match = re.compile("|".join(map(re.escape, markers))).search(text, start) if markers else None
    return (match.start(), match[0]) if match and match.start() < end else (end, "")
