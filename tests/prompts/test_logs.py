"""Request logs and public data sets, in the shapes in which they are published."""

import json
import random

import pytest

from specdec import SpecdecError
from specdec.prompts.chat import Chat
from specdec.prompts.messages import UnusableRow
from specdec.prompts.reading import Reading
from specdec.prompts.rows import read_requests, read_row
from specdec.prompts.sources import PromptStream, read_prompts
from specdec.target.describe import inspect_target
from tests.prompts.samples import CALL, REPLY, RESULT, SYSTEM, TEXT, TOOLS, USER, texts
from tests.tiny import write_jsonl

TIDE, KEEP = TOOLS[0]["function"], Reading(keep_answers=True)
CALLED = CALL | {"tool_calls": [{"id": "c", **CALL["tool_calls"][0]}]}
EXCHANGE = [USER, CALLED, RESULT | {"tool_call_id": "c"}]
CALL_ITEM = {"type": "function_call", "call_id": "c", "name": "tide", "arguments": '{"port": "Brest"}'}
SHAPES = {
    "BFCL": ({"question": [[SYSTEM, USER], [USER]], "function": [TIDE]}, [SYSTEM, USER], TOOLS),
    "BFCL, first version": ({"question": TEXT, "function": TIDE}, [USER], TOOLS),
    "xLAM": ({"query": TEXT, "tools": json.dumps([TIDE]), "answers": "[]"}, [USER], TOOLS),
    "Hermes": (
        {"conversations": [{"from": "system", "value": "<tools></tools>"}, USER], "tools": json.dumps(TOOLS)},
        [SYSTEM | {"content": "<tools></tools>"}, USER],
        None,
    ),
    "Glaive": (
        {
            "system": "SYSTEM: Be brief.\n",
            "chat": f"USER: {TEXT}\n\n\nASSISTANT: Hello. <|endoftext|>\n\n\n"
            "FUNCTION RESPONSE: high\n\n\nASSISTANT: So.",
        },
        [SYSTEM, USER, REPLY, RESULT],
        None,
    ),
    "hh-rlhf": ({"chosen": f"\n\nHuman: {TEXT}\n\nAssistant: Hello.\n\nHuman: {TEXT}"}, [USER, REPLY, USER], None),
    "Guanaco": ({"text": f"### Human: {TEXT}### Assistant: Hello."}, [USER], None),
    "Arena-Hard": ({"turns": [{"content": TEXT}]}, [USER], None),
    "Capybara": ({"conversation": [{"input": TEXT, "output": "Hello."}] * 2}, [USER, REPLY, USER], None),
    "UltraChat": ({"prompt": f" {TEXT.upper()}", "messages": [USER, REPLY]}, [USER], None),
    "OpenAssistant": ({"text": TEXT, "role": "prompter", "parent_id": None}, [USER], None),
    "messages as text": ({"messages": [json.dumps(USER)], "tools": [json.dumps(TOOLS[0])]}, [USER], TOOLS),
    "code": ({"prompt": TEXT, "function": "def tide(): ..."}, [USER], None),
    "Responses API": (
        {
            "input": [USER, CALL_ITEM, {"type": "function_call_output", "call_id": "c", "output": "high"}],
            "tools": [{"type": "function", **TIDE}],
        },
        EXCHANGE,
        TOOLS,
    ),
    "Messages API": (
        {
            "messages": [
                USER,
                REPLY | {"content": [{"type": "tool_use", "id": "c", "name": "tide", "input": {"port": "Brest"}}]},
                USER | {"content": [{"type": "tool_result", "tool_use_id": "c", "content": "high"}]},
            ],
            "tools": [{"name": "tide", "description": "Tides.", "input_schema": {"type": "object"}}],
        },
        EXCHANGE,
        TOOLS,
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_published_shape_gives_its_conversation_and_tools(name):
    row, messages, tools = SHAPES[name]
    (prompt,) = read_requests(row, Reading())
    assert (prompt.messages, prompt.tools) == (messages, tools)


def test_replies_in_a_tree_are_no_prompts_and_typed_text_is_never_parsed():
    with pytest.raises(UnusableRow, match="within a conversation"):
        read_row({"text": "Hello.", "role": "assistant", "parent_id": "1"})
    for text in (json.dumps([USER]), "\n\nHuman: a\n\nAssistant: b"):
        assert read_row({"prompt": text}).messages == [USER | {"content": text}]
        assert read_requests({"request": {"input": text}}, Reading())[0].messages == [USER | {"content": text}]
    assert read_requests({"url": "/v1/completions", "body": {"prompt": "Once"}}, Reading())[0].raw


def chunks(*deltas, end="stop"):
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas] + [{"delta": {}, "finish_reason": end}]
    return [{"choices": [choice]} for choice in choices]


def events(items):
    return "".join(f"data: {json.dumps(item)}\n\n" for item in items) + "data: [DONE]\n"


def whole(end="stop", **more):
    return {"choices": [{"message": REPLY, "finish_reason": end, "stop_reason": "###"}], **more}


SPOKEN = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]}
PIECES = [{"index": 0, "id": "c", "function": {"name": "tide", "arguments": '{"port": '}}]
PIECES += [{"index": 0, "function": {"arguments": '"Brest"}'}}]


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        (whole(), REPLY),
        ({"status_code": 200, "body": json.dumps(whole())}, REPLY),
        (chunks({"role": "assistant", "content": "Hel"}, {"content": "lo."}), REPLY),
        (events(chunks({"content": "Hel"}, {"content": "lo."})), REPLY),
        (chunks(*({"tool_calls": [piece]} for piece in PIECES), end="tool_calls"), CALLED),
        ({"status": "completed", "error": None, "output": [SPOKEN]}, REPLY),
        ({"output": [{"type": "reasoning", "summary": [{"text": "Hm."}]}, CALL_ITEM]}, CALLED | {"reasoning": "Hm."}),
        (events([{"response": {"status": "in_progress"}}, {"response": {"output": [SPOKEN]}}]), REPLY),
        ('{"output": 3}', REPLY | {"content": '{"output": 3}'}),
    ],
)
def test_an_answer_is_read_from_any_response(response, answer):
    (prompt,) = read_requests({"request": {"messages": [USER]}, "response": response}, KEEP)
    assert (prompt.answer, prompt.origin.fault) == (answer, None)


