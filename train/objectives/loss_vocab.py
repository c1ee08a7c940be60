"""A sampled softmax: each step's loss covers only a subset of the draft vocabulary.

On a small target, the output layer is most of a step's work. The head's distribution and its labels
are both renormalised over the subset, so the best head is still the one that equals the target.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.train.data.shards import Sample

CERTAIN_WEIGHT = 1e30
"""A sampling weight so much larger than any token count that its token is always chosen."""


def sample_loss_vocabulary(
    vocabulary: Tensor, counts: Tensor, batch: Sequence[Sample], size: int, seed: int
) -> Tensor:
    """Choose the tokens of one step's loss, as `size` ascending indices into `vocabulary`.

    The tokens in `batch` come first, and the rest are sampled in proportion to their `counts`.
    Sampling anew at each step teaches the head to keep every token's logit in its place.
    """
    in_batch = torch.isin(vocabulary, torch.cat([sample.tokens for sample in batch]))
    if in_batch.sum() > size // 2:
        # Long prompts must not crowd out the completions' tokens, or the common ones.
        completion_tokens = torch.cat([sample.tokens[sample.loss_mask] for sample in batch])
        in_batch = torch.isin(vocabulary, completion_tokens)
    weights = (counts[vocabulary].clamp(min=0) + 1) * torch.where(in_batch, CERTAIN_WEIGHT, 1.0)
    generator = torch.Generator().manual_seed(seed)
    return torch.multinomial(weights, size, generator=generator).sort().values
