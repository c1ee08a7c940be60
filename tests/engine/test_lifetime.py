"""What one engine keeps between calls, and how it serves several callers."""

import gc
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import specdec
from specdec.engine import core, runner
from specdec.engine.adaptive import cost_table
from specdec.engine.engine import Engine
from specdec.engine.requests import Request, RequestParams
from specdec.evaluation.timing import timed_generate
from tests.tiny import PROMPTS, open_target, random_prompts, save_target, tokens_read

CPU = {"dtype": "float32", "device": "cpu"}


@pytest.fixture
def model(trained):
    return specdec.load(drafter=trained / "head", **CPU)


def test_neither_the_target_nor_the_head_reads_a_system_prompt_twice(model):
    engine, (system, *questions), settings = model.engine, random_prompts([500, 7, 9, 8]), RequestParams(1, 3)
    assert tokens_read(engine.target, lambda: engine.generate([system + questions[0]], settings)) == [507]
    assert tokens_read(engine.target, lambda: engine.generate([system + questions[1]], settings)) == [1 + 9]
    assert tokens_read(engine.proposers[0].head, lambda: engine.generate([system + questions[2]], settings)) == [8]


def test_a_later_turn_starts_from_the_earlier_answer(model):
    engine, (prompt, more) = model.engine, random_prompts([40, 6])
    (answer,) = engine.generate([prompt], RequestParams(50, 3, stop_tokens=()))
    later = prompt + answer.token_ids + more
    assert tokens_read(engine.target, lambda: engine.generate([later], RequestParams(1, 3))) == [1 + 6]


def test_a_repeated_call_computes_the_very_same_states_in_half_precision(target_folder):
    engine = Engine(open_target(target_folder(), dtype="bfloat16"), keep_aux_layers=(1,))
    for prompts in ([prompt] for prompt in random_prompts([64, 45, 3])):
        first, again = (engine.generate(prompts, RequestParams(20, stop_tokens=()))[0] for _ in range(2))
        assert torch.equal(first.states, again.states)
        assert not tokens_read(engine.target, lambda prompts=prompts: engine.generate(prompts, RequestParams(1)))


def test_a_timed_call_gains_nothing_from_the_one_before(model):
    engine, prompts = model.engine, random_prompts([90])
    assert [
        tokens_read(engine.target, lambda: timed_generate(engine, prompts, RequestParams(1, 3))) for _ in range(2)
    ] == [[90]] * 2


def test_another_temperature_builds_and_times_nothing(model, monkeypatch):
    for temperature in (0, 0.7):
        model.generate(PROMPTS[0], max_new_tokens=3, temperature=temperature)
    for module, name in ((cost_table, "kept_costs"), (runner, "InputBatch"), (core, "DraftPolicy")):
        monkeypatch.setattr(module, name, None)
    for prompt, temperature in zip(PROMPTS, (0, 0.8, 0, 1.1), strict=False):
        assert len(model.generate(prompt * 9, max_new_tokens=5, temperature=temperature, stop_tokens=[]).token_ids) == 5


def test_four_threads_get_their_own_answers_in_shared_rounds(model, trained):
    def options(thread, call):
        drafts = 2 if (thread, call) == (3, 2) else 3
        return {"max_new_tokens": 20 + call, "temperature": 0.4 * thread, "seed": call, "draft_tokens": drafts}

    def work(own, thread):
        together.wait()
        return [own.generate(PROMPTS[thread + call], **options(thread, call)) for call in range(4)]

    single, together = specdec.load(drafter=trained / "head", **CPU), threading.Barrier(1)
    expected, together, rows = [work(single, thread) for thread in range(4)], threading.Barrier(4), []
    with model.engine.target.register_forward_pre_hook(lambda _, args: rows.append(len(args[0]))):
        assert list(ThreadPoolExecutor(4).map(work, [model] * 4, range(4))) == expected
    assert max(rows) > 1


def test_two_streams_can_be_read_in_turns(model):
    options = {"max_new_tokens": 25, "temperature": 1.0, "draft_tokens": 3, "seed": 0}
    streams = [model.stream(prompt, **options) for prompt in PROMPTS[:2]]
    starts = [next(stream).text for stream in streams]
    texts = [start + "".join(piece.text for piece in stream) for start, stream in zip(starts, streams, strict=True)]
    assert texts == [model.generate(prompt, **options).text for prompt in PROMPTS[:2]]


