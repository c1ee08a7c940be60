import pytest
import torch
from safetensors.torch import load_file

from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.heads.io import find_head
from specdec.train.data.features import compute_states
from specdec.train.data.packing import Packer, subsample_depths, whole_chunk
from specdec.train.data.shards import new_sample, read_samples
from specdec.train.recipe_io import build_recipe
from tests.heads.parity import objective_for, training_logits
from tests.tiny import open_target, random_head, random_prompts, stock_model


@pytest.fixture(scope="module")
def target(target_folder):
    return open_target(target_folder())


def keys(**train):
    values = {"output": "unused", "target": {"model": "unused"}, "head": {"kind": "peagle"}}
    return build_recipe(values | {"train": {"depth": 8, "keep_ratio": 0.7} | train}, None).train


@pytest.mark.parametrize("size", [1, 4, 10])
def test_a_round_makes_exactly_one_pass_and_warns_past_the_trained_depth(target, caplog, size):
    head, passes = random_head(target, depth=4, kind="peagle"), []
    assert len(head.layers) == 4
    head.register_forward_hook(lambda *_: passes.append(1))
    (answer,) = Engine(target, drafter_for(head, target)).generate([[5]], RequestParams(9, size, stop_tokens=()))
    assert len(passes) == len(answer.rounds)
    assert {round_.drafted for round_ in answer.rounds} == {size}
    assert ("trained for 4 draft tokens, not 10" in caplog.text) == (size == 10)


def test_no_depth_sees_a_later_token(target, target_folder):
    head, (prompt, first, second) = random_head(target, kind="peagle"), random_prompts([6, 5, 5])
    samples = [new_sample(prompt, first), new_sample(prompt, first[:1] + second[1:])]
    one, other = training_logits(head, target, stock_model(target_folder()), samples)
    torch.testing.assert_close(one[:, 0], other[:, 0])
    assert not torch.allclose(one[0, 1], other[0, 1], atol=0.01)


def test_conditional_drop_keeps_whole_chains_in_falling_shares():
    chunk = subsample_depths(whole_chunk(0, new_sample([0], [0] * 20001), 8), keys(), seed=0)
    shares = [(chunk.reach > depth).float().mean().item() for depth in range(8)]
    assert shares == pytest.approx([max(0.7**depth, 0.2) for depth in range(8)], abs=0.01)


def test_the_partitioned_gradient_equals_the_unsplit_one(target):
    head, samples = random_head(target, kind="peagle"), [new_sample(*random_prompts([9, 60]))]
    objective, states, results = objective_for(head, target, 8), compute_states(target, samples, head.config.taps), []
    for pack_rows in (10**6, 40):
        packer = Packer(samples, 0, lambda numbers: states, keys(pack_rows=pack_rows))
        packs = list(packer.packs(packer.plan([0], step=3), target.info.hidden_size, target.device))
        loss = sum(objective(pack)["divergence"] for pack in packs)
        results.append((len(packs), torch.autograd.grad(loss, list(head.parameters()))))
    (one, whole), (many, split) = results
    assert (one, many > 3) == (1, True)
    assert max(int(pack.reach.sum()) for pack in packs) < 70
    torch.testing.assert_close(split, whole, atol=1e-3, rtol=1e-3)
    assert all(gradient.any() for gradient in whole)


def test_only_the_mask_tokens_embedding_is_trained_and_engines_get_a_whole_table(trained_kind, target):
    run = trained_kind("peagle")
    mask, saved = find_head(run / "head").config.mask_token_id, load_file(run / "head" / "model.safetensors")
    assert (saved["embed_tokens.weight"] != target.embedding).any(1).nonzero().tolist() == [[mask]]
    assert saved["mask_hidden"].shape == (1, 1, 3 * target.info.hidden_size)
    assert all(mask not in sample.tokens for path in run.glob("samples/0*") for sample in read_samples(path))
    state = load_file(run / "state" / "state.safetensors")
    assert state["moments/mask_embedding/exp_avg"].any()
    assert not any(tensor.shape == target.embedding.shape for tensor in state.values())
    assert find_head(run / "head").load(target).embedding is target.embedding
