import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from specdec import SpecdecError
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.ops.attention import Scoring, causal_attention
from specdec.ops.sampling import Sampling
from tests.oracle import Oracle
from tests.tiny import (
    FAMILIES,
    HYBRIDS,
    KINDS,
    open_target,
    random_head,
    random_prompts,
    save_target,
    stock_greedy,
    stock_model,
)

PROMPTS = random_prompts([9, 1, 17, 4, 12])


def tokens_of(answers):
    return [answer.token_ids for answer in answers]


def cut(answer, count, stops=()):
    ends = [index + 1 for index, token in enumerate(answer) if token in stops]
    return answer[: min([count, *ends])]


@pytest.fixture(scope="module")
def llama(target_folder):
    model = stock_model(target_folder())
    return open_target(target_folder()), [stock_greedy(model, prompt, 24) for prompt in PROMPTS]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_are_the_stock_models(target_folder, family):
    model = stock_model(target_folder(family))
    expected = [stock_greedy(model, prompt, 18) for prompt in PROMPTS]
    assert len({token for answer in expected for token in answer}) > 10, "a model stuck on one token would prove little"
    stops = (expected[0][7], expected[2][3])
    for mode in ("tuned", "eager"):
        target = open_target(target_folder(family), mode)
        drafters = [
            None,
            *(drafter_for(random_head(target, kind=kind), target) for kind in KINDS if mode == "tuned"),
            Oracle(PROMPTS, expected),
            Oracle(PROMPTS, expected, wrong_every=3),
            Oracle(PROMPTS, expected, wrong_every=7, tree=family not in HYBRIDS),
        ]
        for drafter in drafters:
            answers = Engine(target, drafter).generate(PROMPTS, RequestParams(14, 4, batch_size=3, stop_tokens=stops))
            assert tokens_of(answers) == [cut(answer, 14, stops) for answer in expected]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "lfm2"])
def test_a_large_batch_of_mixed_lengths_gives_the_reference_backends_tokens(target_folder, family):
    prefix = random_prompts([10], seed=1)[0]
    prompts = [prefix + prompt for prompt in random_prompts([*range(1, 20), 50, 60, 130])]
    target = open_target(target_folder(family))
    reference = Engine(open_target(target_folder(family), "eager"))
    expected = tokens_of(reference.generate(prompts, RequestParams(12, batch_size=8, stop_tokens=())))
    for drafter in (None, Oracle(prompts, expected, wrong_every=7, tree=family not in HYBRIDS)):
        engine, settings = Engine(target, drafter), RequestParams(8, 4, batch_size=17, stop_tokens=())
        assert tokens_of(engine.generate(prompts, settings)) == [answer[:8] for answer in expected]


@pytest.mark.parametrize(("tree", "accepted"), [(False, 4), (True, 2)])
def test_right_drafts_are_all_accepted_and_the_limit_falls_mid_draft(llama, tree, accepted):
    target, expected = llama
    engine = Engine(target, Oracle(PROMPTS, expected, tree=tree))
    for answer in engine.generate(PROMPTS, RequestParams(14, 4, batch_size=2, stop_tokens=())):
        assert set(answer.rounds) == {(4, accepted, 0)}
        assert answer.from_draft == [index % (accepted + 1) > 0 for index in range(14)]
        assert answer.finish == "length"


def test_drafts_past_a_stop_token_are_neither_emitted_nor_counted(llama):
    target, expected = llama
    engine = Engine(target, Oracle(PROMPTS, expected))
    (answer,) = engine.generate(PROMPTS[:1], RequestParams(14, 4, stop_tokens=(expected[0][2],)))
    assert (answer.token_ids, answer.finish, answer.rounds) == (expected[0][:3], "stop", [(4, 2, 0)])


def test_the_targets_own_stop_tokens_apply_by_default(llama, monkeypatch):
    target, expected = llama
    monkeypatch.setattr(target, "stop_tokens", (expected[0][0],))
    assert tokens_of(Engine(target).generate(PROMPTS[:1], RequestParams(9))) == [expected[0][:1]]


