"""Render a chat request with the target's chat template, preparing it as vLLM does."""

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

RESERVED_OPTIONS = {
    "self",
    "conversation",
    "messages",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "tokenizer_kwargs",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
}
"""The arguments of `apply_chat_template` itself, which a prompt's options must not set."""
BILLING_HEADER = "x-anthropic-billing-header"
"""Begins a line of some clients' system message that changes with every request. vLLM drops it."""
INSTRUCTION_ROLES = ("system", "developer")

# These bound what a template remembers, whatever a server's clients send.
MAX_CACHED_STRUCTURES = 4096
MAX_WARNINGS = 64


class Template:
    """A target's chat template, which renders prompts to text and warns of what it ignores.

    `options` go to the template with every request, like a server's default
    `chat_template_kwargs`. A prompt's own options override them.
    """

    def __init__(self, info: TargetInfo, files: ChatFiles, options: Mapping[str, Any]) -> None:
        self._info = info
        self._files = files
        self._options = options
        self._uses_harmony = info.family.uses_harmony
        self._logged_warnings: set[str] = set()
        self._dropped_by_structure: dict[int, list[str]] = {}

        template = str(files.plain_template or "")
        unused = {name: value for name, value in options.items() if name not in template}
        if unused and info.supports_images:
            # A checkpoint without a processor's files still serves for text.
            with suppress(SpecdecError):
                for name in ImageProcessor(info).select_options(unused):
                    del unused[name]
        self._warn_of_unused_options(unused, template)

    def render(self, prompt: Prompt, completion: Message | None = None) -> str:
        """Return the prompt's text or, with a `completion`, that of the finished conversation.

        A target without a chat template gets the prompt's messages, joined by blank lines.
        """
        request = prompt.request
        options = _prompt_options(prompt)
        template = self._select_template(options.get("tools"))
        self._warn_of_unused_options(options, template or "")
        if "chat_template" in request:
            self._warn_once(
                "A request's own chat_template is not used. vLLM takes it only if it was started "
                "to trust it."
            )
        if template is None:
            return "\n\n".join(message["content"] for message in prompt.messages)
        if "reasoning_effort" in request:
            options.setdefault("enable_thinking", request["reasoning_effort"] != "none")
        messages = self._prepare_messages(prompt.messages, template, completion)
        continues_message = bool(request.get("continue_final_message"))
        wants_generation_prompt = request.get("add_generation_prompt", not continues_message)
        try:
            return self._files.tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                add_generation_prompt=not completion and wants_generation_prompt,
                continue_final_message=continues_message,
                tokenize=False,
                **{**self._options, **options},
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise SpecdecError(
                f"The target's chat template refuses the conversation: {first_line(error)}. "
                "Change its roles, or the chat options, to suit."
            ) from error

    def dropped(self, prompt: Prompt) -> list[str]:
        """Describe the parts of this prompt, such as "a tool call", that the template leaves out.

        Each description is also logged once. Prompts of the same structure share a cached result.
        """
        turns = (
            (message["role"], bool(message["content"].strip()), "tool_calls" in message)
            for message in prompt.messages
        )
        structure = hash((*turns, bool(prompt.tools), *prompt.options))
        descriptions = self._dropped_by_structure.get(structure)
        if descriptions is None:
            if len(self._dropped_by_structure) >= MAX_CACHED_STRUCTURES:
                self._dropped_by_structure.clear()
            descriptions = self._find_dropped(prompt)
            self._dropped_by_structure[structure] = descriptions
        for description in descriptions:
            self._warn_once(
                f"The chat template of {self._info.name} leaves out {description}, so the target "
                "never reads it."
            )
        return descriptions

    def _find_dropped(self, prompt: Prompt) -> list[str]:
        """Describe the message texts and tool calls that the template leaves out of this prompt.

        It renders the prompt with a unique marker in place of each, and sees which are missing.
        """
        descriptions = {}
        marked_messages = []
        for index, message in enumerate(prompt.messages):
            marked = dict(message)
            if message["content"].strip():
                marker = f"specdec{index}text"
                descriptions[marker] = f"the text of a message from the {message['role']}"
                marked["content"] = marker
            if "tool_calls" in message:
                marker = f"specdec{index}call"
                descriptions[marker] = "a tool call"
                marked["tool_calls"] = [
                    call | {"function": call["function"] | {"name": marker}}
                    for call in message["tool_calls"]
                ]
            marked_messages.append(marked)
        try:
            text = self.render(replace(prompt, messages=marked_messages))
        except SpecdecError:
            # The template depends on what the messages say, so the markers tell nothing.
            return []
        rendered = set(re.findall(r"specdec\d+(?:text|call)", text))
        missing = [descriptions[marker] for marker in descriptions if marker not in rendered]
        return list(dict.fromkeys(missing))

    def _select_template(self, tools: Any) -> str | None:
        """Return the Jinja source for a request with these `tools`, or None if there is none."""
        templates = self._files.tokenizer.chat_template if tools else self._files.plain_template
        if not isinstance(templates, dict):
            return templates or None
        name = "tool_use" if tools and "tool_use" in templates else "default"
        if name not in templates:
            raise SpecdecError(
                f"{self._info.name} has several chat templates, and none is `default`. Rename one."
            )
        return templates[name]

    def _prepare_messages(
        self, messages: list[Message], template: str, completion: Message | None
    ) -> list[Message]:
        """Convert the messages, then any `completion`, to the form that vLLM gives `template`."""
        as_parts = takes_parts(template)
        prepared = [_prepare_message(message, as_parts, self._uses_harmony) for message in messages]
        if completion:
            last_message = _prepare_message(completion, as_parts, self._uses_harmony)
            # The target wrote its tool calls as they stand. vLLM reorders only those in a history.
            if "tool_calls" in completion:
                last_message["tool_calls"] = completion["tool_calls"]
            prepared.append(last_message)
        if any(message["role"] == "developer" for message in prepared):
            knows_developer_role = '"developer"' in template or "'developer'" in template
            if not knows_developer_role:
                return _merge_developer_into_system(prepared)
        return prepared

    def _warn_of_unused_options(self, options: Mapping[str, Any], template: str) -> None:
        """Warn once of each option whose name does not occur in the template's source."""
        for name in islice(options, MAX_WARNINGS):
            if name in template or (name == "reasoning_effort" and "enable_thinking" in template):
                continue
            unused = "the prompts' tools" if name == "tools" else f"the option '{name[:80]}'"
            self._warn_once(f"The chat template of {self._info.name} never reads {unused}.")

    def _warn_once(self, message: str) -> None:
        """Log a warning, unless it was logged before or `MAX_WARNINGS` others were."""
        if message not in self._logged_warnings and len(self._logged_warnings) < MAX_WARNINGS:
            self._logged_warnings.add(message)
            log.warning("%s", message)


