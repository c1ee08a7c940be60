"""A row whose schema fails while it is answered is skipped, counted and named, and the job goes on."""

import json

import pytest

import specdec
from specdec.engine.failures import SCHEMA_FAILED
from tests.bad_schemas import FAILS_LATE
from tests.tiny import PROMPTS, write_jsonl


@pytest.fixture
def log(tmp_path):
    rows = [{"messages": [{"role": "user", "content": prompt}], "temperature": 0} for prompt in PROMPTS]
    rows[2]["response_format"] = FAILS_LATE
    write_jsonl(tmp_path / "log.jsonl", rows)
    return tmp_path / "log.jsonl"


@pytest.mark.parametrize("options", [{"batch_size": 1, "repeats": 2}, {"batch_size": 4}, {"acceptance_only": True}])
def test_an_evaluation_measures_the_other_rows(target_folder, log, caplog, options):
    common = {"draft_tokens": 2, "max_new_tokens": 24, "device": "cpu", "dtype": "float32"}
    report = specdec.evaluate(target_folder(), "ngram", log, **common, **options)
    result = (report.results or report.acceptance)[-1]
    assert (len(result.outputs), report.sources[str(log)]["skipped"]) == (len(PROMPTS) - 1, {SCHEMA_FAILED: 1})
    assert caplog.text.count(f"Skipped prompt 3 ({log}, line 3). A schema could not be followed") == 1


@pytest.mark.parametrize("features", ["store", "online"])
def test_a_run_trains_on_the_other_rows(recipe, log, tmp_path, caplog, features):
    keys = {"data.prompts": str(log), "data.max_new_tokens": 24, "data.features": features, "train.max_steps": 2}
    specdec.run_recipe(recipe, keys | {"output": tmp_path / "out"})
    (named,) = (tmp_path / "out" / "samples" / "failed").iterdir()
    assert PROMPTS[2] in named.read_text()
    assert f"Skipped 1 prompt {SCHEMA_FAILED}" in caplog.text
    assert f"1 {SCHEMA_FAILED}" in json.dumps(json.loads((tmp_path / "out" / "report.json").read_text())["verdicts"])
