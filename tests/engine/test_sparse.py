import json

import pytest

import specdec
from specdec.drafters.draft_model import SparseDrafter
from specdec.drafters.lookup import SUFFIX
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.ops.sparse_attention import BlockSelector
from tests.oracle import Oracle
from tests.tiny import open_target, random_prompts, stock_greedy, stock_model, write_jsonl

PROMPTS = random_prompts([250, 5, 187])


def tokens(engine, **options):
    answers = engine.generate(PROMPTS, RequestParams(12, batch_size=2, stop_tokens=(), **options))
    return [answer.token_ids for answer in answers], [each.accepted for one in answers for each in one.rounds]


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_sparse_drafts_are_lossless_and_with_every_block_all_pass(target_folder, family):
    target, model = open_target(target_folder(family)), stock_model(target_folder(family))
    expected = [stock_greedy(model, prompt, 12) for prompt in PROMPTS]
    whole, few = (tokens(Engine(target, SparseDrafter(target, budget)), draft_tokens=3) for budget in (288, 128))
    assert whole[0] == few[0] == tokens(Engine(target, sparse_verify=288))[0] == expected
    assert set(whole[1]) == {3} != set(few[1])


def test_one_sparse_pass_over_a_draft_equals_as_many_steps(target_folder):
    target = open_target(target_folder())
    stepped, _ = tokens(Engine(target, sparse_verify=128))
    assert stepped != tokens(Engine(target))[0]
    assert tokens(Engine(target, Oracle(PROMPTS, stepped), sparse_verify=128), draft_tokens=5)[0] == stepped
    assert tokens(Engine(target, SparseDrafter(target, 128), sparse_verify=128), draft_tokens=5) == (stepped, [5] * 6)
    with pytest.raises(specdec.SpecdecError, match="up to 32"):
        tokens(Engine(target, SUFFIX.build(4, 40), sparse_verify=128))


def test_a_cached_block_is_summarised_once_and_a_reused_one_anew(target_folder, monkeypatch):
    target, (first, _, other), counts, summarise = open_target(target_folder()), PROMPTS, [], BlockSelector.summarise

    def counting(selector, cache, blocks):
        counts.append(len(blocks))
        summarise(selector, cache, blocks)

    monkeypatch.setattr(BlockSelector, "summarise", counting)
    engine, settings = Engine(target, sparse_verify=128, cache_tokens=320), RequestParams(4, stop_tokens=())
    answers = [engine.generate([prompt], settings)[0].token_ids for prompt in (first, first, other)]
    assert counts == [len(first) // 32, len(other) // 32]
    alone = [Engine(target, sparse_verify=128).generate([prompt], settings)[0].token_ids for prompt in (first, other)]
    assert answers == [alone[0], *alone]


def test_every_output_says_that_sparse_verification_is_not_exact(cli, target_folder, tmp_path):
    text, model = "".join(chr(97 + n) for n in random_prompts([300], vocab=26)[0]), ("--target", target_folder())
    options = *model, "--max-new-tokens=6", "--dtype=float32", "--device=cpu"
    assert "not the target's output" in cli("generate", text, *options, "--sparse-verify=96")[2]
    assert not specdec.load(target_folder(), device="cpu", sparse_verify=96).generate("a", max_new_tokens=2).exact
    options += "--drafter=ngram", "--prompts", write_jsonl(tmp_path / "p.jsonl", [{"prompt": text}])
    divergences = []
    for budget in (96, 512):
        output = cli("eval", *options, "--sparse-verify", budget, "--engine=specdec", "--json", tmp_path / "r.json")[1]
        report = json.loads((tmp_path / "r.json").read_text())
        assert (report["results"][0]["exact"], report["verdicts"][0]["outcome"]) == (False, "nothing to serve")
        assert "not the target's" in output
        divergences.append(report["results"][0]["divergence"]["kl"])
    assert divergences[0] > 0.01 > 1e-5 > divergences[1]
