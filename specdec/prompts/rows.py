"""Turn one row of a prompt source into `Prompt`s."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.prompts.columns import find_request, has_content, has_text
from specdec.prompts.dialects import (
    benchmark_user_turns,
    parse_printed_messages,
    parse_transcript,
    read_messages,
)
from specdec.prompts.logged_completions import (
    LoggedCompletion,
    has_api_response,
    read_logged_completion,
)
from specdec.prompts.messages import (
    Message,
    UnusableRow,
    fields_of,
    image_parts,
    read_content,
    read_tools,
)
from specdec.prompts.readers.values import parse_structured
from specdec.prompts.reading import Reading, option_hint
from specdec.prompts.request_fields import read_request_fields
from specdec.prompts.served_fields import read_logged_fields
from specdec.prompts.tuning_formats import MEDIA_COLUMNS, require_no_media

API_COLUMNS = ("messages", "prompt", "input")
"""The fields in which API requests hold their prompt."""
SYSTEM_COLUMNS = ("system", "system_prompt", "instructions")
TIME_COLUMNS = (
    "timestamp",
    "@timestamp",
    "time",
    "ts",
    "created",
    "created_at",
    "start_time",
    "arrival_time",
)
TEMPLATE_MARKER = re.compile(
    r"\s*(<[|\uff5c]\S+?[|\uff5c]>|(<s>|<bos>)?\s*(\[INST\]|<start_of_turn>|<\|\w)|<bos>)"
)
"""The special tokens with which common chat templates begin."""
LAST_TURN_FIELDS = ("add_generation_prompt", "continue_final_message")
"""The request fields that apply only to a conversation's last turn."""
RAW_HINT = (
    f"Use {option_hint('raw', True)} if it is ready-made text, or --no-raw if a user typed it."
)
NOT_RAW = Reading(raw=False)


class CompletionOrigin(NamedTuple):
    """What a log says about a completion: which model generated it, and whether it is usable."""

    fault: str | None = None
    """Why the completion cannot be kept, as the reason that it is counted under."""
    response_model: str | None = None
    """The model that the response names."""
    request_model: str | None = None
    """The model that the request or the row names."""
    token_ids: list[int] | None = None
    """The completion's token ids, if the log has them."""


UNKNOWN_ORIGIN = CompletionOrigin()


@dataclass(slots=True)
class Prompt:
    """One chat request from a prompt source, before the chat template is applied."""

    messages: list[Message]
    """The conversation. It ends with a user turn or tool result, and any instructions after it."""
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for the chat template."""
    answer: Message | None = None
    """The completion that the row holds, if any."""
    follow_ups: tuple[str, ...] = ()
    """Later user turns, each to be sent after the target's reply to the one before."""
    raw: bool | None = False
    """Whether the one message is already rendered, and bypasses the template. None is unknown."""
    cut: str | None = None
    """What was dropped from the row's conversation, as the reason that it is counted under."""
    request: dict[str, Any] = field(default_factory=dict)
    """The request's other fields that change its tokens, such as `continue_final_message`."""
    origin: CompletionOrigin = UNKNOWN_ORIGIN
    """What the row says about its completion. It is read only if completions are kept."""
    served: dict[str, Any] = field(default_factory=dict)
    """The request's sampling parameters, such as `temperature`, as the row spells them."""
    time: Any = None
    """When the request was sent, as the row spells it."""
    is_request: bool = False
    """Whether the row is a logged API request, which is sampled unless it says otherwise."""
    place: str = field(default="", compare=False)
    """The row's file and line, for messages."""

    @property
    def images(self) -> list[Any]:
        """The images of all messages, in order."""
        return [
            part["image"]
            for message in self.messages
            if type(message["content"]) is not str
            for part in image_parts(message)
        ]


def read_row(row: Any) -> Prompt:
    """Return the prompt for a row's last request. Plain text is taken as a user's message."""
    return read_requests(row, NOT_RAW)[-1]


