"""Choose the tokens that a head may draft."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from specdec.train.data.shards import Sample

PROMPT_WEIGHT = 1e-6
"""Prompt tokens only break ties."""


def count_tokens(samples: Iterable[Sample], vocab_size: int) -> Tensor:
    counts = torch.zeros(vocab_size, dtype=torch.float64)
    for sample in samples:
        counts.index_add_(0, sample.tokens.long(), torch.where(sample.loss_mask, 1.0, PROMPT_WEIGHT).double())
    return counts


def choose_vocabulary(counts: Tensor, size: int, always: Sequence[int]) -> Tensor:
    """The `size` most frequent tokens, `always` included, in ascending order."""
    scores = counts.clone()
    scores[[token for token in always if token < len(counts)]] = torch.inf
    # Remaining ties go to low ids, which tokenizers give to common tokens.
    return scores.argsort(descending=True, stable=True)[:size].sort().values


def unused_token(counts: Tensor) -> int:
    """The highest token of those that occur least, which is mostly a padding row or a reserved one."""
    return len(counts) - 1 - int(counts.flip(0).argmin())


def keep_unused_token(counts: Tensor, earlier: Tensor) -> None:
    """A head has learnt its mask token, so new counts must lead to the same one."""
    counts[unused_token(earlier)] = -1
