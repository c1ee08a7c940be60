"""A Hub target is known by its weight files, and not by its commit."""

import pytest

import specdec
from specdec.api import Setup
from tests.publish.hub import Repo
from tests.tiny import save_target
from tests.train.runs import report, run

NAME = "ada/target"


@pytest.fixture
def repo(hub, target_folder):
    hub.repos[NAME] = Repo(False, {path.name: path.read_bytes() for path in target_folder().iterdir()})
    return hub.repos[NAME]


def test_a_commit_to_the_readme_stops_no_run_and_raises_no_warning(repo, recipe, target_folder, caplog):
    keys = {"target__model": NAME, "data__features": "store"}
    head, trained_at = run(recipe, **keys) / "head", repo.sha
    repo.files["README.md"] = b"Our fine model."
    assert Setup.of(None, [head]).info.revision == trained_at
    assert Setup.of(NAME, [head]).info.revision == repo.sha
    Setup.of(target_folder(), [head])
    assert "was trained for" not in caplog.text
    assert report(run(recipe, train__max_steps=7, **keys))["training"]["resumed_from_step"] == 6


def test_other_weights_are_noticed_and_a_head_loads_its_own(repo, recipe, tmp_path, caplog):
    head = run(recipe, target__model=NAME) / "head"
    before = specdec.load(drafter=head, device="cpu").generate("Hi", max_new_tokens=8)
    repo.files["model.safetensors"] = (
        save_target("llama", tmp_path / "new", seed=1) / "model.safetensors"
    ).read_bytes()
    assert specdec.load(drafter=head, device="cpu").generate("Hi", max_new_tokens=8).text == before.text
    assert "was trained for" not in caplog.text
    Setup.of(NAME, [head])
    assert "was trained for" in caplog.text
    with pytest.raises(specdec.SpecdecError, match="its weights"):
        run(recipe, target__model=NAME)
