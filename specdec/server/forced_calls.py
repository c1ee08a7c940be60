"""Write the grammar of a forced `tool_choice`: calls in the target's own syntax, by the schemas."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from specdec.errors import SpecdecError
from specdec.server.argument_types import allowed_types, properties_of, resolve
from specdec.server.call_syntaxes import (
    DEEPSEEK_BEGIN,
    DEEPSEEK_CALLS_BEGIN,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_END,
    DEEPSEEK_SEPARATOR,
    DSML,
)
from specdec.server.tool_choice import ToolChoice
from specdec.target.lark_rules import LarkRules

TOOL_NAME = re.compile(r"[\w.:/-]+")
"""The names that every syntax can write and read back."""
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class CallLayout:
    """The text that a target writes around its calls. `$name` and `$key` are filled in."""

    call: tuple[str, str]
    """What comes before and after one call's arguments."""
    section: tuple[str, str] = ("", "")
    """What comes before the first call and after the last."""
    separator: str | None = ""
    """What stands between two calls, or None if a turn has only one."""
    value: tuple[str, str] | None = None
    """What comes before and after each argument, or None if they form one JSON object.
    `$is_string` is `true` or `false`."""


HERMES = CallLayout(
    ('<tool_call>\n{"name": "$name", "arguments": ', "}\n</tool_call>"), separator="\n"
)
DEEPSEEK_SECTION = (DEEPSEEK_CALLS_BEGIN, DEEPSEEK_CALLS_END)
DEEPSEEK_V32 = CallLayout(
    (f'<{DSML}invoke name="$name">\n', f"</{DSML}invoke>\n"),
    (f"<{DSML}function_calls>\n", f"</{DSML}function_calls>"),
    value=(f'<{DSML}parameter name="$key" string="$is_string">', f"</{DSML}parameter>\n"),
)
CALL_LAYOUTS = {
    "hermes": HERMES,
    "llama3_json": CallLayout(('{"name": "$name", "parameters": ', "}"), separator=None),
    "mistral": CallLayout(("[TOOL_CALLS]$name[ARGS]", "")),
    "mistral_array": CallLayout(
        ('{"name": "$name", "arguments": ', "}"), ("[TOOL_CALLS][", "]"), separator=", "
    ),
    "qwen3_coder": CallLayout(
        ("<tool_call>\n<function=$name>\n", "</function>\n</tool_call>"),
        separator="\n",
        value=("<parameter=$key>\n", "\n</parameter>\n"),
    ),
    "seed_oss": CallLayout(
        ("<seed:tool_call>\n<function=$name>\n", "</function>\n</seed:tool_call>"),
        separator="\n",
        value=("<parameter=$key>", "</parameter>\n"),
    ),
    "glm45": CallLayout(
        ("<tool_call>$name\n", "</tool_call>"),
        separator="\n",
        value=("<arg_key>$key</arg_key>\n<arg_value>", "</arg_value>\n"),
    ),
    "glm47": CallLayout(
        ("<tool_call>$name", "</tool_call>"),
        value=("<arg_key>$key</arg_key><arg_value>", "</arg_value>"),
    ),
    "minimax_m2": CallLayout(
        ('<invoke name="$name">\n', "</invoke>\n"),
        ("<minimax:tool_call>\n", "</minimax:tool_call>"),
        value=('<parameter name="$key">', "</parameter>\n"),
    ),
    "deepseek_v3": CallLayout(
        (f"{DEEPSEEK_BEGIN}function{DEEPSEEK_SEPARATOR}$name\n```json\n", f"\n```{DEEPSEEK_END}"),
        DEEPSEEK_SECTION,
        separator="\n",
    ),
    "deepseek_v31": CallLayout(
        (f"{DEEPSEEK_BEGIN}$name{DEEPSEEK_SEPARATOR}", DEEPSEEK_END), DEEPSEEK_SECTION
    ),
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": replace(DEEPSEEK_V32, section=(f"<{DSML}tool_calls>\n", f"</{DSML}tool_calls>")),
    "kimi_k2": CallLayout(
        ("<|tool_call_begin|>functions.$name:0<|tool_call_argument_begin|>", "<|tool_call_end|>"),
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    ),
    "openai": CallLayout(
        ("<|channel|>commentary to=functions.$name <|constrain|>json<|message|>", ""),
        separator=None,
    ),
}


