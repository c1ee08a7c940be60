"""What only some rounds need: sparse attention, a grammar, or a drafter that works while the target verifies.

The core calls these hooks in every round. Where none of the three is in use, they do nothing but verify.
"""

from collections.abc import Sequence
from itertools import takewhile

from torch import Tensor

from specdec.drafters.hooks import fixed_draft_length, hooks_of
from specdec.drafters.draft_model import SparseDrafter
from specdec.drafters.parse import Proposer
from specdec.engine.constrained import constrained
from specdec.engine.requests import DraftPlan
from specdec.engine.runner import ModelRunner
from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.ops.sparse_attention import BlockSelector
from specdec.ops.verify import Draft


def fixed_length(parts: Sequence[Proposer]) -> int | None:
    """The draft length that `auto` must keep to, if one of these drafters guesses ahead for a single length."""
    return fixed_draft_length(parts)


class RoundVariants:
    def __init__(self, parts: Sequence[Proposer], sparse_verify: int, graphs: bool) -> None:
        self._parts, self._graphs = parts, graphs
        self.sparse = bool(sparse_verify) or any(isinstance(part, SparseDrafter) for part in parts)
        """Whether the KV cache's blocks need summaries."""

    def require_draft_length(self, longest: int) -> None:
        if self.sparse:
            BlockSelector(0, {}).require_draft_depth(longest)

    def before_round(self, runner: ModelRunner) -> None:
        """Under sparse attention, give the blocks that have become whole their summaries."""
        blocks = []
        for each in runner.running if self.sparse else ():
            whole = reversed(each.blocks[: each.length // BLOCK_SIZE])
            for block in takewhile(lambda block: not block.summarised, whole):
                block.summarised = True
                blocks.append(block.id)
        if blocks:
            runner.rows.all.batch.cache.summarise(runner.rows.indices(blocks))

    def verify(self, runner: ModelRunner, draft: Draft, plan: DraftPlan) -> Tensor:
        """`runner.verify`, under the requests' grammars, and on the cores that no drafter is using."""
        requests = [each.request for each in runner.running]
        if any(each.matcher for each in requests):
            draft = constrained(draft, requests, self._room_for_forced(runner, plan))
        with hooks_of(self._parts[0] if self._parts else None).during_verification():
            return runner.verify(draft)

    def _room_for_forced(self, runner: ModelRunner, plan: DraftPlan) -> int:
        """How long forced tokens may make a draft. A graph keeps its shape, and under `auto` other rows would pay."""
        if self._graphs or not (plan.draft_tokens or len(runner.running) == 1):
            return 0
        return plan.draft_tokens or runner.shape.widest
