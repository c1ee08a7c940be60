"""Damaged files are noticed, and rebuilt where they can be. Resuming does not depend on how prompts render."""

import json
import shutil

import pytest
import torch

from specdec import SpecdecError
from specdec.prompts.template import Template
from specdec.support.tensor_files import is_intact, write_tensors
from tests.tiny import PROMPTS, ROOT, write_jsonl
from tests.train.runs import count_calls, report, run, shard_bytes, weights

pytestmark = pytest.mark.usefixtures("undrawn_charts")


def zero_the_end(path):
    content = path.read_bytes()
    kept = len(content) - min(len(content) // 3, 2000)
    path.write_bytes(content[:kept].ljust(len(content), b"\0"))


def cut(path):
    path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("samples/0*", zero_the_end),
        ("samples/0*", cut),
        ("features/*.bin", zero_the_end),
        ("samples/seconds/*", lambda path: path.write_text("")),
        ("metrics.jsonl", lambda path: path.write_bytes(b'{"st\n\xff\n[]\n' + path.read_bytes())),
    ],
)
def test_what_can_be_rebuilt_is_and_training_goes_on_as_if_nothing_happened(recipe, pattern, damage):
    for name in ("whole", "run"):
        folder = run(recipe, name, data__features="store", train__max_steps=2)
    damage(sorted(folder.glob(pattern))[0])
    whole, repaired = (run(recipe, name, data__features="store", train__max_steps=4) for name in ("whole", "run"))
    assert shard_bytes(repaired) == shard_bytes(whole)
    torch.testing.assert_close(weights(repaired), weights(whole), atol=2e-2, rtol=0)
    assert report(repaired)["training"]["resumed_from_step"] == 2


@pytest.mark.parametrize("damage", [zero_the_end, lambda path: path.unlink()])
def test_lost_head_weights_are_written_again_from_the_state(recipe, damage):
    before = weights(folder := run(recipe))
    damage(folder / "head" / "model.safetensors")
    torch.testing.assert_close(weights(run(recipe)), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("state/*", zero_the_end),
        ("samples/index.safetensors", zero_the_end),
        ("samples/manifest.json", lambda path: path.write_text(path.read_text().replace('"count"', '"cound"'))),
        ("run.json", lambda path: path.write_text(path.read_text().replace('"dtype"', '"dtypo"'))),
    ],
)
def test_what_cannot_be_rebuilt_is_named_and_left_alone(recipe, pattern, damage):
    damage(path := sorted(run(recipe, target__dtype="auto").glob(pattern))[0])
    before = path.read_bytes()
    with pytest.raises(SpecdecError, match=f"{path.name} is damaged"):
        run(recipe, train__max_steps=50, target__dtype="auto")
    assert path.read_bytes() == before


@pytest.fixture
def other_rendering(monkeypatch):
    def change():
        render = Template.render
        monkeypatch.setattr(Template, "render", lambda *args: "Tomorrow." + render(*args))

    return change


def test_a_run_resumes_and_grows_without_rendering_its_prompts_again(recipe, monkeypatch, other_rendering):
    first = shard_bytes(run(recipe, stage="sample", data__limit=5))
    other_rendering()
    rendered = count_calls(monkeypatch, Template, "render")
    grown = shard_bytes(run(recipe, stage="sample", data__limit=7))
    assert grown[: len(first)] == first and len(grown) > len(first)
    assert {call[1].messages[0]["content"] for call in rendered} & set(PROMPTS[:5]) == set()


@pytest.mark.parametrize(
    "change", [lambda rows: rows[1:], lambda rows: [{"prompt": "New"}, *rows], lambda rows: rows[::-1]]
)
def test_other_prompts_are_refused(recipe, change):
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    path = write_jsonl(recipe.parent / "p.jsonl", rows)
    run(recipe, stage="sample", data__prompts=path)
    for changed in (change(rows), [row | {"system": "Be brief."} for row in rows]):
        write_jsonl(path, changed)
        with pytest.raises(SpecdecError, match="no longer begins with"):
            run(recipe, data__prompts=path)


def test_a_run_of_the_first_release_resumes_under_other_rendering(tmp_path, monkeypatch, other_rendering, caplog):
    shutil.copytree(ROOT / "tests" / "stored" / "1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    # As if that release had skipped one row, which can be read now.
    manifest, prompts = tmp_path / "run" / "samples" / "manifest.json", tmp_path / "prompts.jsonl"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"skipped": {"unknown role": 1}}))
    prompts.write_text('{"question": [[{"role": "user", "content": "New"}]]}\n' + prompts.read_text())
    before, steps = shard_bytes(tmp_path / "run"), report(tmp_path / "run")["training"]["steps"]
    other_rendering()
    folder = run(tmp_path / "recipe.yaml", train__max_steps=steps + 1)
    assert (shard_bytes(folder), report(folder)["training"]["resumed_from_step"]) == (before, steps)
    assert "1 usable prompts stand where this run skipped rows" in caplog.text


def test_equal_tensors_give_equal_files(tmp_path):
    files = set()
    for _ in range(8):
        write_tensors(tmp_path / "file", {"π": torch.ones(3)}, {"format": "pt", "note": 'a "b"\n\x1b é'})
        files.add((tmp_path / "file").read_bytes())
    assert len(files) == 1
    assert is_intact(tmp_path / "file")
