"""Draft with a block head such as DFlash, which predicts a whole draft in one forward pass."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.drafters.interface import DraftContext, DraftParams, History
from specdec.heads.dflash import DFlashConfig, DFlashHead, block_slot_mask
from specdec.ops.attention import PLAIN, Recurrence, Scoring
from specdec.ops.backends import new_backend
from specdec.ops.backends.interface import AttentionBackend, AttentionMetadata
from specdec.ops.kv_cache import KVCache, locate
from specdec.ops.packed_attention import Segment, rows_and_positions, set_lengths

log = logging.getLogger(__name__)


class CachedBlockAttention:
    """Attention for a block head's pass, which caches new context and then attends for one block.

    The pass has `context_width` positions of new context, of which the first `num_verified` [B] are
    real and the rest padding. The block's `block_size` slots go right after the real ones, over the
    padding, and are scratch themselves. No row reaches past `span`.
    """

    def __init__(
        self,
        cache: KVCache,
        config: DFlashConfig,
        num_verified: Tensor,
        context_width: int,
        block_size: int,
        span: int,
    ) -> None:
        device = num_verified.device
        self.block_size = block_size
        self._cache = cache
        self._config = config
        self._span = span
        self._root_position = cache.length + num_verified
        context_positions = cache.length[:, None] + torch.arange(context_width, device=device)
        block_positions = self._root_position[:, None] + torch.arange(block_size, device=device)
        self._context_slots = locate(cache.block_table, context_positions)
        self._block_slots = locate(cache.block_table, block_positions)
        self._backends: dict[tuple[int | None, bool], AttentionBackend] = {}
        self.positions = torch.cat([context_positions, block_positions], 1)

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Cache `k` and `v` of the new context and the block, and attend from the block's `q`."""
        cache = self._cache
        size = self.block_size
        k = k.transpose(1, 2)
        v = v.transpose(1, 2)
        cache.write(layer, self._context_slots, k[:, :-size], v[:, :-size])
        cache.write(layer, self._block_slots, k[:, -size:], v[:, -size:])
        pattern = self._config.pattern(layer)
        if pattern not in self._backends:
            window, causal = pattern
            starts = None
            if window:
                # The window is counted from the root, for every slot of the block.
                starts = (self._root_position - window).clamp(min=0)[:, None].expand(-1, size)
            mask = block_slot_mask(size, causal, q.device)[None]
            metadata = AttentionMetadata(
                cache.block_table, self._root_position, mask, starts, self._span
            )
            self._backends[pattern] = new_backend(cache.backend, metadata)
        return self._backends[pattern](q, cache.keys[layer], cache.values[layer], PLAIN)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Raise `NotImplementedError`, since a block head has no recurrent layers."""
        raise NotImplementedError("A block head has no recurrent layers.")


class BlockPass(NamedTuple):
    """The result of a block head's forward pass, with one entry per draft position."""

    hidden_states: Tensor
    logits: Tensor
    """The logits before they are rescored by the preceding draft token."""
    params: DraftParams


class BlockDrafter(HeadDrafter):
    """Drafts from one pass of a block head, which also caches the newly verified positions.

    A block's slots attend to later ones, so a short draft still runs the whole trained block.
    """

    head: DFlashHead
    fuses_blocks = False

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        """Return an empty KV cache, and warn if the draft is longer than the trained block."""
        if params.size > self.longest:
            log.warning(
                "This %s head was trained for %d draft tokens, not %d. "
                "A longer block changes every draft.",
                self.head.title,
                self.longest,
                params.size,
            )
        return super().new_state(rows, capacity, params)

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        """Prefill the KV cache with keys and values computed from the target's hidden states."""
        nonempty = [segment for segment in segments if segment.length]
        if nonempty:
            hidden_states = self.head.project(history.packed(nonempty, self.taps).features)
            rows, positions = rows_and_positions(nonempty, self.device)
            slots = locate(state.block_table, positions, rows)
            for layer, (k, v) in enumerate(self.head.context(hidden_states, positions[None])):
                state.write(layer, slots, k[0].transpose(0, 1), v[0].transpose(0, 1))
        set_lengths(state, segments)

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        """Cache the newly verified positions, run a block at the root, and return its first logits.

        The whole block's output is the level's `carry`, so `deeper` needs no further pass.
        """
        head = self.head
        first_slot = head.config.first_slot
        num_verified = context.waiting(state.length)
        roots = context.history.tokens.gather(1, context.cache.length[:, None])
        verified = context.unread(state.length, params.backlog, self.taps)
        context_states = head.project(verified.features)
        block_size = first_slot + max(params.size, self.longest)
        attend = CachedBlockAttention(
            state, head.config, num_verified, params.backlog, block_size, context.slots.shape[0]
        )
        output = head(
            head.blocks(roots[:, 0], block_size), context_states, attend.positions, attend
        )
        state.length.add_(num_verified)
        output = output[:, first_slot : first_slot + params.size]
        return self._level_at(BlockPass(output, head.lm_head(output), params), 0, roots)

    def deeper(
        self, state: KVCache, context: DraftContext, carry: BlockPass, frontier: Frontier
    ) -> Level:
        """Return the next position's logits from the block's pass, rescored by frontier token."""
        return self._level_at(carry, frontier.depth, frontier.tokens)

    def _level_at(self, block: BlockPass, depth: int, previous_tokens: Tensor) -> Level:
        """Return draft position `depth`'s logits, rescored for each of `previous_tokens` [B, W].

        The level includes the head's own confidence, if it predicts one and the draft needs it.
        """
        width = previous_tokens.shape[1]
        hidden_states = block.hidden_states[:, depth, None].expand(-1, width, -1)
        logits = block.logits[:, depth, None].expand(-1, width, -1)
        logits = self.head.rescored(logits, hidden_states, previous_tokens)
        if not block.params.needs_confidence:
            return Level(logits, block)
        confidence = self.head.confidence(self.head.readout(hidden_states, previous_tokens))
        if confidence is None:
            return Level(logits, block)
        if not block.params.draw:
            # It is trained on the acceptance of sampled drafts, and calibrated for greedy ones.
            confidence = self.head.calibrated(confidence, depth)
        return Level(logits, block, confidence.sigmoid())
