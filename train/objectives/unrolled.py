"""Objectives that run the head once per depth, on the inputs that it will have when drafting."""

import torch
from torch import Tensor

from specdec.heads.peagle import PEagleHead
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import OPTIONAL_KEYS, Objective
from specdec.train.objectives.long_context import join_samples
from specdec.train.objectives.rows import Rows
from specdec.train.objectives.unrolled_attention import FlexUnrolledAttention, UnrolledAttention

LONG_CONTEXT_INTERVAL = 3
"""With `train.long_context`, only one step in this many trains for it, since its attention costs
more than the others'."""


class UnrolledObjective(Objective):
    """EAGLE-3's training-time test: a deeper row reads the true token and the head's last state."""

    optional_keys = OPTIONAL_KEYS

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        """Return the loss terms of `pack`. On a long-context step, its samples are joined first."""
        if self.keys.long_context is None or self.step % LONG_CONTEXT_INTERVAL:
            return super().forward(pack)
        states, _ = self.unroll(join_samples(pack, self.keys.long_context, self.step_seed))
        return self.losses(pack, states, Rows(pack, self.keys.depth))

    def deeper_inputs(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens and states that the head reads after the first depth.

        By default they are the true `tokens`, and the head's `previous` output states.
        """
        return tokens, previous

    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        """Run the head once per depth, and return every row's readout with the rows.

        Slots that are not anchors contribute only keys and values.
        """
        rows = Rows(pack, self.keys.depth)
        attend: FlexUnrolledAttention | UnrolledAttention
        if self.flex:
            attend = FlexUnrolledAttention(pack, rows)
        else:
            attend = UnrolledAttention(pack, rows, self.keys.checkpoint_activations)
        tokens = pack.tokens[None]
        positions = attend.positions if pack.positions is None else pack.positions[None]
        states = self.head.project(pack.features[None])
        outputs = [self.head(tokens, states, positions, attend, rows.slots[0])]
        for depth, slots in enumerate(rows.slots[1:], 1):
            previous = outputs[-1][:, rows.parents[depth - 1]]
            depth_tokens, states = self.deeper_inputs(tokens[:, slots + depth], previous)
            outputs.append(self.head(depth_tokens, states, positions[:, slots] + depth, attend))
        return self.head.readout(torch.cat(outputs, 1)[0]), rows


class ParallelObjective(UnrolledObjective):
    """P-EAGLE's objective, in which a deeper row reads the learned placeholders.

    A row attends only to shallower rows, so one pass per depth equals the single pass of drafting.
    """

    head: PEagleHead

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        """Return the loss terms of `pack`, each made to depend on the placeholder state."""
        # Data parallelism waits for every gradient, even from a micro-batch with no deeper row.
        terms = super().forward(pack)
        return {name: term + 0 * self.head.mask_hidden.sum() for name, term in terms.items()}

    def deeper_inputs(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        """Return mask tokens and placeholder states, in the shapes of `tokens` and `previous`."""
        placeholder = self.head.project(self.head.mask_hidden)
        return torch.full_like(tokens, self.head.mask_token), placeholder.expand_as(previous)
