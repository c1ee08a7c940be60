"""A target's sizes without its weights, so that a head can be checked and saved again on any machine."""

from types import SimpleNamespace
from typing import cast

import torch

from specdec.cache import LayerShape
from specdec.target.info import TargetInfo
from specdec.target.model import Target


def outline(info: TargetInfo) -> Target:
    """All that a head's constructor borrows. A head built on it holds its own tensors, and cannot draft."""
    table = torch.zeros(()).expand(info.vocab_size, info.width)
    output = SimpleNamespace(linear=SimpleNamespace(weight=table), without_extras=None)
    return cast(Target, SimpleNamespace(info=info, embedding=table, output=output, shapes={0: LayerShape(1, 1, 1)}))
