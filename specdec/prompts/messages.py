"""Normalize one message or tool, as logs and data sets spell it, to OpenAI's chat format."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from specdec.prompts.readers.values import parse_json, parse_structured

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
"""The chat API's role for each name that data sets give a speaker."""
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
KEPT_TEXT_FIELDS = ("name", "tool_call_id", "task", *REASONING_KEYS)
"""The optional text fields of a message that chat templates read."""
PART_TEXT_KEYS = ("text", "refusal", "thinking")
"""The keys under which a content part may hold its text."""
PART_IMAGE_KEYS = ("image_url", "image", "url", "path", "source")
"""The keys under which a content part may hold its image."""
IMAGE_TYPES = ("image", "image_url", "input_image")
NOT_TEXT = "content is not text"


class UnusableRow(Exception):
    """A row holds no usable prompt, and is skipped. The message is the reason to count it under."""


class Parts(str):
    """Message content that was a list of parts, as a string of its text that also keeps the parts.

    Chat templates that take a list, and prompts with images, need the parts.
    """

    parts: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def of(cls, parts: Sequence[Mapping[str, Any]]) -> "Parts":
        """Build the content from its parts. The string is the text parts, joined by newlines."""
        content = cls("\n".join(part["text"] for part in parts if part["type"] == "text"))
        content.parts = parts
        return content


def image_parts(message: Message) -> list[Mapping[str, Any]]:
    """Return the image parts of a message's content.

    A part's `image` is the row's reference to the image or, once that is loaded, an `Image`.
    """
    content = message["content"]
    if not isinstance(content, Parts):
        return []
    return [part for part in content.parts if part["type"] == "image"]


def normalize_name(name: Any) -> str:
    """Return a column name, role or status as stripped, lower-case text."""
    return str(name).strip().lower()


def is_true_text(cell: Any) -> bool:
    """Return whether a table cell spells true: "true", "yes", "1" or "1.0", in any case."""
    return normalize_name(cell) in ("true", "1", "1.0", "yes")


def fields_of(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a row's fields under lower-case names, without those that are None or NaN.

    Tables fill absent fields with these, and chat templates test for a field's presence.
    """
    return {
        normalize_name(key): value
        for key, value in row.items()
        if value is not None and value == value
    }


def object_fields(value: Any) -> dict[str, Any]:
    """Return the non-null fields of a mapping, or of one held as text, and {} for other values.

    The names are in lower case.
    """
    if (
        isinstance(value, str)
        and value[:64].lstrip().startswith("{")
        and value.lstrip("{ \n\t")[:1] in ("'", '"')
    ):
        value = parse_structured(value)
    return fields_of(value) if isinstance(value, Mapping) else {}


def is_message(value: Any) -> bool:
    """Return whether `value` is a chat message: it has role and content, or from and value."""
    if not isinstance(value, Mapping):
        return False
    keys = set(map(normalize_name, value))
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def read_message(message: Any) -> Message:
    """Convert one raw message to OpenAI's chat format, or raise `UnusableRow`."""
    fields = fields_of(message) if isinstance(message, Mapping) else {}
    speaker = normalize_name(fields.get("role", fields.get("from")))
    if speaker not in ROLES:
        raise UnusableRow("unknown role")
    content = fields.get("content", fields.get("value", fields.get("text", fields.get("parts"))))
    is_call = speaker.endswith("_call")
    if len(fields) == 2 and isinstance(content, str) and not is_call:
        return {"role": ROLES[speaker], "content": content}

    calls = parse_structured(fields.get("tool_calls")) or parse_structured(
        fields.get("function_call")
    )
    if is_call:
        calls = parse_structured(content)
        content = None
    if not content and isinstance(fields.get("refusal"), str):
        content = fields["refusal"] or content
    extras = {key: fields[key] for key in KEPT_TEXT_FIELDS if isinstance(fields.get(key), str)}
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        extras["tool_calls"] = [_read_tool_call(call) for call in calls]
    if speaker == "developer" and "tools" in fields:
        extras["tools"] = fields["tools"]
    return {"role": ROLES[speaker], "content": read_content(content), **extras}


def read_content(content: Any) -> str:
    """Return a message's content as a string. A list of parts, or None, becomes `Parts`.

    Raises `UnusableRow` for any other type.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list | None):
        raise UnusableRow(NOT_TEXT)
    return Parts.of([_read_part(part) for part in content or []])


def _read_part(part: Any) -> dict[str, Any]:
    """Normalize a content part to the type "text" or "image", or raise `UnusableRow`."""
    fields = part if isinstance(part, Mapping) else {"text": part}
    if fields.get("type") in IMAGE_TYPES:
        source = next(filter(None, map(fields.get, PART_IMAGE_KEYS)), None)
        return {"type": "image", "text": "", "image": source}
    text = next((fields[key] for key in PART_TEXT_KEYS if isinstance(fields.get(key), str)), None)
    if text is None:
        raise UnusableRow(NOT_TEXT)
    extras = {key: value for key, value in fields.items() if key not in ("type", *PART_TEXT_KEYS)}
    return {"type": "text", "text": text, **extras}


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Convert tool definitions, perhaps held as text, to OpenAI's format. Return None for none.

    Raises `UnusableRow` if they are not objects.
    """
    tools = parse_structured(tools) or []
    if isinstance(tools, Mapping):
        tools = [tools]
    if isinstance(tools, list):
        tools = list(map(parse_structured, tools))
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise UnusableRow("tools are not a list of objects")
    return [_read_tool(tool) for tool in tools] or None


def _read_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Convert one tool definition, which may be flat or use `input_schema`, to OpenAI's format."""
    if "name" in tool and "function" not in tool:
        tool = _nest_under_function(tool)
    if not isinstance(tool.get("function"), Mapping):
        return dict(tool)
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool["function"].items()
    }
    if "parameters" in function:
        function["parameters"] = parse_structured(function["parameters"])
    return {**tool, "function": function}


def _nest_under_function(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap a flat tool or tool call as `{"type": "function", "function": {...}}`."""
    function = {key: value for key, value in flat.items() if key != "type"}
    return {"type": "function", "function": function}


def _read_tool_call(call: Any) -> dict[str, Any]:
    """Convert one tool call to OpenAI's format, with its arguments parsed if they are JSON."""
    call = parse_structured(call)
    if isinstance(call, Mapping) and "function" not in call:
        call = _nest_under_function(call)
    if not isinstance(call, Mapping) or not isinstance(call["function"], Mapping):
        raise UnusableRow("a tool call is not an object")
    arguments = call["function"].get("arguments") or {}
    # The API sends arguments as JSON text, which serving engines parse for the chat template.
    if isinstance(arguments, str):
        with suppress(ValueError):  # A model may write invalid JSON.
            arguments = parse_json(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}
