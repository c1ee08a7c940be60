"""Penalties, logit bias, min-p and stop strings: as their references define them, and exact under every draft."""

import math
from collections import Counter
from itertools import product

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import specdec
from specdec.drafters.draft_model import ModelDrafter
from specdec.drafters.lookup import SUFFIX
from specdec.drafters.token_map import TokenMap
from specdec.engine.engine import Engine
from specdec.engine.options import make_params
from specdec.ops.penalties import BatchPenalties, PrecedingTokens
from specdec.sampling_params import option_names
from tests.engine.test_distribution import LENGTH, PROMPT, SAMPLES, VOCAB, fit_to, head_of
from tests.oracle import set_costs
from tests.tiny import PROMPTS, open_target, random_prompts, stock_model

PENALTIES = {
    "repetition_penalty": 1.4,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.7,
    "logit_bias": {1: 1, 4: -0.5},
}
EVERY = PENALTIES | {"temperature": 1.3, "min_p": 0.15, "top_k": 4, "top_p": 0.95}


def by_the_book(logits, prompt, answer, options):
    """One position's scores, written out token by token in vLLM's order."""
    scores, uses = logits.tolist(), Counter(answer)
    for token, score in enumerate(scores):
        score += options.get("logit_bias", {}).get(token, 0)
        if token in prompt or token in uses:
            score *= options.get("repetition_penalty", 1) ** (-1 if score > 0 else 1)
        score -= options.get("frequency_penalty", 0) * uses[token] + options.get("presence_penalty", 0) * (
            token in uses
        )
        scores[token] = score / (options.get("temperature") or 1)
    scores = torch.tensor([scores])
    for key, warper in (("min_p", MinPLogitsWarper), ("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper)):
        scores = warper(options[key])(None, scores) if key in options else scores
    return scores[0]


@torch.no_grad()
def greedy_by_the_book(model, prompt, count, options):
    answer = []
    for _ in range(count):
        answer.append(
            int(by_the_book(model(torch.tensor([prompt + answer])).logits[0, -1], prompt, answer, options).argmax())
        )
    return answer


def itself(target):
    """The target drafts without the adjustments, so its drafts often pass, and often repeat what they penalise."""
    return ModelDrafter(target, TokenMap.alike(target.info.vocab_size, target.info.vocab_size))


@pytest.mark.parametrize("drafts", [False, True])
def test_greedy_tokens_with_a_repetition_penalty_equal_those_of_generate(target_folder, drafts):
    target, model, prompts = open_target(target_folder()), stock_model(target_folder()), random_prompts([60, 5, 33])
    settings = make_params(40, repetition_penalty=1.3, draft_tokens=4, batch_size=2)
    answers = Engine(target, itself(target) if drafts else None).generate(prompts, settings)
    for prompt, answer in zip(prompts, answers, strict=True):
        options = {"max_new_tokens": 40, "do_sample": False, "repetition_penalty": 1.3}
        assert answer.token_ids == model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    assert answers != Engine(target).generate(prompts, make_params(40))


@pytest.mark.parametrize(("length", "nodes"), [(4, None), (3, 9), ("auto", None)])
def test_each_row_of_a_batch_keeps_its_own_options_through_preemption(folder, monkeypatch, length, nodes):
    set_costs(monkeypatch, 0.02)
    each = [PENALTIES, {}, {"frequency_penalty": -0.3}, {"logit_bias": {2: -100}}, {"repetition_penalty": 3}, {}]
    target, prompts = open_target(folder), random_prompts([4, 9, 2, 30, 1, 7], vocab=VOCAB)
    shared = {"draft_tokens": length, "tree_nodes": nodes, "batch_size": 4, "stop_tokens": ()}
    settings = [make_params(20 + 9 * n, **own, **shared) for n, own in enumerate(each)]
    answers = Engine(target, [itself(target), SUFFIX.build(4, 3)], cache_tokens=192).generate(prompts, settings)
    model = stock_model(folder)
    for prompt, answer, own in zip(prompts, answers, each, strict=True):
        assert answer.token_ids == greedy_by_the_book(model, prompt, len(answer.token_ids), own)
    assert any(each.accepted > 1 for each in answers[0].rounds)


@torch.no_grad()
def p_value(place, drafter, **drafting):
    answers = list(product(range(VOCAB), repeat=LENGTH))
    logits = stock_model(place)(torch.tensor([[*PROMPT, *answer] for answer in answers])).logits[:, len(PROMPT) - 1 :]
    chances = [
        math.prod(
            float(by_the_book(own[n], PROMPT, answer[:n], EVERY).double().softmax(0)[answer[n]]) for n in range(LENGTH)
        )
        for answer, own in zip(answers, logits, strict=True)
    ]
    target, settings = open_target(place), make_params(LENGTH, batch_size=1000, stop_tokens=(), **EVERY, **drafting)
    return fit_to(
        Engine(target, drafter(target)).generate([PROMPT] * SAMPLES, settings), torch.tensor(chances).double()
    )


@pytest.mark.parametrize(
    ("drafter", "drafting"),
    [(lambda _: None, {}), (head_of, {"draft_tokens": 2}), (itself, {"draft_tokens": 2, "tree_nodes": 6})],
    ids=["plain", "drawn", "tree"],
)
def test_with_every_option_answers_follow_the_stock_model(folder, drafter, drafting):
    assert p_value(folder, drafter, **drafting) > 0.001


def test_a_verifier_that_ignores_what_drafts_add_to_the_penalties_fails_that_test(folder, monkeypatch):
    exact = PrecedingTokens.of_draft
    monkeypatch.setattr(PrecedingTokens, "of_draft", lambda *given: exact(*given[:-1], torch.zeros_like(given[-1])))
    assert p_value(folder, itself, draft_tokens=2) < 1e-6


def test_a_batch_without_adjustments_never_computes_them(target_folder, monkeypatch):
    monkeypatch.setattr(BatchPenalties, "apply", None)
    settings = make_params(5, repetition_penalty=1, presence_penalty=0, logit_bias={3: 0}, stop_tokens=())
    assert len(Engine(open_target(target_folder())).generate([[5, 6]], settings)[0].token_ids) == 5


@pytest.fixture(scope="module")
def model(trained):
    return specdec.load(drafter=trained / "head", dtype="float32", device="cpu")


LETTERS = {"logit_bias": dict.fromkeys(range(67, 73), 100), "temperature": 1.5, "draft_rule": "best", "draft_tokens": 3}


@pytest.mark.parametrize("seed", range(6))
def test_the_stop_string_that_ends_first_ends_the_answer_and_is_never_streamed(model, seed):
    options = LETTERS | {"seed": seed, "max_new_tokens": 30}
    whole = model.generate(PROMPTS[0], **options).text
    stop = [whole[8:16], whole[10:13], "never"]
    first = min(stop[:2], key=lambda each: whole.index(each) + len(each))
    cut = model.generate(PROMPTS[0], stop=stop, **options)
    assert (cut.text, cut.finish) == (whole.partition(first)[0], "stop")
    assert len(cut.token_ids) == len(cut.text + first)
    assert "".join(piece.text for piece in model.stream(PROMPTS[0], stop=stop, **options)) == cut.text
    assert "".join(piece.text for piece in model.stream(PROMPTS[0], stop=f"{whole[-3:]}!", **options)) == whole


@pytest.mark.parametrize(
    "options",
    [
        *({"min_p": 2}, {"repetition_penalty": 0}, {"presence_penalty": 3}, {"frequency_penalty": math.nan}),
        *(
            {"logit_bias": each}
            for each in ([1], {"a": 1}, {-1: 1}, {9999: 1}, {1.5: 1}, dict.fromkeys(range(2000), 1))
        ),
        *({"stop": each} for each in ("", [1], ["a"] * 65)),
        *({"response_format": each} for each in ("json", {"type": "regex"}, {"type": "json_schema"})),
    ],
    ids=lambda options: str(options)[:40],
)
def test_an_impossible_option_is_refused_by_name(model, options):
    with pytest.raises(specdec.SpecdecError, match=next(iter(options)).replace("_", "-")):
        model.generate("Hi", **options)


def test_the_schema_and_the_sampler_have_the_same_options():
    assert tuple(vars(make_params().sampling)) == option_names("sampler")
    assert tuple(vars(make_params().adjustments)) == option_names("penalties")


def test_an_engine_gets_every_numeric_option_under_its_own_name():
    neutral = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
    assert make_params().api_fields() == neutral | {"repetition_penalty": 1}
    params = make_params(top_k=5, repetition_penalty=1.1, logit_bias={3: 1})
    assert params.api_fields("llama.cpp") == neutral | {"top_k": 5, "repeat_penalty": 1.1}
