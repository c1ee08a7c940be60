"""The GPU path's demands on a round, tested on a CPU: one graph, no host read, and nothing baked into a replay."""

from itertools import product

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from specdec.decoder import batch
from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.load import drafter_for
from specdec.evaluation.run import clock
from specdec.heads.io import find_head
from specdec.sampling import Sampling
from specdec.train.shards import read_samples
from tests.tiny import FAMILIES, KINDS, open_target, random_head, random_prompts

HOST_READS = ("_local_scalar_dense", "nonzero", "aten.item", "masked_select", "unique", "lift_fresh")


class Traced:
    """Stands in for `GraphRunner`: the same whole-graph compilation, without the capture."""

    def __init__(self, function, device):
        self.graphs = []
        self.function = torch.compile(function, fullgraph=True, backend=self.record)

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

    def __call__(self, key, target, drafter, rows, slots, plan):
        if key not in self.graphs:
            trace = make_fx(lambda rows, slots: self.function(target, drafter, rows, slots, plan))
            self.graphs[key] = trace(tree_map(torch.clone, rows), slots), rows, slots
        graph, recorded_rows, recorded_slots = self.graphs[key]
        for given, recorded in zip(
            tree_leaves((rows, slots)), tree_leaves((recorded_rows, recorded_slots)), strict=True
        ):
            assert (given.data_ptr(), given.shape) == (recorded.data_ptr(), recorded.shape)
        assert not [node for node in graph.graph.nodes if any(name in str(node.target) for name in HOST_READS)]
        return graph(recorded_rows, recorded_slots)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Builds decoders with the GPU's plain linear layers and bucketed shapes."""
    monkeypatch.setattr("specdec.kernels.can_pack", lambda weight: False)
    monkeypatch.setattr(batch, "SMALLEST_GRAPH_SPAN", 16)
    torch._dynamo.reset()

    def build(runner, target, drafter):
        monkeypatch.setattr(batch, "GraphRunner", runner)
        decoder = Decoder(target, drafter)
        decoder.graphs = True
        return decoder

    return build


@pytest.mark.parametrize(("family", "kind"), [*product(FAMILIES, KINDS[:1]), *product(["qwen3"], KINDS[1:])])
def test_a_round_compiles_as_one_graph(target_folder, as_on_a_gpu, family, kind):
    target = open_target(target_folder(family))
    drafter, prompts = drafter_for(random_head(target, kind=kind), target), random_prompts([3, 5])
    settings = Settings(3, 2, Sampling(0.9, 50, 0.9) if family == "llama" else Sampling(), batch_size=2, stop_tokens=())
    decoder = as_on_a_gpu(Traced, target, drafter)
    assert decoder.generate(prompts, settings) == Decoder(target, drafter).generate(prompts, settings)
    (graph,) = decoder.reserve(prompts, settings).graphs.graphs
    assert not [node for node in graph.graph.nodes if node.target in ("item", "tolist", "nonzero", "cpu")]


@pytest.mark.parametrize("kind", [None, "eagle3", "peagle"])
def test_replays_on_fixed_buffers_decode_what_eager_rounds_do(trained, trained_kind, target_folder, as_on_a_gpu, kind):
    target = open_target(target_folder())
    drafter = drafter_for(find_head(trained_kind(kind) / "head").load(target), target) if kind else None
    samples = read_samples(trained / "samples" / "00000.safetensors")
    prompts = [sample.tokens[~sample.loss_mask].tolist() for sample in samples]
    settings = Settings(45, 2, batch_size=3, stop_tokens=(samples[0].tokens[-20].item(),))
    decoder = as_on_a_gpu(Replayed, target, drafter)
    answers, _ = clock(decoder, prompts, settings)
    assert answers == Decoder(target, drafter).generate(prompts, settings)
    assert not decoder.timing.captured, "the timed call only replayed"
    assert 1 < len(decoder.reserve(prompts, settings).graphs) <= 6, "a few buckets serve every shape"


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5_text"])
def test_a_sampling_round_has_no_host_read_and_gets_fresh_noise(target_folder, as_on_a_gpu, family):
    target = open_target(target_folder(family))
    drafter, prompts = drafter_for(random_head(target), target), random_prompts([4])
    settings = Settings(8, 2, Sampling(1.2, 40, 0.9), stop_tokens=())
    replayed = as_on_a_gpu(Replayed, target, drafter).generate(prompts, settings)
    assert replayed == Decoder(target, drafter).generate(prompts, settings)
