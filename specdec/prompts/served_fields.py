"""Find the sampling options in an API request or a logged row, whichever API it was written for.

The server takes the values as they are. For a log or a table, `read_logged_fields` and
`clean_cell` first undo what spreadsheets do to names and values.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from specdec.prompts.messages import fields_of, is_true_text, object_fields
from specdec.prompts.readers.values import parse_structured
from specdec.sampling_params import OPTION_SPECS


def _options_by_field_name() -> dict[str, str]:
    """Map each API field to the option that it sets, ordered from lowest to highest precedence."""
    specs = [
        spec
        for spec in OPTION_SPECS.values()
        # `stop_tokens` is specdec's own: APIs have `stop_token_ids` and `ignore_eos`.
        if spec.stage in ("sampler", "penalties", "output") and spec.name != "stop_tokens"
    ]
    own_names = {spec.name: spec.name for spec in specs if spec.name not in spec.aliases}
    aliases = {alias: spec.name for spec in specs for alias in spec.aliases}
    return own_names | aliases


OPTION_BY_FIELD = _options_by_field_name()
"""The `SamplingParams` field that each API field sets. Of two for one option, the later wins."""
UNSUPPORTED_FIELDS = (
    "min_tokens",
    "bad_words",
    "allowed_token_ids",
    "use_beam_search",
    "tool_choice",
    "structured_outputs",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "grammar",
    "regex",
    "ebnf",
)
"""API fields that change a completion, and that specdec cannot apply."""
SAMPLING_FIELDS = (*OPTION_BY_FIELD, *UNSUPPORTED_FIELDS)
BARE_SCHEMA_FIELDS = ("guided_json", "json_schema")
"""These hold a JSON schema, or its text, where `response_format` holds an object around one."""
NESTED_OBJECTS = ("options", "parameters", "sampling_params")
"""The objects in which Ollama, TGI and SGLang, respectively, keep their options."""
RELEVANT_FIELDS = {*SAMPLING_FIELDS, *NESTED_OBJECTS, "extra_body", "text", "format"}
"""A row with none of these has no options."""
FIELD_BY_COLUMN_TITLE = {
    name.replace("_", separator): name
    for name in SAMPLING_FIELDS
    for separator in " -"
    if "_" in name
}
"""Field names as a spreadsheet's header writes them, such as `top p`."""
EMPTY_VALUES: tuple[Any, ...] = ("", [], {})
MISSING_VALUES = (*EMPTY_VALUES, "NaN", "nan", "NA", "N/A", "n/a", "null", "NULL", "None")
"""How tables mark a missing cell. In a field of stop strings, only the empty values do."""
THOUSANDS_GROUPED = re.compile(r"[1-9]\d{0,2}([, .\u00a0\u202f]\d{3})+")


def read_request_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Return the sampling fields of a request to the server. Only null counts as missing."""
    return _find_sampling_fields(body, is_missing=lambda name, value: value is None)


def read_logged_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the sampling fields of a logged request or a table's row, with values unconverted.

    Column titles such as `top p` count as field names, and cells such as `N/A` as missing. The
    values are converted and checked only later, if they are to be used.
    """
    if not FIELD_BY_COLUMN_TITLE.keys().isdisjoint(fields):
        fields = {FIELD_BY_COLUMN_TITLE.get(key, key): value for key, value in fields.items()}
    return _find_sampling_fields(fields, _is_missing_cell)


def _is_missing_cell(name: str, value: Any) -> bool:
    """Return whether a table's cell marks a gap. Text such as `N/A` can be a real stop string."""
    return value in (EMPTY_VALUES if "stop" in name else MISSING_VALUES)


