"""An engine's acceptance counters, from its Prometheus page. vLLM and llama-server name them alike.

SGLang counts only its verifying passes and its tokens, from which the accepted drafts follow.
"""

from collections import Counter
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

NAMES = {
    "spec_decode_num_drafts_total": "rounds",
    "spec_decode_num_draft_tokens_total": "drafted",
    "spec_decode_num_accepted_tokens_total": "accepted",
    "spec_verify_calls_total": "passes",
    "generation_tokens_total": "generated",
    "tokens_predicted_total": "generated",
}
BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"


@dataclass(frozen=True)
class Counters:
    """Summed over labels, such as a server's several engines. They only grow, so a run is a difference of two."""

    totals: Counter[str]
    by_position: Counter[int]

    @classmethod
    def parse(cls, page: str) -> "Counters":
        counters = cls(Counter(), Counter())
        for sample in (sample for family in text_string_to_metric_families(page) for sample in family.samples):
            name = sample.name.partition(":")[2]
            if name in NAMES:
                counters.totals[NAMES[name]] += int(sample.value)
            elif name == BY_POSITION:
                counters.by_position[int(sample.labels["position"])] += int(sample.value)
        return counters

    def with_drafts(self, answers: int) -> "Counters":
        """SGLang's as the others have them. Each answer's first token comes from its prefill."""
        if passes := self.totals["passes"]:
            accepted = max(0, self.totals["generated"] - answers - passes)
            return Counters(self.totals + Counter(rounds=passes, accepted=accepted), self.by_position)
        return self

    @property
    def are_rounded(self) -> bool:
        """Whether llama-server, which prints six digits, may have rounded any of them."""
        return max(self.totals.values(), default=0) >= 10**6

    def since(self, start: "Counters") -> "Counters":
        totals, by_position = self.totals.copy(), self.by_position.copy()
        totals.subtract(start.totals)
        by_position.subtract(start.by_position)
        return Counters(totals, by_position)
