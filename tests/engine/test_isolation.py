"""An error that belongs to one request ends that request, and every other answer is what it would be alone."""

import json
import logging
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

import specdec
from specdec.api import Setup
from specdec.drafters import lookup_files
from specdec.engine.core import EngineCore
from specdec.engine.engine import Engine
from specdec.engine.options import make_params
from specdec.engine.requests import Request, RequestParams
from specdec.engine.runner import ModelRunner
from specdec.support import detokenizer
from specdec.target import grammar
from tests.bad_schemas import BAD_SCHEMAS, FAILS_LATE, NO_SPACES, response_format
from tests.engine.test_schemas import SCHEMA
from tests.tiny import open_target, random_prompts, save_target, tokenizer

GOOD_OPTIONS = (
    {},
    {"temperature": 0.9, "top_k": 20},
    {"repetition_penalty": 1.3, "stop": ["e"]},
    {"response_format": response_format(SCHEMA)},
    {"response_format": response_format(SCHEMA), "temperature": 1.0},
)


@pytest.fixture(scope="module")
def engine_for(trained, target_folder):
    target = open_target(target_folder())

    def build(name=None, **options):
        drafters = Setup.of(target_folder(), [name.replace("HEAD", str(trained / "head"))] if name else []).drafters
        return Engine(target, drafters[0].build(target) if name else None, **options)

    return build


def run(engine, requests, luck):
    """Add the requests at random steps, and check that each one's updates add up to its answer."""
    coming = list(requests)
    while coming or not engine.idle:
        while coming and (engine.idle or luck.random() < 0.5):
            request = coming.pop()
            if engine._try_prepare(request):
                engine.add(request)
        try:
            engine.step()
        except RuntimeError as error:
            assert str(error) == "poison"
    for request in requests:
        streamed = [token for update in request.outbox for token in update.output.token_ids[update.start : update.end]]
        assert streamed == request.output.token_ids
        assert [bool(update.finish) for update in request.outbox][::-1] == [True] + [False] * (len(request.outbox) - 1)
    assert engine.blocks_in_use == 0


@pytest.mark.parametrize("seed", range(8))
def test_good_requests_among_bad_ones_get_the_answers_that_they_get_alone(engine_for, monkeypatch, seed):
    luck = random.Random(seed)
    drafter, drafting = [(None, {}), ("suffix", {}), ("HEAD", {"draft_rule": "best"}), ("HEAD", {"tree_nodes": 5})][
        seed % 4
    ]
    prompts, common = random_prompts([luck.randint(1, 40) for _ in range(12)], seed), {"draft_tokens": 3, **drafting}

    def request(number, options):
        return Request(prompts[number], make_params(30, **common, **options, seed=number))

    good = [request(number, luck.choice(GOOD_OPTIONS)) for number in range(7)]
    refused = [request(7, {"response_format": FAILS_LATE}), request(8, {"response_format": BAD_SCHEMAS[seed % 3]})]
    poisoned = [request(number, {"stop_tokens": []}) for number in range(9, 12)]
    alone = [engine_for().generate([each.prompt_ids], each.params)[0].token_ids for each in good]

    # Faults that nothing expects: in a prefill, in a round, and after a round's tokens were added to the answers.
    def spoil(owner, name, is_struck):
        original = getattr(owner, name)

        def spoiled(self, *arguments):
            if is_struck(self, *arguments):
                raise RuntimeError("poison")
            return original(self, *arguments)

        monkeypatch.setattr(owner, name, spoiled)

    def is_late(running, victim):
        return any(each.request is victim and len(victim.output.token_ids) > 5 for each in running)

    spoil(ModelRunner, "prefill", lambda _, prefill: any(each.request is poisoned[0] for each, _ in prefill.chunks))
    spoil(ModelRunner, "verify", lambda runner, _: is_late(runner.running, poisoned[1]))
    spoil(EngineCore, "_free_finished", lambda _, updates: is_late(updates, poisoned[2]))
    everything = [*good, *refused, *poisoned]
    run(engine_for(drafter, cache_tokens=luck.choice([None, 256])), luck.sample(everything, len(everything)), luck)
    assert [(each.output.error, each.output.token_ids) for each in good] == [(None, tokens) for tokens in alone]
    assert [type(each.output.error) for each in refused + poisoned] == [grammar.SchemaError] * 2 + [RuntimeError] * 3


