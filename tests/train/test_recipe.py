import re
from pathlib import Path

import pytest

from specdec import SpecdecError
from specdec.prompts.sources import read_prompts
from specdec.train.recipe_io import dump_recipe, load_recipe, parse_overrides
from tests.tiny import write_jsonl

CLEAN = "output: ~/läufe\ntarget:\n  model: a/b\ntrain:\n  lr: 0.0001\n"


def load(tmp_path, content, *arguments):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_recipe(path, parse_overrides(arguments))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0001", "1e-4"),
        CLEAN + "data:\n",
        CLEAN.replace("train:\n  lr", "train.lr"),
    ],
)
def test_a_recipe_as_people_save_it_equals_the_clean_one(tmp_path, content):
    recipe = load(tmp_path, content)
    assert recipe == load(tmp_path, CLEAN)
    assert (recipe.output, recipe.train.lr) == (Path.home() / "läufe", 1e-4)


def test_overrides_take_numbers_lists_null_and_options_and_leave_names_alone(tmp_path):
    arguments = "--train.lr 3e-3 --head.taps=[1,2] --head.draft_vocab null --head.fc_norm false --output 007"
    recipe = load(tmp_path, CLEAN, *arguments.split(), "--data.chat_options.enable_thinking", "false")
    assert (recipe.train.lr, recipe.head.taps, recipe.head.draft_vocab) == (3e-3, (1, 2), None)
    assert (recipe.head.fc_norm, recipe.output) == (False, Path("007"))
    assert recipe.data.chat_options == {"enable_thinking": False}
    assert load(tmp_path, dump_recipe(recipe)) == recipe


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (CLEAN + "  max_step: 5\n", [], "Unknown recipe key `train.max_step`. Did you mean `train.max_steps`?"),
        (CLEAN + "trian: {}\n", [], "Did you mean `train`?"),
        (CLEAN, ["--data.epochs", "2"], "Did you mean `train.epochs`?"),
        (CLEAN, ["--train.lr", "fast"], "`train.lr` cannot be 'fast'"),
        (CLEAN, ["--data.validation", "1"], "`data.validation` cannot be"),
        (CLEAN, ["--head.kind", "medusa"], "eagle3"),
        (CLEAN, ["--train.lr"], "--section.key VALUE"),
        (CLEAN + "train:\n  depth: 2\n", [], "line 6: the key 'train' appears twice"),
        (CLEAN + "\tdepth: 2\n", [], "line 6"),
        ("output: x\n", [], "lacks `target.model`"),
        ("", [], "holds no keys"),
        (CLEAN.encode("cp1252"), [], "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, arguments, message):
    with pytest.raises(SpecdecError, match=re.escape(message)):
        load(tmp_path, content, *arguments)


def test_values_mean_what_was_typed(tmp_path):
    text = "output: 2025-01-31\ntarget: {model: a/b, revision: 1.10}\ntrain: {max_steps: 0100}\n"
    recipe = load(tmp_path, text + "hub: {data_credit: 2024-13-45}\n")
    assert (recipe.output, recipe.target.revision, recipe.train.max_steps) == (Path("2025-01-31"), "1.10", 100)
    assert recipe.hub.data_credit == "2024-13-45"
    with pytest.raises(SpecdecError, match=r"`train\.max_steps` cannot be 'yes'"):
        load(tmp_path, text.replace("0100", "yes"))


def test_a_packaged_recipe_names_its_column_and_other_prompts_may_have_theirs(tmp_path):
    assert load_recipe("qwen3-8b/eagle3").data.column == ("messages",)
    path = write_jsonl(tmp_path / "p.jsonl", [{"question": "Why?"}])
    assert read_prompts(str(path), reading=load_recipe("qwen3-8b/eagle3", {"data.prompts": path}).reading).prompts
