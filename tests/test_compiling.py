import pytest
import torch

from specdec import SpecdecError
from specdec.support import compiling
from specdec.support.compiling import compiled, varying
from specdec.train.guards import explaining_compilation


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    return []


def traced(function, graphs):
    return compiled(function, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)


def test_a_varying_axis_compiles_once(graphs):
    double = traced(lambda x: 2 * x, graphs)
    assert [double(varying(torch.ones(3, rows), -1)).sum() for rows in (3, 4, 100)] == [18, 24, 600]
    assert len(graphs) == 1


def test_variants_pass_torchs_limit_and_ours_is_an_error(graphs, monkeypatch):
    monkeypatch.setattr(compiling, "RECOMPILE_LIMIT", 10)
    double = traced(lambda x: 2 * x, graphs)
    for rank in range(10):
        double(torch.ones([2] * rank))
    assert len(graphs) == 10
    with pytest.raises(SpecdecError, match=r"Set train\.compile to false"), explaining_compilation():
        double(torch.ones([2] * 10))
