"""A sampled softmax: each step's loss covers only a part of the draft vocabulary.

On a small target the output layer is most of a step's work. The head and its labels are both renormalised over the
part, so the best head is still the one that equals the target.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.train.data.shards import Sample

ALWAYS = 1e30
"""A weight that no count can rival."""


def draw_loss_vocabulary(vocabulary: Tensor, counts: Tensor, batch: Sequence[Sample], size: int, seed: int) -> Tensor:
    """`size` ascending indices into `vocabulary`: those of the batch's tokens, and others by their `counts`.

    The others are drawn anew for each step, so that the head learns to keep every token's logit in its place.
    """
    present = torch.isin(vocabulary, torch.cat([sample.tokens for sample in batch]))
    if present.sum() > size // 2:  # Long prompts must not crowd out the answers' tokens, or the common ones.
        present = torch.isin(vocabulary, torch.cat([sample.tokens[sample.loss_mask] for sample in batch]))
    weights = (counts[vocabulary].clamp(min=0) + 1) * torch.where(present, ALWAYS, 1.0)
    return torch.multinomial(weights, size, generator=torch.Generator().manual_seed(seed)).sort().values
