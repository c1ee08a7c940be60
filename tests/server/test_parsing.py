"""Reasoning, content and tool calls are told apart, for every family and wherever the text is cut."""

import json
import logging
import random

import pytest
from transformers import LlamaConfig

from specdec.server.argument_types import allowed_types, typed_value
from specdec.server.call_readers import ToolCall
from specdec.server.parser_choice import ParserChoice
from specdec.server.tool_choice import ToolChoice
from specdec.target.output_format import read_output_format
from tests.server.families import FAMILIES, TOOLS, encode, parse, parsers_for, prompt_for, write

STRINGS = ("    total += n\n    return total\n", "\n", "", "007", "true", 'a "b" \\ {c} [d]', "é😀", "x < y; </b>")
VALUES = {"count": -3, "ratio": 0.5, "force": False, "tags": ["a", "1"], "where": {"a": {"b": [1]}}, "limit": None}


def random_calls(rng):
    def arguments():
        values = [("text", rng.choice(STRINGS)), *VALUES.items()]
        return dict(rng.sample(values, rng.randrange(4)))

    return [(rng.choice(["edit", "look_up"]), arguments()) for _ in range(rng.randrange(3))]


def parse_text(name, texts):
    """Feed these texts to the parser itself, and join what it yields."""
    parser = parsers_for(name)[1].new_parser(prompt_for(name), ToolChoice(TOOLS), False)
    found = {"reasoning": "", "content": "", "calls": []}
    for count, text in enumerate(texts, 1):
        for piece in parser.feed(text, count == len(texts)):
            if isinstance(piece, ToolCall):
                found["calls"].append((piece.name, json.loads(piece.arguments)))
            else:
                found[piece[0]] += piece[1]
    return found


@pytest.mark.parametrize("name", FAMILIES)
def test_what_a_family_writes_is_read_back_whole_and_token_by_token(name):
    rng = random.Random(name)
    for _ in range(8):
        thought = "\nSo 1 < 2; {hm}.\n" if FAMILIES[name].thought else ""
        calls = random_calls(rng)
        content = "" if calls and name == "llama-3" else rng.choice(["", "\n\nUse {a}; <b>é</b>."])
        tokens = [*encode(name, write(name, thought, content, calls)), 1]
        assert parse(name, tokens) == parse(name, tokens, step=1) == (thought, content, calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_completion_never_gives_a_call_that_lacks_anything(name):
    calls = [("edit", {"text": "a}\n", "tags": ["b"]}), ("look_up", {"count": 12, "where": {"a": {}}})]
    text = write(name, "Hm.", "", calls)
    counts = set()
    for end in range(1, len(text) + 1):
        found = parse_text(name, [text[:end]])["calls"]
        assert found == calls[: len(found)]
        counts.add(len(found))
    assert {0, 2} <= counts


@pytest.mark.parametrize("name", FAMILIES)
def test_streaming_equals_whole_parsing_for_any_mix_of_markup(name):
    rng = random.Random(name)
    scraps = [*FAMILIES[name].tokens.split(), " ", "\n", "word", "{", "}", '"', "<", "[", ";"]
    for _ in range(40):
        text = write(name, "Hm.", rng.choice(["", " Well. "]), random_calls(rng))
        for _ in range(rng.randrange(4)):
            place = rng.randrange(len(text) + 1)
            text = text[:place] + rng.choice(scraps) + text[place + rng.choice([0, 0, 9]) :]
        text = text[: rng.choice([None, rng.randrange(len(text) + 1)])] + rng.choice(scraps)
        whole, place = parse_text(name, [text]), rng.randrange(len(text))
        assert parse_text(name, list(text)) == parse_text(name, [text[:place], text[place:]]) == whole, text


CALL = '<tool_call>{"name": "edit", "arguments": {}}</tool_call>'
XML = "<function=edit>\n<parameter=text>\n%s\n</parameter>\n</function>"
QUOTED = "a</parameter> b</function>\n</tool_call>"
EDIT = [("edit", {})]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", "No thought.", ("", "No thought.", [])),
        ("qwen3", "<think>Cut sho", ("Cut sho", "", [])),
        ("qwen3", f"<think>Hm.\n{CALL}", ("Hm.\n", "", EDIT)),
        ("qwen3", f"<think>Use <tool_call> tags.</think>\n\n{CALL}", ("Use <tool_call> tags.", "", EDIT)),
        ("qwen3", f"Wait.\n{CALL} It worked.", ("", "Wait.", EDIT)),
        ("qwen3", "Wait.<tool_call>{oops}</tool_call>", ("", "Wait.<tool_call>{oops}</tool_call>", [])),
        ("qwen3", CALL.replace("{}", '{"text": "}</tool_call>"}'), ("", "", [("edit", {"text": "}</tool_call>"})])),
        ("qwen3", "Write <think> first.", ("", "Write <think> first.", [])),
        ("qwen3-coder", XML % "bare" + "\nDone.", ("", "\nDone.", [("edit", {"text": "bare"})])),
        ("qwen3-coder", XML % QUOTED, ("", "", [("edit", {"text": QUOTED})])),
        ("qwen3-coder", XML % "a\n<parameter=count>\n2", ("", "", [("edit", {"text": "a", "count": 2})])),
        ("glm-4.7", "In <tool_call>...</tool_call>.</think>Hi", ("In <tool_call>...</tool_call>.", "Hi", [])),
        ("deepseek-r1", "<think>Twice.</think>Hi", ("Twice.", "Hi", [])),
        ("llama-3", '{"name": "Ada", "age": 36}', ("", '{"name": "Ada", "age": 36}', [])),
        ("llama-3", '<|python_tag|>{"name": "edit", "parameters": {}}', ("", "", EDIT)),
        ("ministral", "[TOOL_CALLS]edit[CALL_ID]abcdefghi[ARGS]{}", ("", "", EDIT)),
        ("gpt-oss", " to=functions.edit<|channel|>commentary json<|message|>{}", ("", "", EDIT)),
        ("gpt-oss", "Plain.", ("", "Plain.", [])),
    ],
)
def test_unusual_completions(name, text, expected):
    assert parse(name, encode(name, text)) == parse(name, encode(name, text), step=1) == expected


