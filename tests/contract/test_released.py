"""What has been released keeps working. released.json is what surface.py printed then, and only ever grows."""

import ast
import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

import specdec
from specdec.renamed import KEYWORDS, takes_old_keywords
from tests.contract.surface import parameters, surface
from tests.tiny import PROMPTS
from tests.train.runs import metrics, run

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text("utf-8"))


def broken_calls(old, new):
    """The parameters for which a call of the `old` signature would fail or mean something else."""

    def parsed(text):
        given = ast.parse(f"lambda {text}: 0").body[0].value.args
        defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
        every = zip(given.args + given.kwonlyargs, defaults, strict=True)
        named = {each.arg: default and ast.unparse(default) for each, default in every}
        return [each.arg for each in given.args], named | ({"**": "{}"} if given.kwarg else {})

    (old_order, before), (new_order, after) = parsed(old), parsed(new)
    moved = {name for index, name in enumerate(old_order) if new_order[index : index + 1] != [name]}
    changed = {name for name, default in before.items() if name not in after or default not in (None, after[name])}
    return moved | changed | {name for name, default in after.items() if name not in before and default is None}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        ("a, b=1, d=3, *, c=2, **more", set()),
        ("b, a=1, *, c=2, **more", {"a", "b"}),
        ("a, b=1, *, c=3, d", {"c", "d", "**"}),
    ],
)
def test_a_signature_may_only_grow(new, broken):
    assert broken_calls("a, b=1, *, c=2, **options", new) == broken


def test_every_name_flag_key_and_field_is_still_there():
    now = surface()["names"]
    lost = {owner: set(names.split()) - set(now[owner].split()) for owner, names in RELEASED["names"].items()}
    assert not {owner: names for owner, names in lost.items() if names}
    assert all(getattr(specdec, name) for name in specdec.__all__)


def test_every_function_is_at_its_path_and_takes_the_same_calls():
    names = {new: old for old, new in KEYWORDS.items()}
    now = {name: parameters(resolve_name(name), names) for name in RELEASED["parameters"]}
    broken = {name: broken_calls(old, now[name]) for name, old in RELEASED["parameters"].items()}
    assert not {name: own for name, own in broken.items() if own}


def test_a_renamed_parameter_is_taken_under_either_name():
    function = takes_old_keywords(lambda context, params, tree_mask: (context, params, tree_mask))
    assert function(scene=1, lineage=3, ask=2) == function(1, 2, tree_mask=3) == (1, 2, 3)


@pytest.mark.parametrize("name", ["MlpHead", "AttendingHead"])
def test_an_outside_drafter_and_objective_agree_learn_and_draft(recipe, target_folder, name):
    kind = f"tests.contract.outside:{name}"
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


def test_every_option_of_a_model_is_taken(trained):
    model = specdec.load(None, trained / "head", dtype="float32", device="cpu", mode="eager", chat_options={})
    options = {"max_new_tokens": 9, "draft_tokens": 2, "tree_nodes": None, "draft_rule": "best", "stop_tokens": []}
    options |= {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 3}
    whole = model.generate([{"role": "user", "content": PROMPTS[0]}], **options)
    assert (whole.finish, len(whole.token_ids)) == ("length", 9)
    assert "".join(text for text, _ in model.stream(PROMPTS[0], **options)) == whole.text
    with pytest.raises(specdec.SpecdecError) as refusal:
        model.generate(PROMPTS[0], temperature=-1)
    assert isinstance(refusal.value, ValueError)
