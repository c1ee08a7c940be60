"""The answer that a log or a data set holds beside a request: its message, its author, and whether it was finished."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from specdec.errors import SpecdecError
from specdec.prompts.dialects import read_messages
from specdec.prompts.messages import REASONING, Message, UnusableRow, column_name, object_fields
from specdec.prompts.readers.values import structured

ANSWERS = ("response", "response_body", "output", "completion", "answer", "chunks")
STATUSES = ("status", "status_code", "statuscode", "http_status", "response_status")
FINISH_KEYS = ("finish_reason", "stop_reason", "done_reason")
GOOD_ENDS = ("stop", "tool_calls", "function_call", "end_turn", "tool_use", "stop_sequence", "eos", "eos_token")
BAD_STATUSES = ("error", "fail", "incomplete", "cancel", "abort", "timeout", "in_progress", "queued")
API_KEYS = {"choices", "error", "output", "body", "candidates"}
FAILED, UNFINISHED = "the request failed", "the answer was not finished"


class LoggedAnswer(NamedTuple):
    message: Message | None = None
    fault: str | None = None
    """Why the answer cannot be kept, as the reason that it is counted under."""
    model: str | None = None
    """Who wrote it, if the response says so."""
    token_ids: list[int] | None = None


def has_api_response(fields: Mapping[str, Any]) -> bool:
    response = fields.get("response")
    return isinstance(response, Mapping) and not API_KEYS.isdisjoint(response)


def logged_answer(fields: Mapping[str, Any]) -> LoggedAnswer:
    """Read a row's answer column, which holds text, a message, an API's whole response or its streamed chunks."""
    answer = _parsed(next((fields[key] for key in ANSWERS if fields.get(key)), None))
    layers = [fields]
    if isinstance(answer, Mapping) and answer.get("body"):
        layers.append(answer)
        answer = _parsed(answer["body"])
    if isinstance(answer, list):
        answer = _from_list(answer)
    model = answer.get("model") if isinstance(answer, Mapping) else None
    for step in ("choices", "message"):
        if isinstance(answer, Mapping) and (inner := answer.get(step)):
            layers.append(answer)
            answer = inner[0] if isinstance(inner, list) else inner
    layers += [answer] if isinstance(answer, Mapping) else []
    ids = next((layer["token_ids"] for layer in layers[1:] if _are_ids(layer.get("token_ids"))), None)
    if ids:  # The very tokens are the target's even where a limit cut them, since no ending is added to them.
        layers = [{key: value for key, value in layer.items() if value != "length"} for layer in layers]
    fault = next(filter(None, map(_fault, layers)), None)
    try:
        message = _message(answer)
    except UnusableRow as reason:
        message, fault = None, fault or str(reason)
    return LoggedAnswer(message, fault, model if isinstance(model, str) else None, ids)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int and token >= 0 for token in value)


def _parsed(answer: Any) -> Any:
    """A response may be logged as text. Any other text is the answer itself, even if that is JSON."""
    if not isinstance(answer, str):
        return answer
    try:
        if answer.lstrip().startswith(("data: {", "data:{", "event: ")):
            events = [line.removeprefix("data:").strip() for line in answer.split("\n") if line.startswith("data:")]
            return [json.loads(event) for event in events if event != "[DONE]"]
        value = structured(answer) if any(key in answer for key in ("choices", "error", "output", "role")) else None
    except (SpecdecError, ValueError, RecursionError):
        return {"finish_reason": "cut"} if '"choices"' in answer else answer
    first: Any = value[0] if isinstance(value, list) and value else value
    keys = first.keys() if isinstance(first, Mapping) else set()
    listed = "output" in keys and isinstance(first["output"], list) and keys & {"model", "object", "status"}
    return value if keys & {"choices", "error"} or {"role", "content"} <= keys or listed else answer


def _from_list(items: list[Any]) -> Any:
    """A stream's chunks as one response. Any other list holds messages, or the Responses API's items."""
    chunks = [object_fields(item) for item in items]
    if final := [chunk["response"] for chunk in chunks if "response" in chunk]:
        return final[-1]  # The Responses API repeats the whole response at the end of its stream.
    if not any("choices" in chunk for chunk in chunks):
        return {"output": items}
    texts, calls, ends = defaultdict[str, str](str), dict[str, dict[str, Any]](), []
    try:
        for choice in (each for chunk in chunks for each in chunk.get("choices", ()) if not each.get("index")):
            ends += [choice["finish_reason"]] if "finish_reason" in choice else []
            delta = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            for key in ("content", *REASONING):
                texts[key] += delta.get(key) or ""
            for piece in delta.get("tool_calls") or ():
                empty = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
                function = calls.setdefault(str(piece.get("index")), empty)["function"]
                for key in function:
                    function[key] += (piece.get("function") or {}).get(key) or ""
    except (TypeError, AttributeError):
        return {"finish_reason": "malformed"}
    return {
        "message": {key: text for key, text in texts.items() if text} | {"tool_calls": list(calls.values())},
        # A stream whose chunks have the key, and never a reason in it, broke off.
        "finish_reason": next(filter(None, reversed(ends)), "cut") if ends else None,
        **{key: chunk[key] for chunk in chunks for key in ("model", "error") if chunk.get(key)},
    }


def _fault(layer: Mapping[str, Any]) -> str | None:
    statuses = [column_name(layer[key]) for key in STATUSES if layer.get(key)]
    if layer.get("error") or layer.get("object") == "error":
        return FAILED
    if any(status[:3].isdecimal() and status[0] in "345" for status in statuses):
        return FAILED
    if bad := [status for status in statuses if status.startswith(BAD_STATUSES)]:
        return FAILED if bad[0].startswith(("error", "fail")) else UNFINISHED
    # vLLM's own `stop_reason` names the token or string that it stopped at, so the first key decides.
    end = next((layer[key] for key in FINISH_KEYS if layer.get(key)), None)
    return UNFINISHED if isinstance(end, str) and column_name(end) not in GOOD_ENDS else None


def _message(answer: Any) -> Message | None:
    if isinstance(answer, str):
        return {"role": "assistant", "content": answer}
    if not isinstance(answer, Mapping):
        return None
    items = answer["output"] if isinstance(answer.get("output"), list) else [{"role": "assistant", **answer}]
    return next((each for each in read_messages(items) if each["role"] == "assistant"), None)
