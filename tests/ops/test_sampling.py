import math

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specdec import SpecdecError
from specdec.ops.sampling import BatchSampling, Sampling, sample_from_weights

FILTERS = [(None, None), (5, None), (None, 0.8), (20, 0.5), (10**30, 1.0), (1, 1e-99), (300, 0.9)]


def reference_probs(logits, sampling):
    if sampling.greedy:
        return torch.eye(logits.shape[-1])[logits.argmax(-1)]
    scores = TemperatureLogitsWarper(sampling.temperature)(None, logits.float())
    scores = TopKLogitsWarper(sampling.top_k)(None, scores) if sampling.top_k else scores
    if sampling.top_p:
        # Where transformers parts tokens of equal score by their order in its sort, we keep them all.
        lowest = TopPLogitsWarper(sampling.top_p)(None, scores).nan_to_num(neginf=math.inf).amin(-1, keepdim=True)
        scores = scores.masked_fill(scores < lowest, -math.inf)
    return scores.softmax(-1)


def assert_rows_follow_their_own_settings(samplings, dtype, device="cpu", **work):
    logits = (torch.randn(len(samplings), 6, 300, generator=torch.Generator().manual_seed(0)) * 3 - 6).to(dtype)
    logits[..., 7] = -math.inf
    *tensors, own = BatchSampling.of(samplings)
    batch = BatchSampling(*(each.to(device) for each in tensors), own._replace(**work))
    expected = torch.stack(list(map(reference_probs, logits, samplings)))
    torch.testing.assert_close(batch.probs(logits.to(device)).cpu(), expected)
    noise = torch.rand(len(samplings), 6, generator=torch.Generator().manual_seed(1))
    assert torch.equal(batch.choose(logits.to(device), noise.to(device)).cpu(), sample_from_weights(expected, noise))


MIXED = [Sampling(), Sampling(0, 3, 0.1), *(Sampling(0.5 + n / 4, *each) for n, each in enumerate(FILTERS))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("samplings", [MIXED, MIXED[:4], [MIXED[3], MIXED[5]], *([each] for each in MIXED)])
def test_each_rows_probabilities_equal_those_of_transformers(samplings, dtype):
    assert_rows_follow_their_own_settings(samplings, dtype)


def test_tokens_that_tie_with_the_kth_count_towards_top_p():
    logits = torch.tensor([[[0.4, 0.2, 0.2, 0.2]]]).log()
    torch.testing.assert_close(BatchSampling.of([Sampling(1.0, 2, 0.5)]).probs(logits), logits.exp())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_triton_search_finds_the_same_cutoffs(triton_device, monkeypatch, dtype):
    monkeypatch.setattr("specdec.ops.kernels.sampling_cutoffs.TILE", 256)
    assert_rows_follow_their_own_settings(MIXED, dtype, triton_device, backend="triton")


def test_a_sweep_of_noise_hits_each_token_in_proportion():
    generator, steps = torch.Generator().manual_seed(0), 20000
    weights = torch.rand(700, generator=generator) * (torch.rand(700, generator=generator) < 0.1)
    counts = sample_from_weights(weights.expand(steps, -1), (torch.arange(steps) + 0.5) / steps).bincount(minlength=700)
    assert (counts - steps * weights / weights.sum()).abs().max() <= 1.01
    assert counts[weights == 0].sum() == 0


def test_the_ends_of_the_noise_range_never_pick_an_impossible_token():
    weights = torch.zeros(2, 900).index_fill(1, torch.tensor([300, 600]), 0.1)
    assert sample_from_weights(weights, torch.tensor([0.0, 1 - 2**-24])).tolist() == [300, 600]


@pytest.mark.parametrize("keys", [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 1.5}])
def test_impossible_settings_are_refused(keys):
    with pytest.raises(SpecdecError, match="Use"):
        Sampling(**keys)