def forced_syntax(call_syntax: str | None) -> str:
    """Return the syntax of a target's forced calls: its own if that has a layout, or `hermes`."""
    return call_syntax if call_syntax in CALL_LAYOUTS else "hermes"


def calls_expression(rules: LarkRules, call_syntax: str | None, choice: ToolChoice) -> str:
    """Add the rules for the calls that `choice` demands, and return the expression for them."""
    layout = CALL_LAYOUTS[forced_syntax(call_syntax)]
    alternatives = [
        _call_expression(rules, layout, name, parameters)
        for name, parameters in choice.schemas.items()
    ]
    call = rules.add(" | ".join(alternatives))
    more_calls = ""
    if choice.parallel and layout.separator is not None:
        more_calls = f"({rules.literal(layout.separator)} {call})*"
    before, after = map(rules.literal, layout.section)
    return f"{before} {call} {more_calls} {after}"


def _call_expression(rules: LarkRules, layout: CallLayout, name: str, parameters: Any) -> str:
    """Return the expression for one call of the tool `name`."""
    if not TOOL_NAME.fullmatch(name) or not isinstance(parameters, Mapping | None):
        raise SpecdecError(
            f"The tool {name!r} cannot be forced. Name it with letters, digits, _ and -, and give "
            "its parameters as a JSON schema."
        )
    parameters = {"type": "object", **(parameters or NO_ARGUMENTS)}
    if layout.value is None:
        arguments = rules.json(parameters)
    else:
        required = resolve(parameters, parameters).get("required")
        arguments = " ".join(
            _argument_expression(rules, layout.value, key, schema, parameters)
            + ("" if isinstance(required, list) and key in required else "?")
            for key, schema in properties_of(parameters).items()
        )
    before, after = layout.call
    return f"{rules.literal(before.replace('$name', name))} {arguments} {rules.literal(after)}"


def _argument_expression(
    rules: LarkRules, tags: tuple[str, str], key: str, schema: Any, parameters: Mapping[str, Any]
) -> str:
    """Return the expression for one argument between `tags`: a bare string, or other JSON."""
    is_string = "string" in allowed_types(schema, parameters)
    before, after = tags
    before = before.replace("$is_string", json.dumps(is_string)).replace("$key", key)
    schema = resolve(schema, parameters)
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if not is_string:
        definitions = {
            name: parameters[name] for name in ("$defs", "definitions") if name in parameters
        }
        value = f"{rules.json({**definitions, **schema})} {rules.literal(after)}"
    elif isinstance(choices, list) and choices:
        texts = [choice if isinstance(choice, str) else json.dumps(choice) for choice in choices]
        value = rules.add(" | ".join(rules.literal(text + after) for text in texts))
    else:
        value = rules.text_until(after, _string_patterns(schema))
    return f"({rules.literal(before)} {value})"


def _string_patterns(schema: Mapping[str, Any]) -> list[str]:
    """Return regular expressions that a whole string must match, for its lengths and `pattern`."""
    patterns = []
    shortest, longest = schema.get("minLength"), schema.get("maxLength")
    if isinstance(shortest, int) or isinstance(longest, int):
        bounds = [bound if isinstance(bound, int) else "" for bound in (shortest or 0, longest)]
        patterns.append(f"(?s:.{{{bounds[0]},{bounds[1]}}})")
    pattern = schema.get("pattern")
    if isinstance(pattern, str):
        before = "" if pattern.startswith("^") else "(?s:.*)"
        is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
        body = (pattern[:-1] if is_anchored else pattern).removeprefix("^")
        patterns.append(f"{before}(?:{body}){'' if is_anchored else '(?s:.*)'}")
    return patterns
