"""What only some rounds need: sparse attention, grammars, or a proposer's verification hook."""

from collections.abc import Sequence
from contextlib import ExitStack
from weakref import WeakSet

from torch import Tensor

from specdec.drafters.hooks import hooks_of
from specdec.drafters.parse import Proposer
from specdec.engine.blocks import KVCacheBlock
from specdec.engine.constrained import apply_grammars
from specdec.engine.requests import DraftPlan
from specdec.engine.runner import ModelRunner
from specdec.engine.storage import BlockStorage
from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.ops.sparse_attention import BlockSelector
from specdec.ops.verify import Draft
from specdec.target.model import Target


def new_block_selector(
    target: Target, proposers: Sequence[Proposer], verify_budget: int, storage: BlockStorage
) -> BlockSelector | None:
    """Create the engine's block selector, or return None if nothing uses sparse attention.

    Its budget is that of verification, where 0 means dense. Its summaries grow with `storage`.
    """
    if not (verify_budget or any(hooks_of(proposer).sparse_budget for proposer in proposers)):
        return None
    template = BlockSelector.for_cache(verify_budget, target.new_cache(0, 0))
    return BlockSelector(verify_budget, storage.add_buffers(template.summaries))


class RoundVariants:
    """The hooks that the core calls in every round. With no variant in use, they only verify."""

    def __init__(self, runner: ModelRunner, proposers: Sequence[Proposer], graphs: bool) -> None:
        self._runner = runner
        self._hooks = [hooks_of(proposer) for proposer in proposers]
        self._graphs = graphs
        self._summarised: WeakSet[KVCacheBlock] = WeakSet()
        """The blocks with a summary. A reallocated block id is a new object, so it has none."""

    def require_draft_depth(self, depth: int) -> None:
        """Raise a `SpecdecError` if sparse attention is in use and drafts this deep exceed it."""
        if self._runner.block_selector is not None:
            self._runner.block_selector.require_draft_depth(depth)

    def before_round(self) -> None:
        """Under sparse attention, summarise the running requests' blocks that have become full."""
        runner = self._runner
        if runner.block_selector is None:
            return
        block_ids = []
        for running in runner.running:
            full_blocks = running.blocks[: running.length // BLOCK_SIZE]
            for block in reversed(full_blocks):
                if block in self._summarised:
                    break
                self._summarised.add(block)
                block_ids.append(block.id)
        if block_ids:
            cache = runner.rows.tensors.batch.cache
            runner.block_selector.summarise(cache, runner.rows.to_device(block_ids))

    def verify(self, draft: Draft, plan: DraftPlan) -> Tensor:
        """Call the runner's `verify` under the requests' grammars and the proposers' hooks."""
        requests = [running.request for running in self._runner.running]
        if any(request.matcher for request in requests):
            draft = apply_grammars(draft, requests, self._max_forced_length(plan))
        with ExitStack() as stack:
            for hooks in self._hooks:
                stack.enter_context(hooks.during_verification())
            return self._runner.verify(draft)

    def _max_forced_length(self, plan: DraftPlan) -> int:
        """Return the length to which grammar-forced tokens may extend a draft, or 0 for never.

        A CUDA graph has a fixed shape, and under `auto` the other rows of a batch would pay for it.
        """
        if self._graphs or not (plan.draft_tokens or len(self._runner.running) == 1):
            return 0
        return plan.draft_tokens or self._runner.shape.max_draft_tokens
