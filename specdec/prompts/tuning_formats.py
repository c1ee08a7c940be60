"""Convert the message formats of LLaMA-Factory and ms-swift to ordinary chat messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from specdec.prompts.messages import IMAGE_TYPES, UnusableRow

TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
THINKING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
MEDIA_COLUMNS = ("audios", "videos")


def require_no_media(fields: Mapping[str, Any]) -> None:
    """Raise `UnusableRow` for a row with audio or video, which the target would never get."""
    if any(fields.get(column) not in (None, "", "[]", []) for column in MEDIA_COLUMNS):
        raise UnusableRow("with audio or video")


def has_valued_parts(message: Mapping[str, Any]) -> bool:
    """Return whether a message is in LLaMA-Factory's v1 format, whose parts have a `value`."""
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return any(isinstance(part, Mapping) and part.get("value") for part in content)


def convert_valued_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a LLaMA-Factory v1 message to a chat message.

    In that format the reasoning, tool calls, images and text are all content parts with a `value`.
    """
    parts = []
    reasoning = []
    tool_calls = []
    for part in message["content"]:
        part_type = part.get("type") if isinstance(part, Mapping) else None
        if part_type == "reasoning":
            reasoning.append(str(part.get("value")))
        elif part_type == "tool_call":
            tool_calls.append(part.get("value"))
        elif part_type in IMAGE_TYPES:
            parts.append({"type": "image", "image": part.get("value")})
        elif part_type == "text":
            parts.append({"type": "text", "text": part.get("value")})
        else:
            parts.append(part)
    return {
        **message,
        "content": parts,
        "reasoning_content": "".join(reasoning) or None,
        "tool_calls": tool_calls,
    }


def split_call_turn(text: str) -> Iterator[dict[str, Any]]:
    """Split the text of a `function_call` turn into raw messages.

    Any thinking or prose becomes an assistant message, and each call a `tool_call` message.
    """
    thinking = THINKING.match(text)
    prose = thinking[0] if thinking else ""
    rest = text[len(prose) :]
    is_json = rest.lstrip().startswith(("{", "["))
    tagged_calls = [] if is_json else TAGGED_CALL.findall(rest)
    if tagged_calls:
        prose += TAGGED_CALL.sub("", rest)
    if prose.strip():
        yield {"role": "assistant", "content": prose.strip()}
    for call in tagged_calls or [rest]:
        yield {"role": "tool_call", "content": call.strip()}
