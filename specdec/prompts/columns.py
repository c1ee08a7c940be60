"""Find the column of a row that holds the prompt."""

from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.dialects import read_messages, require_root_message
from specdec.prompts.messages import UnusableRow, normalize_name, object_fields
from specdec.prompts.readers.values import parse_structured
from specdec.prompts.reading import ANY_COLUMN, option_hint

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "turns")
TEXT_COLUMNS = ("prompt", "question", "instruction", "query", "problem", "input")
CONTENT_COLUMNS = (*CONVERSATION_COLUMNS, *TEXT_COLUMNS)
ENVELOPE_COLUMNS = ("body", "request", "request_body", "params")
"""The columns in which a log or a batch file wraps a whole request."""
FALLBACK_COLUMNS = ("text", "chat", "chosen", "chosen_messages")
"""The columns that count only in a row that has none of the usual ones."""
PROMPT_COLUMNS = {*CONTENT_COLUMNS, *ENVELOPE_COLUMNS, "text"}
"""The names by which a table's header is recognized."""
NO_COLUMN = "no prompt column"


def find_request(
    row_fields: dict[str, Any], columns: tuple[str, ...]
) -> tuple[dict[str, Any], str, Any]:
    """Return the fields of a row's request, the name of its prompt column, and that one's value.

    `columns` are the user's choice. Without them the column is detected. The returned fields are
    `row_fields` itself, unless the request was wrapped in an envelope such as `body`.
    """
    if columns and row_fields.keys() & map(normalize_name, columns):
        fields = row_fields
    else:
        fields = _unwrap_envelope(row_fields)
    if columns:
        column, value = _find_named_column(row_fields | fields, columns)
    else:
        column, value = _detect_column(fields)
    if column in CONVERSATION_COLUMNS:
        value = parse_structured(value)
    if column in ENVELOPE_COLUMNS or isinstance(value, dict):
        inner_fields = object_fields(value)
        if inner_fields:
            fields = _unwrap_envelope(inner_fields)
            column, value = _detect_column(fields)
    return fields, column, value


def has_text(value: Any) -> bool:
    """Return whether `value` is a string that is not blank."""
    return isinstance(value, str) and bool(value.strip())


def has_content(value: Any) -> bool:
    """Return whether `value` is a string that is not blank, or a list that is not empty."""
    return has_text(value) or (isinstance(value, list) and bool(value))


def _unwrap_envelope(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the request inside a log or batch line, or `fields` itself if it wraps none."""
    if not fields.keys() & ENVELOPE_COLUMNS:
        return fields
    if any(has_content(fields.get(key)) for key in CONTENT_COLUMNS):
        return fields
    for key in ENVELOPE_COLUMNS:
        inner_fields = object_fields(fields.get(key))
        if inner_fields:
            return _unwrap_envelope(inner_fields)
    return fields


def _find_named_column(fields: dict[str, Any], columns: tuple[str, ...]) -> tuple[str, Any]:
    """Return the name and value of the first of `columns` that a row has, or raise `UnusableRow`.

    A dotted name looks inside nested objects, and `*` falls back to the usual names.
    """
    for column in map(normalize_name, columns):
        if column in fields:
            return column, fields[column]
        value: Any = fields
        for key in column.split("."):
            value = object_fields(value).get(key)
        if value is not None:
            return key, value
    if ANY_COLUMN in columns:
        return _detect_column(fields)
    raise UnusableRow(NO_COLUMN)


def _detect_column(fields: dict[str, Any]) -> tuple[str, Any]:
    """Return the name and value of a row's prompt column, chosen among the usual names.

    Raises `UnusableRow` if there is none, and `SpecdecError` if two hold different prompts.
    """
    if len(fields) == 1:
        (column,) = fields
        if column in TEXT_COLUMNS:
            return column, fields[column]
    present = [key for key in CONTENT_COLUMNS if key in fields]
    if "input" in fields and "instruction" in fields:
        present.remove("input")  # Alpaca's `input` belongs to its instruction.
    if not present:
        # These come last because `text` is often the prompt and the completion together.
        present = [key for key in FALLBACK_COLUMNS if key in fields][:1]
        require_root_message(fields)
    if not present:
        raise UnusableRow(NO_COLUMN)

    column, *other_columns = [key for key in present if has_content(fields[key])] or present[:1]
    value = parse_structured(fields[column]) if column in CONVERSATION_COLUMNS else fields[column]
    for other in other_columns:
        if not _duplicates_prompt(fields[other], value):
            raise SpecdecError(
                f"has both `{column}` and `{other}`, and either could be the prompt. Choose one, "
                f"as in {option_hint('column', column)}."
            )
    return column, value


def _duplicates_prompt(other_value: Any, prompt_value: Any) -> bool:
    """Return whether a second column only repeats the prompt column, or one of its turns."""
    turns = prompt_value if isinstance(prompt_value, list) else [prompt_value]
    if all(isinstance(turn, str) for turn in turns):
        texts = turns
    else:
        texts = [message["content"] for message in read_messages(turns)]
    if other_value == prompt_value:
        return True
    return isinstance(other_value, str) and _fold_text(other_value) in map(_fold_text, texts)


def _fold_text(text: str) -> str:
    """Return text without case or whitespace, which data sets often fix in only one copy."""
    return "".join(text.casefold().split())
