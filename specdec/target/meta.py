"""A target's sizes without its weights, so that a head can be checked and saved on any machine."""

import torch
from torch import nn

from specdec.ops.kv_cache import LayerShape
from specdec.target.info import TargetInfo
from specdec.target.model import OutputLayer, Target


class MetaTarget(Target):
    """A target without weights, which has only the attributes that a head's constructor reads.

    A head that is built on it holds its own tensors, but cannot draft.
    """

    def __init__(self, info: TargetInfo) -> None:
        nn.Module.__init__(self)
        self.info = info
        self.embedding = torch.zeros(()).expand(info.vocab_size, info.hidden_size)
        linear = nn.Linear(info.hidden_size, info.vocab_size, bias=False, device="meta")
        linear.weight = nn.Parameter(self.embedding, requires_grad=False)
        self.output = OutputLayer(linear, info)
        self.shapes = {0: LayerShape(1, 1, 1)}
