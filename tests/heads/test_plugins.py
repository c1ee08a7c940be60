"""The example in docs/examples/, used as docs/extending.md says."""

import json
import re
import sys

import pytest
import torch

import specdec
from specdec import SpecdecError
from specdec.heads.eagle3 import Eagle3Head
from specdec.heads.io import find_head, save_head
from specdec.train.objectives.unrolled import UnrolledObjective
from tests.tiny import PROMPTS, ROOT, open_target, random_head
from tests.train.runs import command, metrics, run, weights

KIND, LOSS = "my_drafting:GatedHead", "my_drafting:log_acceptance"


@pytest.fixture(autouse=True)
def in_the_examples_folder(monkeypatch):
    monkeypatch.chdir(ROOT / "docs" / "examples")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    for module in ("my_drafting", "my_drafters"):
        sys.modules.pop(module, None)


def test_the_example_learns_and_its_head_loads_only_when_the_user_opts_in(cli, recipe, tmp_path):
    keys = {"head__kind": KIND, "train__loss": LOSS, "head__options": "{gate_width: 8}", "train__max_steps": 40}
    keys |= {"data__temperature": 0, "data__validation": 0, "data__limit": 2, "head__draft_vocab": 250}
    assert cli(*command(recipe, **keys))[0] == 0
    run, report = tmp_path / "run", tmp_path / "report.json"
    assert weights(run)["gate.0.weight"].shape == (8, 64)
    assert find_head(run / "head").config.specdec.depth == 4
    assert metrics(run)[-1]["loss"] < 0.8 * metrics(run)[0]["loss"]

    del sys.modules["my_drafting"]
    evaluate = ["eval", "--drafter", run / "head", "--prompts", tmp_path / "prompts.jsonl", "--device=cpu"]
    evaluate += ["--max-new-tokens=12", "--dtype=float32", "--json", report]
    status, _, error = cli(*evaluate)
    assert (status, "--plugin my_drafting" in error, "my_drafting" in sys.modules) == (2, True, False)
    assert cli(*evaluate, "--plugin=my_drafting")[0] == 0
    assert json.loads(report.read_text())["results"][0]["accept_length"] > 1.1

    assert "Set head.kind to eagle3" in cli("export", run / "head", tmp_path / "out", "--format=vllm")[2]
    assert cli("push", run / "head", "ada/head", "--dry-run", "--out", tmp_path / "published")[0] == 0
    assert "--plugin my_drafting" in (tmp_path / "published" / "README.md").read_text()
    assert f"kind: {KIND}" in (tmp_path / "published" / "recipe.yaml").read_text()


@pytest.mark.parametrize(("kind", "message"), [("planted:Head", "--plugin planted"), ("json:loads", "not a kind")])
def test_a_heads_config_runs_no_code_even_from_the_current_folder(target_folder, tmp_path, monkeypatch, kind, message):
    save_head(random_head(open_target(target_folder())), tmp_path, torch.float32)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"kind": "eagle3"', f'"kind": "{kind}"'))
    (tmp_path / "planted.py").write_text("open('ran', 'w').close()")
    monkeypatch.chdir(tmp_path)
    sys.path.append(str(tmp_path))
    with pytest.raises(SpecdecError, match=message):
        specdec.load(drafter=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_manuals_check_passes(target_folder):
    (example,) = re.findall(r"```python\n(import specdec\n.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    names = {}
    exec(example.replace('{"head.kind"', f'{{"target.model": "{target_folder()}", "head.kind"'), names)
    assert 0 < names["gap"] < 1e-3


class Peeking(UnrolledObjective):
    def deeper_inputs(self, tokens, previous):
        return tokens.roll(-1, 1), previous


class PeekingHead(Eagle3Head):
    objective = Peeking


def test_the_check_finds_a_head_that_trains_on_its_answer(recipe):
    with pytest.raises(SpecdecError, match="first at draft 2 of round 1"):
        specdec.check_parity(recipe, {"head.kind": f"{__name__}:PeekingHead"})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"head__kind": "missing:Head"}, "module missing cannot be loaded"),
        ({"head__kind": "my_drafting:Gated"}, "defines no Gated"),
        ({"head__kind": LOSS}, "not a kind of head"),
        ({"head__kind": "specdec.heads.tapped:TappedHead"}, "Define its engine_keys, forward, project"),
        ({"head__kind": KIND, "head__options": "{width: 3}"}, "It takes gate_width"),
        ({"head__kind": KIND, "head__options": "{gate_width: 0}"}, "cannot take its gate_width"),
        ({"head__kind": "dflash", "head__markov_rank": 8}, "head.markov_rank does not apply to DFlash"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(cli, recipe, keys, message):
    status, _, error = cli(*command(recipe, **keys))
    assert (status, message in error, (recipe.parent / "run").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["MlpHead", "AttendingHead"])
def test_the_example_drafter_and_objective_agree_learn_and_draft(recipe, target_folder, name):
    kind = f"my_drafters:{name}"
    assert specdec.check_parity(recipe, {"head.kind": kind}) < 1e-3
    keys = {"data__temperature": 0, "data__validation": 0, "data__limit": 2, "head__draft_vocab": None}
    folder = run(recipe, head__kind=kind, train__max_steps=60, **keys)
    assert ("decay" in metrics(folder)[0]) == (name == "AttendingHead")
    setting = {"dtype": "float32", "device": "cpu"}
    plain, model = (specdec.load(target_folder(), drafter, **setting) for drafter in (None, folder / "head"))
    expected = [each.token_ids for each in plain.generate_batch(PROMPTS[:2], max_new_tokens=12)]
    for options in ({"draft_tokens": 3}, {"draft_tokens": 3, "tree_nodes": 6}):
        answers = model.generate_batch(PROMPTS[:2], max_new_tokens=12, **options)
        assert [each.token_ids for each in answers] == expected
        assert min(each.accept_length for each in answers) > 2
