"""Judge a head on held-out answers, without decoding."""

from collections.abc import Iterable, Sequence

import torch
from accelerate import Accelerator

from .batches import Pack
from .objectives.base import Objective


def replay_rounds(accepted: Sequence[int], reach: Sequence[int]) -> tuple[int, int]:
    """Rounds and accepted drafts when decoding jumps from anchor to anchor.

    Averaging over all anchors would flatter a head, since real rounds start just after its mistakes.
    """
    anchor = rounds = total = 0
    while anchor < len(accepted):
        rounds, total = rounds + 1, total + accepted[anchor]
        anchor += min(accepted[anchor] + 1, reach[anchor])
    return rounds, total


@torch.no_grad()
def validate(objective: Objective, packs: Iterable[Pack], accelerator: Accelerator) -> dict[str, float]:
    """Each process brings its own packs. Accuracy at a depth is given the right tokens before it."""
    depth = objective.keys.depth
    by_depth = torch.zeros(3, depth, device=accelerator.device)
    totals = torch.zeros(3, device=accelerator.device)
    for pack in packs:
        scores = objective.score(pack)
        inside = torch.arange(depth, device=accelerator.device)[:, None] < pack.reach
        by_depth += torch.stack([inside.sum(1), scores.matches.sum(1), scores.divergence.sum(1)])
        replay = replay_rounds(scores.matches.long().cumprod(0).sum(0).tolist(), pack.reach.tolist())
        totals += totals.new_tensor([*replay, scores.covered.sum().item()])
    rows, matches, divergence = accelerator.reduce(by_depth, "sum").tolist()
    rounds, accepted, covered = accelerator.reduce(totals, "sum").tolist()
    return {
        "accept_length": 1 + accepted / rounds,
        **{f"accuracy_{index + 1}": matches[index] / rows[index] for index in range(depth) if rows[index]},
        "divergence": sum(divergence) / sum(rows),
        "vocabulary_coverage": covered / rows[0],
    }
