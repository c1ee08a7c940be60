"""Find the conversation in one row of a prompt source."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.prompts.dialects import (
    printed_messages,
    read_messages,
    require_first_of_tree,
    transcript_messages,
    user_turns,
)
from specdec.prompts.logged_answers import LoggedAnswer, has_api_response, logged_answer
from specdec.prompts.messages import (
    Message,
    UnusableRow,
    column_name,
    fields_of,
    image_parts,
    object_fields,
    read_content,
    read_tools,
)
from specdec.prompts.readers.values import structured
from specdec.prompts.reading import ANY_COLUMN, Reading, option
from specdec.prompts.request_fields import read_request_fields
from specdec.prompts.served_fields import read_served_fields
from specdec.prompts.tuning_formats import MEDIA_COLUMNS, require_no_media

CONVERSATIONS = ("messages", "conversations", "conversation", "turns")
TEXTS = ("prompt", "question", "instruction", "query", "problem", "input")
ENVELOPES = ("body", "request", "request_body", "params")
COLUMNS = {*CONVERSATIONS, *TEXTS, *ENVELOPES, "text"}
API_COLUMNS = ("messages", "prompt", "input")
SYSTEMS = ("system", "system_prompt", "instructions")
TIMES = ("timestamp", "@timestamp", "time", "ts", "created", "created_at", "start_time", "arrival_time")
LAST_RESORTS = ("text", "chat", "chosen", "chosen_messages")
MARKER = re.compile(r"\s*(<[|\uff5c]\S+?[|\uff5c]>|(<s>|<bos>)?\s*(\[INST\]|<start_of_turn>|<\|\w)|<bos>)")
LAST_TURN_ONLY = ("add_generation_prompt", "continue_final_message")
NO_COLUMN = "no prompt column"
AS_TYPED = Reading(raw=False)


class CompletionOrigin(NamedTuple):
    fault: str | None = None
    """Why the answer cannot be kept, as the reason that it is counted under."""
    answered_by: str | None = None
    """The model that the response names."""
    asked_of: str | None = None
    """The model that the request or the row names."""
    token_ids: list[int] | None = None
    """The answer's, if the log has them."""


UNKNOWN_ORIGIN = CompletionOrigin()


@dataclass(slots=True)
class Prompt:
    messages: list[Message]
    """What the target is asked: it ends with a user turn or a tool result, and any instructions after that."""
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
    request: dict[str, Any] = field(default_factory=dict)
    """The request's other fields that change its tokens, such as `continue_final_message`."""
    origin: CompletionOrigin = UNKNOWN_ORIGIN
    """What the row says about its answer. It is read only for answers that are to be kept."""
    served: dict[str, Any] = field(default_factory=dict)
    """The request's fields that say how to answer it, such as `temperature`."""
    time: Any = None
    """When it was sent, as the row has that."""
    is_request: bool = False
    """Whether the row is a logged API request, which is sampled unless it says otherwise."""
    place: str = field(default="", compare=False)
    """Its file and line, for messages."""

    @property
    def images(self) -> list[Any]:
        return [
            part["image"] for each in self.messages if type(each["content"]) is not str for part in image_parts(each)
        ]


def read_row(row: Any) -> Prompt:
    """The last request in a row."""
    return read_requests(row, AS_TYPED)[-1]


