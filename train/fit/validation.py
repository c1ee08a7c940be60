"""Judge a head on held-out answers, without decoding."""

from collections.abc import Iterable, Sequence

import torch

from specdec.target.model import Target
from specdec.train.data.packing import Pack, Packer
from specdec.train.distributed import Distributed
from specdec.train.fit.calibration import fit_calibration, new_tally, tally
from specdec.train.objectives.base import Objective, Scores


def replay_rounds(accepted: Sequence[int], slots: Sequence[int]) -> tuple[int, int]:
    """Rounds and accepted drafts when decoding jumps from anchor to anchor, given each anchor's slot.

    Averaging over all anchors would flatter a head, since real rounds start just after its mistakes.
    """
    rounds = total = resume = 0
    for count, slot in zip(accepted, slots, strict=True):
        if slot >= resume:
            rounds, total, resume = rounds + 1, total + count, slot + count + 1
    return rounds, total


def accepted_drafts(scores: Scores) -> list[int]:
    """For each anchor: the drafts before its first miss."""
    return scores.matches.long().cumprod(0).sum(0).tolist()


@torch.no_grad()
def replay_answers(
    objective: Objective, packer: Packer, numbers: Iterable[int], target: Target
) -> dict[str, tuple[int, int]]:
    """The rounds and accepted drafts of each of these samples, by its number, for a paired comparison of heads."""
    found = {}
    for number in numbers:
        accepted, slots = [], []
        for pack in packer.packs(packer.plan([number], None), target.info.width, target.device):
            accepted += accepted_drafts(objective.score(pack))
            slots += pack.anchors.tolist()
        found[str(number)] = replay_rounds(accepted, slots)
    return found


@torch.no_grad()
def validate(objective: Objective, packs: Iterable[Pack], dist: Distributed) -> dict[str, float]:
    """Each process brings its own packs. Accuracy at a depth is given the right tokens before it.

    A head that has a confidence is calibrated on these answers.
    """
    depth = objective.keys.depth
    by_depth = torch.zeros(3, depth)
    totals, confidences = torch.zeros(3), new_tally(depth)
    for pack in packs:
        scores = objective.score(pack)
        inside = torch.arange(depth)[:, None] < pack.reach
        by_depth += torch.stack([inside.sum(1), scores.matches.sum(1), scores.divergence.sum(1)])
        replay = replay_rounds(accepted_drafts(scores), pack.anchors.tolist())
        totals += totals.new_tensor([*replay, scores.covered.sum().item()])
        if scores.confidence is not None:
            reached = torch.cat([inside[:1], scores.matches[:-1].long().cumprod(0).bool() & inside[1:]])
            tally(confidences, scores.confidence, scores.matches, reached)
    calibration = {}
    if (confidences := dist.all_reduce(confidences).cpu()).any():
        pairs, before, after = fit_calibration(confidences)
        objective.head.calibrate(pairs)
        calibration = {"confidence_error": before, "calibrated_confidence_error": after}
    rows, matches, divergence = dist.all_reduce(by_depth).tolist()
    rounds, accepted, covered = dist.all_reduce(totals).tolist()
    return {
        "accept_length": 1 + accepted / rounds,
        **{f"accuracy_{index + 1}": matches[index] / rows[index] for index in range(depth) if rows[index]},
        "divergence": sum(divergence) / sum(rows),
        "vocabulary_coverage": covered / rows[0],
        **calibration,
    }
