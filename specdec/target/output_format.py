"""Tell from a target's chat template how it marks its thinking and writes its tool calls.

Training, evaluation, export and the server all ask here.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from transformers.utils import cached_file
from transformers.utils.chat_template_utils import render_jinja_template

from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors

THINKING_OPTION = "enable_thinking"
"""The chat option that switches thinking in every command, whatever the template calls it."""
SWITCH_NAMES = (THINKING_OPTION, "thinking")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")

CALL_SYNTAX_MARKERS = {
    "openai": ["<|channel|>"],
    "minimax_m2": ["<minimax:tool_call>"],
    "seed_oss": ["<seed:tool_call>"],
    "kimi_k2": ["<|tool_calls_section_begin|>"],
    "deepseek_v32": ["DSML", "function_calls"],
    "deepseek_v4": ["DSML"],
    "deepseek_v3": ["tool▁calls▁begin", "```json"],
    "deepseek_v31": ["tool▁calls▁begin"],
    "glm45": ["</arg_key>\n<arg_value>"],
    "glm47": ["<arg_key>"],
    "qwen3_coder": ["<tool_call>", "<function="],
    "mistral": ["[TOOL_CALLS]", "[ARGS]"],
    "mistral_array": ["[TOOL_CALLS]"],
    "gemma4": ["<|tool_call>"],
    "lfm2": ["<|tool_call_start|>"],
    "granite": ["<|tool_call|>"],
    "olmo3": ["<function_calls>"],
    "apertus": ["<|tools_prefix|>"],
    "phi4_mini_json": ["<|tool|>"],
    "llama4_pythonic": ["<|header_start|>"],
    "hermes": ["<tool_call>"],
    "llama3_json": ["<|start_header_id|>", "tools"],
}
"""The strings that a template must all contain for each syntax. The first match wins.

A syntax is named as vLLM's parser for it, except that `mistral` also reads `mistral_array`.
"""
REASONING_PARSER_BY_SYNTAX = {
    "minimax_m2": "minimax_m2",
    "minimax_m3": "minimax_m3",
    "kimi_k2": "kimi_k2",
    "kimi_k3": "kimi_k3",
    "deepseek_v31": "deepseek_v3",
    "deepseek_v32": "deepseek_v3",
    "deepseek_v4": "deepseek_v4",
    "glm45": "glm45",
    "glm47": "glm47",
    "olmo3": "olmo3",
    "granite": None,  # Its markers are not tokens, which vLLM's parsers of <think> need.
}
"""The families for whose `<think>` vLLM has a parser of their own."""

ThoughtState = Literal["open", "possible", "closed"]
"""Whether a completion begins inside a thought, may begin with one, or has none."""


@dataclass(frozen=True)
class Thinking:
    """How a target marks its thought, and when it writes one."""

    start: str
    end: str
    parser: str | None = None
    """vLLM's `--reasoning-parser`, or None if none is safe to use."""
    switch: str | None = None
    """The template's own name for the option that turns thinking on and off, if it has one."""
    by_default: bool = False
    """Whether it is known to think when no option is given."""
    turn_header: str = ""
    """The generation prompt up to any marker, or "" if the template has none."""
    after_end: str = ""
    """The markup between the end of a thought and the next message, for a format of channels."""
    answer_start: str = ""
    """The markup that opens the final answer, for a format of channels."""

    @property
    def is_certain(self) -> bool:
        """Whether the target thinks in some mode. Others only inherit a sibling's markers."""
        return self.by_default or self.switch is not None

    def is_on(self, options: Mapping[str, Any]) -> bool:
        """Return whether the target thinks under these chat options."""
        if self.switch is None:
            return self.by_default
        return bool(options.get(self.switch, options.get(THINKING_OPTION, self.by_default)))

    def state_after(self, prompt: str) -> ThoughtState:
        """Return where a completion of the rendered `prompt`, with its special tokens, begins.

        Only the assistant's last turn counts, so a marker in a user's text changes nothing.
        """
        if prompt.rstrip().endswith(self.start.rstrip()):
            return "open"
        if prompt.rstrip().endswith(self.end) or self.turn_header not in prompt:
            return "closed"
        turn = prompt.rpartition(self.turn_header)[2] if self.turn_header else ""
        return "open" if turn.rfind(self.start) > turn.rfind(self.end) else "possible"


THINK_TAGS = Thinking("<think>", "</think>")
FAMILY_MARKERS = {
    "<|channel|>": Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "openai_gptoss",
        after_end="<|start|>assistant",
        answer_start="<|channel|>final<|message|>",
    ),
    "<channel|>": Thinking("<|channel>thought\n", "<channel|>", "gemma4"),
    "</seed:think>": Thinking("<seed:think>", "</seed:think>", "seed_oss"),
    "</mm:think>": Thinking("<mm:think>", "</mm:think>", "minimax_m3"),
    "[/THINK]": Thinking("[THINK]", "[/THINK]", "mistral"),
}
"""The markers other than `THINK_TAGS`, each under a string that shows it in a template."""


