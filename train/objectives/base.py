"""What the training loop asks of a kind of head. Shapes: D depths, A anchors, R rows, H width."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.heads.base import Head
from specdec.heads.config import HeadConfig
from specdec.ops.sampling import best
from specdec.support.hardware import send
from specdec.target.model import Target
from specdec.train.data.packing import Pack
from specdec.train.objectives.loss import chunked_loss, chunks, compiled_kl_loss, divergence, label_probs, named_loss
from specdec.train.objectives.rows import Rows
from specdec.train.objectives.served_labels import ServedLabels
from specdec.train.recipe import Recipe

IMPOSSIBLE = -1e4
"""A logit whose probability is 0. An infinite one would make the divergence NaN."""
OPTIONAL_KEYS = ("loss_vocab", "long_context")
"""The `train` keys that not every objective follows."""


class Scores(NamedTuple):
    """For each depth and anchor, on the host. Entries past an anchor's reach are 0."""

    matches: Tensor
    """[D, A]: whether the head's best token is the target's. One outside the draft vocabulary never is."""
    divergence: Tensor
    """[D, A]."""
    covered: Tensor
    """[A]: whether the target's best token at the first depth is in the draft vocabulary."""
    confidence: Tensor | None
    """[D, A]: the head's own, as a logit."""


