"""Rewrite the messages that LLaMA-Factory and ms-swift spell in their own ways as ordinary chat messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from specdec.prompts.messages import IMAGE_TYPES, UnusableRow

TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
THINKING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
MEDIA_COLUMNS = ("audios", "videos")


def require_no_media(fields: Mapping[str, Any]) -> None:
    """Skip a row whose text only refers to a recording, which the target would never get."""
    if any(fields.get(column) not in (None, "", "[]", []) for column in MEDIA_COLUMNS):
        raise UnusableRow("with audio or video")


def has_valued_parts(message: Mapping[str, Any]) -> bool:
    content = message.get("content")
    return isinstance(content, list) and any(isinstance(part, Mapping) and part.get("value") for part in content)


def from_valued_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    """Convert LLaMA-Factory's v1 message, in which reasoning, calls and text are all parts with a `value`."""
    parts, thoughts, calls = [], [], []
    for part in message["content"]:
        kind, value = (part.get("type"), part.get("value")) if isinstance(part, Mapping) else (None, None)
        if kind == "reasoning":
            thoughts.append(str(value))
        elif kind == "tool_call":
            calls.append(value)
        elif kind in IMAGE_TYPES:
            parts.append({"type": "image", "image": value})
        else:
            parts.append({"type": "text", "text": value} if kind == "text" else part)
    return {**message, "content": parts, "reasoning_content": "".join(thoughts) or None, "tool_calls": calls}


def from_call_with_text(text: str) -> Iterator[dict[str, Any]]:
    """Split a `function_call` turn into the text or thinking that it may begin with, and its calls."""
    thinking = THINKING.match(text)
    opening, rest = (thinking[0], text[thinking.end() :]) if thinking else ("", text)
    tagged = [] if rest.lstrip().startswith(("{", "[")) else TAGGED_CALL.findall(rest)
    if said := (opening + (TAGGED_CALL.sub("", rest) if tagged else "")).strip():
        yield {"role": "assistant", "content": said}
    for call in tagged or [rest]:
        yield {"role": "tool_call", "content": call.strip()}
