"""Answers under a `response_format`: valid, the same with and without drafts, and faster where tokens are forced."""

import json
import sys
from collections import Counter
from dataclasses import replace

import jsonschema
import pytest
from scipy.stats import chi2_contingency

import specdec
from specdec.api import Setup
from specdec.engine.engine import Engine
from specdec.engine.options import make_params
from specdec.report.metrics import Acceptance
from specdec.target import grammar
from tests.oracle import set_costs
from tests.tiny import open_target, random_prompts, tokenizer

SCHEMA = {
    "type": "object",
    "properties": {
        "colour": {"enum": ["red", "green", "grey"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "note": {"type": "string", "maxLength": 3},
    },
    "required": ["colour", "count", "note"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_pattern": " ?"},  # A random model would never leave white space.
}


def response_format(schema=SCHEMA):
    return {"type": "json_schema", "json_schema": {"name": "thing", "schema": schema}}


@pytest.fixture(scope="module")
def engine_for(trained, target_folder):
    target = open_target(target_folder())

    def build(name, **options):
        if not name:
            return Engine(target)
        name = name.replace("HEAD", str(trained / "head")).replace("TARGET", str(target_folder()))
        return Engine(target, Setup.of(target_folder(), [name]).drafters[0].build(target), **options)

    return build


def require_valid(answers):
    for answer in answers:
        assert answer.finish == "stop"
        jsonschema.validate(json.loads(tokenizer().decode(answer.token_ids[:-1])), SCHEMA)


@pytest.mark.parametrize("temperature", [0, 1.2])
@pytest.mark.parametrize(
    ("name", "length", "nodes"),
    [("HEAD", 4, None), ("model:TARGET", 3, 8), ("ngram", 5, None), ("HEAD+suffix", "auto", None)],
)
def test_every_answer_passes_its_schema_and_is_the_plain_one(engine_for, monkeypatch, name, length, nodes, temperature):
    set_costs(monkeypatch, 0.02)
    options = {"draft_tokens": length, "tree_nodes": nodes, "draft_rule": "best", "temperature": temperature}
    free = make_params(80, batch_size=4, repetition_penalty=1.2, **options)
    bound = replace(free, schema=grammar.parse_response_format(response_format()))
    prompts, settings = random_prompts([5, 40, 9] * 3), [bound, bound, free] * 3
    plain, drafted = (each.generate(prompts, settings) for each in (engine_for(""), engine_for(name, cache_tokens=256)))
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]
    require_valid(drafted[0::3] + drafted[1::3])
    assert plain[2::3] == engine_for("").generate(prompts, free)[2::3]


@pytest.mark.parametrize("name", ["HEAD", "ngram"])
def test_forced_tokens_are_drafted_for_free(engine_for, name):
    settings, prompts = make_params(80, draft_tokens=5, response_format=response_format()), random_prompts([5, 9])
    ours, engines = (engine_for(name).generate(prompts, replace(settings, drafts_forced=on)) for on in (True, False))
    assert [answer.token_ids for answer in ours] == [answer.token_ids for answer in engines]
    lengths = [Acceptance.of((r for answer in each for r in answer.rounds), 0).length for each in (ours, engines)]
    assert lengths[0] > 1.8 > 1.3 > lengths[1]


@pytest.mark.parametrize("rule", ["sample", "block"])
def test_drawn_drafts_keep_the_constrained_distribution(engine_for, rule):
    schema = {"enum": ["axxb", "axxc", "dyb", "dyc", "e"]}
    settings = make_params(9, draft_tokens=4, temperature=2, batch_size=500, response_format=response_format(schema))
    settings = replace(settings, draft_rule=rule)
    counts = [
        Counter(
            tuple(each.token_ids) for each in engine_for(name).generate([[5, 6]] * 1500, replace(settings, seed=seed))
        )
        for seed, name in enumerate(["", "model:TARGET"])
    ]
    assert len(counts[0]) == len(counts[0] + counts[1]) == 5
    assert chi2_contingency([[each[answer] for answer in counts[0]] for each in counts]).pvalue > 0.001


def test_not_even_a_synthetic_drafter_or_other_stop_tokens_break_a_schema(engine_for):
    settings = make_params(80, draft_tokens=4, response_format=response_format(), stop_tokens=())
    require_valid(engine_for("synthetic:0.9").generate(random_prompts([5, 9]), settings))


def test_any_object_is_an_object_and_text_is_free(target_folder):
    model = specdec.load(target_folder(), dtype="float32", device="cpu")
    closing = {tokenizer().convert_tokens_to_ids(each): 30 for each in "{}"}
    assert model.generate("Hi", response_format={"type": "json_object"}, logit_bias=closing).text == "{}"
    assert model.generate("Hi", response_format={"type": "text"}, max_new_tokens=5) == model.generate(
        "Hi", max_new_tokens=5
    )


def test_a_schema_that_cannot_be_enforced_or_a_missing_library_is_named(monkeypatch):
    with pytest.raises(specdec.SpecdecError, match="cannot be enforced"):
        make_params(response_format=response_format({"type": "colour"}))
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(specdec.SpecdecError, match=r"needs llguidance.*pip install"):
        make_params(response_format=response_format({"type": "null"}))
