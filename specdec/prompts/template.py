"""A chat request to text, with the same preparation of its messages, tools and options that vLLM makes."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from specdec.errors import SpecdecError, first_line
from specdec.prompts.content_format import takes_parts
from specdec.prompts.messages import Message, Parts
from specdec.prompts.rows import Prompt
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo
from specdec.target.serving_files import ChatFiles

log = logging.getLogger(__name__)

RESERVED = {
    *("self", "conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
"""Arguments of the rendering itself, which a row's template options must not reach."""
BILLING_HEADER = "x-anthropic-billing-header"
"""Some clients begin the system message with a line that changes with every request, and vLLM removes it."""
MOST_SHAPES, MOST_WARNINGS = 4096, 64
"""What a template remembers stays bounded, whatever a server's clients send."""


class Template:
    """`options` go to the template for every request, as a server's defaults do. A prompt's own options win."""

    def __init__(self, info: TargetInfo, files: ChatFiles, options: Mapping[str, Any]) -> None:
        self._info, self._files, self._options = info, files, options
        self._warned: set[str] = set()
        self._dropped: dict[int, list[str]] = {}
        template = str(files.plain_template or "")
        unread = {name: value for name, value in options.items() if name not in template}
        if unread and info.sees_images:
            with suppress(SpecdecError):  # A checkpoint without a processor's files still serves for text.
                unread = {name: unread[name] for name in unread.keys() - ImageProcessor(info).options_among(unread)}
        self._warn_of_unread(unread, template)

    def render(self, prompt: Prompt, answer: Message | None = None) -> str:
        """The prompt's text, or with an `answer` that of the finished exchange. Without a template, it is plain."""
        request, tokenizer = prompt.request, self._files.tokenizer
        own = {
            str(name): value
            for name, value in prompt.options.items()
            if name not in RESERVED and value is not None and value != "auto"
        }
        own |= {"documents": request["documents"]} if "documents" in request else {}
        own = {"tools": [_tool(tool) for tool in prompt.tools], **own} if prompt.tools else own
        template = self._template(own.get("tools"))
        self._warn_of_unread(own, template or "")
        if "chat_template" in request:
            self._warn("A request's own chat_template is not used. vLLM takes it only if it was started to trust it.")
        if template is None:
            return "\n\n".join(message["content"] for message in prompt.messages)
        if "reasoning_effort" in request:
            own.setdefault("enable_thinking", request["reasoning_effort"] != "none")
        messages = self._messages(prompt.messages, template, answer)
        continued = bool(request.get("continue_final_message"))
        try:
            return tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                add_generation_prompt=not answer and request.get("add_generation_prompt", not continued),
                continue_final_message=continued,
                tokenize=False,
                **{**self._options, **own},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise SpecdecError(
                f"The target's chat template refuses the conversation: {first_line(error)}. "
                "Change its roles, or the chat options, to suit."
            ) from error

    def dropped(self, prompt: Prompt) -> list[str]:
        """The kinds of message whose text the template leaves out of this prompt. Each is warned of once."""
        turns = ((turn["role"], bool(turn["content"].strip()), "tool_calls" in turn) for turn in prompt.messages)
        shape = hash((*turns, bool(prompt.tools), *prompt.options))
        if (kinds := self._dropped.get(shape)) is None:
            if len(self._dropped) >= MOST_SHAPES:
                self._dropped.clear()
            kinds = self._dropped[shape] = self._probe(prompt)
        for kind in kinds:
            self._warn(f"The chat template of {self._info.name} leaves out {kind}, so the target never reads it.")
        return kinds

    def _probe(self, prompt: Prompt) -> list[str]:
        """Render the conversation with a unique mark for each text, and see which marks are missing."""
        marks, messages = {}, []
        for index, message in enumerate(prompt.messages):
            messages.append(marked := dict(message))
            if message["content"].strip():
                marks[mark := f"specdec{index}text"] = f"the text of a message from the {message['role']}"
                marked["content"] = mark
            if "tool_calls" in message:
                marks[mark := f"specdec{index}call"] = "a tool call"
                calls = message["tool_calls"]
                marked["tool_calls"] = [call | {"function": call["function"] | {"name": mark}} for call in calls]
        try:
            text = self.render(replace(prompt, messages=messages))
        except SpecdecError:  # The template depends on what the messages say, so the marks tell nothing.
            return []
        shown = set(re.findall(r"specdec\d+(?:text|call)", text))
        return list(dict.fromkeys(kind for mark, kind in marks.items() if mark not in shown))

    def _template(self, tools: Any) -> str | None:
        templates = self._files.tokenizer.chat_template if tools else self._files.plain_template
        if not isinstance(templates, dict):
            return templates or None
        name = "tool_use" if tools and "tool_use" in templates else "default"
        if name not in templates:
            raise SpecdecError(f"{self._info.name} has several chat templates, and none is `default`. Rename one.")
        return templates[name]

    def _messages(self, messages: list[Message], template: str, answer: Message | None) -> list[Message]:
        as_parts, harmony = takes_parts(template), self._info.config.model_type == "gpt_oss"
        prepared = [_message(message, as_parts, harmony) for message in messages]
        if answer:
            # The target wrote its calls as they stand. Only in a request's history does vLLM reorder them.
            calls = {"tool_calls": answer["tool_calls"]} if "tool_calls" in answer else {}
            prepared.append(_message(answer, as_parts, harmony) | calls)
        if any(each["role"] == "developer" for each in prepared) and not (
            '"developer"' in template or "'developer'" in template
        ):
            return _with_one_system_message(prepared)
        return prepared

    def _warn_of_unread(self, options: Mapping[str, Any], template: str) -> None:
        for name in islice(options, MOST_WARNINGS):
            if name not in template and not (name == "reasoning_effort" and "enable_thinking" in template):
                what = "the prompts' tools" if name == "tools" else f"the option '{name[:80]}'"
                self._warn(f"The chat template of {self._info.name} never reads {what}.")

    def _warn(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < MOST_WARNINGS:
            self._warned.add(message)
            log.warning("%s", message)


def _message(message: Message, as_parts: bool, harmony: bool) -> Message:
    role, content = message["role"], message["content"]
    parts = list(content.parts) if isinstance(content, Parts) else [{"type": "text", "text": content}]
    parts = [{"type": "image", "text": ""} if part["type"] == "image" else part for part in parts]
    if role == "system":
        parts = [kept for part in parts if (kept := _without_billing_header(part))]
    texts = [part["text"] for part in parts if as_parts or part["text"]]
    prepared: Message = {"role": role, "content": parts if as_parts and role != "tool" else "\n".join(texts)}
    if role == "assistant":
        if message.get("tool_calls"):
            prepared["tool_calls"] = [_call(call) for call in message["tool_calls"]]
        if (thought := message.get("reasoning", message.get("reasoning_content"))) is not None:
            prepared["reasoning"] = prepared["reasoning_content"] = thought
            # gpt-oss's template has another name for it, and refuses it beside the text of a tool call.
            # It is left empty there, because newer transformers fill it in if it is absent.
            if harmony:
                prepared["thinking"] = "" if content and "tool_calls" in prepared else thought
    for key in (*(["tool_call_id"] if role == "tool" else []), "name", "task", "thinking"):
        if key in message:
            prepared[key] = message[key]
    if role == "developer":
        prepared["tools"] = message.get("tools")
    return prepared


def _without_billing_header(part: Mapping[str, Any]) -> Mapping[str, Any] | None:
    if not part["text"].startswith(BILLING_HEADER):
        return part
    rest = part["text"].partition("\n")[2]
    return {**part, "text": rest} if rest else None


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """For a template that knows no developer: such messages join the system's, at the start."""
    instructions = [each for each in messages if each["role"] in ("system", "developer")]
    others = [each for each in messages if each["role"] not in ("system", "developer")]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [{key: value for key, value in messages[0].items() if key != "tools"} | {"role": "system"}, *others]
    contents = (each["content"] for each in instructions)
    texts = (each if isinstance(each, str) else "\n".join(part["text"] for part in each) for each in contents)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Templates print objects key by key, so the order is that of vLLM's request model."""
    arguments = call["function"].get("arguments")
    function = {"arguments": arguments if isinstance(arguments, dict) else {}, "name": call["function"].get("name")}
    identifier = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identifier, "function": function, "type": "function"}


def _tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(given := tool.get("function"), Mapping):
        return tool
    deferred = {"defer_loading": tool["defer_loading"]} if tool.get("defer_loading") is not None else {}
    flags = deferred | {key: given[key] for key in ("strict", "defer_loading") if given.get(key) is not None}
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    function |= {key: flags[key] for key in ("strict", "defer_loading") if key in flags}
    return {"type": "function", "function": function, **deferred}
