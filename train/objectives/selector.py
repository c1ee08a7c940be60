"""Train DFlash 2: the slots' logits as in DFlash, and the selector on each slot's best tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from specdec.heads.dflash2 import DFlash2Head
from specdec.train.objectives.block import BlockObjective
from specdec.train.objectives.loss import chunked_loss


class SelectorObjective(BlockObjective):
    """The selector learns to choose among the candidates that drafting will give it.

    So a row counts by the share of its label that those hold. Their logits are constants here, and the layers
    learn from this term only through the selector's query.
    """

    head: DFlash2Head

    def terms(
        self, states: Tensor, labels: Callable[[slice], Tensor], weights: Tensor, tokens: Tensor
    ) -> dict[str, Tensor]:
        (outputs, queries), chunks = self.head.split(states), []

        def loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            scores, candidates = logits.topk(self.head.config.candidates)
            chunks.append((scores.float(), candidates, p.gather(1, candidates)))
            return self.loss(logits, p, weights)

        total = chunked_loss(outputs, self.head.output_weights(), labels, weights, loss)
        scores, candidates, shares = map(torch.cat, zip(*chunks, strict=True))
        log_q = (scores + self.head.candidate_selector(queries, candidates)).log_softmax(-1)
        return {"divergence": total, "selector": -((shares * log_q).sum(-1) * weights).sum()}

    def trained_logits(self, states: Tensor, logits: Tensor) -> Tensor:
        return self.head.lm_head(self.head.split(states)[0])
