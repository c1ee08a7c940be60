"""Run the head once for each depth, on the inputs that it will have when drafting. Shapes: R rows, H width."""

from collections.abc import Callable

import torch
from torch import Tensor

from specdec.heads.peagle import PEagleHead
from specdec.sampling import best

from ..loss import chunked_loss, chunks, divergence, label_probs
from ..packs import Pack
from .base import Objective, Scores
from .flex import FlexUnrolledAttention
from .rows import Rows, UnrolledAttention


class UnrolledObjective(Objective):
    """Training-time test: a deeper row reads the right token, and the head's own state from the depth before."""

    def deeper_inputs(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        return tokens, previous

    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        """What the output layer reads for each row, [R, H]. Slots that are not anchors only give keys and values."""
        rows = Rows(pack, self.keys.depth)
        tokens, recompute = pack.tokens[None], self.keys.checkpoint_activations
        attend = FlexUnrolledAttention(pack, rows) if self.flex else UnrolledAttention(pack, rows, recompute)
        outputs = [self.head(tokens, self.head.project(pack.features[None]), attend.positions, attend, rows.slots[0])]
        for depth, slots in enumerate(rows.slots[1:], 1):
            inputs = self.deeper_inputs(tokens[:, slots + depth], outputs[-1][:, rows.parents[depth - 1]])
            outputs.append(self.head(*inputs, attend.positions[:, slots] + depth, attend))
        return self.head.readout(torch.cat(outputs, 1)[0]), rows

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        states, rows = self.unroll(pack)
        decay = self.keys.depth_decay ** torch.arange(self.keys.depth)
        order, labels = self._by_label(pack, rows, lambda final: label_probs(self.teacher(final), self.greedy_weight))
        weights = (decay / decay.sum())[rows.depth[order]].to(states.device)
        return {
            "divergence": chunked_loss(
                states[order.to(states.device)], self.output_weight(), labels, weights, self.loss
            )
        }

    def score(self, pack: Pack) -> Scores:
        states, rows = self.unroll(pack)
        order, labels = self._by_label(pack, rows, self.target_logits)
        states, ids, parts = states[order.to(states.device)], self.head.target_ids(), []
        for chunk in chunks(len(states), self.head.config.vocab_size, states.device):
            logits, target_logits = self.head.output_layer(states[chunk]), labels(chunk)
            wanted = best(target_logits)
            matches = ids[best(logits)] == wanted
            parts.append(torch.stack([matches, divergence(logits, target_logits[:, ids]), torch.isin(wanted, ids)]))
        table = torch.zeros(3, self.keys.depth, len(pack.anchors))
        table[:, rows.depth[order], rows.anchor[order]] = torch.cat(parts, 1).cpu()
        return Scores(table[0].bool(), table[1], table[2, 0].bool())

    def _by_label(
        self, pack: Pack, rows: Rows, read: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Callable[[slice], Tensor]]:
        """The rows in the order of their labels, and `read` of the target's final state for a range of them.

        Rows of several depths share a label, which in this order is computed once for all of them.
        """
        slots, order = rows.label.sort(stable=True)
        slots, label = slots.unique_consecutive(return_inverse=True)
        final, on_device = pack.final[slots.to(pack.final.device)].to(self.target_dtype), label.to(pack.final.device)

        def labels(chunk: slice) -> Tensor:
            first, last = int(label[chunk][0]), int(label[chunk][-1])
            return read(final[first : last + 1])[on_device[chunk] - first]

        return order, labels


class ParallelObjective(UnrolledObjective):
    """P-EAGLE: a deeper row reads the placeholders. It sees only shallower rows, so this equals one pass over all."""

    head: PEagleHead

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        # Data parallelism waits for every gradient, even from a pack that has no deeper row.
        return {name: term + 0 * self.head.mask_hidden.sum() for name, term in super().forward(pack).items()}

    def deeper_inputs(self, tokens: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        placeholder = self.head.project(self.head.mask_hidden)
        return torch.full_like(tokens, self.head.mask_token), placeholder.expand_as(previous)