def test_a_shared_prefix_is_read_once_and_changes_nothing(llama, target_folder):
    target, _ = llama
    (prefix,) = random_prompts([20], seed=1)
    prompts, model, read = [prefix + prompt for prompt in PROMPTS], stock_model(target_folder()), []
    expected = [stock_greedy(model, prompt, 9) for prompt in prompts]
    stops = (expected[0][2], expected[3][4])
    with target.register_forward_pre_hook(lambda _, args: read.append(args[0].shape[1])):
        answers = Engine(target).generate(prompts, RequestParams(9, batch_size=3, stop_tokens=stops))
    assert tokens_of(answers) == [cut(answer, 9, stops) for answer in expected]
    assert sum(count for count in read if count > 1) == len(prefix) + sum(map(len, PROMPTS)) + len(PROMPTS) - 1


def test_finished_rows_are_refilled_and_the_last_rounds_shrink(llama):
    target, expected = llama
    stops, rows = (expected[0][1], expected[3][5]), []
    with target.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[0] * (args[0].shape[1] == 1))):
        answers = Engine(target).generate(PROMPTS, RequestParams(20, batch_size=3, stop_tokens=stops))
    assert max(rows) == 3
    assert sum(rows) == sum(len(answer.token_ids) - 1 for answer in answers), "no round computed an idle row"


def test_decoding_ends_at_the_context_even_mid_draft(tmp_path):
    folder = save_target("gpt2", tmp_path, max_position_embeddings=20)
    target, model, prompts = open_target(folder), stock_model(folder), random_prompts([17, 5, 19])
    expected = [stock_greedy(model, prompt, 20 - len(prompt)) for prompt in prompts]
    engine = Engine(target, Oracle(prompts, expected))
    assert tokens_of(engine.generate(prompts, RequestParams(50, 6, batch_size=3, stop_tokens=()))) == expected
    with pytest.raises(SpecdecError, match=r"20 tokens.*context of 20"):
        engine.generate(random_prompts([20]), RequestParams())


@pytest.mark.parametrize("tree", [False, True])
def test_kept_states_are_the_stock_models(llama, target_folder, tree):
    target, expected = llama
    drafter = Oracle(PROMPTS, expected, wrong_every=4, tree=tree)
    drafter.taps, model = (2, 5), stock_model(target_folder())
    for answer in Engine(target, drafter, keep_aux_layers=(2, 5)).generate(PROMPTS, RequestParams(11, 4, batch_size=2)):
        with torch.no_grad():
            hidden = model(torch.tensor([answer.prompt_ids + answer.token_ids[:-1]]), output_hidden_states=True)
        stock = torch.cat([hidden.hidden_states[layer][0] for layer in (2, 5, -1)], -1)
        torch.testing.assert_close(answer.states.float(), stock, atol=1e-3, rtol=1e-2)


def test_a_seed_repeats_its_samples_and_another_does_not(llama):
    engine = Engine(llama[0])
    first, again, other = (
        tokens_of(engine.generate(PROMPTS, RequestParams(8, sampling=Sampling(1.0), seed=seed, batch_size=2)))
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_long_prompts_later_chunks_attend_as_one_pass_does():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, 1500, 16, generator=generator) for heads in (4, 2, 2))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(causal_attention(q[:, :, 700:], k, v, Scoring(scale=0.3)), expected[:, 700:])


def test_experts_of_a_width_that_the_grouped_product_refuses_decode_as_in_transformers(tmp_path):
    save_target("qwen3_moe", folder := tmp_path / "target", moe_intermediate_size=30)
    (prompt,) = random_prompts([9])
    stock = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    (answer,) = Engine(open_target(folder)).generate([prompt], RequestParams(8, stop_tokens=()))
    assert answer.token_ids == stock_greedy(stock, prompt, 8)
