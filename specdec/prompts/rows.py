"""Find the conversation in one row of a prompt source."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.messages import (
    Message,
    Unusable,
    column_name,
    fields_of,
    read_content,
    read_message,
    read_tools,
    structured,
)
from specdec.prompts.reading import Reading, option

CONVERSATIONS = ("messages", "conversations", "conversation", "turns")
TEXTS = ("prompt", "question", "instruction", "query", "problem", "input")
ENVELOPES = ("body", "request", "request_body", "params")
COLUMNS = {*CONVERSATIONS, *TEXTS, *ENVELOPES, "text"}
SYSTEMS = ("system", "system_prompt", "instructions")
ANSWERS = ("response", "output", "completion", "answer")
TEMPLATE_OPTIONS = ("enable_thinking", "reasoning_effort")
MARKER = re.compile(r"\s*(<[|\uff5c]\S+?[|\uff5c]>|(<s>|<bos>)?\s*(\[INST\]|<start_of_turn>|<\|\w)|<bos>)")
OBJECT = re.compile(r"""\s*\{\s*["']""")
NO_COLUMN = "no prompt column"
AS_TYPED = Reading(raw=False)


@dataclass(frozen=True)
class Prompt:
    messages: list[Message]
    """What the target is asked: it ends with a user turn or a tool result."""
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    answer: Message | None = None
    """What the row holds as the reply."""
    follow_ups: tuple[str, ...] = ()
    """User turns to ask one by one, each after the target's answer to the one before."""
    raw: bool | None = False
    """Whether the one message is ready-made text, which no template touches. None is text of unstated kind."""
    cut: str | None = None
    """What was dropped from the row's conversation, as the reason that it is counted under."""


def read_row(row: Any) -> Prompt:
    """The last request in a row."""
    return read_requests(row, AS_TYPED)[-1]


def read_requests(row: Any, reading: Reading) -> list[Prompt]:
    """Raises `Unusable` for a row to skip. The message of a `SpecdecError` follows the row's file and line."""
    columns = reading.column
    if isinstance(row, str | list):
        row, columns = {"prompt": row}, ()
    if not isinstance(row, Mapping):
        raise Unusable("not an object")
    outer = fields_of(row)
    fields, column, value = _request(outer, columns)
    follow_ups: tuple[str, ...] = ()
    if isinstance(value, list) and value and all(isinstance(turn, str) for turn in value):
        if column != "turns" and len(value) > 1:
            raise Unusable("a list of texts without roles")
        value, follow_ups = value[0], tuple(turn for turn in value[1:] if turn.strip())
    raw = reading.raw if isinstance(value, str) else False
    if raw is None and MARKER.match(value):
        raise SpecdecError(f"starts with a chat template's marker. {raw_or_not()}")
    messages, cut = ([{"role": "user", "content": value}], None) if raw else _conversation(fields, column, value)
    if reading.keep_answers and messages and messages[-1]["role"] != "assistant":
        messages += _logged_answer({key: each for key, each in (fields | outer).items() if key != column})
    category = unicodedata.normalize("NFKC", str(fields.get("category", outer.get("category", "")))).strip() or None
    tools, options = read_tools(fields.get("tools", fields.get("functions"))), _options(fields)
    return [
        Prompt(asked, category, tools, options, answer, follow_ups, raw, cut)
        for asked, answer in _exchanges(messages, reading.every_turn)
    ]


def raw_or_not() -> str:
    return f"Use {option('raw', True)} if it is ready-made text, or --no-raw if a user typed it."


def _request(outer: dict[str, Any], columns: tuple[str, ...]) -> tuple[dict[str, Any], str, Any]:
    """The request's fields, the name of its prompt column, and what that holds."""
    fields = outer if outer.keys() & map(column_name, columns) else _opened(outer)
    column, value = _named(outer | fields, columns) if columns else _found(fields)
    if column in CONVERSATIONS:
        value = structured(value)
    if (column in ENVELOPES or isinstance(value, dict)) and (inner := _object(value)):
        fields = _opened(inner)
        column, value = _found(fields)
    return fields, column, value


def _conversation(fields: dict[str, Any], column: str, value: Any) -> tuple[list[Message], str | None]:
    """The messages, and what was cut from them."""
    if isinstance(value, str):
        if column == "instruction" and value.strip():
            value += next((f"\n\n{fields[key]}" for key in ("input", "context") if _is_text(fields.get(key))), "")
        messages = [*_history(fields), {"role": "user", "content": value}]
    elif isinstance(value, list):
        messages = [read_message(message) for message in value]
    else:
        raise Unusable("neither text nor a list of messages")
    system = next((fields[key] for key in SYSTEMS if key in fields and key != column and _is_filled(fields[key])), None)
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": read_content(system)})
    if column == "conversations":
        # A shared chat that was split into parts may begin in the middle.
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        if any(message["role"] == "assistant" for message in messages[:first]):
            opening = [message for message in messages[:first] if message["role"] == "system"]
            return opening + messages[first:], "leading assistant turn"
    return messages, None


def _exchanges(messages: list[Message], every_turn: bool) -> list[tuple[list[Message], Message | None]]:
    """Each request, with its history, and the answer that followed it."""
    turns, exchanges = [index for index, each in enumerate(messages) if each["role"] in ("user", "tool")], []
    for index in turns if every_turn else turns[-1:]:
        message, *later = messages[index : index + 2]
        answer = later[0] if later and later[0]["role"] == "assistant" else None
        if (message["role"] == "tool" or message["content"].strip()) and (answer or index == turns[-1]):
            exchanges.append((messages[: index + 1], answer))
    if not exchanges:
        raise Unusable("empty")
    return exchanges


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_filled(value: Any) -> bool:
    return _is_text(value) or (isinstance(value, list) and bool(value))


def _object(value: Any) -> dict[str, Any]:
    """The fields of an object, which may be held as text. Anything else has none."""
    if isinstance(value, str) and OBJECT.match(value):
        value = structured(value)
    return fields_of(value) if isinstance(value, Mapping) else {}


def _opened(fields: dict[str, Any]) -> dict[str, Any]:
    """The request inside a line of a log or a batch file."""
    if fields.keys() & ENVELOPES and not any(_is_filled(fields.get(key)) for key in (*CONVERSATIONS, *TEXTS)):
        for key in ENVELOPES:
            if inner := _object(fields.get(key)):
                return _opened(inner)
    return fields


def _named(fields: dict[str, Any], columns: tuple[str, ...]) -> tuple[str, Any]:
    for column in map(column_name, columns):
        if column in fields:
            return column, fields[column]
        value: Any = fields
        for part in column.split("."):
            value = _object(value).get(part)
        if value is not None:
            return part, value
    raise Unusable(NO_COLUMN)


def _found(fields: dict[str, Any]) -> tuple[str, Any]:
    # Alpaca's `input` belongs to its instruction, and `text` is often the prompt and the answer together.
    present = [
        key for key in (*CONVERSATIONS, *TEXTS) if key in fields and (key != "input" or "instruction" not in fields)
    ]
    present = present or [key for key in ("text",) if key in fields]
    if not present:
        raise Unusable(NO_COLUMN)
    column, *others = [key for key in present if _is_filled(fields[key])] or present[:1]
    value = structured(fields[column]) if column in CONVERSATIONS else fields[column]
    for other in others:
        if not _repeats(fields[other], value):
            raise SpecdecError(
                f"has both `{column}` and `{other}`, and either could be the prompt. Choose one, as in "
                f"{option('column', column)}."
            )
    return column, value


def _repeats(other: Any, value: Any) -> bool:
    """Whether a second column only repeats one of the first's turns, as data sets often do."""
    turns = value if isinstance(value, list) else [value]
    texts = [turn if isinstance(turn, str) else read_message(turn)["content"] for turn in turns]
    return other == value or (isinstance(other, str) and other.strip() in map(str.strip, texts))


def _history(fields: dict[str, Any]) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a request and its answer, or as messages."""
    history = structured(fields.get("history"))
    messages = []
    for turn in history if isinstance(history, list) else []:
        if isinstance(turn, list) and len(turn) == 2:
            messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        else:
            messages.append(turn)
    return [read_message(message) for message in messages]


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.keys().isdisjoint(("extra_body", "chat_template_kwargs", *TEMPLATE_OPTIONS)):
        return {}
    fields = fields | _object(fields.get("extra_body"))
    given = structured(fields.get("chat_template_kwargs"))
    options = {key: fields[key] for key in TEMPLATE_OPTIONS if fields.get(key, "") != ""}
    if isinstance(options.get("enable_thinking"), str):  # A table's cell.
        options["enable_thinking"] = column_name(options["enable_thinking"]) in ("true", "1", "yes")
    return options | (dict(given) if isinstance(given, Mapping) else {})


def _logged_answer(fields: dict[str, Any]) -> list[Message]:
    """An answer in a column of its own: as text, as a message, or as the API's whole response."""
    key = next((key for key in ANSWERS if fields.get(key)), None)
    answer = fields.get(key or "")
    if isinstance(answer, str) and "choices" in answer:
        answer = _object(answer) or answer
    for step in ("body", "choices", "message"):
        if isinstance(answer, Mapping) and (inner := answer.get(step)):
            answer = inner[0] if isinstance(inner, list) else inner
    if isinstance(answer, Mapping):
        return [read_message({"role": "assistant", **answer})]
    return [{"role": "assistant", "content": answer}] if isinstance(answer, str) else []
