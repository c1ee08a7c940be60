"""An answer is the same whatever shares its batch, its prefix or its cache."""

import random
from dataclasses import replace

import pytest

from specdec.api import Setup
from specdec.drafters.load import drafter_for
from specdec.engine import scheduler
from specdec.engine.engine import Engine
from specdec.engine.requests import Request, RequestParams
from specdec.ops.sampling import Sampling
from tests.tiny import FAMILIES, HYBRIDS, KINDS, open_target, random_head, random_prompts, stock_greedy, stock_model

SAMPLINGS = [Sampling(), Sampling(0.9), Sampling(1.3, top_k=5), Sampling(0.7, top_p=0.8), Sampling(1.0, 20, 0.9)]
CACHE_TOKENS = 192


def mixed_requests(**drafting):
    """Prompts that part inside a block, at its edge, or not at all, each with settings of its own."""
    stem, *ends = random_prompts([70, 3, 9, 1, 20, 5])
    prompts = [stem[:cut] + end for cut, end in zip((70, 64, 33, 0, 65), ends, strict=True)]
    return [
        Request(
            prompt, RequestParams(30 - 3 * n, sampling=SAMPLINGS[n % 5], seed=n, stop_tokens=(n,), **drafting), n % 3
        )
        for n, prompt in enumerate([*prompts, prompts[0]])
    ]


def run(engine, requests):
    for request in requests:
        engine.add(request)
    while not all(request.output.finish for request in requests):
        engine.step()
    assert engine.blocks_in_use == 0
    return [request.output for request in requests]


def alone(make_engine, requests):
    return [run(make_engine(), [replace(request)])[0] for request in requests]


def crowded(engine, requests, monkeypatch):
    """All at once, in short chunks, and admitted too hopefully for the cache."""
    preempted, preempt = [], scheduler.Scheduler.preempt
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 24)
    monkeypatch.setattr(scheduler.Scheduler, "_will_fit", lambda *_: True)
    monkeypatch.setattr(scheduler.Scheduler, "preempt", lambda *given: preempted.append(1) or preempt(*given))
    answers = run(engine, requests)
    assert preempted
    return answers


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_answers_in_a_full_cache_as_it_does_alone(target_folder, monkeypatch, family):
    target, requests = open_target(target_folder(family)), mixed_requests(draft_tokens=3, draft_rule="best")
    reference = open_target(target_folder(family), "eager")
    expected = [answer.token_ids for answer in alone(lambda: Engine(reference), requests)]
    assert expected[0] == stock_greedy(stock_model(target_folder(family)), requests[0].prompt_ids, 30, (0,))
    engine = Engine(target, drafter_for(random_head(target), target), cache_tokens=CACHE_TOKENS)
    assert [answer.token_ids for answer in crowded(engine, requests, monkeypatch)] == expected


@pytest.mark.parametrize("drafting", [{}, {"tree_nodes": 5}], ids=["drawn chains", "trees"])
@pytest.mark.parametrize("name", [*KINDS, "skip", "model:TARGET", "model:HYBRID", "ngram:n=1"])
def test_every_drafter_drafts_in_a_full_cache_as_it_does_alone(
    target_folder, trained_kind, monkeypatch, name, drafting
):
    if name == "model:HYBRID" and drafting:
        pytest.skip("a hybrid drafts no trees")
    name = str(trained_kind(name) / "head") if name in KINDS else name.replace("TARGET", str(target_folder()))
    (source,) = Setup.of(target_folder(), [name.replace("HYBRID", str(target_folder(min(HYBRIDS))))]).drafters
    target, requests = open_target(target_folder()), mixed_requests(draft_tokens=3, **drafting)
    parts = source.build(target)
    expected = alone(lambda: Engine(target, parts), requests)
    engine = Engine(target, parts, cache_tokens=CACHE_TOKENS)
    answers = crowded(engine, requests, monkeypatch)
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in expected]
    assert answers == expected, "the rounds agree too, so the drafter's cache and features came back whole"


def test_a_sampled_answer_of_a_mix_does_not_depend_on_its_neighbours(target_folder, trained):
    target, requests = open_target(target_folder()), mixed_requests(draft_tokens=3)
    parts = Setup.of(None, [f"{trained / 'head'}+suffix"]).drafters[0].build(target)
    expected = alone(lambda: Engine(target), requests)
    assert [a.token_ids for a in run(Engine(target, parts), requests)] == [a.token_ids for a in expected]


def test_requests_that_draft_differently_take_turns(target_folder):
    target = open_target(target_folder())
    drafter = drafter_for(random_head(target), target)
    requests = [mixed_requests(draft_tokens=size)[n] for n, size in enumerate((2, 4, 2))]
    expected = alone(lambda: Engine(target, drafter), requests)
    assert run(Engine(target, drafter), requests) == expected


def test_a_long_prompt_is_read_in_chunks_between_the_rounds_of_others(target_folder, monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 50)
    target, reads = open_target(target_folder("qwen3_5_text")), []
    requests = [Request(prompt, RequestParams(9, stop_tokens=())) for prompt in random_prompts([4, 180])]
    with target.register_forward_pre_hook(lambda _, args: reads.append(args[0].shape[1])):
        answers = run(Engine(target), requests)
    assert reads[:8] == [4, 50, 1, 50, 1, 50, 1, 30]
    model = stock_model(target_folder("qwen3_5_text"))
    assert [answer.token_ids for answer in answers] == [stock_greedy(model, r.prompt_ids, 9) for r in requests]


def test_answers_of_mixed_length_share_the_cache_that_their_limit_would_have_split(target_folder, monkeypatch):
    """Reserving the limit for each row, this cache would hold 8."""
    target, limit, rows, preempted = open_target(target_folder("qwen3")), 480, [], []
    preempt, stops = scheduler.Scheduler.preempt, tuple(random.Random(0).sample(range(264), 4))
    monkeypatch.setattr(scheduler.Scheduler, "preempt", lambda *given: preempted.append(1) or preempt(*given))
    engine, settings = Engine(target, cache_tokens=8 * 512), RequestParams(limit, None, Sampling(50.0), 0, 200, stops)
    with target.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]) * (args[0].shape[1] == 1))):
        answers = engine.generate(random_prompts([32] * 200), settings)
    assert 40 < sum(len(answer.token_ids) for answer in answers) / 200 < 100
    assert sum(rows) / sum(map(bool, rows)) > 2 * 8
    assert len(preempted) < 20
    preempted.clear()
    engine.forget()
    engine.generate(random_prompts([32] * 40), replace(settings, max_new_tokens=150, stop_tokens=()))
    assert not preempted, "answers that all reach their limit were foreseen"
