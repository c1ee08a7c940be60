"""Train a Gemma 4 assistant. Every depth of an anchor sits at its position, and sees the target's keys up to there."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.heads.assistant import AssistantHead
from specdec.ops.attention import PLAIN, QUERY_BLOCK, Recurrence, Scoring
from specdec.support.hardware import send
from specdec.target.layer_keys import keys_and_values
from specdec.target.model import Target
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import Objective
from specdec.train.objectives.rows import Rows, first_slots, masked_attention
from specdec.train.recipe import Recipe


class TargetKeysAttention:
    """For the queries at `anchors`, which are on the host. `stored` has each layer's keys and values for the pack."""

    def __init__(self, pack: Pack, anchors: Tensor, stored: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        self._stored, self._anchors = stored, send(anchors, pack.tokens.device)
        starts = list(accumulate(pack.lengths, initial=0))
        ends = torch.searchsorted(anchors, torch.tensor(starts)).tolist()
        # A run of one sample's queries at a time, so that no work is spent across samples.
        self._runs = [
            (slice(first, last := min(first + QUERY_BLOCK, end)), slice(start, int(anchors[last - 1]) + 1))
            for start, begin, end in zip(starts, ends, ends[1:], strict=False)
            for first in range(begin, end, QUERY_BLOCK)
        ]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        (k, v), outputs = (each.to(q.dtype) for each in self._stored[layer]), []
        for queries, keys in self._runs:
            behind = self._anchors[queries, None] - torch.arange(keys.start, keys.stop, device=q.device)
            visible = (behind >= 0) & (behind < (scoring.window or keys.stop))
            outputs.append(masked_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], visible, scoring))
        return torch.cat(outputs, 1)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        raise NotImplementedError("An assistant has no recurrent layers.")


class AssistantObjective(Objective):
    head: AssistantHead

    def __init__(self, head: AssistantHead, vocabulary: Tensor, target: Target, recipe: Recipe) -> None:
        super().__init__(head, vocabulary, target, recipe)
        self._keys_and_values = partial(keys_and_values, target)

    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        head, rows, tokens = self.head, Rows(pack, self.keys.depth), pack.tokens[None]
        positions = send(torch.arange(len(pack.tokens)) - first_slots(pack), tokens.device)[None]
        inputs = zip(head.config.taps[:-1], pack.features[None].split(head.config.hidden_size, -1), strict=False)
        made = {layer: self._keys_and_values(layer, x, positions) for layer, x in inputs}
        stored = {layer: made[owner] for layer, owner in enumerate(head.owners)}
        states, outputs = pack.final[None, rows.slots[0]], []
        for depth, slots in enumerate(rows.slots):
            attend = TargetKeysAttention(pack, pack.anchors[rows.kept[depth]], stored)
            outputs.append(head(tokens[:, slots + depth], states, positions[:, slots], attend))
            states = outputs[-1][:, rows.parents[depth]]
        return head.readout(torch.cat(outputs, 1)[0]), rows

    def terms(
        self, states: Tensor, labels: Callable[[slice], Tensor], weights: Tensor, tokens: Tensor
    ) -> dict[str, Tensor]:
        """The logits train over the whole vocabulary. The clusters' scores learn to find the answer's token."""
        terms, clusters = super().terms(states, labels, weights, tokens), self.head.masked_embedding
        if clusters is None:
            return terms
        wanted = clusters.token_ordering.argsort()[tokens] // self.head.clustered_tokens().shape[1]
        errors = F.cross_entropy(clusters.centroids(states).float(), wanted, reduction="none")
        return terms | {"clusters": (errors * weights).sum()}

    def trained_logits(self, states: Tensor, logits: Tensor) -> Tensor:
        return self.head.lm_head(states)