def read_requests(row: Any, reading: Reading) -> list[Prompt]:
    """Raises `UnusableRow` for a row to skip. The message of a `SpecdecError` follows the row's file and line."""
    columns = reading.column
    if isinstance(row, str | list):
        row, columns = {"prompt": row}, ()
    if not isinstance(row, Mapping):
        raise UnusableRow("not an object")
    outer = fields_of(row)
    fields, column, value = _request(outer, columns)
    if not fields.keys().isdisjoint(MEDIA_COLUMNS):
        require_no_media(fields)
    options, request = read_request_fields(fields)
    raw = reading.raw if isinstance(value, str) else False
    if raw is None:
        raw, value = _text_of_unstated_kind(value, fields, outer)
    follow_ups: tuple[str, ...] = ()
    if isinstance(value, list) and value and (turns := user_turns(value)):
        if isinstance(turns[0], str) and column != "turns" and len(turns) > 1:
            raise UnusableRow("a list of texts without roles")
        value, follow_ups = turns[0], tuple(turn for turn in turns[1:] if turn.strip())
    messages, cut = ([{"role": "user", "content": value}], None) if raw else _conversation(fields, column, value)
    # These requests are whole as they stand, even if they end with the assistant's words.
    whole = "add_generation_prompt" in request or request.get("continue_final_message") or has_api_response(outer)
    exchanges = _exchanges(messages, reading.every_turn, bool(whole))
    origins = [UNKNOWN_ORIGIN] * len(exchanges)
    if reading.keep_answers:
        logged = logged_answer({key: each for key, each in (fields | outer).items() if key != column})
        exchanges[-1] = (exchanges[-1][0], exchanges[-1][1] or logged.message)
        origins = _origins(logged, fields.get("model", outer.get("model")), len(exchanges))
    category = fields.get("category", outer.get("category"))
    category = None if category is None else unicodedata.normalize("NFKC", str(category)).strip() or None
    tools = _tools(fields, column, messages)
    earlier = {key: each for key, each in request.items() if key not in LAST_TURN_ONLY} if request else request
    time = None if outer.keys().isdisjoint(TIMES) else next(outer[key] for key in TIMES if key in outer)
    names_model = "model" in fields and column in API_COLUMNS
    sent = read_served_fields(fields), time, names_model or fields is not outer or has_api_response(outer)
    return [
        Prompt(
            asked, category, tools, options, answer, follow_ups, raw, cut, request if last else earlier, origin, *sent
        )
        for (asked, answer), origin in zip(exchanges, origins, strict=True)
        for last in [asked is exchanges[-1][0]]
    ]


def _text_of_unstated_kind(text: str, fields: dict[str, Any], outer: dict[str, Any]) -> tuple[bool | None, Any]:
    """Whether it is ready-made, and the messages that it spells out or else the text itself."""
    if "url" in outer or "path" in outer or "endpoint" in outer:
        address = str(outer.get("url") or outer.get("path") or outer.get("endpoint"))
        if address.rstrip("/").endswith("v1/completions"):
            return True, text
    if MARKER.match(text):
        raise SpecdecError(f"starts with a chat template's marker. {raw_or_not()}")
    # A request to an API holds what a user typed, whatever that looks like.
    value = text if fields is not outer else transcript_messages(text) or printed_messages(text)
    return (None if isinstance(value, str) else False), value


def _origins(logged: LoggedAnswer, asked_of: Any, count: int) -> list[CompletionOrigin]:
    """A failure concerns only the last answer, and not those in the request's history."""
    origin = CompletionOrigin(None, logged.model, asked_of if isinstance(asked_of, str) else None)
    return [origin] * (count - 1) + [origin._replace(fault=logged.fault, token_ids=logged.token_ids)]


def _tools(fields: dict[str, Any], column: str, messages: list[Message]) -> list[dict[str, Any]] | None:
    if fields.keys().isdisjoint(("tools", "functions", "function")):
        return None
    if column == "conversations" and messages[0]["role"] == "system" and "</tools>" in messages[0]["content"]:
        return None  # The Hermes sets have them in the system message already.
    if "tools" in fields or "functions" in fields:
        return read_tools(fields.get("tools", fields.get("functions")))
    # BFCL's name for them. In a set of programming tasks, it is some code instead.
    with suppress(UnusableRow, SpecdecError):
        return read_tools(fields["function"])
    return None


def raw_or_not() -> str:
    return f"Use {option('raw', True)} if it is ready-made text, or --no-raw if a user typed it."


