"""Draft with a block head: one pass takes in the newly verified positions and runs a block at the root."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.drafters.interface import DraftContext, DraftParams, History
from specdec.heads.dflash import DFlashConfig, DFlashHead, sees_slots
from specdec.ops.attention import PLAIN, Recurrence, Scoring
from specdec.ops.backends import new_backend
from specdec.ops.backends.interface import AttentionBackend, AttentionMetadata
from specdec.ops.kv_cache import KVCache, locate
from specdec.ops.packed_attention import Segment, rows_and_positions, set_lengths

log = logging.getLogger(__name__)


class CachedBlockAttention:
    """Stores `count` positions of new context, of which the first `known` [B] are real, and then a block of `size`.

    The block goes right after the real ones, over the filler, and is scratch itself. No row reaches past `span`.
    """

    def __init__(self, cache: KVCache, config: DFlashConfig, known: Tensor, count: int, size: int, span: int) -> None:
        self._cache, self._config, self.block_size, self._span = cache, config, size, span
        self._root = cache.length + known
        context = cache.length[:, None] + torch.arange(count, device=known.device)
        block = self._root[:, None] + torch.arange(size, device=known.device)
        self._context_slots, self._block_slots = locate(cache.table, context), locate(cache.table, block)
        self._backends: dict[tuple[int | None, bool], AttentionBackend] = {}
        self.positions = torch.cat([context, block], 1)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        cache, size, k, v = self._cache, self.block_size, k.transpose(1, 2), v.transpose(1, 2)
        cache.write(layer, self._context_slots, k[:, :-size], v[:, :-size])
        cache.write(layer, self._block_slots, k[:, -size:], v[:, -size:])
        window, causal = pattern = self._config.pattern(layer)
        if pattern not in self._backends:
            # The window is counted from the root, for every slot of the block.
            starts = (self._root - window).clamp(min=0)[:, None].expand(-1, size) if window else None
            mask = sees_slots(size, causal, q.device)[None]
            metadata = AttentionMetadata(cache.table, self._root, mask, starts, self._span)
            self._backends[pattern] = new_backend(cache.backend, metadata)
        return self._backends[pattern](q, cache.keys[layer], cache.values[layer], PLAIN)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        raise NotImplementedError("A block head has no recurrent layers.")


class BlockPass(NamedTuple):
    """A block's pass, for each draft."""

    outputs: Tensor
    logits: Tensor
    """Before the token before has any say."""
    params: DraftParams


class BlockDrafter(HeadDrafter):
    """Slots see those after them, so a short draft still runs the whole block that the head was trained on."""

    head: DFlashHead
    fuses_blocks = False

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        if params.size > self.longest:
            log.warning(
                "This %s head was trained for %d draft tokens, not %d. A longer block changes every draft.",
                *(self.head.title, self.longest, params.size),
            )
        return super().new_state(rows, capacity, params)

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        if filled := [segment for segment in segments if segment.length]:
            states = self.head.project(history.packed(filled, self.taps).features)
            rows, positions = rows_and_positions(filled, self.device)
            slots = locate(state.table, positions, rows)
            for layer, (k, v) in enumerate(self.head.context(states, positions[None])):
                state.write(layer, slots, k[0].transpose(0, 1), v[0].transpose(0, 1))
        set_lengths(state, segments)

    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        head, config, waiting = self.head, self.head.config, context.waiting(state.length)
        roots = context.history.tokens.gather(1, context.cache.length[:, None])
        states = head.project(context.unread(state.length, params.backlog, self.taps).features)
        size, span = config.first_slot + max(params.size, self.longest), context.slots.shape[0]
        attend = CachedBlockAttention(state, config, waiting, params.backlog, size, span)
        outputs = head(head.blocks(roots[:, 0], size), states, attend.positions, attend)
        state.length.add_(waiting)
        outputs = outputs[:, config.first_slot : config.first_slot + params.size]
        return self._level(BlockPass(outputs, head.lm_head(outputs), params), 0, roots)

    def deeper(self, state: KVCache, context: DraftContext, carry: BlockPass, frontier: Frontier) -> Level:
        return self._level(carry, frontier.depth, frontier.tokens)

    def _level(self, slots: BlockPass, depth: int, previous: Tensor) -> Level:
        output, logits = (each[:, depth, None].expand(-1, previous.shape[1], -1) for each in slots[:2])
        logits = self.head.rescored(logits, output, previous)
        confidence = self.head.confidence(self.head.readout(output, previous)) if slots.params.rated else None
        if confidence is None:
            return Level(logits, slots)
        # It is trained on the chance of a drawn draft, and calibrated on that of the likeliest one.
        return Level(
            logits, slots, (confidence if slots.params.draw else self.head.calibrated(confidence, depth)).sigmoid()
        )
