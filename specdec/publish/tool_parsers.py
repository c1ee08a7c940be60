"""Which of vLLM's parsers reads a target's tool calls. Without one, it refuses every request that has tools."""

import json
from pathlib import Path

from transformers.utils import cached_file

from specdec.target.info import TargetInfo, explaining_load_errors

BY_FAMILY = {name: name for name in ("deepseek_v32", "deepseek_v4", "kimi_k3")} | {"minimax_m3_vl": "minimax_m3"}
"""vLLM renders these families' prompts in code, or their template has another family's markers."""
BY_MARKERS = {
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
"""The first whose markers are all in the chat template. The last has the most usual form, JSON in <tool_call>."""
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def tool_parser(info: TargetInfo) -> str | None:
    """None for a target whose chat template has no place for tools."""
    if parser := BY_FAMILY.get(info.whole_config.model_type):
        return parser
    template = _template(info)
    return next((name for name, markers in BY_MARKERS.items() if all(each in template for each in markers)), None)


def _template(info: TargetInfo) -> str:
    """All of its templates as one text. A tokenizer would take far longer to load."""
    if info.is_gguf:
        return ""
    own = [(str(info.adapter.folder), None)] if info.adapter else []
    for name, revision in (*own, (info.name, info.hub_revision)):
        for file in TEMPLATE_FILES:
            with explaining_load_errors(name):
                found = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
                text = Path(found).read_text("utf-8") if found else ""
                text = str(json.loads(text).get("chat_template") or "") if text and file.endswith(".json") else text
            if text:
                return text
    return ""
