"""Choose vLLM's tool-call parser for a target. Without one, vLLM rejects requests with tools."""

import json
from pathlib import Path

from transformers.utils import cached_file

from specdec.target.info import TargetInfo, explaining_load_errors

PARSER_MARKERS = {
    "openai": ["<|channel|>"],
    "minimax_m2": ["<minimax:tool_call>"],
    "seed_oss": ["<seed:tool_call>"],
    "kimi_k2": ["<|tool_calls_section_begin|>"],
    "deepseek_v3": ["tool▁calls▁begin", "```json"],
    "deepseek_v31": ["tool▁calls▁begin"],
    "glm47": ["<arg_key>"],
    "qwen3_coder": ["<tool_call>", "<function="],
    "mistral": ["[TOOL_CALLS]"],
    "gemma4": ["<|tool_call>"],
    "lfm2": ["<|tool_call_start|>"],
    "granite": ["<|tool_call|>"],
    "olmo3": ["<function_calls>"],
    "apertus": ["<|tools_prefix|>"],
    "phi4_mini_json": ["<|tool|>"],
    "llama4_pythonic": ["<|header_start|>"],
    "llama3_json": ["<|start_header_id|>", "tools"],
    "hermes": ["tools"],
}
"""The strings that a chat template must all contain for each parser. The first match wins.

`hermes` is the fallback, because it reads the most common format: JSON inside <tool_call>.
"""
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def find_tool_parser(info: TargetInfo) -> str | None:
    """Return vLLM's `--tool-call-parser` for the target, or None if it cannot call tools."""
    if info.whole_family.tool_parser:
        return info.whole_family.tool_parser
    template = _read_chat_template(info)
    for parser, markers in PARSER_MARKERS.items():
        if all(marker in template for marker in markers):
            return parser
    return None


def _read_chat_template(info: TargetInfo) -> str:
    """Return the target's chat templates as one string, or "" for a GGUF file or no template.

    An adapter's template takes precedence. The files are read directly, because loading the
    tokenizer would take far longer.
    """
    if info.is_gguf:
        return ""
    locations = [(info.name, info.hub_revision)]
    if info.adapter:
        locations.insert(0, (str(info.adapter.folder), None))
    for model, revision in locations:
        for filename in TEMPLATE_FILES:
            with explaining_load_errors(model):
                template = _read_template_file(model, revision, filename)
            if template:
                return template
    return ""


def _read_template_file(model: str, revision: str | None, filename: str) -> str:
    """Return the chat template in one of a model's files, or "" if the file or key is missing."""
    path = cached_file(
        model, filename, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    text = Path(path).read_text("utf-8") if path else ""
    if text and filename.endswith(".json"):
        return str(json.loads(text).get("chat_template") or "")
    return text
