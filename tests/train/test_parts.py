from itertools import islice

import numpy as np
import pytest
import torch

from specdec.train.data.draft_vocab import choose_vocabulary, count_tokens
from specdec.train.data.features import common_prefixes
from specdec.train.data.sampler import BatchSampler, bin_by_tokens, share_of
from specdec.train.data.shards import new_sample
from specdec.train.fit.optimizer import Muon
from specdec.train.fit.schedule import Schedule
from specdec.train.recipe import TrainKeys
from tests.tiny import random_prompts


def test_each_epoch_visits_every_sample_once_and_resumes_anywhere():
    order = BatchSampler(np.arange(3, 20), np.full(20, 10), batch_tokens=40, seed=0)
    batches = list(islice(order.batches(0), 8))
    assert order.steps_per_epoch == 4
    for epoch in (batches[:4], batches[4:]):
        assert sorted(number for batch in epoch for number in batch) == list(range(3, 20))
    assert batches[:4] != batches[4:]
    assert list(islice(order.batches(3), 5)) == batches[3:]


def test_rows_are_filled_by_tokens():
    assert bin_by_tokens(range(5), [4, 5, 30, 2, 8], 10) == [[0, 1], [2], [3, 4]]


def test_processes_get_disjoint_shares_of_even_weight():
    assert [share_of(range(4), [9, 5, 3, 1], process, 2) for process in (0, 1)] == [[0], [1, 2, 3]]


def test_each_system_prompt_is_found_whole_and_chance_agreement_is_not():
    opening, first, second, *own = random_prompts([20, 300, 40, *[5] * 60])
    systems = [opening + first, opening + second, opening + first, opening + second, []]
    found = common_prefixes([[*systems[n % 5], n, *text] for n, text in enumerate(own)])
    assert sorted(found) == sorted(systems[:2])
    assert common_prefixes(own) == common_prefixes(systems[:1]) == []


def test_the_vocabulary_is_full_size_and_ranks_answers_over_prompts():
    counts = count_tokens([new_sample([40] * 9 + [41], [30, 30, 31])], 50)
    assert choose_vocabulary(counts, 2, always=[49]).tolist() == [30, 49]
    assert choose_vocabulary(counts, 7, always=[49]).tolist() == [0, 1, 30, 31, 40, 41, 49]


@pytest.mark.parametrize(
    ("keys", "step", "seconds", "spent"),
    [
        ({}, 15, 1e6, 0.5),
        ({"epochs": 2, "max_steps": 100}, 20, 0, 1),
        ({"epochs": 20, "max_minutes": 1}, 20, 30, 0.5),
        ({"max_steps": 100, "max_minutes": 1}, 10, 600, 0.1),
    ],
)
def test_the_first_budget_reached_counts_but_steps_switch_the_clock_off(keys, step, seconds, spent):
    assert Schedule.of(TrainKeys(**keys), steps_per_epoch=10).spent(step, seconds) == pytest.approx(spent)


def test_the_rate_rises_then_falls_and_is_never_zero():
    budget = Schedule.of(TrainKeys(max_steps=100, warmup=0.1), 10)
    rates = [budget.rate(step, 0) for step in range(100)]
    assert rates[:10] == sorted(rates[:10])
    assert rates[10:] == sorted(rates[10:], reverse=True)
    assert 0 < min(rates) < 0.01 < 0.99 < max(rates) <= 1


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_muon_follows_torchs(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([ours], 0.1, 0.1, 5, torch.float32),
        torch.optim.Muon([theirs], 0.1, 0.1, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
