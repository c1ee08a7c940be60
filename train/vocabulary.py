"""Choose the tokens that a head may draft."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .shards import Sample


def choose_vocabulary(samples: Iterable[Sample], vocab_size: int, size: int, always: Sequence[int]) -> Tensor:
    """The `size` most frequent answer tokens, `always` included, in ascending order."""
    scores = torch.zeros(vocab_size, dtype=torch.float64)
    for sample in samples:
        # Prompt tokens only break ties. Remaining ties go to low ids, which tokenizers give to common tokens.
        scores.index_add_(0, sample.tokens.long(), torch.where(sample.loss_mask, 1.0, 1e-6).double())
    scores[[token for token in always if token < vocab_size]] = torch.inf
    return scores.argsort(descending=True, stable=True)[:size].sort().values


def unused_token(samples: Iterable[Sample], vocab_size: int) -> int:
    """The highest token of those that occur least, which is mostly a padding row or a reserved one."""
    counts = sum((sample.tokens.bincount(minlength=vocab_size) for sample in samples), torch.zeros(vocab_size))
    return vocab_size - 1 - int(counts.flip(0).argmin())
