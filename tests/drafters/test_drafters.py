"""Every drafter, mix and tree gives the stock tokens, and accepts what it should."""

import json

import pytest
import torch

from specdec import SpecdecError
from specdec.api import Setup
from specdec.drafters.lookup import NGRAMS
from specdec.drafters.names import split_drafter_name
from specdec.drafters.token_map import match_tokens
from specdec.engine.adaptive.policy import PLAIN, DraftChoice, DraftPolicy
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.ops.sampling import Sampling
from specdec.report.metrics import Acceptance
from specdec.target.describe import inspect_target
from tests.tiny import (
    FAMILIES,
    HYBRIDS,
    random_prompts,
    save_target,
    stock_greedy,
    stock_model,
    tokenizer,
    training_prompts,
)

PROMPTS = random_prompts([9, 1, 17, 4, 12])
LOOKUPS = ["suffix", *(f"ngram:{variant},n=1,m=2" for variant in NGRAMS)]


def tokens_of(answers):
    return [answer.token_ids for answer in answers]


def accept_length(answers):
    return Acceptance.of([each for answer in answers for each in answer.rounds], 0).length


@pytest.fixture(scope="module")
def expected(target_folder):
    model = stock_model(target_folder())
    return [stock_greedy(model, prompt, 40) for prompt in PROMPTS]


@pytest.mark.parametrize("name", [*LOOKUPS, "skip", "model:TARGET", "HEAD+suffix", "ngram+skip:2+HEAD+MTP"])
def test_greedy_tokens_are_the_stock_models(engine_for, trained_kind, expected, name):
    name = name.replace("HEAD", str(trained_kind("eagle3") / "head")).replace("MTP", str(trained_kind("mtp") / "head"))
    engine = engine_for(name)
    for length, nodes, rows in [(3, None, 2), (None, None, 1), (3, 7, 3), (None, 5, 2)]:
        answers = engine.generate(PROMPTS, RequestParams(40, length, batch_size=rows, stop_tokens=(), tree_nodes=nodes))
        assert tokens_of(answers) == expected
        assert not length or any(each.drafted for answer in answers for each in answer.rounds)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_equals_its_target_has_every_draft_accepted(engine_for, family):
    answers = engine_for("model:TARGET", family).generate(
        PROMPTS[:3], RequestParams(9, 3, batch_size=2, stop_tokens=())
    )
    assert accept_length(answers) == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_skipping_drafts_in_the_targets_cache_and_leaves_no_trace(engine_for, family):
    if family == "gemma4_text":
        with pytest.raises(SpecdecError, match="reuse others' keys"):
            engine_for("skip", family)
        return
    engine, settings = engine_for("skip", family), RequestParams(10, 3, batch_size=2, stop_tokens=())
    answers = engine.generate(PROMPTS[:3], settings)
    assert tokens_of(answers) == tokens_of(Engine(engine.target).generate(PROMPTS[:3], settings))
    assert accept_length(answers) < 4


def test_skipping_layers_that_do_nothing_loses_nothing(engine_for):
    engine = engine_for("skip:1,2", "mistral")
    with torch.no_grad():
        for layer in (engine.target.body.layers[number] for number in (1, 2)):
            layer.out.stored.zero_()
            layer.mlp.down.stored.zero_()
    assert accept_length(engine.generate(PROMPTS, RequestParams(13, 3, batch_size=2, stop_tokens=()))) == 4


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_every_node_of_a_tree_is_drafted_from_its_own_ancestors(engine_for, target_folder, family):
    """With the target as its own drafter, the tree must hold the likeliest paths that its expansion can reach."""
    engine, model, drafts = engine_for("model:TARGET", family), stock_model(target_folder(family)), []
    propose = engine.proposers[0].propose
    engine.proposers[0].propose = lambda *arguments: drafts.append(propose(*arguments)) or drafts[-1]
    (answer,) = engine.generate(PROMPTS[2:3], RequestParams(2, 4, Sampling(0.3), tree_nodes=15, stop_tokens=()))
    context, frontier, listed = PROMPTS[2] + answer.token_ids[:1], [(0.0, ())], []
    for _ in range(4):
        with torch.no_grad():
            logits = model(torch.tensor([[*context, *path] for _, path in frontier])).logits[:, -1]
        steps, tokens = (part.tolist() for part in (logits / 0.3).log_softmax(-1).topk(4))
        level = [(s + steps[n][k], (*path, tokens[n][k])) for n, (s, path) in enumerate(frontier) for k in range(4)]
        listed, frontier = listed + level, sorted(level, reverse=True)[:4]
    paths = [()]
    for token, parent in zip(drafts[0].tokens[0].tolist(), drafts[0].parents[0].tolist(), strict=True):
        paths.append((*paths[parent], token))
    assert set(paths[1:]) == {path for _, path in sorted(listed, reverse=True)[:15]}
    assert max(map(len, paths)) > 2


@pytest.mark.parametrize("kind", ["eagle3", "peagle"])
def test_a_tree_accepts_more_than_a_chain(engine_for, trained_kind, kind):
    engine, prompts = engine_for(str(trained_kind(kind) / "head")), training_prompts(trained_kind(kind))
    chain, tree = (
        accept_length(engine.generate(prompts, RequestParams(60, 3, batch_size=8, stop_tokens=(), tree_nodes=nodes)))
        for nodes in (None, 40)
    )
    assert tree > chain > 1.2


def test_hybrids_refuse_trees(engine_for):
    with pytest.raises(SpecdecError, match="recurrent layers cannot verify a tree"):
        engine_for("skip", next(iter(HYBRIDS))).generate(PROMPTS, RequestParams(tree_nodes=4))


