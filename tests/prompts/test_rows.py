import json
import random
from collections import Counter

import pytest

from specdec import SpecdecError
from specdec.prompts.columns import PROMPT_COLUMNS
from specdec.prompts.keys import conversation_key
from specdec.prompts.messages import UnusableRow
from specdec.prompts.reading import Reading
from specdec.prompts.rows import read_requests, read_row
from tests.prompts.samples import CALL, REPLY, RESULT, SYSTEM, TEXT, TOOLS, USER

API_CALL = {
    "role": "assistant",
    "content": None,
    "tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}],
}


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM, USER, REPLY, USER, REPLY]}, [SYSTEM, USER, REPLY, USER]),
        ({"messages": [REPLY, USER | {"ip": "private"}], "prompt": TEXT}, [REPLY, USER]),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": TEXT}], "name": None}]}, [USER]),
        ({"messages": [USER, API_CALL, RESULT]}, [USER, CALL, RESULT]),
        ({"messages": repr([USER, CALL, RESULT, REPLY])}, [USER, CALL, RESULT]),
        ({"conversations": shared(("system", "Be brief."), ("gpt", "Hi"), ("human", TEXT))}, [SYSTEM, USER]),
        (
            {
                "conversations": shared(
                    ("human", TEXT),
                    ("function_call", '{"name": "tide", "arguments": {"port": "Brest"}}'),
                    ("observation", "high"),
                )
            },
            [USER, CALL, RESULT],
        ),
        ({"instruction": "a", "input": "b", "output": "c", "text": "abc"}, [USER | {"content": "a\n\nb"}]),
        ({"instruction": "a", "context": "b"}, [USER | {"content": "a\n\nb"}]),
        ({"instruction": TEXT, "input": "", "history": [[TEXT, "Hello."]]}, [USER, REPLY, USER]),
        ({"turns": [TEXT, "Again."], "reference": ["42"]}, [USER]),
        ({"question": TEXT, "answer": "42"}, [USER]),
        ({" Prompt": TEXT, "messages": None, "question": float("nan")}, [USER]),
        ({"prompt": [SYSTEM, USER]}, [SYSTEM, USER]),
        ({"custom_id": "1", "body": {"messages": [USER], "user": "u1"}}, [USER]),
        ({"request": json.dumps({"body": {"input": TEXT, "instructions": "Be brief."}})}, [SYSTEM, USER]),
        ({"params": {"system": [{"type": "text", "text": "Be brief."}], "messages": [USER]}}, [SYSTEM, USER]),
        ({"text": TEXT}, [USER]),
        ([SYSTEM, USER], [SYSTEM, USER]),
    ],
)
def test_the_request_is_found_and_its_answer_left_out(row, messages):
    assert read_row(row).messages == messages


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [USER | {"content": [{"type": "video_url", "video_url": {"url": "x"}}]}]}, "content is not text"),
        ({"conversations": shared(("narrator", "x"))}, "unknown role"),
        ({"conversations": []}, "empty"),
        ({"messages": [SYSTEM, REPLY]}, "empty"),
        ({"instruction": "", "input": "b"}, "empty"),
        ({"prompt": ["a", "b"]}, "without roles"),
        ({"answer": "42"}, "no prompt column"),
    ],
)
def test_a_row_without_a_prompt_is_skipped_for_its_reason(row, reason):
    with pytest.raises(UnusableRow, match=reason):
        read_row(row)


@pytest.mark.parametrize(
    ("row", "remedy", "reading", "text"),
    [
        ({"prompt": "a", "question": "b"}, "--column prompt", Reading(column=("Question",)), "b"),
        ({"messages": [USER], "prompt": "b"}, "--column messages", Reading(column=("other", "prompt")), "b"),
        ({"text": "<|im_start|>user\nb"}, "--raw", Reading(raw=True), "<|im_start|>user\nb"),
        ({"prompt": "[INST] means?"}, "--no-raw", Reading(raw=False), "[INST] means?"),
        ({"body": '{"x": {"y": "b"}'}, "not valid JSON", Reading(column=("a.b",)), None),
    ],
)
def test_an_ambiguous_row_names_the_option_that_settles_it(row, remedy, reading, text):
    with pytest.raises(SpecdecError, match=remedy):
        read_requests(row, Reading())
    if text:
        (prompt,) = read_requests(row, reading)
        assert (prompt.messages[0]["content"], bool(prompt.raw)) == (text, bool(reading.raw))


