import pytest
import torch

from specdec import SpecdecError
from specdec.support import compiling
from specdec.support.compiling import compile_fullgraph, mark_dynamic
from specdec.train.guards import explain_compile_errors


@pytest.fixture
def graphs():
    torch._dynamo.reset()
    return []


def traced(function, graphs):
    return compile_fullgraph(function, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)


def test_a_varying_axis_compiles_once(graphs):
    double = traced(lambda x: 2 * x, graphs)
    assert [double(mark_dynamic(torch.ones(3, rows), -1)).sum() for rows in (3, 4, 100)] == [18, 24, 600]
    assert len(graphs) == 1


def test_variants_pass_torchs_limit_and_ours_is_an_error(graphs, monkeypatch):
    monkeypatch.setattr(compiling, "RECOMPILE_LIMIT", 10)
    double = traced(lambda x: 2 * x, graphs)
    for rank in range(10):
        double(torch.ones([2] * rank))
    assert len(graphs) == 10
    with pytest.raises(SpecdecError, match=r"Set train\.compile to false"), explain_compile_errors():
        double(torch.ones([2] * 10))
