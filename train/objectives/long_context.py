"""Train for long contexts on short samples, by letting a pack's samples follow each other as turns of one conversation.

A head that has seen only short samples attends at random to keys that lie further back. Here it meets many such keys,
at any distance, and learns to leave them alone. The target's states stay those of the short samples, so nothing long
is ever answered or read.
"""

import torch

from specdec.ops.indexing import ranges
from specdec.support.hardware import send
from specdec.train.data.packing import Pack

TURN_OPENING = 4
"""About so many tokens end one turn and open the next, in a chat template."""


def joined(pack: Pack, context: int, seed: int) -> Pack:
    """The same anchors in one sequence, with random gaps in its positions that stretch it to at most `context`.

    What all samples begin with is their system prompt. As in a real conversation, only the first one keeps it.
    """
    count, device = len(pack.lengths), pack.tokens.device
    skipped = torch.tensor([0] + [_system_slots(pack)] * (count - 1))
    whole = torch.tensor(pack.lengths)
    lengths = whole - skipped
    kept = send(ranges(whole.cumsum(0) - lengths, lengths), device)
    anchors = pack.anchors - skipped.cumsum(0).repeat_interleave(torch.tensor(pack.anchor_counts))

    generator, room = torch.Generator().manual_seed(seed), max(0, context - len(kept))
    shifts = (room * torch.rand(count, generator=generator)).long().sort().values
    shifts[0] = 0
    positions = send(torch.arange(len(kept)) + shifts.repeat_interleave(lengths), device)
    slots = pack.tokens[kept], pack.features[kept], pack.final[kept]
    return Pack([len(kept)], *slots, anchors, [len(anchors)], pack.reach, positions=positions)


def _system_slots(pack: Pack) -> int:
    prompts = [sample.tokens[1 : int(sample.loss_mask.int().argmax())] for sample in pack.samples]
    shortest = min(map(len, prompts))
    table = torch.stack([prompt[:shortest] for prompt in prompts])
    return max(0, int((table == table[0]).all(0).cumprod(0).sum()) - TURN_OPENING)