class Objective(nn.Module, ABC):
    """The whole of a step's forward pass is this module's, so data parallelism wraps it once."""

    optional_keys: tuple[str, ...] = ()
    """Those of `OPTIONAL_KEYS` that it follows."""

    def __init__(self, head: Head, vocabulary: Tensor, target: Target, recipe: Recipe) -> None:
        """The loss covers the tokens `vocabulary`: a head's own, or any part of a shared output layer."""
        super().__init__()
        self.head, self.keys, self.greedy_weight = head, recipe.train, recipe.greedy_weight
        compiles = self.keys.compiles_on(target.device.type)
        self.loss = compiled_kl_loss() if compiles and self.keys.loss == "kl" else named_loss(self.keys.loss)
        self.flex = compiles and target.device.type == "cuda"
        """Whether to attend with FlexAttention, which has no backward pass on a CPU."""
        # Bound methods and plain tensors, so that the frozen target does not become a submodule to broadcast.
        self._restricted, self.target_logits, self.target_dtype = target.output.restricted, target.logits, target.dtype
        self._vocabulary = vocabulary.to(target.device)
        self.cover(None)
        self.step = self.step_seed = 0
        """The number of the step under way, and a seed that all processes share in it."""
        self._grammars, self._greedy_weight_of = lambda: target.grammars, recipe.greedy_weight_of
        self.tokens_are_labels = target.info.mixes_streams
        """Whether each label is the answer's own token, as it must be where the states do not give the logits."""

    def cover(self, part: Tensor | None) -> None:
        """Take the loss over the tokens at these indices of the vocabulary, or over all of it."""
        self._part = None if part is None else send(part, self._vocabulary.device)
        self._loss_ids = self._vocabulary if part is None else self._vocabulary[self._part]
        teacher = self._restricted(self._loss_ids)
        self.teacher, self._shared_rows = teacher.forward, teacher.linear.weight.detach()

    @staticmethod
    def block_rows(config: HeadConfig) -> int | None:
        """The rows that every anchor costs. None is one for each depth that it is trained to."""
        return None

    @abstractmethod
    def unroll(self, pack: Pack) -> tuple[Tensor, Rows]:
        """What the output layer reads for each row, [R, H], when the head runs as it will when drafting."""

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        """Named loss terms, each summed over the anchors. The loop adds them and divides by the step's anchors."""
        return self.losses(pack, *self.unroll(pack))

    def depth_weights(self) -> Tensor:
        """[D], on the host. They add up to 1."""
        decay = self.keys.depth_decay ** torch.arange(self.keys.depth)
        return decay / decay.sum()

    def losses(self, pack: Pack, states: Tensor, rows: Rows) -> dict[str, Tensor]:
        """What `forward` returns, given what `unroll` has."""
        device = states.device
        order, labels = self._by_label(pack, rows, self.teacher, self._loss_ids, self._label)
        states, weights = states[send(order, device)], send(self.depth_weights()[rows.depth[order]], device)
        tokens = pack.tokens[send(rows.label[order], device)]
        if self.tokens_are_labels:
            weights = weights * torch.isin(tokens, self._loss_ids)
        return self.terms(states, labels, weights, tokens)

    def terms(
        self, states: Tensor, labels: Callable[[slice], Tensor], weights: Tensor, tokens: Tensor
    ) -> dict[str, Tensor]:
        """The loss terms of the rows `states` [R, H], given their `weights` and the answers' `tokens` there, [R]."""
        own = [matrix if self._part is None else matrix[self._part] for matrix in self.head.output_weights()]
        matrix, confidence = own or [self._shared_rows], self.head.confidence(states)
        if confidence is None:
            return {"divergence": chunked_loss(states, matrix, labels, weights, self.loss)}
        overlaps = []

        def loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            overlaps.append(torch.minimum(logits.softmax(-1, dtype=torch.float32), p).sum(-1))
            return self.loss(logits, p, weights)

        total = chunked_loss(states, matrix, labels, weights, loss)
        # Labels cover only the draft vocabulary. The answer's own token shows how often the target leaves it.
        covered = self._draftable()[tokens]
        chance = torch.cat(overlaps).clamp(max=1) * covered
        error = F.binary_cross_entropy_with_logits(confidence, chance, weights, reduction="sum")
        return {"divergence": total, "confidence": error}

    def score(self, pack: Pack) -> Scores:
        """How well the head drafts, given the right tokens so far."""
        states, rows = self.unroll(pack)
        every = torch.arange(self.head.config.vocab_size, device=states.device)
        order, labels = self._by_label(pack, rows, self.target_logits, every, lambda logits, _: logits)
        states, ids = states[send(order, states.device)], self.head.target_ids()
        draftable, parts = self._draftable(), []
        for chunk in chunks(len(states), self.head.config.vocab_size, states.device):
            logits, target_logits = self.head.output_layer(states[chunk]), labels(chunk)
            wanted = best(target_logits)
            matches = ids[best(logits)] == wanted
            gap = divergence(self.trained_logits(states[chunk], logits), target_logits[:, ids])
            parts.append(torch.stack([matches, gap, draftable[wanted]]))
        columns, confidence = torch.cat(parts, 1), self.head.confidence(states)
        if confidence is not None:
            columns = torch.cat([columns, confidence[None]])
        table = torch.zeros(len(columns), self.keys.depth, len(pack.anchors))
        table[:, rows.depth[order], rows.anchor[order]] = columns.cpu()
        return Scores(table[0].bool(), table[1], table[2, 0].bool(), None if confidence is None else table[3])

    def trained_logits(self, states: Tensor, logits: Tensor) -> Tensor:
        """The logits that the divergence is taken of, given those that the head drafts from."""
        return logits

    def _draftable(self) -> Tensor:
        """For each of the target's tokens, whether it is in the draft vocabulary."""
        ids = self.head.target_ids()
        return ids.new_zeros(self.head.config.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)

    def _label(self, logits: Tensor, greedy: bool | None) -> Tensor:
        return label_probs(logits, self.greedy_weight if greedy is None else self._greedy_weight_of(greedy))

    def _by_label(
        self,
        pack: Pack,
        rows: Rows,
        read: Callable[[Tensor], Tensor],
        ids: Tensor,
        finish: Callable[[Tensor, bool | None], Tensor],
    ) -> tuple[Tensor, Callable[[slice], Tensor]]:
        """The rows in the order of their labels, and the labels of a range of them.

        `read` takes final states to the logits of the tokens `ids`, and `finish` takes those to labels.
        Rows of several depths share a label, which in this order is computed once for all of them.
        """
        slots, order = rows.label.sort(stable=True)
        slots, label = slots.unique_consecutive(return_inverse=True)
        final = pack.final[send(slots, pack.final.device)].to(self.target_dtype)
        on_device, served = send(label, pack.final.device), None
        if any(sample.options for sample in pack.samples):
            served = ServedLabels(pack, self._grammars, self.head.config.vocab_size)

        def labels(chunk: slice) -> Tensor:
            if self.tokens_are_labels:
                tokens = pack.tokens[send(slots[label[chunk]], ids.device)]
                return finish(torch.where(tokens[:, None] == ids, 0.0, IMPOSSIBLE), None)
            first, last = int(label[chunk][0]), int(label[chunk][-1])
            logits, at = read(final[first : last + 1]), on_device[chunk] - first
            if served is None:
                return finish(logits, None)[at]
            pieces = [finish(*piece) for piece in served.pieces(logits, slots[first : last + 1], ids)]
            return (torch.cat(pieces) if len(pieces) > 1 else pieces[0])[at]

        return order, labels
