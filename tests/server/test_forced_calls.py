"""A forced `tool_choice` gives valid calls, and a schema applies after the thought, whatever the model would write."""

import json
import random

import jsonschema
import numpy as np
import openai
import pytest

from specdec.server.forced_calls import calls_expression
from specdec.server.tool_choice import ToolChoice
from specdec.target.grammar import Grammars, is_allowed
from tests.server.families import FAMILIES, TOOLS, encode, parse, parsers_for, prompt_for, tokenizer_for, write
from tests.tiny import save_target

PARAMETERS = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "7"]},
        "note": {"type": "string", "maxLength": 3, "pattern": "^[a-z/]+$"},
        "size": {"$ref": "#/$defs/size"},
        "loud": {"type": "boolean"},
    },
    "required": ["colour", "note", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 0, "maximum": 99}},
}
PAINT = {"type": "function", "function": {"name": "paint", "parameters": PARAMETERS}}
REST = {"type": "function", "function": {"name": "rest"}}


def grammars_for(name):
    return Grammars(tokenizer_for(name), len(tokenizer_for(name)), [1])


def forced_matcher(name, choice):
    grammars = grammars_for(name)
    rules = grammars.new_rules()
    calls = calls_expression(rules, parsers_for(name)[0].output_format.call_syntax, choice)
    return grammars.grammar_matcher(grammars.answer_grammar(rules, calls, encode(name, prompt_for(name))))


def follows(matcher, tokens):
    """Move the matcher past `tokens`, and say whether it allowed them all."""
    for token in tokens:
        if not is_allowed(matcher.allowed(), token):
            return False
        matcher.advance(token)
    return True


@pytest.mark.parametrize("name", FAMILIES)
def test_any_tokens_that_the_grammar_allows_parse_as_valid_calls(name):
    rng, choice = random.Random(name), ToolChoice([PAINT, REST], "required")
    matcher = forced_matcher(name, choice)
    for _ in range(5):
        tokens = encode(name, write(name, "Free {text}.", "", []))
        matcher.restart([])
        assert follows(matcher, tokens)
        assert not is_allowed(matcher.allowed(), 1)
        while (token := int(rng.choice(np.flatnonzero(np.unpackbits(matcher.allowed(), bitorder="little"))))) != 1:
            matcher.advance(token)
            tokens.append(token)
        reasoning, content, calls = parse(name, tokens, choice=choice)
        assert (reasoning, content) == ("Free {text}." if FAMILIES[name].thought else "", "")
        assert calls
        for called, arguments in calls:
            jsonschema.validate(arguments, PARAMETERS if called == "paint" else {"const": {}})


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("gemma-4", "seed-oss")])
def test_a_forced_call_is_in_the_familys_own_syntax(name):
    text = write(name, "Hm.", "", [("edit", {"text": "  a < b\n", "tags": ["c"]})]).removesuffix("<|call|>")
    matcher = forced_matcher(name, ToolChoice(TOOLS[:1], "named", parallel=False))
    assert follows(matcher, encode(name, text))
    assert is_allowed(matcher.allowed(), 1)


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "ministral", "gpt-oss", "gemma-4"])
def test_a_schema_applies_after_the_thought(name):
    def allows(text, **options):
        matcher = grammars_for(name).matcher('{"type": "object"}', encode(name, prompt_for(name, **options)))
        tokens = encode(name, text.removesuffix("<|end|><|start|>assistant"))
        return follows(matcher, tokens) and is_allowed(matcher.allowed(), 1)

    assert allows(write(name, "Not JSON.", '{"a": 1}', []))
    assert not allows(write(name, "Not JSON.", "Not JSON.", []))
    assert not allows(write(name, "{}", "", []))
    if name.startswith("qwen"):
        assert allows("{}", enable_thinking=False)
        assert not allows(write(name, "Hm.", "{}", []), enable_thinking=False)


def test_the_client_gets_a_thought_and_then_the_call_or_the_json_that_it_demands(serve, tmp_path):
    made = tokenizer_for("qwen3.5")
    save_target("llama", tmp_path, vocab_size=len(made))
    made.save_pretrained(tmp_path)
    client = serve(tmp_path, "ngram")
    # A random model would never end its thought, or its white space.
    bias = {made.convert_tokens_to_ids("</think>"): 2, 1: 20} | {encode("qwen3.5", each)[0]: -20 for each in " \t\r\n"}
    request = {"model": "tiny", "messages": [{"role": "user", "content": "Go."}], "seed": 0, "logit_bias": bias}

    def ask(**fields):
        return client.chat.completions.create(**request, max_tokens=600, tools=[REST, PAINT], **fields)

    named = {"type": "function", "function": {"name": "paint"}}
    (choice,) = ask(tool_choice=named).choices
    (call,) = choice.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    assert (choice.finish_reason, choice.message.content, bool(choice.message.reasoning)) == ("stop", None, True)
    deltas = [chunk.choices[0].delta for chunk in ask(tool_choice=named, stream=True)]
    assert [each.function.arguments for delta in deltas for each in delta.tool_calls or []] == [call.function.arguments]
    (choice,) = ask(tool_choice="required", extra_body={"include_reasoning": False}).choices
    assert (choice.finish_reason, hasattr(choice.message, "reasoning")) == ("tool_calls", False)
    (choice,) = ask(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}).choices
    jsonschema.validate(json.loads(choice.message.content), PARAMETERS)
    assert choice.message.reasoning
    for wrong in ("any", {"type": "function", "function": {"name": "sing"}}):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            ask(tool_choice=wrong)
    broken = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "what"}}}}}
    with pytest.raises(openai.BadRequestError, match="schema"):
        client.chat.completions.create(**request, tools=[broken], tool_choice="required")
