"""One message or tool, as logs and data sets spell it, to the form of OpenAI's chat API."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from specdec.prompts.readers.values import parse_json, structured

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
TEXT_KEYS = ("text", "refusal", "thinking")
"""Where a part of a content list holds its text."""
IMAGE_TYPES = ("image", "image_url", "input_image")
NOT_TEXT = "content is not text"


class UnusableRow(Exception):
    """A row holds no prompt. The message is the reason that it is counted under."""


class Parts(str):
    """Content that was not one string. It reads as its text, and keeps the parts for templates that take a list."""

    parts: Sequence[Mapping[str, Any]] = ()

    @classmethod
    def of(cls, parts: Sequence[Mapping[str, Any]]) -> "Parts":
        content = cls("\n".join(part["text"] for part in parts if part["type"] == "text"))
        content.parts = parts
        return content


def image_parts(message: Message) -> list[Mapping[str, Any]]:
    """Each has an `image`: what the row says of it, or once that has been read, an `Image`."""
    content = message["content"]
    return [part for part in content.parts if part["type"] == "image"] if isinstance(content, Parts) else []


def column_name(key: Any) -> str:
    return str(key).strip().lower()


def says_yes(cell: Any) -> bool:
    """As a table's cell spells a truth value."""
    return column_name(cell) in ("true", "1", "1.0", "yes")


def fields_of(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Tables fill absent fields with nulls or NaN, and templates test for a field's presence."""
    return {column_name(key): value for key, value in row.items() if value is not None and value == value}


def object_fields(value: Any) -> dict[str, Any]:
    """The fields of an object, which may be held as text. Anything else has none."""
    if isinstance(value, str) and value[:64].lstrip().startswith("{") and value.lstrip("{ \n\t")[:1] in ("'", '"'):
        value = structured(value)
    return fields_of(value) if isinstance(value, Mapping) else {}


def is_message(value: Any) -> bool:
    keys = set(map(column_name, value)) if isinstance(value, Mapping) else set()
    return {"role", "content"} <= keys or {"from", "value"} <= keys


def read_message(message: Any) -> Message:
    fields = fields_of(message) if isinstance(message, Mapping) else {}
    speaker = column_name(fields.get("role", fields.get("from")))
    if speaker not in ROLES:
        raise UnusableRow("unknown role")
    content = fields.get("content", fields.get("value", fields.get("text", fields.get("parts"))))
    if len(fields) == 2 and isinstance(content, str) and not speaker.endswith("_call"):
        return {"role": ROLES[speaker], "content": content}
    calls = structured(fields.get("tool_calls")) or structured(fields.get("function_call"))
    if speaker.endswith("_call"):
        content, calls = None, structured(content)
    if not content and isinstance(fields.get("refusal"), str):
        content = fields["refusal"] or content
    kept = {
        key: fields[key] for key in ("name", "tool_call_id", "task", *REASONING) if isinstance(fields.get(key), str)
    }
    if calls:
        kept["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if speaker == "developer" and "tools" in fields:
        kept["tools"] = fields["tools"]
    return {"role": ROLES[speaker], "content": read_content(content), **kept}


def read_content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | None):
        raise UnusableRow(NOT_TEXT)
    return Parts.of([_read_part(part) for part in content or []])


def _read_part(part: Any) -> dict[str, Any]:
    fields = part if isinstance(part, Mapping) else {"text": part}
    if fields.get("type") in IMAGE_TYPES:
        source = next(filter(None, map(fields.get, ("image_url", "image", "url", "path", "source"))), None)
        return {"type": "image", "text": "", "image": source}
    text = next((fields[key] for key in TEXT_KEYS if isinstance(fields.get(key), str)), None)
    if text is None:
        raise UnusableRow(NOT_TEXT)
    rest = {key: value for key, value in fields.items() if key not in ("type", *TEXT_KEYS)}
    return {"type": "text", "text": text, **rest}


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = structured(tools) or []
    tools = [tools] if isinstance(tools, Mapping) else tools
    if isinstance(tools, list):
        tools = list(map(structured, tools))
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise UnusableRow("tools are not a list of objects")
    return [_read_tool(tool) for tool in tools] or None


def _read_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    tool = _as_function(tool) if "name" in tool and "function" not in tool else tool
    if not isinstance(tool.get("function"), Mapping):
        return dict(tool)
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool["function"].items()}
    if "parameters" in function:
        function["parameters"] = structured(function["parameters"])
    return {**tool, "function": function}


def _as_function(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in flat.items() if key != "type"}}


def _read_call(call: Any) -> dict[str, Any]:
    call = structured(call)
    if isinstance(call, Mapping) and "function" not in call:
        call = _as_function(call)
    if not isinstance(call, Mapping) or not isinstance(call["function"], Mapping):
        raise UnusableRow("a tool call is not an object")
    arguments = call["function"].get("arguments") or {}
    # The API sends arguments as JSON text, and engines parse them for the template. A model may write broken ones.
    with suppress(ValueError):
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": {**call["function"], "arguments": arguments}}
