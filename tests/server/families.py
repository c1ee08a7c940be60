"""Completions as each family's chat template writes them, and a way to parse one as the server does."""
# ruff: noqa: RUF001

import json
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

from transformers import LlamaConfig

from specdec.engine.requests import Request, RequestParams, Update
from specdec.server.parser_choice import ParserChoice
from specdec.server.replies import ChoiceBuilder
from specdec.server.tool_choice import ToolChoice
from specdec.target.output_format import read_output_format
from tests.tiny import tokenizer

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "where": {"type": "object"},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": PROPERTIES}}}
    for name in ("edit", "look_up")
]
SWITCHED = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def tagged(call, value, separator="", section="%s"):
    """A writer of calls whose strings are bare text."""

    def write(name, arguments):
        values = [
            value.format(
                key=key, text=each if isinstance(each, str) else dumps(each), bare=dumps(isinstance(each, str))
            )
            for key, each in arguments.items()
        ]
        return call % (name, "".join(values))

    return lambda calls: section % separator.join(write(*each) for each in calls)


def with_json(call, separator="", section="%s"):
    """A writer of calls whose arguments are one JSON object. `#` is the call's number."""
    return lambda calls: (
        section
        % separator.join(
            call.replace("#", str(number)) % (name, dumps(arguments)) for number, (name, arguments) in enumerate(calls)
        )
    )


def gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


class Family(NamedTuple):
    write_calls: Callable
    tokens: str
    """The markers that are single tokens, with spaces between them."""
    thought: str | None = "<think>%s</think>"
    opening: str = SWITCHED
    mentions: str = ""
    special: bool = False
    content: str = "%s"


