"""Read the text of one tool call, from its opening marker to a closing one.

Each reader takes that text and the tools' `parameters` by name, and returns the calls in it. It
raises `Unfinished` if the closing marker is part of a value, and `ValueError` for a broken call.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from specdec.server.argument_types import allowed_types, properties_of, typed_value

ToolSchemas = Mapping[str, Any]
"""Each tool's `parameters`, by the tool's name."""

MISTRAL_CALL = re.compile(
    r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]*)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(?P<json>.*)", re.DOTALL
)
GEMMA_CALL = re.compile(r"<\|tool_call>call:(?P<name>[^\s{]+)(?P<body>.*)<tool_call\|>", re.DOTALL)
GEMMA_QUOTE = '<|"|>'
GEMMA_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:]+)\s*:")


class ToolCall(NamedTuple):
    """A call with its arguments as JSON text, and its id if the model gave it one."""

    name: str
    arguments: str
    id: str | None = None


class Unfinished(Exception):
    """The call goes on after the text that was read."""


def read_hermes(text: str, tools: ToolSchemas) -> list[ToolCall]:
    """Read `<tool_call>{"name": ..., "arguments": ...}`."""
    return [_object_to_call(_load_json(text.removeprefix("<tool_call>")))]


def read_llama(text: str, tools: ToolSchemas) -> list[ToolCall]:
    """Read a bare `{"name": ..., "parameters": ...}`. Any other object is an answer in JSON."""
    fields = _load_json(text)
    if "parameters" not in fields and "arguments" not in fields:
        raise ValueError("The object has no arguments.")
    return [_object_to_call(fields)]


def read_mistral(text: str, tools: ToolSchemas) -> list[ToolCall]:
    """Read `[TOOL_CALLS]name[ARGS]{...}`, or the older `[TOOL_CALLS]` before a list of calls."""
    match = _require(MISTRAL_CALL.fullmatch(text))
    value = _load_json(match["json"])
    if match["name"]:
        return [_object_to_call({"name": match["name"], "arguments": value})]
    return [_object_to_call(fields) for fields in (value if isinstance(value, list) else [value])]


def read_gemma(text: str, tools: ToolSchemas) -> list[ToolCall]:
    """Read Gemma 4's `call:name{key:value}`, which has bare keys and a token for quotes."""
    match = _require(GEMMA_CALL.fullmatch(text))
    parts = match["body"].split(GEMMA_QUOTE)
    if len(parts) % 2 == 0:
        raise Unfinished
    as_json = "".join(
        json.dumps(part) if index % 2 else GEMMA_KEY.sub(r'"\1":', part)
        for index, part in enumerate(parts)
    )
    return [_object_to_call({"name": match["name"], "arguments": json.loads(as_json)})]


@dataclass(frozen=True)
class NamedJsonReader:
    """Reads a name and JSON arguments between markers, as DeepSeek V3 and Kimi write them."""

    pattern: str
    """Matches a whole call, with the groups `name`, `json` and perhaps `id`."""

    def __call__(self, text: str, tools: ToolSchemas) -> list[ToolCall]:
        match = _require(re.fullmatch(self.pattern, text, re.DOTALL))
        arguments = require_json_object(match["json"].strip() or "{}")
        return [ToolCall(match["name"], arguments, match.groupdict().get("id"))]


@dataclass(frozen=True)
class TaggedReader:
    """Reads a call whose arguments are bare text between tags, as in Qwen3-Coder's XML."""

    head: str
    """Matches the call's start, with the group `name`."""
    value_start: str
    """Matches the tags before a value. Its first group is the key, and any second says whether the
    value is a string."""
    value_end: str
    call_end: str
    trims_line_breaks: bool = False
    """Whether one line break on each side of a value is markup."""
    known_tools_only: bool = False
    """Whether only a tool's name tells a call from prose between the same tags."""

    def __call__(self, text: str, tools: ToolSchemas) -> list[ToolCall]:
        head = _require(re.match(self.head, text))
        name = head["name"].strip()
        if self.known_tools_only and name not in tools:
            raise ValueError("There is no such tool.")
        parameters = tools.get(name)
        properties = properties_of(parameters)
        arguments = {}
        for start, value in self._split_values(text[head.end() : -len(self.call_end)]):
            key = start[1].strip()
            if self.trims_line_breaks:
                value = value.removeprefix("\n").removesuffix("\n")
            if start.re.groups > 1:
                types = {"string"} if start[2] == "true" else set()
            else:
                types = allowed_types(properties.get(key), parameters)
            arguments[key] = typed_value(value, types)
        return [_object_to_call({"name": name, "arguments": arguments})]

    def _split_values(self, body: str) -> list[tuple[re.Match[str], str]]:
        """Return each value in a call's body, after the match of the tags that open it.

        A closing tag ends a value only before another value or the call's end, so that a value may
        quote one. If the model left it out, the next value's line ends the value too.
        """
        start_pattern = re.compile(rf"\s*{self.value_start}")
        end_pattern = re.compile(
            rf"{re.escape(self.value_end)}(?=\s*(?:{self.value_start}|\Z))"
            rf"|(?<=\n)(?={self.value_start})"
        )
        body = body.rstrip()
        values = []
        position = 0
        while position < len(body):
            start = _require(start_pattern.match(body, position))
            end = end_pattern.search(body, start.end())
            if end is None:
                raise Unfinished
            value = body[start.end() : end.start()]
            if self.call_end in value and not end[0]:
                raise ValueError("A value without its closing tag runs into the next call.")
            values.append((start, value))
            position = end.end()
        return values


def require_json_object(text: str) -> str:
    """Return `text`, or raise `ValueError` unless it is a JSON object."""
    if not isinstance(json.loads(text), dict):
        raise ValueError("The arguments are not an object.")
    return text


def _require(match: re.Match[str] | None) -> re.Match[str]:
    """Return `match`, or raise `ValueError` if there is none."""
    if match is None:
        raise ValueError("The text is not a call.")
    return match


def _load_json(text: str) -> Any:
    """Parse JSON. Raises `Unfinished` if the text is the start of a value."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.pos >= len(text) or error.msg.startswith("Unterminated string"):
            raise Unfinished from error
        raise


def _object_to_call(fields: Any) -> ToolCall:
    """Convert an object with a `name`, and `arguments` or `parameters`, to a call."""
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
        raise ValueError("The call has no name.")
    arguments = fields.get("arguments", fields.get("parameters")) or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return ToolCall(fields["name"], require_json_object(arguments))
