"""A sampled softmax: each step's loss covers only a part of the draft vocabulary.

On a small target the output layer is most of a step's work. The head and its labels are both renormalised over the
part, so the best head is still the one that equals the target.
"""

import torch
from torch import Tensor

ALWAYS = 1e30
"""A weight that no count can rival."""


def draw_loss_vocabulary(counts: Tensor, present: Tensor, size: int, seed: int) -> Tensor:
    """`size` ascending indices into `counts`: those marked as `present` in the batch, and others by their frequency.

    The others are drawn anew for each step, so that the head learns to keep every token's logit in its place.
    """
    weights = (counts.clamp(min=0) + 1) * torch.where(present, ALWAYS, 1.0)
    return torch.multinomial(weights, size, generator=torch.Generator().manual_seed(seed)).sort().values