def read_requests(row: Any, reading: Reading) -> list[Prompt]:
    """Convert a row to prompts: one, or with `reading.every_turn` one for each assistant turn.

    Raises `UnusableRow` for a row to skip. A row that the user must fix raises a `SpecdecError`,
    whose message completes a sentence that begins with the row's file and line.
    """
    columns = reading.column
    if isinstance(row, str | list):
        row = {"prompt": row}
        columns = ()
    if not isinstance(row, Mapping):
        raise UnusableRow("not an object")
    row_fields = fields_of(row)
    fields, column, value = find_request(row_fields, columns)
    if not fields.keys().isdisjoint(MEDIA_COLUMNS):
        require_no_media(fields)
    options, request = read_request_fields(fields)

    raw = reading.raw if isinstance(value, str) else False
    if raw is None:
        raw, value = _classify_text(value, fields, row_fields)
    follow_ups: tuple[str, ...] = ()
    if isinstance(value, list) and value:
        value, follow_ups = _split_follow_ups(value, column)
    if raw:
        messages = [{"role": "user", "content": value}]
        cut = None
    else:
        messages, cut = _build_conversation(fields, column, value)

    has_response = has_api_response(row_fields)
    # These requests are complete as they stand, even if they end with the assistant's words.
    keep_final_messages = bool(
        has_response or "add_generation_prompt" in request or request.get("continue_final_message")
    )
    exchanges = _split_exchanges(messages, reading.every_turn, keep_final_messages)
    earlier_origin = last_origin = UNKNOWN_ORIGIN
    if reading.keep_answers:
        other_fields = fields | row_fields
        other_fields.pop(column, None)
        logged = read_logged_completion(other_fields)
        history, completion = exchanges[-1]
        exchanges[-1] = (history, completion or logged.message)
        requested_model = fields.get("model", row_fields.get("model"))
        earlier_origin, last_origin = _completion_origins(logged, requested_model)

    category = fields.get("category", row_fields.get("category"))
    if category is not None:
        category = unicodedata.normalize("NFKC", str(category)).strip() or None
    tools = _find_tools(fields, column, messages)
    time = None
    if not row_fields.keys().isdisjoint(TIME_COLUMNS):
        time = next(row_fields[key] for key in TIME_COLUMNS if key in row_fields)
    served = read_logged_fields(fields)
    names_model = "model" in fields and column in API_COLUMNS
    is_request = names_model or fields is not row_fields or has_response

    prompts = []
    last_history = exchanges[-1][0]
    for history, completion in exchanges:
        is_last = history is last_history
        # Passed by position, which is faster, since this runs for every row.
        prompts.append(
            Prompt(
                history,
                category,
                tools,
                options,
                completion,
                follow_ups,
                raw,
                cut,
                request if is_last else without_last_turn_fields(request),
                last_origin if is_last else earlier_origin,
                served,
                time,
                is_request,
            )
        )
    return prompts


def without_last_turn_fields(request: dict[str, Any]) -> dict[str, Any]:
    """Return a request's rendering fields without those that apply only to its last turn."""
    return {key: value for key, value in request.items() if key not in LAST_TURN_FIELDS}


def _classify_text(
    text: str, fields: dict[str, Any], row_fields: dict[str, Any]
) -> tuple[bool | None, Any]:
    """Guess whether a prompt's text is already rendered, if the user has not said so.

    Returns (True, text) for a logged `/v1/completions` request, (False, messages) for text that
    spells out a conversation, and otherwise (None, text). Text that starts with a chat template's
    marker is an error.
    """
    if "url" in row_fields or "path" in row_fields or "endpoint" in row_fields:
        address = row_fields.get("url") or row_fields.get("path") or row_fields.get("endpoint")
        if str(address).rstrip("/").endswith("v1/completions"):
            return True, text
    if TEMPLATE_MARKER.match(text):
        raise SpecdecError(f"starts with a chat template's marker. {RAW_HINT}")
    if fields is not row_fields:
        # A request to an API holds what a user typed, whatever that looks like.
        return None, text
    value = parse_transcript(text) or parse_printed_messages(text)
    return (None if isinstance(value, str) else False), value


def _split_follow_ups(value: list[Any], column: str) -> tuple[Any, tuple[str, ...]]:
    """Split a multi-turn benchmark's list into its first turn and the later user turns.

    An ordinary list of messages is returned whole, with no later turns.
    """
    turns = benchmark_user_turns(value)
    if not turns:
        return value, ()
    if isinstance(turns[0], str) and column != "turns" and len(turns) > 1:
        raise UnusableRow("a list of texts without roles")
    return turns[0], tuple(turn for turn in turns[1:] if turn.strip())


def _completion_origins(
    logged: LoggedCompletion, requested_model: Any
) -> tuple[CompletionOrigin, CompletionOrigin]:
    """Return the origin of the completions in a request's history, and that of the logged one.

    Both name the same models. A failure and the token ids concern only the logged one.
    """
    if not isinstance(requested_model, str):
        requested_model = None
    earlier = CompletionOrigin(None, logged.model, requested_model)
    last = CompletionOrigin(logged.skip_reason, logged.model, requested_model, logged.token_ids)
    return earlier, last


