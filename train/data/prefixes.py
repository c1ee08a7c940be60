"""Find the system prompts that many prompts begin with, so that the target reads each once."""

from collections.abc import Sequence

import torch
from torch import Tensor

SURVEYED = 48
MOST_PREFIXES = 4


def common_length(first: Tensor, second: Tensor) -> int:
    count = min(len(first), len(second))
    return int((first[:count] == second[:count]).cumprod(0).sum())


def shared_prefixes(prompts: Sequence[Tensor], shortest: int) -> list[Tensor]:
    """A few prefixes, each of which saves the most tokens beyond those before it, judged on some of the prompts."""
    some = prompts[:: -(-len(prompts) // SURVEYED)]
    common = torch.tensor([[common_length(first, second) for second in some] for first in some]).fill_diagonal_(0)
    saved, prefixes = torch.zeros(len(some), dtype=torch.long), []
    for _ in range(MOST_PREFIXES):
        gains = (common - saved).where(common - saved >= shortest, 0).sum(1)
        if not gains.any():
            break
        best = int(gains.argmax())
        common[best, best] = common[best].max()
        prefixes.append(some[best][: common[best, best]].clone())
        saved = saved.maximum(common[best])
    return prefixes


def best_prefix(tokens: Tensor, prefixes: Sequence[Tensor], shortest: int) -> tuple[int | None, int]:
    """Which prefix has the most in common with `tokens`, and how much."""
    lengths = [common_length(tokens, prefix) for prefix in prefixes]
    longest = max(lengths, default=0)
    return (lengths.index(longest), longest) if longest >= shortest else (None, 0)
