"""The grid of batch sizes, draft lengths and temperatures that an evaluation measures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from specdec.engine.requests import RequestParams


@dataclass(frozen=True)
class Sweep:
    """The values to combine in an evaluation. An empty list keeps the base setting's value."""

    batch_sizes: Sequence[int] = ()
    draft_tokens: Sequence[int | None] = ()
    """The draft lengths, with None for `auto`."""
    temperatures: Sequence[float] = ()

    def settings(self, base: RequestParams) -> list[RequestParams]:
        """Return a copy of `base` for each combination of batch size, temperature and draft length.

        Batch sizes ascend, so that running out of memory comes last. The rest keep their order.
        """
        batch_sizes = sorted(set(self.batch_sizes or [base.batch_size]))
        temperatures = dict.fromkeys(self.temperatures or [base.sampling.temperature])
        draft_lengths = dict.fromkeys(self.draft_tokens or [base.draft_tokens])
        settings = []
        for batch_size, temperature, length in product(batch_sizes, temperatures, draft_lengths):
            sampling = replace(base.sampling, temperature=temperature)
            settings.append(
                replace(base, batch_size=batch_size, draft_tokens=length, sampling=sampling)
            )
        return settings
