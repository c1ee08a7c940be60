"""Read the fields of a chat request, besides its messages and tools, that change its tokens."""

from collections.abc import Mapping
from typing import Any

from specdec.prompts.dialects import is_list_of_objects
from specdec.prompts.messages import UnusableRow, is_true_text, object_fields
from specdec.prompts.readers.values import parse_structured

BOOLEAN_FIELDS = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
RENDERING_FIELDS = (
    *BOOLEAN_FIELDS,
    "documents",
    "truncate_prompt_tokens",
    "truncation_side",
    "reasoning_effort",
    "chat_template",
    "mm_processor_kwargs",
)
ALL_FIELDS = {
    *RENDERING_FIELDS,
    "extra_body",
    "chat_template_kwargs",
    "enable_thinking",
    "reasoning",
}


def read_request_fields(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a request's chat template kwargs, and its other fields that affect rendering.

    The latter, such as `continue_final_message`, have the names that vLLM gives them.
    """
    if ALL_FIELDS.isdisjoint(fields):
        return {}, {}
    fields = fields | object_fields(fields.get("extra_body"))

    request = {key: fields[key] for key in RENDERING_FIELDS if fields.get(key, "") != ""}
    reasoning = fields.get("reasoning")
    if isinstance(reasoning, Mapping) and reasoning.get("effort"):
        request.setdefault("reasoning_effort", reasoning["effort"])
    for key in BOOLEAN_FIELDS:
        if key in request:
            request[key] = _parse_bool(request[key])
    # Data sets use this name for their own purposes, and a request's documents are objects.
    documents = request.pop("documents", None)
    if is_list_of_objects(documents):
        request["documents"] = documents
    if "truncate_prompt_tokens" in request:
        request["truncate_prompt_tokens"] = _parse_token_count(request["truncate_prompt_tokens"])

    options = {}
    if fields.get("enable_thinking", "") != "":
        options["enable_thinking"] = _parse_bool(fields["enable_thinking"])
    template_kwargs = parse_structured(fields.get("chat_template_kwargs"))
    if isinstance(template_kwargs, Mapping):
        options |= template_kwargs
    if "reasoning_effort" in request:
        options["reasoning_effort"] = request["reasoning_effort"]
    return options, request


def _parse_bool(value: Any) -> Any:
    """Convert the text of a table cell to a bool, and return any other value unchanged."""
    return is_true_text(value) if isinstance(value, str) else value


def _parse_token_count(value: Any) -> int:
    """Convert a number, or its text, to an int. Raise `UnusableRow` if it is not a number."""
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise UnusableRow("a number of tokens is not a number") from error
