"""The settings that an evaluation runs through."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from specdec.engine.requests import RequestParams


@dataclass(frozen=True)
class Sweep:
    """Every combination is measured. An empty list keeps the one value of the evaluation's settings."""

    batch_sizes: Sequence[int] = ()
    draft_tokens: Sequence[int | None] = ()
    """None is `auto`."""
    temperatures: Sequence[float] = ()

    def settings(self, base: RequestParams) -> list[RequestParams]:
        """Batch sizes ascend, so that running out of memory comes last; the rest keep their order."""
        sizes = sorted(set(self.batch_sizes or [base.batch_size]))
        temperatures = dict.fromkeys(self.temperatures or [base.sampling.temperature])
        lengths = dict.fromkeys(self.draft_tokens or [base.draft_tokens])
        return [
            replace(
                base, batch_size=size, draft_tokens=length, sampling=replace(base.sampling, temperature=temperature)
            )
            for size, temperature, length in product(sizes, temperatures, lengths)
        ]
