"""Split a completion in gpt-oss's Harmony format, a series of messages in named channels."""

import json
import re
from collections.abc import Iterator, Sequence

from specdec.server.call_readers import ToolCall, require_json_object
from specdec.server.marker_parser import Piece, find_marker

MESSAGE_START = "<|message|>"
MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
HEADER_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>")
CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class HarmonyParser:
    """The `OutputParser` for Harmony. The `analysis` channel is the reasoning.

    `prompt` is the rendered prompt, which may end inside a message. Without `reads_calls`, the
    arguments of a call are content.
    """

    markers: Sequence[str] = (MESSAGE_START, *MESSAGE_ENDS, *HEADER_MARKERS)

    def __init__(self, prompt: str, reads_calls: bool) -> None:
        self._reads_calls = reads_calls
        self._unread = ""
        self._field: str | None = None
        """The field that the current message goes to, or None within a header."""
        self._function: str | None = None
        self._arguments = ""
        self._filled_fields: set[str] = set()
        self._separator = ""
        """What goes before the current message's text: a line break if its field has some."""
        self._is_first_header = True
        header, marker, body = prompt.rpartition("<|start|>")[2].partition(MESSAGE_START)
        if marker and not any(end in body for end in MESSAGE_ENDS):
            self._open_message(header)

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        """Take the next text, and yield the pieces that are now certain."""
        self._unread += text
        while True:
            if self._field is None:
                header, marker, body = self._unread.partition(MESSAGE_START)
                if not marker:
                    if is_last and self._is_first_header and "<|" not in header:
                        yield "content", header  # The model wrote no Harmony at all.
                    return
                self._open_message(header)
                self._unread = body
            index, marker = find_marker(self._unread, MESSAGE_ENDS, is_last)
            body, self._unread = self._unread[:index], self._unread[index + len(marker) :]
            if self._function:
                self._arguments += body
            else:
                yield from self._add_text(body)
            if not (marker or is_last):
                return
            yield from self._close_message()

    def _open_message(self, header: str) -> None:
        """Choose where a message goes, from the channel and the recipient in its header."""
        channel = CHANNEL.search(header)
        recipient = RECIPIENT.search(header)
        self._function = None
        if recipient and recipient[1].startswith("functions.") and self._reads_calls:
            self._function = recipient[1].removeprefix("functions.")
        is_thought = channel and channel[1] == "analysis" and not self._function
        self._field = "reasoning" if is_thought else "content"
        self._separator = "\n" if self._field in self._filled_fields else ""
        self._is_first_header = False

    def _add_text(self, text: str) -> Iterator[Piece]:
        """Yield text of the current message."""
        if text and self._field:
            yield self._field, self._separator + text
            self._separator = ""
            self._filled_fields.add(self._field)

    def _close_message(self) -> Iterator[Piece]:
        """End the current message, and yield its call. Broken or cut arguments become content."""
        if self._function:
            try:
                arguments = json.loads(require_json_object(self._arguments))
                yield ToolCall(self._function, json.dumps(arguments, allow_nan=False))
            except (ValueError, RecursionError):
                yield from self._add_text(self._arguments)
        self._field = None
        self._arguments = ""