@pytest.mark.parametrize(
    ("logged", "reason"),
    [
        ({"status": 500, "response": "Internal Server Error"}, "failed"),
        ({"status": "429 Too Many Requests", "response": "Slow down"}, "failed"),
        ({"response": json.dumps({"error": {"message": "Rate limit"}})}, "failed"),
        ({"response": {"status_code": 503, "body": "Busy"}}, "failed"),
        ({"response": [*chunks({"content": "Hel"})[:1], {"error": "died"}]}, "failed"),
        ({"response": whole("length")}, "not finished"),
        ({"response": whole("abort")}, "not finished"),
        ({"response": "Hel", "finish_reason": "content_filter"}, "not finished"),
        ({"response": chunks({"content": "Hel"})[:1]}, "not finished"),
        ({"response": json.dumps(whole())[:-9]}, "not finished"),
        ({"response": {"status": "incomplete", "output": [SPOKEN]}}, "not finished"),
        ({"response": whole(model="gpt-4o")}, "answered by gpt-4o"),
        ({"response": "Hi", "model": "vicuna-13b"}, "answered by vicuna-13b"),
    ],
)
def test_only_answers_that_the_target_finished_are_kept_and_a_retry_is_no_repeat(
    tmp_path, target_folder, logged, reason
):
    request = {"request": {"messages": [USER]}}
    path = write_jsonl(tmp_path / "p.jsonl", [request | logged, request | {"response": whole(model="org/llama")}])
    stream, chat = PromptStream(str(path), unique=True, reading=KEEP), Chat(inspect_target(target_folder()))
    assert [each.prompt.answer for each in chat.stream(stream, 200, "")] == [REPLY]
    assert [reason in each for each in stream.skipped] == [True]
    assert len(read_prompts(str(path)).prompts) == 2


def test_a_target_under_an_alias_is_named_with_server_model(cli, tmp_path, target_folder):
    path = write_jsonl(tmp_path / "p.jsonl", [{"messages": [USER], "response": whole(model="prod")}])
    command = ["prompts", path, "--keep-answers", "--target", target_folder()]
    status, _, error = cli(*command)
    assert (status, "--server-model" in error) == (2, True)
    assert cli(*command, "--server-model", "prod")[0] == 0


def test_placeholders_are_skipped_and_a_text_that_dominates_is_named(tmp_path, caplog):
    marker = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING SPECDEC_BENCH"
    real = [f"What does [deleted] mean, {number}?" for number in range(200)] + ["See the original."] * 50
    rows = [{"turns": [text]} for text in (marker, "[deleted]", "<REDACTED>", *real)]
    found = read_prompts(str(write_jsonl(tmp_path / "p.jsonl", rows)))
    assert (texts(found), found.skipped) == (real, {"a placeholder": 3})
    assert "'See the original.'. If that is a placeholder" in caplog.text


def test_any_change_to_a_row_gives_prompts_a_skip_or_a_message():
    rng, read = random.Random(0), 0
    responses = [whole(), chunks({"content": "a"}, {"tool_calls": PIECES}), {"output": [SPOKEN, CALL_ITEM]}]

    def changed(value):
        if rng.random() < 0.04:
            return rng.choice([None, 1, "", "[", '[{"role":', [], [[]], [1], {}, {"type": []}, [{"role": {}}], True])
        if isinstance(value, dict):
            return {key: changed(inner) for key, inner in value.items()}
        return [changed(inner) for inner in value] if isinstance(value, list) else value

    for _ in range(8000):
        row = changed(rng.choice(list(SHAPES.values()))[0] | {"response": rng.choice(responses), "status": 200})
        try:
            read += len(read_requests(rng.choice([row, {"body": row}]), KEEP))
        except (UnusableRow, SpecdecError):
            continue
    assert 2000 < read < 7500
