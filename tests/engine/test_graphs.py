"""The GPU path's demands on a round, tested on a CPU: one graph, no host read, and nothing baked into a replay."""

from functools import cache
from itertools import product

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from specdec.api import Setup
from specdec.drafters.load import drafter_for
from specdec.engine import runner as batch
from specdec.engine.engine import Engine
from specdec.engine.requests import Settings
from specdec.engine.shared import Job
from specdec.evaluation.timing import clock
from specdec.heads.io import find_head
from specdec.ops.sampling import Sampling
from specdec.support.compiling import compiled
from specdec.train.data.shards import read_samples
from tests.oracle import set_costs
from tests.tiny import FAMILIES, KINDS, open_target, random_head, random_prompts, training_prompts

HOST_READS = ("_local_scalar_dense", "nonzero", "aten.item", "masked_select", "unique", "lift_fresh")


class Traced:
    """Stands in for `GraphRunner`: the same whole-graph compilation, without the capture."""

    def __init__(self, function, device):
        self.graphs = []
        self.function = compiled(function, backend=self.record)

    def record(self, graph, inputs):
        self.graphs.append(graph)
        return graph.forward

    def __len__(self):
        return len(self.graphs)

    def __call__(self, key, *args):
        return self.function(*args)


class Replayed:
    """Stands in for `GraphRunner`: records the operators once a key, and replays them on the recorded buffers."""

    def __init__(self, function, device):
        self.function, self.graphs = function, {}

    def __len__(self):
        return len(self.graphs)

    def __call__(self, key, network, *arguments):
        *inputs, setting = arguments
        if key not in self.graphs:
            trace = make_fx(lambda *inputs: self.function(network, *inputs, setting))
            self.graphs[key] = trace(*tree_map_only(torch.Tensor, torch.clone, inputs)), inputs
        graph, recorded = self.graphs[key]
        given, then = (tree_map_only(torch.Tensor, lambda x: (x.data_ptr(), x.shape), x) for x in (inputs, recorded))
        assert given == then
        assert not [node for node in graph.graph.nodes if any(name in str(node.target) for name in HOST_READS)]
        return graph(*recorded)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Builds decoders with the GPU's plain linear layers and bucketed shapes."""
    monkeypatch.setattr("specdec.ops.cpu_linear.can_pack", lambda weight: False)
    monkeypatch.setattr(batch, "SMALLEST_GRAPH_SPAN", 16)
    torch._dynamo.reset()

    def build(runner, target, drafter):
        monkeypatch.setattr(batch, "GraphRunner", runner)
        engine = Engine(target, drafter)
        engine.graphs = True
        return engine

    return build


@pytest.mark.parametrize(("family", "kind"), [*product(FAMILIES, KINDS[:1]), *product(["qwen3"], KINDS[1:])])
def test_drafting_and_verifying_each_compile_as_one_graph(target_folder, as_on_a_gpu, family, kind):
    target = open_target(target_folder(family))
    drafter, prompts = drafter_for(random_head(target, kind=kind), target), random_prompts([3, 5])
    settings = Settings(3, 2, Sampling(0.9, 50, 0.9) if family == "llama" else Sampling(), batch_size=2, stop_tokens=())
    engine = as_on_a_gpu(Traced, target, drafter)
    assert engine.generate(prompts, settings) == Engine(target, drafter).generate(prompts, settings)
    for runner in engine.reserve(prompts, settings).runners:
        nodes = [node for graph in runner.graphs for node in graph.graph.nodes]
        assert nodes
        assert not [node for node in nodes if node.target in ("item", "tolist", "nonzero", "cpu")]