def test_the_request_decides_what_is_parsed():
    tokens = encode("qwen3", f"<think>Hm.</think>{CALL}{CALL}")
    assert parse("qwen3", tokens) == ("Hm.", "", EDIT * 2)
    assert parse("qwen3", tokens, choice=ToolChoice(TOOLS, parallel=False)) == ("Hm.", "", EDIT)
    assert parse("qwen3", tokens, choice=ToolChoice([])) == ("Hm.", CALL * 2, [])
    assert parse("qwen3.5", encode("qwen3.5", "Hi"), enable_thinking=False) == ("", "Hi", [])
    answer = '{"name": "edit", "parameters": {}}'
    assert parse("llama-3", encode("llama-3", answer), has_schema=True) == ("", answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "inf", "inf"),
        ({"type": "integer"}, "many", "many"),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/tree"}, "[1]", [1]),
        ({"$ref": "#/$defs/none"}, "[1]", "[1]"),
        (None, "1", "1"),
    ],
)
def test_an_argument_gets_the_type_of_its_schema(schema, text, value):
    root = {"$defs": {"tree": {"anyOf": [{"type": "array"}, {"$ref": "#/$defs/tree"}]}}}
    found = typed_value(text, allowed_types(schema, root))
    assert (found, type(found)) == (value, type(value))


def test_a_template_that_cannot_be_parsed_is_said_at_the_start(caplog, monkeypatch):
    chat = parsers_for("llama-3")[0]
    monkeypatch.setattr(chat, "output_format", read_output_format("{{ tools }}<ACTION>{{ enable_thinking }}"))
    with caplog.at_level(logging.WARNING):
        ParserChoice(chat, LlamaConfig()).log_formats()
    assert "cannot parse this chat template's tool calls" in caplog.text
    assert "thought stays in `content`" in caplog.text
