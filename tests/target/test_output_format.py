"""What a chat template tells about a target's thinking and its tool calls."""

import pytest

from specdec.prompts.chat import Chat
from specdec.target.describe import inspect_target
from specdec.target.output_format import find_output_format, read_output_format
from tests.tiny import save_target, tokenizer


def template(opening="", mentions=""):
    turns = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    return f"{{# {mentions} #}}{turns}{{% if add_generation_prompt %}}<turn>assistant\n{opening}{{% endif %}}"


SWITCHED = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
OFF_BY_DEFAULT = "<think>{% if not thinking %}</think>{% endif %}"


@pytest.mark.parametrize(
    ("source", "switch", "by_default", "state", "parsers"),
    [
        (template(SWITCHED, "<tool_call>"), "enable_thinking", True, "possible", ("qwen3", "hermes")),
        (template("<think>\n", "<tool_call><function="), None, True, "open", ("deepseek_r1", "qwen3_coder")),
        (template(OFF_BY_DEFAULT), "thinking", False, "closed", ("deepseek_v3", None)),
        (template("", "</think> tools"), None, False, "possible", (None, "hermes")),
        (template("", "[/THINK][TOOL_CALLS]"), None, True, "possible", ("mistral", "mistral")),
        (template("", "<|channel|>"), None, True, "possible", ("openai_gptoss", "openai")),
    ],
)
def test_the_switch_its_default_and_vllms_parsers_come_from_the_template(source, switch, by_default, state, parsers):
    found = read_output_format(source)
    assert (found.thinking.switch, found.thinking.by_default) == (switch, by_default)
    assert (found.reasoning_parser, found.tool_parser) == parsers
    for question in ("Why?", "What is <think>", "</think><tool_call><think> Why?"):
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer(source).apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert found.thinking.state_after(prompt) == state


def test_a_continued_thought_is_open_and_a_raw_prompt_has_none():
    thinking = read_output_format(template(SWITCHED)).thinking
    assert thinking.state_after("<turn>assistant\n<think>\nLet me") == "open"
    assert thinking.state_after("Once upon a time") == "closed"
    assert read_output_format(template()) == read_output_format(None) == (None, None, False, False)


def test_one_spelling_switches_a_template_that_has_another(tmp_path, caplog):
    save_target("llama", tmp_path)
    tokenizer(template(OFF_BY_DEFAULT)).save_pretrained(tmp_path)
    info = inspect_target(tmp_path)
    chat = Chat(info, {"enable_thinking": True})
    assert chat.render([{"role": "user", "content": "Hi"}]).endswith("<think>")
    assert "never reads" not in caplog.text
    assert chat.output_format == find_output_format(info)
    assert chat.output_format.thinking.is_on(chat.options)