def _find_tools(
    fields: dict[str, Any], column: str, messages: list[Message]
) -> list[dict[str, Any]] | None:
    """Return a request's tool definitions, or None if it has none or its system prompt has them."""
    if fields.keys().isdisjoint(("tools", "functions", "function")):
        return None
    has_system_prompt = column == "conversations" and messages[0]["role"] == "system"
    if has_system_prompt and "</tools>" in messages[0]["content"]:
        return None  # The Hermes data sets.
    if "tools" in fields or "functions" in fields:
        return read_tools(fields.get("tools", fields.get("functions")))
    # `function` is BFCL's name for tools. In a set of programming tasks, it is some code instead.
    with suppress(UnusableRow, SpecdecError):
        return read_tools(fields["function"])
    return None


def _build_conversation(
    fields: dict[str, Any], column: str, value: Any
) -> tuple[list[Message], str | None]:
    """Build the messages from the prompt column's `value`, the system prompt and any history.

    Returns them with a description of what was dropped from them, or None if nothing was.
    """
    if isinstance(value, str):
        if column == "instruction" and value.strip():
            for key in ("input", "context"):
                if has_text(fields.get(key)):
                    value += f"\n\n{fields[key]}"
                    break
        messages = [*_read_history(fields), {"role": "user", "content": value}]
    elif isinstance(value, list):
        messages = read_messages(value)
    else:
        raise UnusableRow("neither text nor a list of messages")

    if not fields.keys().isdisjoint(SYSTEM_COLUMNS):
        _insert_system_prompt(messages, fields, column)
    if column == "conversations":
        # A shared chat that was split into several rows may begin in the middle.
        user_indices = (i for i, message in enumerate(messages) if message["role"] == "user")
        first_user = next(user_indices, 0)
        leading = messages[:first_user]
        if any(message["role"] == "assistant" for message in leading):
            system_messages = [message for message in leading if message["role"] == "system"]
            return system_messages + messages[first_user:], "leading assistant turn"
    return messages, None


def _insert_system_prompt(messages: list[Message], fields: dict[str, Any], column: str) -> None:
    """Put a row's system column at the start of `messages`, unless a system message is there."""
    candidates = (fields.get(key) for key in SYSTEM_COLUMNS if key != column)
    system_prompt = next(filter(has_content, candidates), None)
    if system_prompt and messages and messages[0]["role"] != "system":
        content = read_content(system_prompt)
        if column == "chat":  # Glaive's data sets.
            content = content.removeprefix("SYSTEM: ").strip()
        messages.insert(0, {"role": "system", "content": content})


def _split_exchanges(
    messages: list[Message], every_turn: bool, keep_final_messages: bool
) -> list[tuple[list[Message], Message | None]]:
    """Split a conversation into pairs of a request's messages and the assistant's reply, if any.

    Only the last request is returned, unless `every_turn` is set. With `keep_final_messages`, that
    request includes all the messages, even if the assistant's come last.
    """
    if len(messages) == 1 and messages[0]["role"] == "user" and has_content(messages[0]["content"]):
        return [(messages, None)]
    turns = [index for index, message in enumerate(messages) if message["role"] in ("user", "tool")]
    exchanges = []
    for index in turns if every_turn else turns[-1:]:
        message = messages[index]
        is_last = index == turns[-1]
        end = len(messages) if keep_final_messages and is_last else index + 1
        while end < len(messages) and messages[end]["role"] in ("system", "developer"):
            end += 1
        has_reply = end < len(messages) and messages[end]["role"] == "assistant"
        has_input = message["role"] == "tool" or message["content"].strip() or image_parts(message)
        if has_input and (has_reply or is_last):
            exchanges.append((messages[:end], messages[end] if has_reply else None))
    if not exchanges:
        raise UnusableRow("empty")
    return exchanges


def _read_history(fields: dict[str, Any]) -> list[Message]:
    """Return the messages in Alpaca's `history` column: (user, assistant) pairs, or messages."""
    if "history" not in fields:
        return []
    history = parse_structured(fields["history"])
    if not isinstance(history, list):
        return []
    messages = []
    for turn in history:
        if isinstance(turn, list) and len(turn) == 2:
            messages.append({"role": "user", "content": turn[0]})
            messages.append({"role": "assistant", "content": turn[1]})
        else:
            messages.append(turn)
    return read_messages(messages)
