"""Convert conversations from the layouts of other APIs and public data sets to chat messages."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from specdec.prompts.messages import Message, UnusableRow, is_message, read_message
from specdec.prompts.readers.values import parse_structured
from specdec.prompts.tuning_formats import convert_valued_parts, has_valued_parts, split_call_turn

PRINTED_LIST = re.compile(r"""\s*\[\s*((array\(|list\()?\[\s*)?\{\s*["']""")
"""The beginning of a list of objects, as JSON, Python or NumPy prints it."""
SPEAKER_KEY = re.compile(r"""["'](role|from)["']\s*:""")
TRANSCRIPT_PATTERNS = (
    (re.compile(r"\n\nHuman: "), re.compile(r"\n\n(Human|Assistant):(?: |$)")),
    (re.compile(r"### Human: "), re.compile(r"### (Human|Assistant):(?: |$)")),
    (
        re.compile(r"USER: (?=.*<\|endoftext\|>)", re.S),
        re.compile(r"(?:^|\n\n)(USER|ASSISTANT|FUNCTION RESPONSE): "),
    ),
)
"""How a whole chat in one string begins, and what opens each turn: hh-rlhf, Guanaco and Glaive."""


def parse_printed_messages(text: str) -> Any:
    """Return the list of messages that `text` holds as JSON or as a repr, or else `text` itself.

    Raises `SpecdecError` if it looks like such a list and cannot be parsed.
    """
    if not (PRINTED_LIST.match(text) and SPEAKER_KEY.search(text)):
        return text
    if not text.rstrip().endswith(("]", "...")):
        return text
    items = parse_structured(text)
    first = items[0][0] if isinstance(items[0], list) else items[0]
    return items if is_message(first) or {"role", "type"} & first.keys() else text


def parse_transcript(text: str) -> list[Message] | None:
    """Split a "Human: ... Assistant: ..." transcript into messages. Return None for other text."""
    for beginning, speaker_pattern in TRANSCRIPT_PATTERNS:
        if not beginning.match(text):
            continue
        pieces = speaker_pattern.split(text)[1:]
        messages = [
            {"role": speaker.split()[0], "content": content.replace("<|endoftext|>", "").strip()}
            for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
        ]
        return messages if len(messages) > 1 else None
    return None


def benchmark_user_turns(turns: list[Any]) -> list[Any] | None:
    """Return the turns of a multi-turn benchmark row that has no assistant turns, or else None.

    MT-Bench lists texts, Arena-Hard objects with only `content`, and BFCL a list of messages for
    each turn. The first turn returned is text or a list of messages, and the others are text.
    """
    if all(isinstance(turn, Mapping) and turn.keys() == {"content"} for turn in turns):
        turns = [turn["content"] for turn in turns]
    if all(isinstance(turn, str) for turn in turns):
        are_messages = all(turn.startswith("{") and SPEAKER_KEY.search(turn) for turn in turns)
        return None if are_messages else turns
    if all(map(is_list_of_objects, turns)):
        later = (read_message(message) for turn in turns[1:] for message in turn)
        return [turns[0], *(message["content"] for message in later if message["role"] == "user")]
    return None


def is_list_of_objects(value: Any) -> bool:
    """Return whether `value` is a list that holds only mappings."""
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def read_messages(items: list[Any]) -> list[Message]:
    """Convert a conversation to OpenAI chat messages, from any supported layout.

    That includes the items of the Responses API and the content blocks of the Messages API.
    """
    messages: list[Message] = []
    for item in items:
        for turn in _expand_item(item):
            message = read_message(turn)
            # The Responses API and ms-swift list a turn's reasoning, text and calls separately.
            if messages and _is_same_turn(messages[-1], message, _is_standalone_call(turn)):
                messages[-1] = _merge_messages(messages[-1], message)
            else:
                messages.append(message)
    return messages


def _is_standalone_call(turn: Mapping[str, Any]) -> bool:
    """Return whether a raw message has the role of a tool call, and not that of the assistant."""
    return turn.get("role", turn.get("from")) in ("function_call", "tool_call")


def _is_same_turn(first: Message, second: Message, second_is_call: bool) -> bool:
    """Return whether two consecutive assistant messages are pieces of one turn.

    They are if the second is a standalone tool call, or if the first holds only reasoning.
    """
    if not first["role"] == second["role"] == "assistant":
        return False
    if second_is_call:
        return True
    return not first["content"] and first.keys() == {"role", "content", "reasoning"}


def _merge_messages(first: Message, second: Message) -> Message:
    """Merge two pieces of an assistant turn: the first non-empty content, and all tool calls."""
    merged = first | second
    merged["content"] = first["content"] or second["content"]
    tool_calls = first.get("tool_calls", []) + second.get("tool_calls", [])
    if tool_calls:
        merged["tool_calls"] = tool_calls
    return merged


def _expand_item(item: Any) -> Iterator[Any]:
    """Yield the raw chat messages that one item of a conversation stands for, in any layout."""
    item = parse_structured(item)
    if not isinstance(item, Mapping):
        yield item
        return
    item_type = item.get("type")
    if item_type == "function_call":
        call = _tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
        yield {"role": "tool_call", "content": call}
    elif item_type == "function_call_output":
        yield {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    elif item_type == "reasoning":
        content = item.get("content") or item.get("summary")
        reasoning = read_message({"role": "assistant", "content": content})["content"]
        yield {"role": "assistant", "reasoning": str(reasoning) or None}
    elif _is_standalone_call(item) and isinstance(
        text := item.get("content", item.get("value")), str
    ):
        yield from split_call_turn(text)
    elif has_valued_parts(item):
        yield convert_valued_parts(item)
    elif isinstance(item.get("content"), list):
        yield from _convert_content_blocks(item)
    elif {"input", "output"} <= item.keys() and "role" not in item:  # Capybara's exchanges.
        yield {"role": "user", "content": item["input"]}
        yield {"role": "assistant", "content": item["output"]}
    elif "human" in item and "role" not in item:  # ms-swift's exchanges.
        for role in ("human", "assistant"):
            if item.get(role):
                yield {"role": role, "content": item[role]}
    else:
        yield item


def _convert_content_blocks(message: Mapping[str, Any]) -> Iterator[Any]:
    """Yield chat messages for one whose content is a list of blocks, as in the Messages API.

    Tool results become messages of their own. Tool calls and signed thinking become fields.
    """
    parts = []
    tool_calls = []
    extra_fields: dict[str, Any] = {}
    has_results = False
    for block in message["content"]:
        block_type = block.get("type") if isinstance(block, Mapping) else None
        if block_type == "tool_use":
            tool_calls.append(_tool_call(block.get("id"), block.get("name"), block.get("input")))
        elif block_type == "tool_result":
            has_results = True
            call_id = block.get("tool_use_id")
            yield {"role": "tool", "content": block.get("content"), "tool_call_id": call_id}
        elif block_type == "thinking" and "signature" in block:
            extra_fields["reasoning"] = block.get("thinking")
        elif block_type != "redacted_thinking":
            parts.append(block.get("text") if block_type == "output_text" else block)
    if tool_calls:
        extra_fields["tool_calls"] = tool_calls
    if parts or not has_results:
        yield {**message, "content": parts, **extra_fields}


def _tool_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    """Build a tool call in the format of OpenAI's chat API."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def require_root_message(fields: Mapping[str, Any]) -> None:
    """Raise `UnusableRow` for a row that is a single message from the middle of a conversation.

    OpenAssistant has a row for each message, and only a conversation's first makes sense alone.
    """
    role = fields.get("role")
    if role in ("assistant", "system", "tool") or (role and fields.get("parent_id")):
        raise UnusableRow("a single message from within a conversation")
