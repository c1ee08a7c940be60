"""What the training loop asks of a kind of head. Shapes: D depths, A anchors."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from specdec.heads.base import Head
from specdec.target.model import Target

from ..loss import named_loss
from ..packs import Pack
from ..recipe import Recipe


class Scores(NamedTuple):
    """For each depth and anchor, on the host. Entries past an anchor's reach are 0."""

    matches: Tensor
    """[D, A]: whether the head's best token is the target's. One outside the draft vocabulary never is."""
    divergence: Tensor
    """[D, A]."""
    covered: Tensor
    """[A]: whether the target's best token at the first depth is in the draft vocabulary."""


class Objective(nn.Module, ABC):
    """The whole of a step's forward pass is this module's, so data parallelism wraps it once."""

    def __init__(self, head: Head, vocabulary: Tensor, target: Target, recipe: Recipe) -> None:
        """The loss covers the tokens `vocabulary`: a head's own, or any part of a shared output layer."""
        super().__init__()
        self.head, self.keys, self.greedy_weight = head, recipe.train, recipe.greedy_weight
        self.loss = named_loss(self.keys.loss)
        self.flex = False
        """Whether to attend with FlexAttention."""
        teacher = target.output.restricted(vocabulary.to(target.device))
        # Bound methods and a plain tensor, so that the frozen target does not become a submodule to broadcast.
        self.teacher, self.target_logits, self.target_dtype = teacher.forward, target.logits, target.dtype
        self._shared_rows = teacher.linear.weight.detach()

    def output_weight(self) -> Tensor:
        own = self.head.output_weight()
        return self._shared_rows if own is None else own

    @abstractmethod
    def forward(self, pack: Pack) -> dict[str, Tensor]:
        """Named loss terms, each summed over the anchors. The loop adds them and divides by the step's anchors."""

    @abstractmethod
    def score(self, pack: Pack) -> Scores:
        """How well the head drafts, given the right tokens so far."""
