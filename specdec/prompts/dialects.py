"""Conversations in the shapes of other APIs and of public data sets, to a list of chat messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from specdec.prompts.messages import Message, UnusableRow, is_message, read_message
from specdec.prompts.readers.values import structured
from specdec.prompts.tuning_formats import from_call_with_text, from_valued_parts, has_valued_parts

PRINTED = re.compile(r"""\s*\[\s*((array\(|list\()?\[\s*)?\{\s*["']""")
SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
TRANSCRIPTS = (
    (re.compile(r"\n\nHuman: "), re.compile(r"\n\n(Human|Assistant):(?: |$)")),
    (re.compile(r"### Human: "), re.compile(r"### (Human|Assistant):(?: |$)")),
    (re.compile(r"USER: (?=.*<\|endoftext\|>)", re.S), re.compile(r"(?:^|\n\n)(USER|ASSISTANT|FUNCTION RESPONSE): ")),
)
"""How a whole chat in one string begins, and what opens each turn: hh-rlhf, Guanaco and Glaive."""


def printed_messages(text: str) -> Any:
    """The list of messages that `text` spells out, or else `text`. Raises if such a list is broken."""
    if not (PRINTED.match(text) and SPEAKER_KEY.search(text) and text.rstrip().endswith(("]", "..."))):
        return text
    value = structured(text)
    first = value[0][0] if isinstance(value[0], list) else value[0]
    return value if is_message(first) or {"role", "type"} & first.keys() else text


def transcript_messages(text: str) -> list[Message] | None:
    for beginning, speaker in TRANSCRIPTS:
        if beginning.match(text):
            pieces = speaker.split(text)[1:]
            turns = zip(pieces[::2], pieces[1::2], strict=True)
            messages = [
                {"role": name.split()[0], "content": said.replace("<|endoftext|>", "").strip()} for name, said in turns
            ]
            return messages if len(messages) > 1 else None
    return None


def user_turns(value: list[Any]) -> list[Any] | None:
    """The turns of a benchmark that leaves the answers to the model, or None for an ordinary conversation.

    MT-Bench lists texts, Arena-Hard objects with nothing but `content`, and BFCL a list of messages for each turn.
    """
    if all(isinstance(turn, Mapping) and turn.keys() == {"content"} for turn in value):
        value = [turn["content"] for turn in value]
    if all(isinstance(turn, str) for turn in value):
        return None if all(turn.startswith("{") and SPEAKER_KEY.search(turn) for turn in value) else value
    if all(isinstance(turn, list) and all(isinstance(each, Mapping) for each in turn) for turn in value):
        later = (read_message(each) for turn in value[1:] for each in turn)
        return [value[0], *(each["content"] for each in later if each["role"] == "user")]
    return None


def read_messages(items: list[Any]) -> list[Message]:
    """Read a conversation, which may be in the items of the Responses API or the blocks of the Messages API."""
    messages: list[Message] = []
    for item in items:
        for turn in _chat_messages(item):
            message = read_message(turn)
            # The Responses API and ms-swift list the reasoning, the text and each call of one turn apart.
            if messages and _is_same_turn(messages[-1], message, _is_call(turn)):
                messages[-1] = _joined(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _is_call(turn: Mapping[str, Any]) -> bool:
    """Whether it is a tool call that stands as a message of its own."""
    return turn.get("role", turn.get("from")) in ("function_call", "tool_call")


def _is_same_turn(first: Message, second: Message, is_call: bool) -> bool:
    if not first["role"] == second["role"] == "assistant":
        return False
    return is_call or (not first["content"] and first.keys() == {"role", "content", "reasoning"})


def _joined(first: Message, second: Message) -> Message:
    calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    return (
        first | second | {"content": first["content"] or second["content"]} | ({"tool_calls": calls} if calls else {})
    )


def _chat_messages(item: Any) -> Iterator[Any]:
    item = structured(item)
    if not isinstance(item, Mapping):
        yield item
    elif (kind := item.get("type")) == "function_call":
        yield {"role": "tool_call", "content": _call(item.get("call_id"), item.get("name"), item.get("arguments"))}
    elif kind == "function_call_output":
        yield {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    elif kind == "reasoning":
        thought = read_message({"role": "assistant", "content": item.get("content") or item.get("summary")})["content"]
        yield {"role": "assistant", "reasoning": str(thought) or None}
    elif _is_call(item) and isinstance(text := item.get("content", item.get("value")), str):
        yield from from_call_with_text(text)
    elif has_valued_parts(item):
        yield from_valued_parts(item)
    elif isinstance(item.get("content"), list):
        yield from _from_blocks(item)
    elif {"input", "output"} <= item.keys() and "role" not in item:  # Capybara's exchanges.
        yield from ({"role": "user", "content": item["input"]}, {"role": "assistant", "content": item["output"]})
    elif "human" in item and "role" not in item:  # ms-swift's exchanges.
        yield from ({"role": role, "content": item[role]} for role in ("human", "assistant") if item.get(role))
    else:
        yield item


def _from_blocks(message: Mapping[str, Any]) -> Iterator[Any]:
    """The Messages API puts tool calls, their results and signed thinking among a message's text."""
    parts, calls, more, results = [], [], {}, False
    for block in message["content"]:
        kind = block.get("type") if isinstance(block, Mapping) else None
        if kind == "tool_use":
            calls.append(_call(block.get("id"), block.get("name"), block.get("input")))
        elif kind == "tool_result":
            results = True
            yield {"role": "tool", "content": block.get("content"), "tool_call_id": block.get("tool_use_id")}
        elif kind == "thinking" and "signature" in block:
            more["reasoning"] = block.get("thinking")
        elif kind != "redacted_thinking":
            parts.append(block.get("text") if kind == "output_text" else block)
    if parts or not results:
        yield {**message, "content": parts, **more, **({"tool_calls": calls} if calls else {})}


def _call(identifier: Any, name: Any, arguments: Any) -> dict[str, Any]:
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


def require_first_of_tree(fields: Mapping[str, Any]) -> None:
    """OpenAssistant has a row for each message, and only the first of a conversation makes sense alone."""
    if fields.get("role") in ("assistant", "system", "tool") or (fields.get("role") and fields.get("parent_id")):
        raise UnusableRow("a single message from within a conversation")
