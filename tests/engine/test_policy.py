"""`auto`, against costs that the tests set."""

import pytest

from specdec.drafters.load import drafter_for
from specdec.drafters.lookup import SUFFIX
from specdec.drafters.synthetic import SyntheticDrafter
from specdec.engine.adaptive import cost_table
from specdec.engine.adaptive.costs import Costs, _monotonic_costs, costs_at
from specdec.engine.adaptive.policy import DraftPolicy
from specdec.engine.engine import Engine
from specdec.engine.requests import Request, RequestParams
from specdec.heads.io import find_head
from specdec.ops.sampling import Sampling
from tests.oracle import set_costs
from tests.tiny import open_target, random_head, random_prompts, training_prompts


@pytest.fixture(scope="module")
def target(target_folder):
    return open_target(target_folder())


def drafted(engine, prompts, tokens=120, **settings):
    answers = engine.generate(prompts, RequestParams(tokens, stop_tokens=(), **settings))
    return [each.drafted for answer in answers for each in answer.rounds]


@pytest.mark.parametrize(("rate", "each_token"), [(0.4, 0.1), (0.6, 0.1), (0.8, 0.1), (0.8, 0.4), (0.95, 0.05)])
def test_the_length_settles_near_the_fastest(target, monkeypatch, rate, each_token):
    set_costs(monkeypatch, each_token)
    speedups = [sum(rate**k for k in range(size + 1)) / (1 + each_token * size) for size in range(9)]
    lengths = drafted(Engine(target, SyntheticDrafter(target, rate, 50)), random_prompts([4] * 16), 80, batch_size=16)
    later = lengths[len(lengths) // 2 :]
    assert sum(speedups[length] for length in later) / len(later) > 0.96 * max(speedups)


def test_a_useless_drafter_is_dropped_and_only_tried_now_and_then(target, monkeypatch):
    set_costs(monkeypatch, 0.2)
    for drafter in (drafter_for(random_head(target), target), SyntheticDrafter(target, 0, 50), SUFFIX.build(16, 31)):
        lengths = drafted(Engine(target, drafter), random_prompts([4]), sampling=Sampling(3.0))
        assert 0.2 * sum(lengths) < 0.05 * len(lengths)


def test_a_dropped_drafter_comes_back_once_it_pays(target, trained, monkeypatch):
    set_costs(monkeypatch, 0.3)
    engine = Engine(target, drafter_for(find_head(trained / "head").load(target), target))
    unseen = drafted(engine, random_prompts([9] * 4), 40)
    seen = drafted(engine, training_prompts(trained)[:4], 33)
    assert unseen[-40:].count(0) > 30
    assert sum(seen[-10:]) >= 30


def test_a_thin_gain_is_taken_for_one_row_and_left_for_a_batch(target, monkeypatch):
    set_costs(monkeypatch, 0.5)  # One draft promises 1.6 / 1.5.
    alone, together = (
        drafted(Engine(target, SyntheticDrafter(target, 0.6, 50)), random_prompts([4] * 8), batch_size=size)
        for size in (1, 8)
    )
    assert together.count(0) / len(together) > 0.5 > alone.count(0) / len(alone)


def test_a_batch_tries_a_drafter_once_if_it_only_breaks_even_on_average(target, monkeypatch):
    set_costs(monkeypatch, 0.55)  # One draft promises 1.65 / 1.55.
    engine = Engine(target, SyntheticDrafter(target, 0.65, 50))
    lengths = drafted(engine, random_prompts([4] * 32), 40, batch_size=32)
    assert sum(lengths) == 32


def test_nothing_is_drafted_where_even_full_acceptance_would_lose(target, monkeypatch):
    set_costs(monkeypatch, 1.0)
    assert not any(drafted(Engine(target, SyntheticDrafter(target, 1, 50)), random_prompts([4]), 20))


def test_a_batch_that_requests_keep_joining_takes_a_thin_gain_too(target, monkeypatch):
    set_costs(monkeypatch, 0.6)  # One draft promises 1.78 / 1.6.
    engine = Engine(target, SyntheticDrafter(target, 0.78, 50))
    engine.reserve([4] * 16, RequestParams(60, batch_size=16))
    requests = [Request(ids, RequestParams(60, stop_tokens=()), n) for n, ids in enumerate(random_prompts([4] * 16))]
    for request in requests:
        engine.add(request)
        engine.step()
    while engine.step():
        pass
    lengths = [each.drafted for request in requests for each in request.output.rounds]
    assert lengths.count(0) < 0.2 * len(lengths)


def test_lookups_that_do_not_pay_rest_in_a_large_batch(target, monkeypatch):
    set_costs(monkeypatch, 1.0)
    lookup, guesses = SUFFIX.build(16, 31), []
    guess = lookup.guess
    lookup.guess = lambda *given: guesses.append(1) or guess(*given)
    rounds = drafted(Engine(target, lookup), random_prompts([4] * 32), 19, batch_size=32)
    assert len(guesses) == len(rounds) / 9


def test_real_costs_are_measured_once_and_rise_with_the_length(target, monkeypatch):
    measured, measure = [], cost_table.measure_costs
    monkeypatch.setattr(cost_table, "measure_costs", lambda *a: measured.append(measure(*a)) or measured[-1])
    engine = Engine(target, [drafter_for(random_head(target), target), SUFFIX.build(16, 31)])
    for _ in range(2):
        drafted(engine, random_prompts([4, 5, 6]), 4, batch_size=3)
    assert len(measured) == 2
    for costs in measured:
        assert (costs.verify[0], len(costs.verify), costs.verify) == (1, 32, sorted(costs.verify))
        assert 0 == costs.draft[0][0] < costs.draft[0][1] <= costs.draft[0][8]


@pytest.mark.parametrize(("seconds", "loss"), [(0, 0.5), (2, 0.5), (6, 2)])
def test_a_failed_trial_is_earned_back_at_its_usual_cost_or_its_real_one_if_higher(seconds, loss):
    policy, costs, trials = DraftPolicy({0: [1]}, (), [0, 1]), Costs(2, [1, 1.25], {0: [0, 0.25]}, {}), 0
    for _ in range(200):
        policy.stats[0].learn([[False]])
    for _ in range(4000):
        if (choice := policy.choose(0, costs, 1.03)).trial:
            policy.charge_trial(choice, seconds, [0], costs)
            trials += 1
    assert trials * loss == pytest.approx(40, rel=0.15)


def test_noisy_costs_are_made_to_rise_and_untimed_lengths_filled_in():
    assert _monotonic_costs({0: 1, 1: 1.5, 3: 1.25, 4: 3}, 6) == [1, 1.375, 1.375, 1.375, 3, 3.5, 4]
    assert _monotonic_costs({0: 1, 1: 0.9}, 1) == [1, 1]


def test_costs_between_batch_sizes_are_interpolated_in_seconds():
    middle = Costs(1, [1, 1], {0: [0, 0.5]}, {0: 0.2}).interpolate(Costs(3, [1, 2], {0: [0, 0.5]}, {0: 0.6}), 0.5)
    assert middle == (2, [1, 1.75], {0: [0, 0.5]}, {0: pytest.approx(0.5)})


def test_costs_between_batch_sizes_bend_where_one_rows_do():
    def costs(rows):
        """Up to 8 tokens are free, and each further one costs an eighth of a step."""
        seconds = [max(1, rows * (length + 1) / 8) for length in range(32)]
        return Costs(seconds[0], [each / seconds[0] for each in seconds], {}, {})

    for rows in (2, 4, 8, 20):
        assert costs_at({1: costs(1), 32: costs(32)}, rows).verify == pytest.approx(costs(rows).verify)


@pytest.mark.parametrize(("verify_cost", "is_tried"), [(1.45, True), (1.6, False)])
def test_a_drafter_that_would_have_to_be_almost_perfect_gets_no_trial(verify_cost, is_tried):
    costs = Costs(1, [1, verify_cost], {0: [0, 0.1]}, {})
    assert DraftPolicy({0: [1]}, (), [0, 1]).choose(0, costs, 1.15).trial == is_tried
