"""DFlash 2's objective: DFlash's loss on the slots' logits, and a loss for the selector."""

import torch
from torch import Tensor

from specdec.heads.dflash2 import DFlash2Head
from specdec.train.objectives.block import BlockObjective
from specdec.train.objectives.loss import LabelFunction, chunked_loss


class SelectorObjective(BlockObjective):
    """Trains DFlash 2, whose selector learns to choose among the candidates that drafting gives."""

    head: DFlash2Head

    def terms(
        self, states: Tensor, labels: LabelFunction, weights: Tensor, tokens: Tensor
    ) -> dict[str, Tensor]:
        """Return the `divergence` term, and the `selector`'s cross-entropy over the top K tokens.

        A row counts by the share of its label that those candidates hold. Their logits are
        constants here, so the layers learn from the selector's term only through its query.
        """
        outputs, queries = self.head.split(states)
        candidates_by_chunk = []

        def loss_and_record_candidates(
            logits: Tensor, p: Tensor, weights: Tensor
        ) -> tuple[Tensor, Tensor]:
            top_logits, candidates = logits.topk(self.head.config.num_candidates)
            candidates_by_chunk.append((top_logits.float(), candidates, p.gather(1, candidates)))
            return self.loss(logits, p, weights)

        matrices = self.head.output_weights()
        divergence = chunked_loss(outputs, matrices, labels, weights, loss_and_record_candidates)
        top_logits, candidates, candidate_p = map(torch.cat, zip(*candidates_by_chunk, strict=True))
        log_q = (top_logits + self.head.candidate_selector(queries, candidates)).log_softmax(-1)
        selector_loss = -((candidate_p * log_q).sum(-1) * weights).sum()
        return {"divergence": divergence, "selector": selector_loss}

    def trained_logits(self, states: Tensor, logits: Tensor) -> Tensor:
        """Return the logits of the readouts `states` before the selector rescores them."""
        outputs, _ = self.head.split(states)
        return self.head.lm_head(outputs)
