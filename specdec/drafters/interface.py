"""What the engine asks of a drafter on the device. Shapes: B rows, T positions, H width, F features side by side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from specdec.ops.kv_cache import KVCache, Slots, locate
from specdec.ops.packed_attention import Segment, rows_and_positions
from specdec.ops.sampling import BatchSampling
from specdec.ops.verify import Draft

State = TypeVar("State")


class Verified(NamedTuple):
    """Positions that the target has read, as a head reads them: the features at t beside token t + 1."""

    tokens: Tensor
    """[B, T]."""
    features: Tensor
    """[B, T, F]."""


class History(NamedTuple):
    """Each row's text so far, by position. A drafter that sits rounds out catches up from here."""

    tokens: Tensor
    """[B, capacity], up to and including the root."""
    features: dict[int, Tensor]
    """[blocks, block size, H] for each tap, up to the position before the root. They share the KV cache's blocks."""
    table: Tensor
    """The block table."""

    def packed(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> Verified:
        """The segments' positions, end to end in one row."""
        rows, positions = rows_and_positions(segments, self.tokens.device)
        features = self.features_at(locate(self.table, positions, rows), taps)
        return Verified(self.tokens[rows, positions + 1][None], features[None])

    def features_at(self, slots: Slots, taps: tuple[int, ...]) -> Tensor:
        return torch.cat([self.features[tap][slots.block, slots.offset] for tap in taps], -1)


def store_features(stores: dict[int, Tensor], slots: Slots, features: Tensor) -> None:
    """Write `features` [..., F], which has each of the stores' taps in their order, into `slots` [...]."""
    for store, own in zip(stores.values(), features.chunk(len(stores), -1), strict=True):
        store[slots.block, slots.offset] = own


class DraftContext(NamedTuple):
    """What a drafter may read in a round."""

    cache: KVCache
    """The target's. Its length is the root's position."""
    history: History
    live: Tensor
    """[B]: an idle row computes, but does not advance."""
    slots: Tensor
    """arange(S), for an S that covers every row and whatever the round stores after it."""
    noise: Tensor
    """[B, draft length or more]: fresh uniform numbers."""

    def waiting(self, known: Tensor) -> Tensor:
        """[B]: how many verified positions follow the first `known`. At least 1, except in an idle row."""
        return (self.cache.length - known) * self.live

    def unread_tokens(self, known: Tensor, width: int) -> Tensor:
        """The token after each of `width` positions from `known` [B] on. Those past `waiting` are filler."""
        return self.history.tokens.gather(1, known[:, None] + torch.arange(1, width + 1, device=known.device))

    def unread(self, known: Tensor, width: int, taps: tuple[int, ...]) -> Verified:
        """The `width` positions from `known` [B] on, as a head reads them. Those past `waiting` are filler."""
        slots = locate(self.history.table, known[:, None] + torch.arange(width, device=known.device))
        return Verified(self.unread_tokens(known, width), self.history.features_at(slots, taps))


class DraftParams(NamedTuple):
    """The draft that is wanted. A compiled drafter is specialised on it."""

    size: int
    """The length of a chain, or the depth of a tree."""
    sampling: BatchSampling
    """The target's, for each row."""
    draw: bool = False
    """Whether a chain's tokens are drawn, and not the likeliest."""
    nodes: int | None = None
    """The tokens in a tree."""
    rated: bool = False
    """Whether the draft must carry its confidence."""
    backlog: int = 1
    """No row has more verified positions waiting than this."""
    go_on: Callable[[Tensor], bool] | None = None
    """Given each depth's confidence [B] in turn, says whether to draft the next. None inside a graph."""


class Drafter(Protocol[State]):
    """A drafter keeps each request's data in its state: nested tuples and lists of tensors whose first axis is the row.

    The engine slices and reorders those rows as requests come and go, and idles a row by zeroing its entry in every
    tensor of shape [B]. It gives every `KVCache` in the state the blocks of its own pool. `propose` may run as a
    graph, so it changes tensors in place, keeps shapes fixed and never reads a value on the host.
    """

    taps: tuple[int, ...]
    """The target layers whose inputs it reads as features; `FINAL` stands for the final state. May be empty."""
    network: nn.Module
    """Whatever holds its weights."""
    longest: int
    """The longest draft that `auto` asks of it."""
    host_read: str | None
    """What in it, if anything, reads the device from the host after all, and so rules out CUDA graphs."""

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> State:
        """Room for `rows` requests of `capacity` tokens. Raises a `SpecdecError` if it cannot draft as asked."""

    def read(self, state: State, history: History, segments: Sequence[Segment]) -> None:
        """Take in long stretches of positions, such as prompts. A segment may be empty.

        If the state is just a `KVCache`, a request's first segment starts after what the prefix cache has restored.
        """

    def propose(self, state: State, context: DraftContext, params: DraftParams) -> Draft:
        """Take in every position that is waiting, then draft."""