def _request(outer: dict[str, Any], columns: tuple[str, ...]) -> tuple[dict[str, Any], str, Any]:
    """The request's fields, the name of its prompt column, and what that holds."""
    fields = outer if columns and outer.keys() & map(column_name, columns) else _opened(outer)
    column, value = _named(outer | fields, columns) if columns else _found(fields)
    if column in CONVERSATIONS:
        value = structured(value)
    if (column in ENVELOPES or isinstance(value, dict)) and (inner := object_fields(value)):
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
        messages = read_messages(value)
    else:
        raise UnusableRow("neither text nor a list of messages")
    systems = () if fields.keys().isdisjoint(SYSTEMS) else [key for key in SYSTEMS if key in fields and key != column]
    system = next(filter(_is_filled, map(fields.get, systems)), None)
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": read_content(system)})
        if column == "chat":  # Glaive's sets.
            messages[0]["content"] = messages[0]["content"].removeprefix("SYSTEM: ").strip()
    if column == "conversations":
        # A shared chat that was split into parts may begin in the middle.
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        if any(message["role"] == "assistant" for message in messages[:first]):
            opening = [message for message in messages[:first] if message["role"] == "system"]
            return opening + messages[first:], "leading assistant turn"
    return messages, None


def _exchanges(messages: list[Message], every_turn: bool, whole: bool) -> list[tuple[list[Message], Message | None]]:
    """Each request, with its history, and the answer that followed it. With `whole`, all messages are the last."""
    if len(messages) == 1 and messages[0]["role"] == "user" and _is_filled(messages[0]["content"]):
        return [(messages, None)]
    turns, exchanges = [index for index, each in enumerate(messages) if each["role"] in ("user", "tool")], []
    for index in turns if every_turn else turns[-1:]:
        message, end = messages[index], len(messages) if whole and index == turns[-1] else index + 1
        while end < len(messages) and messages[end]["role"] in ("system", "developer"):
            end += 1
        answer = messages[end] if end < len(messages) and messages[end]["role"] == "assistant" else None
        asks = message["role"] == "tool" or message["content"].strip() or image_parts(message)
        if asks and (answer or index == turns[-1]):
            exchanges.append((messages[:end], answer))
    if not exchanges:
        raise UnusableRow("empty")
    return exchanges


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_filled(value: Any) -> bool:
    return _is_text(value) or (isinstance(value, list) and bool(value))


def _opened(fields: dict[str, Any]) -> dict[str, Any]:
    """The request inside a line of a log or a batch file."""
    if fields.keys() & ENVELOPES and not any(_is_filled(fields.get(key)) for key in (*CONVERSATIONS, *TEXTS)):
        for key in ENVELOPES:
            if inner := object_fields(fields.get(key)):
                return _opened(inner)
    return fields


def _named(fields: dict[str, Any], columns: tuple[str, ...]) -> tuple[str, Any]:
    for column in map(column_name, columns):
        if column in fields:
            return column, fields[column]
        value: Any = fields
        for part in column.split("."):
            value = object_fields(value).get(part)
        if value is not None:
            return part, value
    if ANY_COLUMN in columns:
        return _found(fields)
    raise UnusableRow(NO_COLUMN)


def _found(fields: dict[str, Any]) -> tuple[str, Any]:
    if len(fields) == 1 and (only := next(iter(fields))) in TEXTS:
        return only, fields[only]
    # Alpaca's `input` belongs to its instruction, and `text` is often the prompt and the answer together.
    present = [
        key for key in (*CONVERSATIONS, *TEXTS) if key in fields and (key != "input" or "instruction" not in fields)
    ]
    if not present:
        present = [key for key in LAST_RESORTS if key in fields][:1]
        require_first_of_tree(fields)
    if not present:
        raise UnusableRow(NO_COLUMN)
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
    texts = turns if all(isinstance(turn, str) for turn in turns) else [m["content"] for m in read_messages(turns)]
    return other == value or (isinstance(other, str) and _letters(other) in map(_letters, texts))


def _letters(text: str) -> str:
    """Data sets often mend the case and the spacing of only one copy."""
    return "".join(text.casefold().split())


def _history(fields: dict[str, Any]) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a request and its answer, or as messages."""
    if "history" not in fields:
        return []
    history, messages = structured(fields["history"]), []
    for turn in history if isinstance(history, list) else []:
        if isinstance(turn, list) and len(turn) == 2:
            messages += [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
        else:
            messages.append(turn)
    return read_messages(messages)
