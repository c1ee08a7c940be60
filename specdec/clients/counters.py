"""Read a serving engine's counters of draft and accepted tokens from its Prometheus page."""

from collections import Counter
from dataclasses import dataclass

from specdec.serving_engines.registry import SERVER_APIS
from specdec.support.extras import require_extra

TOTAL_NAMES = {name: key for api in SERVER_APIS for name, key in api.counter_names.items()}
"""The key in `Counters.totals` for every engine's counters, by their names without the prefix."""
BY_POSITION_NAME = "spec_decode_num_accepted_tokens_per_pos_total"


@dataclass(frozen=True)
class Counters:
    """A snapshot of a server's counters, summed over labels such as its data-parallel engines.

    Counters only grow, so the counts of one run are the difference between two snapshots.
    """

    totals: Counter[str]
    """The `rounds` or verification `passes`, and the `drafted`, `accepted`, `generated` tokens."""
    by_position: Counter[int]
    """The number of accepted tokens at each draft position."""

    @classmethod
    def parse(cls, page: str) -> "Counters":
        """Read the counters from the text of any engine's `/metrics` page."""
        parser = require_extra("prometheus_client.parser", "serve", "Reading a server's metrics")
        counters = cls(Counter(), Counter())
        for family in parser.text_string_to_metric_families(page):
            for sample in family.samples:
                name = sample.name.partition(":")[2]
                if name in TOTAL_NAMES:
                    counters.totals[TOTAL_NAMES[name]] += int(sample.value)
                elif name == BY_POSITION_NAME:
                    counters.by_position[int(sample.labels["position"])] += int(sample.value)
        return counters

    def with_derived_rounds(self, num_requests: int) -> "Counters":
        """Add `rounds` and `accepted` for an engine that counts only passes and tokens, as SGLang.

        Every token is an accepted draft, except one for each pass and each request's first, which
        comes from its prefill. Other engines' counters are returned unchanged.
        """
        passes = self.totals["passes"]
        if not passes:
            return self
        accepted = max(0, self.totals["generated"] - num_requests - passes)
        return Counters(self.totals + Counter(rounds=passes, accepted=accepted), self.by_position)

    @property
    def largest_total(self) -> int:
        """The largest value in `totals`, or 0 if there is none."""
        return max(self.totals.values(), default=0)

    def since(self, start: "Counters") -> "Counters":
        """Return how much each counter has grown since the snapshot `start`."""
        totals = self.totals.copy()
        totals.subtract(start.totals)
        by_position = self.by_position.copy()
        by_position.subtract(start.by_position)
        return Counters(totals, by_position)