class OutputFormat(NamedTuple):
    """What a target's completions hold besides their content."""

    thinking: Thinking | None
    call_syntax: str | None
    """How it writes tool calls, or None if it writes none or the syntax is unknown."""
    takes_tools: bool
    has_unknown_thinking: bool = False
    """Whether the template speaks of thinking, and has no markers that are known."""

    @property
    def tool_parser(self) -> str | None:
        """vLLM's `--tool-call-parser`, or None for a target that takes no tools.

        vLLM rejects tools without a parser, so an unknown syntax gets that of the commonest.
        """
        if self.call_syntax is None:
            return "hermes" if self.takes_tools else None
        return self.call_syntax.removesuffix("_array")

    @property
    def reasoning_parser(self) -> str | None:
        """vLLM's `--reasoning-parser`, or None for a target that is not known to think."""
        return self.thinking.parser if self.thinking else None

    def template_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return chat `options` with `enable_thinking` under the template's own name for it."""
        renamed = dict(options)
        switch = self.thinking.switch if self.thinking else None
        if switch and THINKING_OPTION in renamed:
            renamed.setdefault(switch, renamed.pop(THINKING_OPTION))
        return renamed


def find_output_format(info: TargetInfo) -> OutputFormat:
    """Return a target's format from its template files, which is faster than from its tokenizer."""
    return read_output_format(_read_chat_templates(info), info.whole_family.tool_parser)


def read_output_format(templates: Any, call_syntax: str | None = None) -> OutputFormat:
    """Return the format of a tokenizer's `chat_template`: one template, several by name, or None.

    `call_syntax` is that of a family which vLLM renders without a template.
    """
    by_name = templates if isinstance(templates, Mapping) else {"default": templates or ""}
    source = "\n".join(by_name.values())
    matches = (
        syntax
        for syntax, markers in CALL_SYNTAX_MARKERS.items()
        if all(marker in source for marker in markers)
    )
    call_syntax = call_syntax or next(matches, None)
    thinking = _find_thinking(by_name.get("default", source), call_syntax)
    takes_tools = bool(call_syntax) or "tools" in source
    speaks_of_thinking = "thinking" in source or "reasoning" in source
    return OutputFormat(thinking, call_syntax, takes_tools, speaks_of_thinking and not thinking)


def _find_thinking(template: str, call_syntax: str | None) -> Thinking | None:
    """Find a template's markers in its source, and its switch and default by rendering it."""
    thinking = next((each for sign, each in FAMILY_MARKERS.items() if sign in template), None)
    if thinking is None and THINK_TAGS.start not in template and THINK_TAGS.end not in template:
        return None
    thinking = thinking or THINK_TAGS
    prompt = _render(template)
    history = _render(template, add_generation_prompt=False)
    header = prompt.removeprefix(history) if prompt.startswith(history) else ""
    header = header.partition(thinking.start)[0].partition(thinking.end)[0].strip()
    thinking = replace(thinking, turn_header=header)

    for name in SWITCH_NAMES:
        prompt_on = _render(template, **{name: True})
        if prompt_on != _render(template, **{name: False}):
            thinking = replace(thinking, switch=name, by_default=prompt == prompt_on)
            break
    else:
        # Qwen's instruct models have their thinking siblings' markers, so those alone prove little.
        always_thinks = thinking.parser is not None or call_syntax in ("deepseek_v3", "kimi_k2")
        is_open = thinking.state_after(prompt) == "open"
        thinking = replace(thinking, by_default=always_thinks or is_open)
    return replace(thinking, parser=thinking.parser or _think_tag_parser(thinking, call_syntax))


def _think_tag_parser(thinking: Thinking, call_syntax: str | None) -> str | None:
    """Choose vLLM's parser for `<think>`. Each assumes a default, which must be the template's.

    A parser that expects a thought returns an answer without one as reasoning.
    """
    if not thinking.is_certain:
        return None
    if call_syntax in REASONING_PARSER_BY_SYNTAX:
        return REASONING_PARSER_BY_SYNTAX[call_syntax]
    if thinking.switch is None:
        return "deepseek_r1"
    return "qwen3" if thinking.by_default else "deepseek_v3"


def _render(template: str, add_generation_prompt: bool = True, **options: Any) -> str:
    """Render a conversation of one question, or return "" if the template refuses it."""
    try:
        texts, _ = render_jinja_template(
            [[{"role": "user", "content": "?"}]],
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            bos_token="",
            eos_token="",
            **options,
        )
    except Exception:  # A template is a program, and can fail in any way.
        return ""
    return texts[0]


def _read_chat_templates(info: TargetInfo) -> str | dict[str, str]:
    """Return the target's chat templates, its adapter's if it has any, or "" for a GGUF file."""
    if info.is_gguf:
        return ""
    locations = [(info.name, info.hub_revision)]
    if info.adapter:
        locations.insert(0, (str(info.adapter.folder), None))
    for model, revision in locations:
        for filename in TEMPLATE_FILES:
            with explaining_load_errors(model):
                templates = _read_template_file(model, revision, filename)
            if templates:
                return templates
    return ""


def _read_template_file(model: str, revision: str | None, filename: str) -> str | dict[str, str]:
    """Return the chat templates in one of a model's files, or "" if the file or key is missing."""
    path = cached_file(
        model, filename, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    text = Path(path).read_text("utf-8") if path else ""
    if not (text and filename.endswith(".json")):
        return text
    templates = json.loads(text).get("chat_template") or ""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return templates
