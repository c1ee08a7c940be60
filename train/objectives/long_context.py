"""Train for long contexts on short samples, by joining samples as the turns of one conversation.

A head that has seen only short samples attends at random to keys that lie further back. Here it
meets many such keys, at any distance, and learns to ignore them. The target's hidden states remain
those of the short samples, so nothing long is ever generated or prefilled.
"""

import torch

from specdec.ops.indexing import ranges
from specdec.support.hardware import copy_to_device
from specdec.train.data.packing import Pack

TURN_OPENING = 4
"""Roughly the number of tokens with which a chat template ends one turn and opens the next."""


def join_samples(pack: Pack, max_length: int, seed: int) -> Pack:
    """Return `pack` as a single sequence with the same anchors, and random gaps in its positions.

    The gaps lie between the samples, and stretch the positions to at most `max_length`. As in a
    real conversation, only the first sample keeps the system prompt that all of them share.
    """
    num_samples = len(pack.lengths)
    device = pack.tokens.device
    dropped = torch.tensor([0] + [_system_prompt_length(pack)] * (num_samples - 1))
    full_lengths = torch.tensor(pack.lengths)
    lengths = full_lengths - dropped
    kept_slots = copy_to_device(ranges(full_lengths.cumsum(0) - lengths, lengths), device)
    num_slots = len(kept_slots)
    anchors = pack.anchors - dropped.cumsum(0).repeat_interleave(torch.tensor(pack.anchor_counts))

    generator = torch.Generator().manual_seed(seed)
    max_shift = max(0, max_length - num_slots)
    shifts = (max_shift * torch.rand(num_samples, generator=generator)).long().sort().values
    shifts[0] = 0
    positions = copy_to_device(torch.arange(num_slots) + shifts.repeat_interleave(lengths), device)
    return Pack(
        lengths=[num_slots],
        tokens=pack.tokens[kept_slots],
        features=pack.features[kept_slots],
        final=pack.final[kept_slots],
        anchors=anchors,
        anchor_counts=[len(anchors)],
        reach=pack.reach,
        positions=positions,
    )


def _system_prompt_length(pack: Pack) -> int:
    """Estimate the slots that the system prompt takes at the start of each sample.

    That is the prefix which all prompts share, less the tokens that open the user's turn.
    """
    prompts = [sample.tokens[1 : int(sample.loss_mask.int().argmax())] for sample in pack.samples]
    shortest = min(map(len, prompts))
    prefixes = torch.stack([prompt[:shortest] for prompt in prompts])
    is_shared = (prefixes == prefixes[0]).all(0)
    shared_length = int(is_shared.cumprod(0).sum())
    return max(0, shared_length - TURN_OPENING)
