"""Evaluating a log under its own settings."""

import json
import shutil

import pytest

import specdec
from specdec.prompts.messages import UnusableRow
from specdec.prompts.rows import read_row
from specdec.prompts.served import OptionResolver
from specdec.prompts.sources import PromptStream
from specdec.target.describe import inspect_target
from tests.engine.test_schemas import SCHEMA, response_format
from tests.tiny import PROMPTS, write_jsonl

CPU = {"dtype": "float32", "device": "cpu"}
ROWS = [
    {"temperature": 0, "max_tokens": 7},
    {"temperature": 0, "max_completion_tokens": 20, "frequency_penalty": 1.5, "repetition_penalty": 1},
    {"temperature": 0, "max_tokens": 90, "response_format": response_format()},
    {"max_tokens": 5},
]


@pytest.fixture
def target(target_folder, tmp_path):
    folder = shutil.copytree(target_folder(), tmp_path / "target")
    config = {"eos_token_id": 1, "do_sample": True, "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def log(tmp_path):
    rows = [{"request": {"messages": [{"role": "user", "content": PROMPTS[n]}], **row}} for n, row in enumerate(ROWS)]
    return write_jsonl(tmp_path / "log.jsonl", rows)


def test_each_request_gets_the_flags_settings_then_its_rows_then_the_configs(trained, target, log, caplog):
    report = specdec.evaluate(target, trained / "head", log, batch_size=2, presence_penalty=0.5, **CPU)
    (result,), model = report.results, specdec.load(target, **CPU)
    assert "left out" not in caplog.text
    own = [{"max_new_tokens": 7}, {"max_new_tokens": 20, "frequency_penalty": 1.5, "repetition_penalty": 1}]
    own.append({"max_new_tokens": 90, "response_format": response_format()})
    for prompt, options, output in zip(PROMPTS, own, result.outputs, strict=False):
        expected = model.generate(prompt, **{"temperature": 0, "presence_penalty": 0.5} | options)
        assert output["token_ids"] == expected.token_ids
    assert (len(result.outputs[3]["token_ids"]), result.identical_outputs, result.temperature) == (5, 1, 0)
    assert {name: group.prompt_count for name, group in result.by_setting.items()} == {
        **{"greedy": 3, "temperature 0.6": 1, "top_k 20": 1, "json_schema": 1, "frequency_penalty 1.5": 1},
        **{"presence_penalty 0.5": 4, "repetition_penalty 1.3": 3},
    }
    assert list(result.by_answer_position)[:2] == ["1-16", "17-32"]
    assert result.engine_accept_length < result.accept_length
    assert "colour" not in json.dumps(report.fields())


def test_a_flag_wins_even_when_it_gives_the_default(cli, trained, target, log, tmp_path):
    flags = ["--as-served", "--temperature=0", "--max-new-tokens=3", "--json", tmp_path / "r.json", "--save-outputs"]
    status, output, _ = cli("eval", "--target", target, "--drafter", trained / "head", "--prompts", log, *flags, "-v")
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (status, "by setting" in output, result["by_setting"]["greedy"]["prompt_count"]) == (0, True, 4)
    assert {len(each["token_ids"]) for each in result["outputs"]} == {3}


def test_the_rows_and_the_config_can_be_ignored(trained, target, log):
    (result,) = specdec.evaluate(target, trained / "head", log, max_new_tokens=4, as_served=False, **CPU).results
    assert (result.as_served, result.temperature, result.by_setting) == (False, 0, {})


ASKED = {"messages": [{"role": "user", "content": "Why?"}]}


@pytest.mark.parametrize(
    ("row", "config", "as_served", "temperature"),
    [
        (ASKED, {}, None, 0),
        (ASKED, {"repetition_penalty": 1.1}, None, 0),
        (ASKED, {}, True, 1),
        (ASKED, {"do_sample": True, "top_k": 64}, None, 1),
        (ASKED, {"temperature": 0.6}, None, 0.6),
        (ASKED | {"model": "m"}, {}, None, 1),
        (ASKED | {"max_tokens": 3}, {}, None, 1),
        ({"body": ASKED}, {}, None, 1),
        ({"body": ASKED}, {"temperature": 0.6}, None, 0.6),
        (ASKED | {"temperature": 0.3}, {"temperature": 0.6}, None, 0.3),
    ],
)
def test_a_request_is_sampled_and_a_plain_prompt_is_greedy(target, tmp_path, row, config, as_served, temperature):
    (target / "generation_config.json").write_text(json.dumps(config))
    log, options = write_jsonl(tmp_path / "row.jsonl", [row]), {"max_new_tokens": 3, "acceptance_only": True}
    report = specdec.evaluate(target, "ngram", log, as_served=as_served, **options, **CPU)
    assert {result.temperature for result in report.acceptance} == {temperature}


JSON = {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        (
            {"temperature": "0.5", "max_tokens": 30.0, "top_k": "-1", "stop": ""},
            {"temperature": 0.5, "max_new_tokens": 30},
        ),
        ({"extra_body": {"min_p": 0.1, "guided_json": SCHEMA}}, {"min_p": 0.1, "response_format": JSON}),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, {"response_format": JSON}),
        ({"max_output_tokens": 8, "text": {"format": JSON}}, {"max_new_tokens": 8, "response_format": JSON}),
        ({"model": "m", "format": SCHEMA, "options": {"num_predict": -1}}, {"response_format": JSON}),
        ({"options": {"repeat_penalty": 1.1}, "stop_sequences": ["a"]}, {"repetition_penalty": 1.1, "stop": ["a"]}),
        ({"logit_bias": '{"5": -3}', "stop": '["a", "b"]'}, {"logit_bias": {"5": -3}, "stop": ["a", "b"]}),
        ({"stop": "[END]", "stop_token_ids": [9]}, {"stop": "[END]", "stop_tokens": [1, 9]}),
        ({"ignore_eos": True}, {"stop_tokens": []}),
    ],
)
def test_each_apis_fields_become_options(target_folder, fields, options):
    serving = OptionResolver(inspect_target(target_folder()), {}, True)
    assert serving.options(read_row({"prompt": "Hi", **fields}).served) == {"temperature": 1.0} | options


def test_rows_that_an_engine_would_refuse_are_skipped_and_what_we_lack_is_named(target_folder, caplog):
    serving = OptionResolver(inspect_target(target_folder()), {}, True)
    for fields in ({"temperature": "warm"}, {"logit_bias": {"9999": 1}}, {"response_format": {"type": "xml"}}):
        with pytest.raises(UnusableRow):
            serving.options(fields)
    serving.options(read_row({"prompt": "Hi", "guided_regex": "a+", "min_tokens": 0, "tool_choice": "auto"}).served)
    serving.warn_about_rows("log")
    assert "3 rows of log were skipped for their settings. In the first: temperature is 'warm'" in caplog.text
    assert "set guided_regex (1). specdec cannot apply" in caplog.text


def test_a_spreadsheets_settings_read_as_the_logs_own(tmp_path):
    (tmp_path / "log.csv").write_text("Prompt;Temperature;Max Tokens;Top P\nWhy?;0,7;1.200;n/a\nHow?;NaN;64,0;0,950\n")
    serving = OptionResolver(None, {}, True)
    assert list(PromptStream(str(tmp_path / "log.csv")).converted(lambda prompt: serving.options(prompt.served))) == [
        {"temperature": 0.7, "max_new_tokens": 1200},
        {"temperature": 1.0, "max_new_tokens": 64, "top_p": 0.95},
    ]