def test_a_named_column_may_be_nested_or_hold_any_text():
    for row, column in [({"log": '{"Ask": "[b"}'}, "log.ask"), ({"body": "[b"}, "body"), ({"a.b": "[b"}, "a.b")]:
        assert read_requests(row, Reading(column=(column,)))[0].messages[0]["content"] == "[b"


def test_a_log_keeps_tools_and_template_options_and_gives_a_sample_for_each_assistant_turn():
    body = {"messages": [USER, API_CALL, RESULT, REPLY, USER], "functions": [TOOLS[0]["function"]]}
    body["extra_body"] = {"chat_template_kwargs": {"enable_thinking": False}}
    row = {"request": body, "response": json.dumps({"choices": [{"message": REPLY}]}), "category": "tides"}
    prompts = read_requests(row, Reading(every_turn=True, keep_answers=True))
    assert [(len(prompt.messages), prompt.answer) for prompt in prompts] == [(1, CALL), (3, REPLY), (5, REPLY)]
    assert all((p.tools, p.options, p.category) == (TOOLS, {"enable_thinking": False}, "tides") for p in prompts)
    assert len({conversation_key(prompt) for prompt in prompts}) == 1
    assert conversation_key(prompts[0]) != conversation_key(read_row({"prompt": "other"}))


def test_any_conversation_reads_the_same_in_every_dialect():
    rng, speakers = random.Random(0), {"system": "system", "user": "human", "assistant": "gpt"}
    for _ in range(200):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randrange(3) + ["user"]
        messages = [{"role": role, "content": "x" + "".join(rng.choices("a\"'{[\\\n é<|", k=9))} for role in roles]
        logged = messages + [REPLY] * rng.randrange(2)
        rows = [
            {"messages": logged},
            {"MESSAGES ": json.dumps(logged)},
            {"messages": repr(logged)},
            {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in logged]},
            {"conversations": shared(*((speakers[each["role"]], each["content"]) for each in logged))},
            {"body": json.dumps({"messages": logged})},
        ]
        assert all(read_row(row).messages == messages for row in rows)


def test_any_json_row_is_a_request_a_counted_skip_or_a_message():
    rng, outcomes = random.Random(0), Counter()
    keys = ["role", "content", "text", "from", "value", "tool_calls", "function", "function_call", "arguments"]
    columns = [*sorted(PROMPT_COLUMNS), "tools", "system", "history", "response", "chat_template_kwargs", "category"]

    def value(depth):
        kind = rng.randrange(6 if depth else 1)
        if kind == 0:
            return rng.choice([None, 7, True, "", " ", "user", "tool", "function_call", "[", '{"a', "[1]", "<|x|>"])
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        if kind == 2:
            return json.dumps(value(depth - 1))
        if kind == 3:
            roles = rng.choices(["user", "assistant", "tool"], k=rng.randrange(4))
            return [{"role": role, "content": "a", rng.choice(keys): value(depth - 1)} for role in roles]
        return {key: value(depth - 1) for key in rng.sample(rng.choice([keys, columns]), 2)}

    for _ in range(6000):
        reading = Reading(every_turn=rng.random() < 0.5, keep_answers=rng.random() < 0.5)
        try:
            prompts = read_requests({key: value(3) for key in rng.sample(columns, rng.randint(1, 3))}, reading)
        except (UnusableRow, SpecdecError) as error:
            outcomes[type(error)] += 1
        else:
            assert all(prompt.messages[-1]["role"] in ("user", "tool") for prompt in prompts)
            assert all(isinstance(message["content"], str) for prompt in prompts for message in prompt.messages)
            outcomes["read"] += 1
    assert len(outcomes) == 3
    assert min(outcomes.values()) > 200
