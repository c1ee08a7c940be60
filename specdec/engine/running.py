"""All that the host knows of a request while it holds a row and blocks."""

from dataclasses import dataclass, field

from specdec.drafters.ngram_index import NgramIndex
from specdec.engine.blocks import KVCacheBlock
from specdec.engine.requests import Request


@dataclass(eq=False)
class RunningRequest:
    """A preempted request gets a new one of these when it is admitted again."""

    request: Request
    blocks: list[KVCacheBlock]
    length: int
    """How many positions the target has read. After the prefill, this is the position of the root."""
    prefill_length: int
    """The positions that its prefill covers: the prompt, and all but the root of an answer that was preempted."""
    shared: int = 0
    """How many of its blocks came from the prefix cache."""
    cached_drafts: int = 0
    """How many positions of the drafters' keys and values came from the prefix cache."""
    drafted: dict[int, int] = field(default_factory=dict)
    """For each drafter on the device, how many positions it has read."""
    indexes: dict[int, NgramIndex] = field(default_factory=dict)
    """For each lookup, its index of this request's text."""
    row: int | None = None
    """The row that holds its state on the device, once the runner has put it there."""
    blocks_in_table: int = 0

    def tokens(self) -> list[int]:
        return self.request.prompt_ids + self.request.answer.token_ids
