"""Rows are padded for oneDNN's sake, which must change no value and no name."""

from copy import deepcopy

import torch
from torch import nn

from specdec.ops.cpu_linear import in_few_shapes
from specdec.train.fit.compile import apply_padding


def test_a_padded_layer_has_the_same_outputs_gradients_and_names():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 5), nn.Linear(5, 3, bias=False))
    apply_padding(padded := deepcopy(plain))
    x, found = torch.randn(1, 37, 8, requires_grad=True), []
    for layers in (plain, padded):
        output = layers(x)
        found.append([output, *torch.autograd.grad(output.square().sum(), [x, *layers.parameters()])])
    torch.testing.assert_close(*found)
    assert list(padded.state_dict()) == list(plain.state_dict())


def test_many_sizes_become_few_that_are_little_larger():
    sizes = {}
    for rows in range(200, 2000):
        in_few_shapes(lambda x, rows=rows: (sizes.setdefault(rows, len(x)), x)[1], torch.zeros(rows, 1))
    assert len(set(sizes.values())) < 30
    assert all(rows <= size <= 1.125 * rows for rows, size in sizes.items())