@pytest.mark.parametrize("kind", [None, "peagle"])
def test_replays_on_fixed_buffers_decode_what_eager_rounds_do(trained, trained_kind, target_folder, as_on_a_gpu, kind):
    target = open_target(target_folder())
    drafter = drafter_for(find_head(trained_kind(kind) / "head").load(target), target) if kind else None
    samples = read_samples(trained / "samples" / "00000.safetensors")
    prompts = [sample.tokens[~sample.loss_mask].tolist() for sample in samples]
    settings = Settings(30, 2, batch_size=3, stop_tokens=(samples[0].tokens[-20].item(),))
    engine = as_on_a_gpu(Replayed, target, drafter)
    answers, _ = clock(engine, prompts, settings)
    assert answers == Engine(target, drafter).generate(prompts, settings)
    assert not engine.timing.captured, "the timed call only replayed"
    assert 1 < len(engine.reserve(prompts, settings).runners[1]) <= 6, "a few buckets serve every shape"


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5_text"])
def test_a_sampling_round_has_no_host_read_and_gets_fresh_noise(target_folder, as_on_a_gpu, family):
    target = open_target(target_folder(family))
    drafter, prompts = drafter_for(random_head(target), target), random_prompts([4])
    settings = Settings(8, 2, Sampling(1.2, 40, 0.9), stop_tokens=())
    replayed = as_on_a_gpu(Replayed, target, drafter).generate(prompts, settings)
    assert replayed == Engine(target, drafter).generate(prompts, settings)


@pytest.mark.parametrize("runner", [Traced, Replayed])
@pytest.mark.parametrize(
    ("name", "length", "nodes"),
    [("HEAD", 3, 6), ("HEAD+suffix", None, None), ("skip", 2, None), ("model:TARGET", 2, 3), ("synthetic:0", 2, None)],
)
def test_trees_mixes_and_auto_stay_on_the_graph_path(trained, as_on_a_gpu, monkeypatch, runner, name, length, nodes):
    set_costs(monkeypatch, 0.1)
    folder = find_head(trained / "head").config.specdec.target
    (source,) = Setup.of(folder, [name.replace("HEAD", str(trained / "head")).replace("TARGET", folder)]).drafters
    target, prompts = open_target(folder), [prompt[-9:] for prompt in training_prompts(trained)[:1]] * 2
    settings = Settings(6, length, stop_tokens=(), tree_nodes=nodes)
    engine = as_on_a_gpu(runner, target, source.build(target))
    answers, eager = (
        engine.generate(prompts, settings),
        Engine(target, source.build(target)).generate(prompts, settings),
    )
    assert [answer.token_ids for answer in answers] == [answer.token_ids for answer in eager]
    assert length is None or answers == eager
    assert all(map(len, engine.reserve(prompts, settings).runners))


@pytest.mark.parametrize("kind", KINDS)
def test_one_graph_of_each_half_serves_every_batch_size_and_length(target_folder, as_on_a_gpu, kind):
    target, runner = open_target(target_folder("qwen3")), cache(Traced)  # A new backend would compile again.
    drafter = drafter_for(random_head(target, kind=kind), target)
    engine = as_on_a_gpu(runner, target, drafter)
    for lengths in ([3, 5, 4], [40, 2], [9] * 7):
        prompts = random_prompts(lengths)
        settings = Settings(4, 2, Sampling(0.9), batch_size=len(lengths), draft_rule="best")
        assert engine.generate(prompts, settings) == Engine(target, drafter).generate(prompts, settings)
    assert [len(each) for each in engine.reserve(prompts, settings).runners] == [1, 1]


@pytest.mark.parametrize("runner", [None, Replayed])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_calls_that_take_turns_in_one_cache_decode_as_if_alone(target_folder, as_on_a_gpu, family, runner):
    target = open_target(target_folder(family))
    engine, stores = as_on_a_gpu(runner, target, None) if runner else Engine(target), set()
    engine.share_cache(Job(tokens=1100, prompts=18, shortest=6, longest=105))
    for turn, lengths in enumerate(([4] * 18, [100] * 11, [3] * 18)):
        prompts, settings = random_prompts(lengths, turn), Settings(5, batch_size=18, stop_tokens=())
        assert engine.generate(prompts, settings) == Engine(target).generate(prompts, settings)
        held = engine.reserve(prompts, settings)
        assert held.room.rows * held.capacity <= 1100 < (held.room.rows + 1) * held.capacity or held.room.rows == 18
        stores.add(held._all.cache.keys[2].data_ptr())
    assert (len(stores), engine.timing.captured) == (1, False)