def _prompt_options(prompt: Prompt) -> dict[str, Any]:
    """Return the template variables that a prompt sets: its tools, options and documents.

    Options that are reserved, None or "auto" are left out.
    """
    options = {
        str(name): value
        for name, value in prompt.options.items()
        if name not in RESERVED_OPTIONS and value is not None and value != "auto"
    }
    if "documents" in prompt.request:
        options["documents"] = prompt.request["documents"]
    if prompt.tools:
        options = {"tools": [_prepare_tool(tool) for tool in prompt.tools], **options}
    return options


def _prepare_message(message: Message, as_parts: bool, uses_harmony: bool) -> Message:
    """Convert one message to the form that vLLM gives a chat template.

    `as_parts` says whether the template takes content as a list of parts, and not as a string.
    `uses_harmony` says whether it is gpt-oss's.
    """
    role = message["role"]
    prepared: Message = {"role": role, "content": _prepare_content(message, as_parts)}
    if role == "assistant":
        if message.get("tool_calls"):
            prepared["tool_calls"] = [_prepare_tool_call(call) for call in message["tool_calls"]]
        reasoning = message.get("reasoning", message.get("reasoning_content"))
        if reasoning is not None:
            prepared["reasoning"] = reasoning
            prepared["reasoning_content"] = reasoning
            if uses_harmony:
                # gpt-oss's template calls it `thinking`, and rejects it beside a tool call's text.
                # There it is left empty, because newer transformers fill it in if it is absent.
                is_call_with_text = message["content"] and "tool_calls" in prepared
                prepared["thinking"] = "" if is_call_with_text else reasoning
    if role == "tool" and "tool_call_id" in message:
        prepared["tool_call_id"] = message["tool_call_id"]
    for key in ("name", "task", "thinking"):
        if key in message:
            prepared[key] = message[key]
    if role == "developer":
        prepared["tools"] = message.get("tools")
    return prepared


def _prepare_content(message: Message, as_parts: bool) -> str | list[Any]:
    """Return a message's content as a list of parts if `as_parts`, and otherwise as one string.

    A tool's result is always a string. A system message loses its billing header.
    """
    content = message["content"]
    parts: list[Any] = [{"type": "text", "text": content}]
    if isinstance(content, Parts):
        parts = list(content.parts)
    parts = [{"type": "image", "text": ""} if part["type"] == "image" else part for part in parts]
    if message["role"] == "system":
        parts = [part for part in map(_strip_billing_header, parts) if part]
    if as_parts and message["role"] != "tool":
        return parts
    return "\n".join(part["text"] for part in parts if as_parts or part["text"])


def _strip_billing_header(part: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return a content part without its leading billing-header line, or None if that was all."""
    if not part["text"].startswith(BILLING_HEADER):
        return part
    remaining_text = part["text"].partition("\n")[2]
    return {**part, "text": remaining_text} if remaining_text else None


def _merge_developer_into_system(messages: list[Message]) -> list[Message]:
    """Merge all system and developer messages into one system message at the start.

    This is for templates that do not know the developer role.
    """
    instructions = [message for message in messages if message["role"] in INSTRUCTION_ROLES]
    others = [message for message in messages if message["role"] not in INSTRUCTION_ROLES]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        without_tools = {key: value for key, value in messages[0].items() if key != "tools"}
        return [without_tools | {"role": "system"}, *others]
    texts = []
    for message in instructions:
        content = message["content"]
        text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        if text:
            texts.append(text)
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _prepare_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuild a tool call with the keys, and the key order, of vLLM's request model.

    The order matters because templates print objects key by key.
    """
    arguments = call["function"].get("arguments")
    function = {
        "arguments": arguments if isinstance(arguments, dict) else {},
        "name": call["function"].get("name"),
    }
    identifier = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identifier, "function": function, "type": "function"}


def _prepare_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rebuild a function tool's definition with the keys and key order of vLLM's request model.

    Tools of any other kind are returned unchanged.
    """
    definition = tool.get("function")
    if not isinstance(definition, Mapping):
        return tool
    function = {key: definition.get(key) for key in ("name", "description", "parameters")}
    for key in ("strict", "defer_loading"):
        if definition.get(key) is not None:
            function[key] = definition[key]
    prepared = {"type": "function", "function": function}
    if tool.get("defer_loading") is not None:
        function.setdefault("defer_loading", tool["defer_loading"])
        prepared["defer_loading"] = tool["defer_loading"]
    return prepared