def flatten_nested_options(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with the contents of `extra_body` and the `NESTED_OBJECTS` laid over them."""
    nested_objects = [fields.get(key) for key in NESTED_OBJECTS]
    nested_objects.append(object_fields(fields.get("extra_body")))
    for nested in nested_objects:
        if isinstance(nested, Mapping):
            fields = fields | fields_of(nested)
    return fields


def _find_sampling_fields(
    fields: dict[str, Any], is_missing: Callable[[str, Any], bool]
) -> dict[str, Any]:
    """Collect the `SAMPLING_FIELDS` from wherever an API keeps them, except the missing ones.

    `is_missing` takes a field's name and value. Each API's way to ask for JSON output becomes
    `response_format`, `guided_json` or `json_schema`.
    """
    if RELEVANT_FIELDS.isdisjoint(fields):
        return {}
    fields = flatten_nested_options(fields)
    stated = {
        name: fields[name]
        for name in SAMPLING_FIELDS
        if name in fields and not is_missing(name, fields[name])
    }
    if stated.get("tool_choice") in ("auto", "none"):  # Neither constrains the completion.
        del stated["tool_choice"]

    vllm_outputs = stated.get("structured_outputs")
    if isinstance(vllm_outputs, Mapping) and (
        vllm_outputs.get("json") or vllm_outputs.get("json_object")
    ):
        del stated["structured_outputs"]
        stated["guided_json"] = vllm_outputs.get("json") or {"type": "object"}

    responses_api_text = fields.get("text")
    if isinstance(responses_api_text, Mapping) and responses_api_text.get("format"):
        stated["response_format"] = responses_api_text["format"]

    ollama_format = fields.get("format") if "model" in fields else None
    if isinstance(ollama_format, Mapping):
        stated["json_schema"] = ollama_format
    elif ollama_format == "json":
        stated["json_schema"] = {"type": "object"}
    return stated


def fields_to_options(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Rename sampling fields to the `SamplingParams` fields that they set, and drop the others.

    A bare JSON schema is wrapped as a `response_format`. No value is validated.
    """
    options = {}
    for name, value in fields.items():
        if name in BARE_SCHEMA_FIELDS:
            options[OPTION_BY_FIELD[name]] = {
                "type": "json_schema",
                "schema": parse_structured(value),
            }
        elif name in OPTION_BY_FIELD:
            options[OPTION_BY_FIELD[name]] = value
    return options


def clean_cell(name: str, value: Any) -> Any:
    """Convert the value of the logged field `name`, one of `OPTION_BY_FIELD`, to its JSON type.

    A table's cell holds text, and an integer column with gaps holds floats. A value that cannot be
    converted is returned as it is, for validation to reject.
    """
    spec = OPTION_SPECS[OPTION_BY_FIELD[name]]
    if spec.number_type is not None:
        return _parse_number(value, is_count=spec.number_type is int)
    if spec.name == "ignore_eos":
        return is_true_text(value)
    if spec.name == "stop":
        is_printed_list = isinstance(value, str) and value.startswith(('["', "['"))
        return parse_structured(value) if is_printed_list else value
    value = parse_structured(value)
    if spec.name == "stop_token_ids" and not isinstance(value, list):
        return [value] if value else []
    if spec.name == "logit_bias" and isinstance(value, Mapping | list):
        with suppress(TypeError, ValueError):
            return {
                str(token): float(bias) if isinstance(bias, str) else bias
                for token, bias in dict(value).items()
                if bias is not None
            }
    return value


def _parse_number(value: Any, is_count: bool) -> Any:
    """Read a number in any locale's notation, or return `value` unchanged if it is none.

    A whole-valued count becomes an `int`, and anything else a `float`. A comma is never ambiguous:
    a count has no decimals, and no other option reaches a thousand.
    """
    normalised = value
    if isinstance(value, str):
        has_thousands = is_count and THOUSANDS_GROUPED.fullmatch(value.strip())
        normalised = re.sub(r"\D", "", value) if has_thousands else value.replace(",", ".")
    try:
        number = float(normalised)
    except (TypeError, ValueError, OverflowError):
        return value
    return int(number) if is_count and number.is_integer() else number
