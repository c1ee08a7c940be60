"""What all drafters that run a head share. Slot t of the cache holds position t; guessed slots are never committed."""

from collections.abc import Sequence

from torch import nn

from specdec.drafters.expansion import SteppedDrafter
from specdec.drafters.interface import DraftParams, History, Verified
from specdec.heads.base import Head
from specdec.heads.layers import fuse_for_drafting
from specdec.ops.cpu_linear import pack_linears, round_linears
from specdec.ops.kv_cache import KVCache, new_cache
from specdec.ops.packed_attention import PackedAttention, Segment, set_lengths
from specdec.target.model import Target, experts_host_read


class HeadDrafter(SteppedDrafter):
    """Takes over `head`: moves it to the target's device and type, and fuses it if the target is tuned."""

    fuses_blocks = True
    """False where the blocks read a context, for which a fused layer has no place."""

    def __init__(self, head: Head, target: Target) -> None:
        self.head = head.cast(target.dtype).to(target.device).eval().requires_grad_(False)
        self.network: nn.Module = self.head
        self.dtype, self.device = target.dtype, target.device
        self.taps, self.longest = head.config.taps, head.config.specdec.depth
        self.host_read = experts_host_read(head, target.device, target.dtype)
        self.ids, self.vocab_size = self.head.target_ids(), head.config.vocab_size
        if target.tuned:
            fuse_for_drafting(self.head, target.backend, self.fuses_blocks)
            pack_linears(self.head, target.backend)
            if not target.exact_drafters:
                round_linears(self.head)

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> KVCache:
        """An empty KV cache, to which the engine gives blocks."""
        return new_cache(self.head.cache_shapes(), rows, 0, self.dtype, self.device)

    def read(self, state: KVCache, history: History, segments: Sequence[Segment]) -> None:
        if filled := [segment for segment in segments if segment.length]:
            self.take_in(history.packed(filled, self.taps), PackedAttention(filled, self.device, state))
        set_lengths(state, segments)

    def take_in(self, verified: Verified, attend: PackedAttention) -> None:
        """Write the keys and values of these positions."""
        self.head(verified.tokens, self.head.project(verified.features), attend.positions, attend)
