import os

import pytest
import torch

from specdec.ops.backends import load_triton_kernels
from specdec.ops.native import build, library


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def triton_device(request):
    """Where Triton kernels run. Its interpreter must be chosen before anything imports Triton."""
    if (request.param == "interpreter") != (os.environ.get("TRITON_INTERPRET") == "1"):
        pytest.skip("the interpreter runs with TRITON_INTERPRET=1, and a GPU without")
    assert load_triton_kernels()
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=build.instruction_sets())
def native_kernels(request, monkeypatch):
    """Each build of the CPU kernels that this machine can run, on three threads, which share no work evenly."""
    monkeypatch.setenv(build.VARIABLE, request.param)
    assert library.load(), "the tests need a C++ compiler"
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)
    monkeypatch.undo()
    library.load()
