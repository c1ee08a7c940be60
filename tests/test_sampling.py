import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from specdec import SpecdecError
from specdec.ops.sampling import Sampling, draw


@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (5, None), (None, 0.8), (20, 0.5), (999, 1.0), (1, 1e-9)])
def test_probabilities_equal_those_of_transformers(top_k, top_p):
    logits = torch.randn(16, 300, generator=torch.Generator().manual_seed(0)) * 3
    scores = TemperatureLogitsWarper(0.7)(None, logits)
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    scores = TopPLogitsWarper(top_p)(None, scores) if top_p else scores
    torch.testing.assert_close(Sampling(0.7, top_k, top_p).probs(logits), scores.softmax(-1))


def test_a_sweep_of_noise_hits_each_token_in_proportion():
    generator, steps = torch.Generator().manual_seed(0), 20000
    weights = torch.rand(700, generator=generator) * (torch.rand(700, generator=generator) < 0.1)
    counts = draw(weights.expand(steps, -1), (torch.arange(steps) + 0.5) / steps).bincount(minlength=700)
    assert (counts - steps * weights / weights.sum()).abs().max() <= 1.01
    assert counts[weights == 0].sum() == 0


def test_the_ends_of_the_noise_range_never_pick_an_impossible_token():
    weights = torch.zeros(2, 900).index_fill(1, torch.tensor([300, 600]), 0.1)
    assert draw(weights, torch.tensor([0.0, 1 - 2**-24])).tolist() == [300, 600]


@pytest.mark.parametrize("keys", [{"temperature": -1}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 1.5}])
def test_impossible_settings_are_refused(keys):
    with pytest.raises(SpecdecError, match="Use"):
        Sampling(**keys)