XML = "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>", "<parameter={key}>\n{text}\n</parameter>\n", "\n"
QWEN = "<think> </think> <tool_call> </tool_call>"
GLM = f"{QWEN} <arg_key> </arg_key> <arg_value> </arg_value>"
DEEPSEEK = "<think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> "
DEEPSEEK += "<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>"
DEEPSEEK_SECTION = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
OPENED = {"thought": "%s</think>", "opening": "<think>"}
FAMILIES = {
    "qwen3": Family(with_json('<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>', "\n"), QWEN),
    "qwen3-coder": Family(tagged(*XML), "<tool_call> </tool_call>", None, ""),
    "qwen3.5": Family(tagged(*XML), QWEN, "%s</think>", "<think>{% if enable_thinking is false %}</think>{% endif %}"),
    "glm-4.6": Family(
        tagged("<tool_call>%s\n%s</tool_call>", "<arg_key>{key}</arg_key>\n<arg_value>{text}</arg_value>\n", "\n"), GLM
    ),
    "glm-4.7": Family(
        tagged("<tool_call>%s%s</tool_call>", "<arg_key>{key}</arg_key><arg_value>{text}</arg_value>"), GLM, **OPENED
    ),
    "deepseek-r1": Family(
        with_json(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n%s\n```<｜tool▁call▁end｜>", "\n", DEEPSEEK_SECTION
        ),
        DEEPSEEK,
        **OPENED,
    ),
    "deepseek-v3.1": Family(
        with_json("<｜tool▁call▁begin｜>%s<｜tool▁sep｜>%s<｜tool▁call▁end｜>", "", DEEPSEEK_SECTION),
        DEEPSEEK,
        None,
        "<think>{% if not thinking %}</think>{% endif %}",
    ),
    "deepseek-v3.2": Family(
        tagged(
            '<｜DSML｜invoke name="%s">\n%s</｜DSML｜invoke>\n',
            '<｜DSML｜parameter name="{key}" string="{bare}">{text}</｜DSML｜parameter>\n',
            section="<｜DSML｜function_calls>\n%s</｜DSML｜function_calls>",
        ),
        "<think> </think> ｜DSML｜",
        None,
        "<think>{% if not thinking %}</think>{% endif %}",
    ),
    "llama-3": Family(
        with_json('{"name": "%s", "parameters": %s}', "; "),
        "<|python_tag|>",
        None,
        "",
        "<|start_header_id|> tools",
        True,
    ),
    "mistral-nemo": Family(
        with_json('{"name": "%s", "arguments": %s}', ", ", "[TOOL_CALLS][%s]"), "[TOOL_CALLS]", None, "", special=True
    ),
    "ministral": Family(
        with_json("[TOOL_CALLS]%s[ARGS]%s"),
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "[THINK]%s[/THINK]",
        "",
        special=True,
    ),
    "minimax-m2": Family(
        tagged(
            '<invoke name="%s">\n%s</invoke>\n',
            '<parameter name="{key}">{text}</parameter>\n',
            section="<minimax:tool_call>\n%s</minimax:tool_call>",
        ),
        "<think> </think> <minimax:tool_call> </minimax:tool_call>",
        **OPENED,
    ),
    "seed-oss": Family(
        tagged(XML[0].replace("tool_call", "seed:tool_call"), *XML[1:]),
        "<seed:think> </seed:think> <seed:tool_call> </seed:tool_call>",
        "<seed:think>%s</seed:think>",
        "",
    ),
    "kimi-k2": Family(
        with_json(
            "<|tool_call_begin|>functions.%s:#<|tool_call_argument_begin|>%s<|tool_call_end|>",
            section="<|tool_calls_section_begin|>%s<|tool_calls_section_end|>",
        ),
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        opening="",
    ),
    "gemma-4": Family(
        lambda calls: "".join(f"<|tool_call>call:{name}{gemma_value(each)}<tool_call|>" for name, each in calls),
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        "<|channel>thought\n%s<channel|>",
        "",
        special=True,
    ),
    "gpt-oss": Family(
        with_json("<|channel|>commentary to=functions.%s <|constrain|>json<|message|>%s<|call|>", "<|start|>assistant"),
        "<|channel|> <|message|> <|end|> <|start|> <|constrain|> <|call|>",
        "<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        "",
        special=True,
        content="<|channel|>final<|message|>%s<|end|><|start|>assistant",
    ),
}


@cache
def tokenizer_for(name):
    """A tokenizer of bytes and the family's markers, with a template that shows those markers."""
    family = FAMILIES[name]
    shown = family.tokens + family.mentions + family.write_calls([("f", {"a": 1})])
    turns = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    header = "<|start|>assistant" if name == "gpt-oss" else "<turn>assistant\n"
    made = tokenizer(f"{{# {shown} #}}{turns}{{% if add_generation_prompt %}}{header}{family.opening}{{% endif %}}")
    made.add_tokens(family.tokens.split(), special_tokens=family.special)
    return made


def prompt_for(name, question="What are <think> and <tool_call>?", **options):
    messages = [{"role": "user", "content": question}]
    return tokenizer_for(name).apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)


def encode(name, text):
    return tokenizer_for(name).encode(text, add_special_tokens=False)


def write(name, thought, content, calls):
    """The completion with these parts, any of which may be empty."""
    family = FAMILIES[name]
    text = family.thought % thought if family.thought else ""
    return text + (family.content % content if content else "") + (family.write_calls(calls) if calls else "")


@cache
def parsers_for(name):
    made = tokenizer_for(name)
    special = {token: each.content for token, each in made.added_tokens_decoder.items() if each.special}
    found = read_output_format(made.chat_template)
    chat = SimpleNamespace(tokenizer=made, output_format=found, special_tokens=special, options={})
    return chat, ParserChoice(chat, LlamaConfig())


def parse(name, tokens, step=None, choice=None, has_schema=False, **options):
    """The (reasoning, content, calls) that a client collects from a stream with `step` tokens in each update."""
    (chat, parsers), prompt = parsers_for(name), prompt_for(name, **options)
    choice, step = choice or ToolChoice(TOOLS), step or len(tokens)
    request = Request(encode(name, prompt), RequestParams())
    request.output.token_ids = tokens
    builder = ChoiceBuilder(request, chat, parsers.new_parser(prompt, choice, has_schema), choice)
    deltas = [
        builder.add(Update(request, start, start + step, "stop" if start + step >= len(tokens) else None))
        for start in range(0, len(tokens), step)
    ]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    texts = ("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content"))
    return *texts, [(call["name"], json.loads(call["arguments"])) for call in calls]
