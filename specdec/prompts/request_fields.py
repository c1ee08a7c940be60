"""The fields of a chat request, beside its messages and tools, that change the prompt's tokens."""

from collections.abc import Mapping
from typing import Any

from specdec.prompts.messages import UnusableRow, object_fields, says_yes
from specdec.prompts.readers.values import structured

SWITCHES = ("add_generation_prompt", "continue_final_message", "add_special_tokens")
RENDERING = (
    *(*SWITCHES, "documents", "truncate_prompt_tokens", "truncation_side", "reasoning_effort", "chat_template"),
    "mm_processor_kwargs",
)
ALL = {*RENDERING, "extra_body", "chat_template_kwargs", "enable_thinking", "reasoning"}


def read_request_fields(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options for the chat template, and the other fields under the names that vLLM gives them."""
    if ALL.isdisjoint(fields):
        return {}, {}
    fields = fields | object_fields(fields.get("extra_body"))
    request = {key: fields[key] for key in RENDERING if fields.get(key, "") != ""}
    if isinstance(reasoning := fields.get("reasoning"), Mapping) and reasoning.get("effort"):
        request.setdefault("reasoning_effort", reasoning["effort"])
    request |= {key: _switch(request[key]) for key in SWITCHES if key in request}
    if "documents" in request:
        # Data sets use the name for their own purposes, and a request's documents are objects.
        documents = request.pop("documents")
        if isinstance(documents, list) and all(isinstance(each, Mapping) for each in documents):
            request["documents"] = documents
    if "truncate_prompt_tokens" in request:
        request["truncate_prompt_tokens"] = _whole(request["truncate_prompt_tokens"])
    given = structured(fields.get("chat_template_kwargs"))
    options = {"enable_thinking": _switch(fields["enable_thinking"])} if fields.get("enable_thinking", "") != "" else {}
    options |= given if isinstance(given, Mapping) else {}
    if "reasoning_effort" in request:
        options["reasoning_effort"] = request["reasoning_effort"]
    return options, request


def _switch(value: Any) -> Any:
    """A table's cell holds text."""
    return says_yes(value) if isinstance(value, str) else value


def _whole(value: Any) -> int:
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError) as error:
        raise UnusableRow("a number of tokens is not a number") from error