def test_a_batch_that_fails_only_together_fails_and_does_not_loop(engine_for, monkeypatch):
    verify = ModelRunner.verify

    def too_large(runner, draft):
        if len(runner.running) > 1:
            raise torch.OutOfMemoryError
        return verify(runner, draft)

    monkeypatch.setattr(ModelRunner, "verify", too_large)
    with pytest.raises(torch.OutOfMemoryError):
        engine_for().generate(
            random_prompts([3, 4, 5]), RequestParams(50, batch_size=3, stop_tokens=()), keep_going=True
        )


def test_a_grammar_that_fails_only_where_a_draft_strayed_does_not_end_the_answer(engine_for, monkeypatch):
    settings = make_params(40, draft_tokens=3, tree_nodes=30, response_format=response_format({"type": "string"}))
    engine, advance, strays = engine_for("HEAD"), grammar.Matcher.advance, []

    def fragile(matcher, token):
        advance(matcher, token)
        if token not in expected.token_ids:
            strays.append(token)
            raise grammar.SchemaError("too complex")

    for seed in range(5):
        prompts = random_prompts([4], seed)
        monkeypatch.setattr(grammar.Matcher, "advance", advance)
        (expected,), request = engine_for().generate(prompts, settings), Request(prompts[0], settings)
        monkeypatch.setattr(grammar.Matcher, "advance", fragile)
        run(engine, [request], random.Random(0))
        assert (request.output.error, request.output.token_ids) == (None, expected.token_ids)
    assert strays


def test_a_call_raises_its_schemas_error_unless_it_keeps_going(engine_for):
    engine, good = engine_for("ngram"), make_params(20, draft_tokens=2, batch_size=2)
    settings = [good, replace(good, schema=grammar.parse_response_format(FAILS_LATE))]
    with pytest.raises(specdec.SpecdecError, match="schema could not be followed"):
        engine.generate([[5], [6]], settings)
    answered, failed = engine.generate([[5], [6]], settings, keep_going=True)
    assert (answered.token_ids, failed.finish) == (engine.generate([[5]], good)[0].token_ids, "error")
    assert tokenizer().decode(failed.token_ids).startswith('{"a":"bc')


@pytest.mark.parametrize("text", ["a<end>b", "<turn>", "a" * 1200, "é" * 1100])
def test_a_constant_is_written_whatever_it_spells_and_however_long_its_draft(made_once, text):
    folder = made_once("long-llama", partial(save_target, "llama", max_position_embeddings=4096))
    model = specdec.load(folder, "ngram:m=1024", device="cpu", dtype="float32")
    answer = model.generate("Hi", max_new_tokens=3000, response_format=response_format({"const": text} | NO_SPACES))
    assert (answer.finish, json.loads(answer.text)) == ("stop", text)


def test_a_lookup_cache_that_cannot_be_saved_fails_no_answer(target_folder, tmp_path, monkeypatch, caplog):
    model = specdec.load(target_folder(), f"suffix:cache={tmp_path / 'cache'}", device="cpu", dtype="float32")

    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as full, caplog.at_level(logging.WARNING):
        full.setattr(lookup_files, "write_tensors", disk_is_full)
        answers = [model.generate(prompt, max_new_tokens=5, draft_tokens=2) for prompt in "ab"]
    assert caplog.text.count("No space left") == 1
    answers.append(model.generate("c", max_new_tokens=5, draft_tokens=2))
    saved = lookup_files.read_saved(tmp_path / "cache", model.engine.target.info)
    assert [token for token in saved if token >= 0] == [token for answer in answers for token in answer.token_ids]


@pytest.mark.parametrize("hidden", ["<end>", "ÿ"])  # The second is the byte 0xFF, which begins no character.
def test_tokens_that_show_no_text_cost_no_more_than_others(monkeypatch, hidden):
    own, decoded, added_text = tokenizer(), [], detokenizer._added_text
    tokens = [*[own.convert_tokens_to_ids(hidden)] * 2000, *own.encode("é!", add_special_tokens=False)] * 2

    def counting(_, ids, after):
        decoded.append(len(ids) + len(after))
        return added_text(own, ids, after)

    monkeypatch.setattr(detokenizer, "_added_text", counting)
    stream = detokenizer.Detokenizer(own, [])
    assert "".join(stream.add([token], False) for token in tokens) == own.decode(tokens, skip_special_tokens=True)
    assert sum(decoded) < 20 * len(tokens)
