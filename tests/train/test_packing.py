"""What goes into a pack, when it is loaded, and which tiles of its attention are computed."""

import random
import threading

import pytest
import torch
import torch.nn.functional as F

from specdec.train.data import packing
from specdec.train.data.limits import PackLimits
from specdec.train.data.packing import Packer
from specdec.train.data.shards import new_sample
from specdec.train.fit import step
from specdec.train.objectives import flex
from specdec.train.objectives.base import Objective
from specdec.train.objectives.flex import TILE, KeyRanges, visible_tiles
from specdec.train.recipe import TrainKeys
from tests.tiny import KINDS, write_jsonl
from tests.train.runs import count_calls, run

pytestmark = pytest.mark.usefixtures("undrawn_charts")


@pytest.mark.parametrize("block", [None, 6])
@pytest.mark.parametrize("seed", range(5))
def test_packs_keep_to_their_limits_and_hold_every_anchor_once(seed, block):
    luck, limits, fetched = random.Random(seed), PackLimits(300, 100, block), []
    samples = [new_sample([0] * luck.randint(1, 200), [0] * luck.randint(2, 100)) for _ in range(20)]

    def states(numbers):
        fetched.append(numbers)
        return [torch.full((len(samples[number].tokens) - 1, 2), number) for number in numbers]

    packer = Packer(samples, False, states, TrainKeys(depth=5, keep_ratio=0.7, max_anchors=60), limits=limits)
    plan = packer.plan(range(20), seed)
    for chunks, pack in zip(plan, packer.packs(plan, 1, torch.device("cpu")), strict=True):
        assert sum(pack.lengths) <= 300
        assert (len(pack.anchors) * block if block else pack.reach.sum()) <= 100
        assert pack.final[:, 0].tolist() == [chunk.sample for chunk in chunks for _ in range(chunk.length)]
    anchors = [(chunk.sample, anchor) for chunks in plan for chunk in chunks for anchor in chunk.anchors.tolist()]
    assert len(set(anchors)) == len(anchors) == packer.anchors_in(range(20))
    assert [number for numbers in fetched for number in numbers] == list(range(20))
    assert max(packer.lengths[numbers].sum() for numbers in fetched) <= 300


@pytest.mark.parametrize("kind", KINDS)
def test_no_real_pack_has_more_slots_or_rows_than_the_trials(recipe, monkeypatch, kind):
    write_jsonl(recipe.parent / "prompts.jsonl", [{"prompt": "x" * length} for length in range(1, 90, 3)])
    keys = {"head__kind": kind, "train__batch_tokens": 512, "train__pack_rows": 200, "train__max_anchors": 8}
    calls = count_calls(monkeypatch, Objective, "forward")
    run(recipe, **keys)
    sizes = [
        (len(pack.tokens), len(pack.anchors) * (objective.block_rows(objective.head.config) or 0) or pack.reach.sum())
        for objective, pack in calls
    ]
    trial, real = torch.tensor(sizes[2]), torch.tensor(sizes[3:]).amax(0)
    assert ((real <= trial) & (trial <= 220)).all()


def test_the_next_batch_is_loaded_before_a_step_ends(recipe, monkeypatch):
    loaded, load, take, waited = [threading.Event() for _ in range(7)], packing.Packer.load, step.TrainStep.step, []

    def with_provenance(packer, numbers, number, device):
        found = load(packer, numbers, number, device)
        if threading.current_thread() is not threading.main_thread():
            loaded[number].set()
        return found

    def waiting(train_step, batch, number, lr):
        if lr:  # Not the trial's.
            waited.append(loaded[number + 1].wait(5))
        return take(train_step, batch, number, lr)

    monkeypatch.setattr(packing.Packer, "load", with_provenance)
    monkeypatch.setattr(step.TrainStep, "step", waiting)
    loads = count_calls(monkeypatch, packing.Packer, "load")
    run(recipe, data__features="store")
    assert (waited, len(loads)) == ([True] * 6, 7)


@pytest.mark.parametrize("seed", range(5))
def test_every_tile_with_a_visible_key_is_computed_and_only_whole_ones_skip_the_mask(seed):
    torch.manual_seed(seed)
    queries, keys = torch.arange(4 * TILE), torch.arange(24 * TILE)
    end = torch.randint(1, 12 * TILE, queries.shape).sort().values
    own_end = 12 * TILE + 3 * (queries + 1)
    ranges = KeyRanges(end // 1000 * 1000, end, own_end - seed % 4, own_end)
    visible = ranges.sees(queries[:, None], keys).view(4, TILE, 24, TILE)
    masked, whole = visible_tiles(ranges, len(keys))
    assert torch.equal(masked | whole, visible.any(3).any(1))
    assert torch.equal(whole, visible.all(3).all(1))
    assert (whole.any(), (masked & whole).any()) == (True, False)


@torch.no_grad()
@pytest.mark.slow
def test_the_compiled_kernel_reads_the_tiles_as_we_list_them(monkeypatch):
    """Only compiled FlexAttention skips tiles. A CPU has its forward pass."""
    monkeypatch.setattr(flex, "_kernel", lambda device: torch.compile(flex._flex, fullgraph=True, dynamic=False))
    monkeypatch.setattr(flex, "mark_dynamic", lambda tensor, *axes: tensor)
    torch.manual_seed(0)
    queries, keys = torch.arange(300), torch.arange(1500)
    ranges = KeyRanges(queries // 200 * 600, 3 * queries + 1, 900 + 2 * queries, 902 + 2 * queries)
    q, k, v = torch.randn(1, 4, 300, 16), *torch.randn(2, 1, 2, 1500, 16)
    expected = F.scaled_dot_product_attention(q, k, v, ranges.sees(queries[:, None], keys), enable_gqa=True)
    torch.testing.assert_close(flex.FlexMask(ranges, 1500, q.device).attend(q, k, v, None), expected.transpose(1, 2))
