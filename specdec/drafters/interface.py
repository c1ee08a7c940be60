"""What the decoder asks of a drafter on the device. Shapes: B rows, T positions, H width, F features side by side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from specdec.ops.attention import Segment
from specdec.ops.kv_cache import KVCache
from specdec.ops.sampling import Sampling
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
    """[B, capacity, H] for each tap, up to the position before the root."""

    def packed(self, segments: Sequence[Segment], taps: tuple[int, ...]) -> Verified:
        """The segments' positions, end to end in one row."""

        def joined(store: Tensor, shift: int) -> Tensor:
            return torch.cat([store[row, past + shift : past + shift + length] for length, row, past in segments])[None]

        return Verified(joined(self.tokens, 1), torch.cat([joined(self.features[tap], 0) for tap in taps], -1))


class DraftContext(NamedTuple):
    """What a drafter may read in a round."""

    cache: KVCache
    """The target's. Its length is the root's position."""
    history: History
    live: Tensor
    """[B]: an idle row computes, but does not advance."""
    slots: Tensor
    """The round's attention span."""
    noise: Tensor
    """[B, draft length or more]: fresh uniform numbers."""

    def waiting(self, known: Tensor) -> Tensor:
        """[B]: how many verified positions follow the first `known`. At least 1, except in an idle row."""
        return (self.cache.length - known) * self.live

    def unread_tokens(self, known: Tensor, width: int) -> Tensor:
        """The token after each of `width` positions from `known` [B] on. Those past `waiting` are filler."""
        return self.history.tokens.gather(1, known[:, None] + torch.arange(1, width + 1, device=known.device))

    def unread(self, known: Tensor, width: int, taps: tuple[int, ...]) -> Verified:
        at = known[:, None] + torch.arange(width, device=known.device)
        rows = torch.arange(len(known), device=known.device)[:, None]
        features = torch.cat([self.history.features[tap][rows, at] for tap in taps], -1)
        return Verified(self.unread_tokens(known, width), features)


class DraftParams(NamedTuple):
    """The draft that is wanted. A compiled drafter is specialised on it."""

    size: int
    """The length of a chain, or the depth of a tree."""
    sampling: Sampling
    """The target's."""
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

    The decoder slices and reorders those rows as requests come and go, and idles a row by zeroing its entry in every
    tensor of shape [B]. `propose` may run as a graph, so it changes tensors in place, keeps shapes fixed and never
    reads a value on the host.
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
        """Take in long stretches of positions, such as prompts. A segment may be empty."""

    def propose(self, state: State, context: DraftContext, params: DraftParams) -> Draft:
        """Take in every position that is waiting, then draft."""
