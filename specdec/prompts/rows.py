"""Find the conversation in one row of a prompt source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

COLUMNS = ("messages", "turns", "question", "prompt")
ROLES = {"system", "developer", "user", "assistant", "tool"}


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    """What the target is asked: it ends with a user turn or a tool result."""
    category: str | None = None
    tools: list[dict[str, Any]] | None = None


class Unusable(Exception):
    """A row holds no prompt. The message is the reason that it is counted under."""


def read_row(row: Any) -> Prompt:
    if not isinstance(row, Mapping):
        raise Unusable("not an object")
    fields = {key.strip().lower(): value for key, value in row.items() if value is not None}
    column = next((column for column in COLUMNS if column in fields), None)
    if column is None:
        raise Unusable("no prompt column")
    value = fields[column]
    if column == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise Unusable("neither text nor a list of messages")
    messages = [_read_message(message) for message in value]
    # The target writes its own answer, so whatever follows the last request is dropped.
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    if not messages or (messages[-1]["role"] == "user" and not messages[-1]["content"].strip()):
        raise Unusable("empty")
    category, tools = fields.get("category"), fields.get("tools")
    return Prompt(messages, None if category is None else str(category), tools if isinstance(tools, list) else None)


def _read_message(message: Any) -> Message:
    role = str(message.get("role")).strip().lower() if isinstance(message, Mapping) else None
    if role not in ROLES:
        raise Unusable("unknown role")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise Unusable("content is not text")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str | None):
        raise Unusable("content is not text")
    # Tables fill absent fields with nulls, and templates test for a field's presence.
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"role": role, "content": content or ""}
