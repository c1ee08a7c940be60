"""`auto` times its costs once for each hardware and model, and not at every start."""

import os

import pytest
import torch

import specdec
from specdec.engine.adaptive import cost_table, kept_costs


@pytest.fixture
def start(trained, target_folder, monkeypatch):
    """Load a model and answer once. Returns how often costs were timed, and the costs that were used."""
    timed, measure = [], cost_table.measure_costs
    monkeypatch.setattr(cost_table, "measure_costs", lambda runner: timed.append(1) or measure(runner))

    def run(drafter=trained / "head", family="llama", dtype="float32"):
        timed.clear()
        model = specdec.load(target_folder(family), drafter, dtype=dtype, device="cpu")
        model.generate("Hi", max_new_tokens=3)
        return len(timed), list(model.engine._core._costs.timed.values())

    return run


def test_a_second_start_reads_the_very_costs_that_the_first_timed(start):
    (first, costs), second = start(), start()
    assert (first, second) == (1, (0, costs))


def test_other_models_types_and_hardware_are_timed_apart(start, monkeypatch):
    others = [{}, {"dtype": "bfloat16"}, {"drafter": "skip:1"}, {"drafter": "skip:1,2"}, {"drafter": "ngram"}]
    assert [start(**keys)[0] for keys in [*others, {"drafter": "ngram", "family": "qwen2"}]] == [1] * 6
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert start()[0] == 1
    monkeypatch.setattr(kept_costs, "hardware_name", lambda device: "another CPU")
    assert start()[0] == 1


@pytest.mark.parametrize(
    "spoil",
    [lambda path: os.utime(path, (0, 0)), lambda path: path.write_text("[1"), lambda path: path.write_text("{}")],
)
def test_old_or_damaged_costs_are_timed_again(start, own_costs, spoil):
    start()
    spoil(*own_costs.glob("*.json"))
    assert [start()[0] for _ in range(2)] == [1, 0]


def test_a_cache_that_cannot_be_written_stops_nothing(start, own_costs, caplog):
    own_costs.rmdir()
    own_costs.touch()
    with caplog.at_level("INFO", "specdec"):
        assert start()[0] == 1
    assert "Set SPECDEC_CACHE to another folder" in caplog.text
