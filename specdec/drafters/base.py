"""What the decoder asks of a drafter. Shapes: B rows, N draft tokens, T prompt tokens, F feature width."""

from typing import Protocol, TypeVar

from torch import Tensor

from specdec.sampling import Sampling
from specdec.verify import Draft

State = TypeVar("State")


class Drafter(Protocol[State]):
    """A drafter keeps each request's data in its state: nested tuples and lists of tensors whose first axis is the row.

    The decoder slices and reorders those rows as requests come and go, and idles a row by zeroing its entry in every
    tensor of shape [B]. `propose` and `observe` run inside the round, so they change tensors in place, keep shapes
    fixed and never read a value on the host.
    """

    taps: tuple[int, ...]
    """The target layers whose inputs it reads as features; `FINAL` stands for the final state. May be empty."""
    depth: int
    """The draft length that it was made for."""
    host_read: str | None
    """What in it, if anything, reads the device from the host after all, and so rules out CUDA graphs."""

    def new_state(self, rows: int, capacity: int, size: int) -> State:
        """Room for `rows` requests of `capacity` tokens, and drafts of `size`."""

    def admit(self, state: State, row: int, tokens: Tensor, features: Tensor) -> None:
        """Start a request. `tokens` [T + 1] is the prompt and the first answer token; `features` is [T, F]."""

    def propose(self, state: State, slots: Tensor, size: int, sampling: Sampling, noise: Tensor) -> Draft:
        """Draft `size` tokens a row. `slots` is the round's attention span; `noise` [B, N] is uniform on [0, 1)."""

    def observe(self, state: State, tokens: Tensor, features: Tensor, count: Tensor) -> None:
        """Take in a round: the first `count` [B] of `tokens` [B, N + 1] were emitted.

        `features` [B, N + 1, F] are the target's at the position before each of them. An idle row has count 0.
        """
