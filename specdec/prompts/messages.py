"""Messages and tools in the dialects that logs and data sets use, to the one that chat templates take."""

import ast
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.readers.json_text import parse_json

Message = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "function_response"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")


class Unusable(Exception):
    """A row holds no prompt. The message is the reason that it is counted under."""


def column_name(key: Any) -> str:
    return str(key).strip().lower()


def fields_of(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Tables fill absent fields with nulls or NaN, and templates test for a field's presence."""
    return {column_name(key): value for key, value in row.items() if value is not None and value == value}


def structured(value: Any) -> Any:
    """A list or an object, which a table or a log may hold as text. Other text stays as it is."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        return parse_json(text)
    except SpecdecError:
        raise
    except ValueError as error:
        # pandas writes Python's notation into a CSV. Not so for a list of strings: NumPy's has no commas.
        if text.startswith(("[{'", "{'")) or "', '" in text:
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.literal_eval(text)
        raise SpecdecError(f"has a field that is not valid JSON: {first_line(error)}. Mend or remove it.") from error


def read_message(message: Any) -> Message:
    fields = fields_of(message) if isinstance(message, Mapping) else {}
    speaker = column_name(fields.get("role", fields.get("from")))
    if speaker not in ROLES:
        raise Unusable("unknown role")
    content = fields.get("content", fields.get("value", fields.get("text", fields.get("parts"))))
    calls = structured(fields.get("tool_calls")) or ([fields["function_call"]] if "function_call" in fields else [])
    if speaker == "function_call":
        content, calls = None, structured(content)
    kept = {key: fields[key] for key in ("name", "tool_call_id", *REASONING) if isinstance(fields.get(key), str)}
    if calls:
        kept["tool_calls"] = [_read_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": ROLES[speaker], "content": read_content(content), **kept}


def read_content(content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise Unusable("content is not text")
        return "\n".join(map(str, parts))  # As vLLM joins them.
    if not isinstance(content, str | None):
        raise Unusable("content is not text")
    return content or ""


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = structured(tools) or []
    if not isinstance(tools, list) or not all(isinstance(tool, Mapping) for tool in tools):
        raise Unusable("tools are not a list of objects")
    return [_as_function(tool) if "name" in tool else dict(tool) for tool in tools] or None


def _as_function(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {key: value for key, value in flat.items() if key != "type"}}


def _read_call(call: Any) -> dict[str, Any]:
    if isinstance(call, Mapping) and "function" not in call:
        call = _as_function(call)
    if not isinstance(call, Mapping) or not isinstance(call["function"], Mapping):
        raise Unusable("a tool call is not an object")
    arguments = call["function"].get("arguments") or {}
    # The API sends arguments as JSON text, and engines parse them for the template. A model may write broken ones.
    with suppress(ValueError):
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": {**call["function"], "arguments": arguments}}
