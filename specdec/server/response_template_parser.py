"""Parse a completion with transformers' response template, for a format that specdec lacks."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import PreTrainedConfig
from transformers.cli.serving.utils import get_response_template

from specdec.prompts.chat import Chat
from specdec.server.call_readers import ToolCall
from specdec.server.marker_parser import Piece

MESSAGE_FIELD_BY_REGION = {
    "content": "content",
    "reasoning_content": "reasoning",
    "thinking": "reasoning",
    "reasoning": "reasoning",
}
"""The field of a message that gets each text region of transformers' response parser."""


class _ModelOrConfig:
    """Passes for both a model and its config, since transformers' releases expect either one."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.model_type = config.model_type


def response_template(chat: Chat, config: PreTrainedConfig) -> dict[str, Any] | None:
    """Return the tokenizer's response template, or else transformers' for the model's type."""
    return get_response_template(chat.tokenizer, _ModelOrConfig(config))


class ResponseTemplateParser:
    """The `OutputParser` that follows a response `template`. Without `tools`, a call stays text."""

    def __init__(self, chat: Chat, template: dict[str, Any], prompt: str, tools: Any) -> None:
        self.markers: Sequence[str] = chat.special_texts
        self._parser = chat.tokenizer.get_response_parser(template, prefix=prompt, tools=tools)
        self._has_tools = bool(tools)
        self._unsent_text = ""
        """The text that transformers has been fed and has not given back yet."""

    def feed(self, text: str, is_last: bool) -> Iterator[Piece]:
        """Take the next text, and yield the pieces that are now certain."""
        for piece in self._parse(text, is_last):
            if isinstance(piece, ToolCall):
                yield piece
                continue
            field, visible = piece
            for special_text in self.markers:
                visible = visible.replace(special_text, "")
            yield field, visible

    def _parse(self, text: str, is_last: bool) -> Iterator[Piece]:
        """Yield pieces that still hold special tokens. After a broken call, all is content."""
        if self._parser is None:
            yield "content", text
            return
        self._unsent_text += text
        try:
            events = self._parser.feed(text)
            calls = [_to_call(event["value"]) for event in events if _closes_call(event)]
            if is_last:
                closing_events = self._parser.finalize()[1]
                # transformers would close a call that was cut, without its last arguments.
                if any(map(_closes_call, closing_events)):
                    raise ValueError("The call is unfinished.")
                events = events + closing_events
        except (ValueError, TypeError, LookupError):
            self._parser = None
            yield "content", self._unsent_text
            return
        for event in events:
            is_text = event["type"] == "region_chunk" and event["field"] in MESSAGE_FIELD_BY_REGION
            if is_text and not event.get("dirty"):
                self._unsent_text = self._unsent_text.partition(event["text"])[2]
                yield MESSAGE_FIELD_BY_REGION[event["field"]], event["text"]
        if calls:
            yield from calls if self._has_tools else [("content", self._unsent_text)]
            self._unsent_text = ""


def _closes_call(event: dict[str, Any]) -> bool:
    """Return whether an event of transformers' parser ends a tool call."""
    return event["type"] == "region_close" and event["field"] == "tool_calls"


def _to_call(parsed: dict[str, Any]) -> ToolCall:
    """Convert a tool call from transformers' parser."""
    arguments = parsed["function"].get("arguments", {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return ToolCall(parsed["function"]["name"], arguments)
