"""With no option given, a run destroys nothing of the user's and shows nobody their prompts."""

import os
import shutil
import stat

import pytest

import specdec
from specdec.publish.records import read_records
from tests.tiny import PROMPTS
from tests.train.runs import command, run

pytestmark = pytest.mark.usefixtures("undrawn_charts")


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable_by_others(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & stat.S_IROTH]
    return {str(path.relative_to(folder)) for path in files if path.stat().st_size and "seconds" not in path.parts}


def test_a_head_follows_the_umask_and_whatever_holds_prompts_is_its_owners(cli, recipe, tmp_path, usual_umask):
    prompts = tmp_path / "prompts.jsonl"
    folder = run(recipe, data__features="store", eval__prompts=prompts)
    assert readable_by_others(folder) == {
        *("head/config.json", "head/model.safetensors", "features/manifest.json"),
        *("recipe.yaml", "run.json", "metrics.jsonl", "report.json", "report.html"),
    }
    specdec.export_head(folder / "head", tmp_path / "exported")
    assert readable_by_others(tmp_path / "exported") == {"config.json", "model.safetensors"}
    out, asked = (
        tmp_path / "out",
        ["--drafter", folder / "head", "--prompts", prompts, "--limit=1", "--max-new-tokens=4"],
    )
    assert (
        cli("eval", *asked, "--save-outputs", "--json", out / "a.json", "--samples=1", "--html", out / "a.html")[0] == 0
    )
    assert cli("compare", folder / "report.json", out / "a.json", "--json", out / "b.json")[0] == 0
    assert cli("prompts", prompts, "--json", out / "c.json")[0] == 0
    assert (len(list(out.iterdir())), readable_by_others(out)) == (4, set())


def test_a_page_quotes_only_builtin_prompts_unless_it_is_asked(recipe, tmp_path):
    keys = {"eval__prompts": ["builtin", tmp_path / "prompts.jsonl"]}
    page = (run(recipe, **keys) / "report.html").read_text()
    assert (page.count('class="sample"'), [prompt for prompt in PROMPTS if prompt in page]) == (2, [])
    assert PROMPTS[0] in (run(recipe, stage="eval", eval__samples=1, **keys) / "report.html").read_text()


def test_a_finished_head_outlives_a_new_training_in_its_folder(recipe):
    folder = run(recipe)
    before = {name: (folder / name).read_bytes() for name in ("head/model.safetensors", "report.json", "recipe.yaml")}
    shutil.rmtree(folder / "state")
    run(recipe, train__max_steps=1)
    (kept,) = (folder / "earlier").iterdir()
    assert {name: (kept / name).read_bytes() for name in before} == before
    assert (folder / "head" / "model.safetensors").read_bytes() != before["head/model.safetensors"]
    run(recipe, train__max_steps=2)
    assert list((folder / "earlier").iterdir()) == [kept]


def test_a_users_own_recipe_in_the_run_folder_stays_as_it_is(recipe, tmp_path):
    (own := tmp_path / "run" / "recipe.yaml").parent.mkdir()
    own.write_text(text := "# As agreed in March.\n" + recipe.read_text())
    for steps in (1, 2):
        specdec.run_recipe(own, {"train.max_steps": steps})
        assert own.read_text() == text
        assert read_records(tmp_path / "run" / "head")[0]["train"]["max_steps"] == steps


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "run.json", "report.html", "head/notes.txt", "samples/00000.safetensors"]
)
def test_another_programs_files_are_not_overwritten(cli, recipe, tmp_path, name):
    (theirs := tmp_path / "run" / name).parent.mkdir(parents=True)
    theirs.write_text("{}")
    status, _, error = cli(*command(recipe))
    assert (status, f"overwrite its {name.partition('/')[0]}" in error, theirs.read_text()) == (2, True, "{}")


def test_an_output_flag_replaces_only_an_earlier_output(cli, recipe, tmp_path):
    prompts, text = tmp_path / "prompts.jsonl", recipe.read_text()
    for words in (["prompts", prompts, "--json"], ["eval", "--drafter=ngram", "--html"]):
        status, _, error = cli(*words, recipe)
        assert (status, "so it is kept" in error, recipe.read_text()) == (2, True, text)
    assert [cli("prompts", prompts, "--json", tmp_path / "listing.json")[0] for _ in range(2)] == [0, 0]


def test_wandb_gets_neither_the_command_line_nor_the_prompts_parts(recipe, monkeypatch):
    monkeypatch.setattr("sys.argv", ["specdec", "train", "--data.server", "http://ada:hunter2@127.0.0.1"])
    folder = run(recipe, train__wandb="project", data__stop="hunter2")
    recorded = b"".join(path.read_bytes() for path in (folder / "wandb").rglob("*") if path.is_file())
    assert (b"gradient_norm" in recorded, b"hunter2" in recorded) == (True, False)
