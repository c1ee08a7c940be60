"""The fields of a logged request that say how it is to be answered, in the APIs that logs come from."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from specdec.prompts.messages import fields_of, object_fields, says_yes
from specdec.prompts.readers.values import structured

NUMBERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
LIMITS = ("num_predict", "n_predict", "max_new_tokens", "max_output_tokens", "max_tokens", "max_completion_tokens")
OPTION_OF = {
    **{name: name for name in (*NUMBERS, "logit_bias", "stop", "stop_token_ids", "ignore_eos", "response_format")},
    **dict.fromkeys(LIMITS, "max_new_tokens"),
    **{"repeat_penalty": "repetition_penalty", "stop_sequences": "stop"},
    **dict.fromkeys(("guided_json", "json_schema"), "response_format"),
}
"""Where a request has two names for one option, the later one here counts."""
UNSUPPORTED = (
    *("min_tokens", "bad_words", "allowed_token_ids", "use_beam_search", "tool_choice", "structured_outputs"),
    *("guided_regex", "guided_choice", "guided_grammar", "grammar", "regex", "ebnf"),
)
NESTS = ("options", "parameters", "sampling_params")
"""Ollama's, TGI's and SGLang's."""
KNOWN = (*OPTION_OF, *UNSUPPORTED)
ALL = {*KNOWN, *NESTS, "extra_body", "text", "format"}
TITLES = {name.replace("_", gap): name for name in KNOWN for gap in " -" if "_" in name}
"""As a spreadsheet's header has them."""
EMPTY: tuple[Any, ...] = ("", [], {})
ABSENT = (*EMPTY, "NaN", "nan", "NA", "N/A", "n/a", "null", "NULL", "None")
"""Tables mark a gap with these. As a stop string, they are meant."""
GROUPED = re.compile(r"[1-9]\d{0,2}([, .\u00a0\u202f]\d{3})+")


def read_served_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """As the row has them. They are only converted and checked if they are to be used."""
    if not TITLES.keys().isdisjoint(fields):
        fields = {TITLES.get(key, key): value for key, value in fields.items()}
    if ALL.isdisjoint(fields):
        return {}
    for nest in (*(fields.get(key) for key in NESTS), object_fields(fields.get("extra_body"))):
        fields = fields | fields_of(nest) if isinstance(nest, Mapping) else fields
    found = {key: fields[key] for key in KNOWN if fields.get(key, "") not in (EMPTY if "stop" in key else ABSENT)}
    if found.get("tool_choice") in ("auto", "none"):
        del found["tool_choice"]
    outputs = found.get("structured_outputs")
    if isinstance(outputs, Mapping) and (outputs.get("json") or outputs.get("json_object")):
        found["guided_json"] = found.pop("structured_outputs").get("json") or {"type": "object"}
    if isinstance(text := fields.get("text"), Mapping) and text.get("format"):  # The Responses API.
        found["response_format"] = text["format"]
    if "model" in fields and (isinstance(form := fields.get("format"), Mapping) or form == "json"):  # Ollama.
        found["json_schema"] = {"type": "object"} if form == "json" else form
    return found


def option_value(name: str, value: Any) -> Any:
    """A field's value as the option takes it. A table's cell holds text, and a column with gaps holds floats."""
    option = OPTION_OF[name]
    if option in (*NUMBERS, "max_new_tokens"):
        with suppress(TypeError, ValueError, OverflowError):
            return _number(value, whole=option in ("top_k", "max_new_tokens"))
        return value
    if option == "ignore_eos":
        return says_yes(value)
    if option == "stop" and not (isinstance(value, str) and value.startswith(('["', "['"))):
        return value
    value = structured(value)
    if option == "logit_bias" and isinstance(value, Mapping | list):
        with suppress(TypeError, ValueError):
            return {str(token): bias for token, bias in dict(value).items() if bias is not None}
    return {"type": "json_schema", "schema": value} if name in ("guided_json", "json_schema") else value


def _number(value: Any, whole: bool) -> float:
    """A count has no decimals, and no other setting reaches a thousand, so a comma in either is never in doubt."""
    if isinstance(value, str):
        grouped = whole and GROUPED.fullmatch(value.strip())
        value = re.sub(r"\D", "", value) if grouped else value.replace(",", ".")
    number = float(value)
    return int(number) if whole and number.is_integer() else number
