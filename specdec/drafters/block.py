"""Draft with DFlash or DSpark: one pass takes in the newly verified positions and runs a block at the root."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.drafters.expansion import Frontier, Level
from specdec.drafters.head import HeadDrafter
from specdec.drafters.interface import DraftContext, DraftParams, History
from specdec.heads.dflash import DFlashConfig, DFlashHead, sees_context, sees_slots
from specdec.ops.attention import PLAIN, Recurrence, Scoring, Segment, bias_from, biased_attention
from specdec.ops.kv_cache import KVCache
from specdec.renamed import takes_old_keywords

log = logging.getLogger(__name__)


class CachedBlockAttention:
    """Stores `count` positions of new context, of which the first `known` [B] are real, and then a block of `size`.

    The block goes right after the real ones, over the filler, and is scratch itself. It looks `span` slots far.
    """

    def __init__(self, cache: KVCache, config: DFlashConfig, known: Tensor, count: int, size: int, span: int) -> None:
        self._cache, self._config, device = cache, config, known.device
        self._rows = torch.arange(len(known), device=device)[:, None]
        root = (cache.length + known)[:, None]
        self._context = cache.length[:, None] + torch.arange(count, device=device)
        self._block = root + torch.arange(size, device=device)
        self._behind = root - torch.arange(span, device=device)
        self._biases: dict[tuple[int | None, bool], Tensor] = {}
        self.positions = torch.cat([self._context, self._block], 1)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        keys, values, size = self._cache.keys[layer], self._cache.values[layer], self._block.shape[1]
        for store, new in ((keys, k.transpose(1, 2)), (values, v.transpose(1, 2))):
            store[self._rows, :, self._context] = new[:, :-size]
            store[self._rows, :, self._block] = new[:, -size:]
        window, causal = pattern = self._config.pattern(layer)
        if pattern not in self._biases:
            slot = (-self._behind).clamp(0, size - 1)
            own = sees_slots(size, causal, q.device)[:, slot].transpose(0, 1) & (slot == -self._behind)[:, None]
            self._biases[pattern] = bias_from(sees_context(self._behind, window)[:, None] | own, q, k)
        span = self._behind.shape[1]
        return biased_attention(q, keys[:, :, :span], values[:, :, :span], self._biases[pattern])

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        raise NotImplementedError("A block head has no recurrent layers.")


class Slots(NamedTuple):
    """A block's pass, for each draft."""

    outputs: Tensor
    logits: Tensor
    """Before any bias from the token before."""
    params: DraftParams


class BlockDrafter(HeadDrafter):
    """Slots see those after them, so a short draft still runs the whole block that the head was trained on."""

    head: DFlashHead

    @takes_old_keywords
    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        if params.size > self.longest:
            log.warning(
                "This %s head was trained for %d draft tokens, not %d. A longer block changes every draft.",
                *(self.head.title, self.longest, params.size),
            )
        return super().new_state(rows, capacity + self.head.config.block_size, params)

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        for segment in segments:
            length, row, past = segment
            state.length[row] = past + length
            if length:
                states = self.head.project(history.packed([segment], self.taps).features)
                positions = torch.arange(past, past + length, device=self.device)[None]
                for layer, (k, v) in enumerate(self.head.context(states, positions)):
                    state.keys[layer][row, :, past : past + length] = k[0]
                    state.values[layer][row, :, past : past + length] = v[0]

    @takes_old_keywords
    def first(self, state: KVCache, context: DraftContext, params: DraftParams) -> Level:
        head, config, waiting = self.head, self.head.config, context.waiting(state.length)
        roots = context.history.tokens.gather(1, context.cache.length[:, None])
        states = head.project(context.unread(state.length, params.backlog, self.taps).features)
        size, span = config.first_slot + max(params.size, self.longest), len(context.slots) + config.block_size
        attend = CachedBlockAttention(state, config, waiting, params.backlog, size, span)
        outputs = head(head.blocks(roots[:, 0], size), states, attend.positions, attend)
        state.length.add_(waiting)
        outputs = outputs[:, config.first_slot : config.first_slot + params.size]
        return self._level(Slots(outputs, head.lm_head(outputs), params), 0, roots)

    @takes_old_keywords
    def deeper(self, state: KVCache, context: DraftContext, carry: Slots, frontier: Frontier) -> Level:
        return self._level(carry, frontier.depth, frontier.tokens)

    def _level(self, slots: Slots, depth: int, previous: Tensor) -> Level:
        output, logits = (each[:, depth, None].expand(-1, previous.shape[1], -1) for each in slots[:2])
        logits = self.head.biased(logits, previous)
        confidence = self.head.confidence(self.head.readout(output, previous)) if slots.params.rated else None
        if confidence is None:
            return Level(logits, slots)
        # It is trained on the chance of a drawn draft, and calibrated on that of the likeliest one.
        return Level(
            logits, slots, (confidence if slots.params.draw else self.head.calibrated(confidence, depth)).sigmoid()
        )
