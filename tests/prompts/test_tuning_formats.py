"""Rows in the shapes of fine-tuning tools give the conversation that the same row gives in OpenAI's shape."""

import json

import pytest

from specdec.prompts.messages import UnusableRow
from specdec.prompts.rows import read_row

CALLS = [{"name": "tide", "arguments": {"town": town}} for town in ("Brest", "Cork <tool_call>{}</tool_call>")]
QUESTION, RESULT = {"role": "user", "content": "When?"}, {"role": "tool", "content": "06:10"}


def valued(role, *parts):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in parts], "loss_weight": 0.0}


def in_openai_shape(text, calls, **more):
    turn = {"role": "assistant", "content": text, "tool_calls": [{"type": "function", "function": c} for c in calls]}
    return read_row({"messages": [QUESTION, turn | more, RESULT]}).messages


def test_ms_swifts_text_and_calls_are_one_turn():
    calls = [{"role": "tool_call", "content": json.dumps(call)} for call in CALLS]
    turns = [QUESTION, {"role": "assistant", "content": "I will look."}, *calls, RESULT | {"role": "tool_response"}]
    assert read_row({"messages": turns}).messages == in_openai_shape("I will look.", CALLS)
    assert read_row({"messages": [QUESTION, *calls, RESULT]}).messages == in_openai_shape("", CALLS)


@pytest.mark.parametrize(
    ("value", "text", "count"),
    [
        (json.dumps(CALLS), "", 2),
        (f"<think>\nHm.\n</think>\n\n{json.dumps(CALLS)}", "<think>\nHm.\n</think>", 2),
        (f"I will look.\n<tool_call>\n{json.dumps(CALLS[0])}\n</tool_call>", "I will look.", 1),
    ],
)
def test_llama_factorys_call_may_follow_thinking_or_text(value, text, count):
    turns = {"human": "When?", "function_call": value, "observation": "06:10"}
    row = {"conversations": [{"from": speaker, "value": said} for speaker, said in turns.items()]}
    assert read_row(row).messages == in_openai_shape(text, CALLS[:count])


@pytest.mark.parametrize("column", ["messages", "chosen_messages"])
def test_llama_factorys_parts_with_values_are_read(column):
    answer = valued("assistant", ("reasoning", "Hm."), ("text", "I will look."), ("tool_call", json.dumps(CALLS[0])))
    row = {column: [valued("user", ("text", "When?")), answer, valued("tool", ("text", "06:10"))]}
    assert read_row(row).messages == in_openai_shape("I will look.", CALLS[:1], reasoning_content="Hm.")
    assert read_row({column: [valued("user", ("image_url", "a.png"), ("text", "Who?"))]}).images == ["a.png"]


def test_ms_swifts_pairs_are_read():
    prompt = read_row(
        {"system": "S", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]}
    )
    assert ([each["content"] for each in prompt.messages], prompt.answer["content"]) == (["S", "a", "b", "c"], "d")


def test_a_question_about_a_recording_is_skipped():
    row = {"messages": [{"role": "user", "content": "<audio>What is that?"}]}
    with pytest.raises(UnusableRow, match="audio or video"):
        read_row(row | {"audios": ["a.wav"]})
    assert read_row(row | {"audios": [], "videos": None}).messages == row["messages"]
