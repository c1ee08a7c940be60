"""Two kinds of head with drafters and objectives of their own, as docs/extending.md describes."""

import torch
from torch import nn

from specdec.drafters.expansion import Level
from specdec.drafters.head import HeadDrafter
from specdec.heads.base import Head
from specdec.heads.eagle3 import Eagle3Head
from specdec.heads.tapped import TappedHead
from specdec.ops.attention import chain_mask
from specdec.ops.cached_attention import CachedAttention
from specdec.train.objectives.base import Objective
from specdec.train.objectives.rows import Rows
from specdec.train.objectives.unrolled import UnrolledObjective


class LastStateDrafter(HeadDrafter):
    """Drafts from the newest position alone, so its only state is each request's length."""

    def new_state(self, rows, capacity, params):
        return [torch.zeros(rows, dtype=torch.long, device=self.device)]

    def read(self, state, history, segments):
        for segment in segments:
            state[0][segment.row] = segment.past + segment.length

    def first(self, state, context, params):
        state[0].add_(context.waiting(state[0]))
        tokens, features = context.unread((state[0] - 1).clamp(min=0), 1, self.taps)
        output = self.head(tokens, self.head.project(features), None, None)
        return Level(self.head.logits(output), output)

    def deeper(self, state, context, carry, frontier):
        parent_states = carry.take_along_dim(frontier.origin[..., None], 1)
        output = self.head(frontier.tokens, parent_states, None, None)
        return Level(self.head.logits(output), output)


class LastStateObjective(Objective):
    """Unrolls a head that has no attention, once for each depth."""

    def unroll(self, pack):
        rows = Rows(pack, self.keys.depth)
        states = self.head.project(pack.features[rows.slots[0]])
        outputs = []
        for depth, slots in enumerate(rows.slots):
            outputs.append(self.head(pack.tokens[slots + depth], states, None, None))
            states = outputs[-1][rows.parents[depth]]
        return self.head.readout(torch.cat(outputs)), rows


class MlpHead(Head):
    """An MLP with no attention, which drafts through the target's output layer."""

    title = "MLP"
    drafter = LastStateDrafter
    objective = LastStateObjective

    @classmethod
    def shape(cls, info):
        return TappedHead.shape(info)

    def __init__(self, config, target):
        super().__init__(config, target)
        hidden_size = config.hidden_size
        self.fuse = nn.Linear(len(config.taps) * hidden_size, hidden_size)
        self.norm = nn.RMSNorm(hidden_size)
        self.step = nn.Sequential(
            nn.Linear(2 * hidden_size, 4 * hidden_size),
            nn.SiLU(),
            nn.Linear(4 * hidden_size, hidden_size),
        )
        self.target_logits = target.logits

    def project(self, features):
        return self.fuse(features.to(self.fuse.weight.dtype))

    def forward(self, tokens, states, positions, attend, keep=None):
        return self.norm(states + self.step(torch.cat([self.embed(tokens), states], -1)))

    def output_layer(self, x):
        return self.target_logits(x)

    def final_norm(self):
        return self.norm

    def target_ids(self):
        return torch.arange(self.config.vocab_size, device=self.embedding.device)

    def engine_keys(self):
        return {}

    def to_files(self):
        return dict(self.state_dict())

    def from_files(self, tensors):
        self.load_state_dict(tensors)


class AttendingDrafter(HeadDrafter):
    """Drafts as EAGLE-3 does, with the KV cache that `HeadDrafter` provides as its state."""

    def first(self, state, context, params):
        waiting = context.waiting(state.length)
        tokens, features = context.unread(state.length, params.backlog, self.taps)
        attend = CachedAttention(state, context.slots, chain_mask(params.backlog, self.device))
        output = self.head(tokens, self.head.project(features), attend.positions, attend)
        attend.commit(waiting)
        output = output.take_along_dim((waiting - 1).clamp(min=0)[:, None, None], 1)
        return Level(self.head.logits(output), output)

    def deeper(self, state, context, carry, frontier):
        attend = CachedAttention(state, context.slots, frontier.tree_mask, frontier.tokens.shape[1])
        parent_states = carry.take_along_dim(frontier.origin[..., None], 1)
        output = self.head(frontier.tokens, parent_states, attend.positions, attend)
        return Level(self.head.logits(output), output)


class DecayingObjective(UnrolledObjective):
    """EAGLE-3's objective, with an extra loss term that decays the weights of `fc`."""

    def forward(self, pack):
        terms = super().forward(pack)
        decay = 1e-3 * len(pack.anchors) * self.head.fc.weight.square().mean()
        return terms | {"decay": decay}


class AttendingHead(Eagle3Head):
    """EAGLE-3, with the drafter and the objective above."""

    drafter = AttendingDrafter
    objective = DecayingObjective
