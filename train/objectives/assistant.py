"""The objective of a Gemma 4 assistant.

At every depth, an anchor's row keeps the anchor's position, and attends to the target's keys up to
that position.
"""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.heads.assistant import AssistantHead
from specdec.ops.attention import PLAIN, QUERY_BLOCK, Recurrence, Scoring
from specdec.support.hardware import copy_to_device
from specdec.target.layer_keys import compute_keys_and_values
from specdec.target.model import Target
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import Objective
from specdec.train.objectives.loss import LabelFunction
from specdec.train.objectives.rows import Rows, masked_attention, sample_start_slots
from specdec.train.recipe import Recipe


class TargetKeysAttention:
    """An `Attend` whose queries lie at `anchors`, and attend to the target's keys and values.

    `anchors` is a CPU tensor of slots. `target_kv` has the keys and values of the whole packed
    micro-batch, for each of the assistant's layers.
    """

    def __init__(
        self, pack: Pack, anchors: Tensor, target_kv: Mapping[int, tuple[Tensor, Tensor]]
    ) -> None:
        self._target_kv = target_kv
        self._anchors = copy_to_device(anchors, pack.tokens.device)
        sample_starts = list(accumulate(pack.lengths, initial=0))
        anchor_bounds = torch.searchsorted(anchors, torch.tensor(sample_starts)).tolist()
        # Each group of queries comes from one sample, so that no work is spent across samples.
        self._query_and_key_slices: list[tuple[slice, slice]] = []
        for sample, sample_start in enumerate(sample_starts[:-1]):
            sample_end = anchor_bounds[sample + 1]
            for start in range(anchor_bounds[sample], sample_end, QUERY_BLOCK):
                end = min(start + QUERY_BLOCK, sample_end)
                keys = slice(sample_start, int(anchors[end - 1]) + 1)
                self._query_and_key_slices.append((slice(start, end), keys))

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Attend causally from `q` to the target's keys for `layer`. `k` and `v` are ignored."""
        k, v = (tensor.to(q.dtype) for tensor in self._target_kv[layer])
        outputs = []
        for queries, keys in self._query_and_key_slices:
            key_slots = torch.arange(keys.start, keys.stop, device=q.device)
            distance = self._anchors[queries, None] - key_slots
            mask = (distance >= 0) & (distance < (scoring.window or keys.stop))
            outputs.append(
                masked_attention(q[:, :, queries], k[:, :, keys], v[:, :, keys], mask, scoring)
            )
        return torch.cat(outputs, 1)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Raise `NotImplementedError`, since an assistant has no recurrent layers."""
        raise NotImplementedError("An assistant has no recurrent layers.")


class AssistantObjective(Objective):
    """Trains an assistant on target keys and values that it recomputes from hidden states."""

    head: AssistantHead

    def __init__(
        self, head: AssistantHead, vocabulary: Tensor, target: Target, recipe: Recipe
    ) -> None:
        super().__init__(head, vocabulary, target, recipe)
        self._target_keys_and_values = partial(compute_keys_and_values, target)

    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        """Run the assistant once per depth, and return every row's readout with the rows."""
        head = self.head
        rows = Rows(pack, self.keys.depth)
        tokens = pack.tokens[None]
        positions = torch.arange(len(pack.tokens)) - sample_start_slots(pack)
        positions = copy_to_device(positions, tokens.device)[None]
        layer_inputs = pack.features[None].split(head.config.hidden_size, -1)
        kv_by_target_layer = {
            layer: self._target_keys_and_values(layer, inputs, positions)
            for layer, inputs in zip(head.config.taps[:-1], layer_inputs, strict=False)
        }
        target_kv = {layer: kv_by_target_layer[source] for layer, source in enumerate(head.owners)}

        states = pack.final[None, rows.slots[0]]
        outputs = []
        for depth, slots in enumerate(rows.slots):
            attend = TargetKeysAttention(pack, pack.anchors[rows.kept[depth]], target_kv)
            output = head(tokens[:, slots + depth], states, positions[:, slots], attend)
            outputs.append(output)
            states = output[:, rows.parents[depth]]
        return head.readout(torch.cat(outputs, 1)[0]), rows

    def terms(
        self, states: Tensor, labels: LabelFunction, weights: Tensor, tokens: Tensor
    ) -> dict[str, Tensor]:
        """Return the divergence over the full vocabulary, and a `clusters` term if clustered.

        That term is the cross-entropy of the cluster scores against the cluster of the true token.
        """
        terms = super().terms(states, labels, weights, tokens)
        clusters = self.head.masked_embedding
        if clusters is None:
            return terms
        cluster_size = self.head.clustered_tokens().shape[1]
        true_clusters = clusters.token_ordering.argsort()[tokens] // cluster_size
        cluster_logits = clusters.centroids(states).float()
        row_losses = F.cross_entropy(cluster_logits, true_clusters, reduction="none")
        return terms | {"clusters": (row_losses * weights).sum()}

    def trained_logits(self, states: Tensor, logits: Tensor) -> Tensor:
        """Return the logits of the readouts `states` without clustering or token suppression."""
        return self.head.lm_head(states)
