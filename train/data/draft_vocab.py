"""Choose a head's draft vocabulary and mask token from the token counts of its training data."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from specdec.train.data.shards import Sample

PROMPT_WEIGHT = 1e-6
"""A prompt token counts so little that prompts only break ties."""


def count_tokens(samples: Iterable[Sample], vocab_size: int) -> Tensor:
    """Return how often each token occurs in the completions. Prompts add a tiny tie-breaker."""
    counts = torch.zeros(vocab_size, dtype=torch.float64)
    for sample in samples:
        weights = torch.where(sample.loss_mask, 1.0, PROMPT_WEIGHT).double()
        counts.index_add_(0, sample.tokens.long(), weights)
    return counts


def choose_vocabulary(counts: Tensor, size: int, always: Sequence[int]) -> Tensor:
    """Return `size` token ids, ascending: those in `always`, and then the most frequent ones."""
    scores = counts.clone()
    scores[[token for token in always if token < len(counts)]] = torch.inf
    # Remaining ties go to low ids, which tokenizers give to common tokens.
    return scores.argsort(descending=True, stable=True)[:size].sort().values


def unused_token(counts: Tensor) -> int:
    """Return the highest id among the rarest tokens, to serve as a mask token.

    That is usually a padding row of the embedding, or a reserved token.
    """
    return len(counts) - 1 - int(counts.flip(0).argmin())


def preserve_mask_token(counts: Tensor, previous_counts: Tensor) -> None:
    """Change `counts` in place, so that `unused_token` picks what it did for `previous_counts`.

    A head that has been trained with one mask token must keep it.
    """
    counts[unused_token(previous_counts)] = -1