@pytest.mark.parametrize(("name", "family"), [("HEAD", "llama"), ("model:TARGET", "llama"), ("model:TARGET", "lfm2")])
def test_a_drafter_that_sat_rounds_out_catches_up(engine_for, trained, monkeypatch, name, family):
    turns = iter(([PLAIN] * 2 + [DraftChoice(1, 0, 3)] + [PLAIN] * 6 + [DraftChoice(1, 0, 3)]) * 20)
    monkeypatch.setattr(DraftPolicy, "choose", lambda *_: next(turns))
    engine = engine_for(name.replace("HEAD", str(trained / "head")), family)
    answers = engine.generate(training_prompts(trained)[:4], RequestParams(28, 3, batch_size=4))
    drafted = [each.accepted for answer in answers for each in answer.rounds if each.drafted]
    assert len(drafted) >= 8
    assert sum(drafted) >= 2.7 * len(drafted)


def test_a_mix_takes_whichever_promises_more(engine_for, trained):
    engine, settings = engine_for(f"{trained / 'head'}+suffix"), RequestParams(33, 6, stop_tokens=())
    (seen,) = engine.generate(training_prompts(trained)[:1], settings)
    first, again = engine.generate(PROMPTS[2:3] * 2, settings)
    assert {each.proposer for each in seen.rounds} == {0}
    assert [each.proposer for each in again.rounds].count(1) > len(again.rounds) / 2
    assert accept_length([again]) > 2 * accept_length([first])


@pytest.mark.parametrize("name", ["suffix", "ngram:mod,n=2,m=4", "ngram:cache"])
def test_lookups_remember_earlier_answers_until_told_to_forget(engine_for, name):
    engine, settings = engine_for(name), RequestParams(24, 3, stop_tokens=())
    first, _, third = engine.generate(PROMPTS[:1] * 3, settings)
    engine.forget()
    assert accept_length([third]) > 2.5 > accept_length([first])
    assert engine.generate(PROMPTS[:1], settings) == [first]


@pytest.mark.parametrize("rate", [0, 0.6, 1])
def test_synthetic_acceptance_is_as_set(engine_for, rate):
    answers = engine_for(f"synthetic:{rate}").generate(
        PROMPTS * 12, RequestParams(40, 3, batch_size=60, stop_tokens=())
    )
    assert accept_length(answers) == pytest.approx(1 + rate + rate**2 + rate**3, abs=0.1)


def test_synthetic_output_is_marked(cli, target_folder):
    arguments = "--target", target_folder(), "--drafter", "synthetic:0.8", "--max-new-tokens", 6
    assert "not the target's output" in cli("generate", *arguments, "Hello")[2]
    assert "not the target's" in cli("eval", *arguments, "--limit", 1)[1]


def test_another_vocabulary_is_refused_unless_asked_for(engine_for, target_folder, tmp_path):
    """The draft model is the target with its tokens renumbered, so a right mapping has every draft accepted."""
    model, order = stock_model(target_folder()), torch.tensor([0, 1, 2, *range(len(tokenizer()) - 1, 2, -1)])
    with torch.no_grad():
        for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            table[: len(order)] = table[order]
    model.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    document = json.loads((tmp_path / "tokenizer.json").read_text())
    document["model"]["vocab"] = {name: int(order[number]) for name, number in document["model"]["vocab"].items()}
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    with pytest.raises(SpecdecError, match=r"tokens differ, as token 3 does.*,cross"):
        engine_for(f"model:{tmp_path}")
    tokens = match_tokens(inspect_target(target_folder()), inspect_target(tmp_path), cross=True)
    assert len(tokens.draft_ids) > 120
    assert torch.equal(order[tokens.target_ids], tokens.draft_ids)
    engine = engine_for(f"model:{tmp_path},cross")
    prompts = tokens.target_ids[torch.tensor(random_prompts([6] * 60, vocab=120))].tolist()
    answers = engine.generate(prompts, RequestParams(2, 1, batch_size=60, stop_tokens=()))
    assert tokens_of(answers) == tokens_of(Engine(engine.target).generate(prompts, RequestParams(2, stop_tokens=())))
    shared = [answer for answer in answers if set(answer.token_ids) <= set(tokens.target_ids.tolist())]
    assert len(shared) > 3
    assert accept_length(shared) == 2


def test_a_draft_models_table_may_be_padded_otherwise(engine_for, expected, tmp_path):
    for size in (259, 320):
        engine = engine_for(f"model:{save_target('qwen3', tmp_path / str(size), vocab_size=size)}")
        assert tokens_of(engine.generate(PROMPTS[:1], RequestParams(9, 2, stop_tokens=()))) == [expected[0][:9]]
        assert engine.generate(PROMPTS[:1], RequestParams(9, 2, Sampling(1.0), stop_tokens=()))[0].rounds


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("ngram:fancy", "variants are longest, simple"),
        ("ngram:n=0", "n=4 and m=31"),
        ("suffix:depth=3", "'depth=3' is no option"),
        ("skip:99", "layers from 0 to"),
        ("synthetic", "synthetic:0.7"),
        ("synthetic:70%", "from 0 to 1"),
        ("model:", "model:ID"),
        ("suffix+", "empty part"),
    ],
)
def test_a_misspelt_name_says_how_to_write_it(target_folder, name, remedy):
    with pytest.raises(SpecdecError, match=remedy):
        Setup.of(target_folder(), [name])


def test_a_folder_may_hold_a_plus_sign(tmp_path):
    (tmp_path / "c++").mkdir()
    assert split_drafter_name(f"{tmp_path}/c+++suffix") == [f"{tmp_path}/c++", "suffix"]
