"""Run the head once for each depth, on the inputs that it will have when drafting."""

import torch
from torch import Tensor

from specdec.heads.peagle import PEagleHead
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import OPTIONAL_KEYS, Objective
from specdec.train.objectives.long_context import joined
from specdec.train.objectives.rows import FlexUnrolledAttention, Rows, UnrolledAttention

JOINED_EVERY = 3
"""With `train.long_context`, one step in so many trains for it. Its attention costs more than the others'."""


class UnrolledObjective(Objective):
    """Training-time test: a deeper row reads the right token, and the head's own state from the depth before."""

    optional_keys = OPTIONAL_KEYS

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        if self.keys.long_context is None or self.step % JOINED_EVERY:
            return super().forward(pack)
        states, _ = self.unroll(joined(pack, self.keys.long_context, self.step_seed))
        return self.losses(pack, states, Rows(pack, self.keys.depth))

    def deeper_inputs(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, previous

    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        """Slots that are not anchors only give keys and values."""
        rows = Rows(pack, self.keys.depth)
        tokens, recompute = pack.tokens[None], self.keys.checkpoint_activations
        attend = FlexUnrolledAttention(pack, rows) if self.flex else UnrolledAttention(pack, rows, recompute)
        positions = attend.positions if pack.positions is None else pack.positions[None]
        outputs = [self.head(tokens, self.head.project(pack.features[None]), positions, attend, rows.slots[0])]
        for depth, slots in enumerate(rows.slots[1:], 1):
            inputs = self.deeper_inputs(tokens[:, slots + depth], outputs[-1][:, rows.parents[depth - 1]])
            outputs.append(self.head(*inputs, positions[:, slots] + depth, attend))
        return self.head.readout(torch.cat(outputs, 1)[0]), rows


class ParallelObjective(UnrolledObjective):
    """P-EAGLE: a deeper row reads the placeholders. It sees only shallower rows, so this equals one pass over all."""

    head: PEagleHead

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        # Data parallelism waits for every gradient, even from a pack that has no deeper row.
        return {name: term + 0 * self.head.mask_hidden.sum() for name, term in super().forward(pack).items()}

    def deeper_inputs(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        placeholder = self.head.project(self.head.mask_hidden)
        return torch.full_like(tokens, self.head.mask_token), placeholder.expand_as(previous)