def test_a_dropped_stream_frees_its_blocks(model):
    stream = model.stream(PROMPTS[0], max_new_tokens=500, stop_tokens=[])
    next(stream)
    assert model.engine.blocks_in_use
    del stream
    assert (model.engine.blocks_in_use, model.engine.step()) == (0, [])


def test_a_request_can_be_aborted_wherever_it_is(target_folder, monkeypatch):
    monkeypatch.setattr("specdec.engine.scheduler.PREFILL_TOKENS", 16)
    engine = Engine(open_target(target_folder()))
    kept, *others = (Request(prompt, RequestParams(9, stop_tokens=())) for prompt in random_prompts([4, 5, 90, 6, 7]))
    for request in (others[0], kept, *others[1:3]):
        engine.add(request)
    for _ in range(3):
        engine.step()
    engine.add(others[3])
    for request in others:  # One is running, one is between chunks, one is waiting, and one has just been added.
        engine.abort(request)
    assert engine.blocks_in_use == 1
    assert {update.request for _ in range(12) for update in engine.step()} == {kept}
    assert [kept.output] == Engine(engine.target).generate([kept.prompt_ids], kept.params)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_engine_works_again_after_a_step_has_failed(model, error):
    def fail(*_):
        raise error

    options = {"max_new_tokens": 30, "draft_tokens": 3, "stop_tokens": []}
    expected, bystander = model.generate(PROMPTS[0], **options), model.stream(PROMPTS[1], **options)
    next(bystander)
    with model.engine.target.body.register_forward_hook(fail), pytest.raises(error):
        model.generate(PROMPTS[0], **options)
    with pytest.raises((torch.OutOfMemoryError, specdec.SpecdecError)):
        list(bystander)
    assert model.generate(PROMPTS[0], **options) == expected


def test_a_refused_plan_fails_only_its_own_requests(target_folder):
    model = specdec.load(target_folder(), f"model:{target_folder('lfm2')}", **CPU)
    tree, chain = (Request([5, 6], RequestParams(4, 2, stop_tokens=(), tree_nodes=nodes)) for nodes in (4, None))
    for _ in range(2):
        with pytest.raises(specdec.SpecdecError, match="cannot draft a tree"):
            model.generate("Hi", tree_nodes=4)
    model.engine.add(tree)
    model.engine.add(chain)
    assert model.generate("Hi", max_new_tokens=9, draft_tokens=2, stop_tokens=[]).finish == "length"
    assert (chain.output.finish, type(tree.output.error)) == ("length", specdec.SpecdecError)


def test_a_request_that_cannot_fit_the_cache_is_refused_at_once(target_folder):
    model = specdec.load(target_folder(), "ngram", cache_tokens=64, **CPU)
    with pytest.raises(specdec.SpecdecError, match=r"KV cache holds 64\. Raise cache_tokens"):
        model.stream("Hi", max_new_tokens=64)
    (answer,) = model.engine.generate(random_prompts([30]), RequestParams(34, stop_tokens=()))
    assert len(answer.token_ids) == 34


def test_memory_is_flat_over_two_thousand_requests(tmp_path):
    engine, luck = Engine(open_target(save_target("llama", tmp_path, num_hidden_layers=1))), random.Random(0)

    def serve(calls):
        for _ in range(calls):
            prompts = random_prompts([luck.randrange(1, 200) for _ in range(20)], luck.getrandbits(32))
            engine.generate(prompts, RequestParams(luck.randrange(1, 9), batch_size=20))
        gc.collect()
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_mkldnn)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    tracemalloc.start()
    early, early_host = serve(20), tracemalloc.get_traced_memory()[0]
    late, late_host = serve(80), tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert late == early
    assert late_host < early_host + 200_000


def test_the_cache_follows_the_tokens_in_use_and_not_the_limit(target_folder, monkeypatch):
    monkeypatch.setattr("specdec.engine.engine.FIRST_CACHE_TOKENS", 32)
    target, prompts = open_target(target_folder()), random_prompts([20] * 4)
    engine, used = Engine(target), []
    for update in engine.stream(prompts, RequestParams(1000, batch_size=4, stop_tokens=())):
        used.append(engine.blocks_in_use)
        if update.end == 100:
            break
    assert (used[0], used[-1], engine._core.runner.storage.num_blocks) == (4, 16, 16)
    assert (
        update.output.token_ids == Engine(target).generate(prompts[:1], RequestParams(100, stop_tokens=()))[0].token_ids
    )
