"""By simulation: intervals hold their level, and paired comparisons find what unpaired ones miss."""

import numpy as np
import pytest
from scipy import stats

from specdec.report.intervals import t_quantile
from specdec.report.metrics import CallTiming, accept_length_estimate, speedup_interval
from specdec.report.pairing import HIGHER, NOISE, classify_change, paired_gain

TRIALS = 3000


def answers(luck, count, lead):
    """Two drafters on the same prompts. Prompts differ widely in length and in ease, as real ones do."""
    lengths, ease = luck.integers(20, 129, count), luck.beta(4, 3, count)
    records = []
    for chance in (ease + lead * (1 - ease), ease):
        accepted = (luck.random((count, 128, 4)) < chance[:, None, None]).cumprod(2).sum(2)
        used = (accepted + 1).cumsum(1) - accepted <= lengths[:, None]
        records.append(np.stack([used.sum(1), (accepted * used).sum(1)], 1))
    return records


def trials(count, lead):
    """The true gain, and the records of each trial."""
    population = answers(np.random.default_rng(count), 40_000, lead)
    ours, other = (each[:, 1].sum() / each[:, 0].sum() for each in population)
    picks = np.random.default_rng(1).integers(40_000, size=(TRIALS, count))
    return ours - other, [[dict(enumerate(each[pick].tolist())) for each in population] for pick in picks]


@pytest.mark.parametrize("count", [6, 12, 60])
def test_the_paired_interval_covers_the_true_gain(count):
    truth, records = trials(count, lead=0.25)
    intervals = np.array([paired_gain(*pair).accept_length_gain_interval for pair in records])
    assert 0.93 <= np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) <= 0.97


@pytest.mark.parametrize("count", [3, 12, 60])
def test_equal_drafters_are_seldom_called_different(count):
    changes = [classify_change(paired_gain(*pair).accept_length_gain_interval) for pair in trials(count, lead=0)[1]]
    assert 0.02 < 1 - changes.count(NOISE) / TRIALS <= 0.06


def test_on_twelve_prompts_pairing_finds_a_gain_that_separate_intervals_miss():
    truth, records = trials(12, lead=0.3)
    paired = [classify_change(paired_gain(*pair).accept_length_gain_interval) for pair in records]
    apart = [
        classify_change(accept_length_estimate(ours).minus(accept_length_estimate(other)).interval)
        for ours, other in records
    ]
    assert 0.35 < truth < 0.6
    assert paired.count(HIGHER) > 0.9 * TRIALS > 0.6 * TRIALS > apart.count(HIGHER)


def test_only_shared_prompts_count_and_ties_are_neither_wins_nor_losses():
    gain = paired_gain({"a": [2, 4], "b": [4, 4], "c": [1, 0], "new": [1, 9]}, {"a": [3, 3], "b": [4, 4], "c": [1, 1]})
    assert (gain.accept_length_gain, gain.wins, gain.losses, gain.paired_prompts) == (8 / 7 - 1, 1, 1, 3)


@pytest.mark.parametrize("count", [2, 4, 20])
def test_a_speedups_interval_holds_even_for_two_timings(count):
    luck, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        seconds = luck.lognormal(0, 0.3, (count, 1)) * luck.lognormal(0, 0.1, (count, 2)) * [1 / 1.5, 1]
        low, high = speedup_interval(*([CallTiming(1, 50, 0, each) for each in side] for side in seconds.T))
        covered += low <= 1.5 <= high
    assert 0.93 <= covered / TRIALS <= 0.97


def test_the_quantile_is_students():
    assert [t_quantile(n) for n in range(1, 200)] == pytest.approx(stats.t.ppf(0.975, range(1, 200)), rel=1e-3)
