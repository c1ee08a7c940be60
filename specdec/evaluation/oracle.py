"""A bound on the speedup: what if each round had known its best drafter and length?

It joins two measurements: what a draft from every position would have gained, and what rounds of each length cost.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from specdec.drafters.load import DrafterSource
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestOutput, RequestParams, Round
from specdec.errors import SpecdecError
from specdec.evaluation.timing import Case, ProcessGroup, Runs, own_settings
from specdec.report.model import Oracle
from specdec.support.terminal import progress_bar


def applies(settings: RequestParams) -> bool:
    return settings.batch_size == 1 and settings.sampling.greedy and not settings.tree_nodes


def require_oracle_setting(settings: Sequence[RequestParams]) -> None:
    if not any(applies(each) and each.draft_tokens for each in settings):
        raise SpecdecError(
            "The oracle bound is for greedy chains at batch 1. Include temperature 0, batch size 1 and a fixed draft "
            "length, without --tree-nodes."
        )


class OracleBound:
    """Of one prompt source. A drafter whose output is not the target's takes no part."""

    def __init__(self, source: str, drafters: Sequence[tuple[DrafterSource, Engine]]) -> None:
        self.source = source
        self.drafters = {number: pair for number, pair in enumerate(drafters) if pair[0].exact}
        self._cases: list[Case] = []
        self._costs: dict[int, dict[int, list[float]]] = {number: defaultdict(list) for number in self.drafters}

    def observe(self, records: Sequence[Runs], case: Case) -> None:
        """Note what rounds cost in plain steps, by the number of tokens that they drafted."""
        if applies(case.settings):
            self._cases.append(case)
            step = fmean(seconds for _, answer in case.plain.timed for _, seconds in _timed_rounds(answer))
            for number, costs in self._costs.items():
                for each, seconds in (timed for _, answer in records[number].timed for timed in _timed_rounds(answer)):
                    costs[each.drafted].append(seconds / step)

    def probe(self, dist: ProcessGroup) -> Oracle:
        _, longest, plain = max(self._cases, key=lambda case: case.settings.draft_tokens or 0)
        engines, settings = (
            [engine for _, engine in self.drafters.values()],
            replace(longest, probe=True, draft_rule="best"),
        )
        tables = [{size: fmean(costs[size]) for size in sorted(costs) if size} for costs in self._costs.values()]
        for engine in engines:
            engine.forget()
        paths = []
        for asked in progress_bar(
            dist.shard(plain.asked), desc="Probing every position", unit="prompt", disable=not dist.is_main
        ):
            own = own_settings([asked], settings)
            answers = [engine.generate([asked.encoded.ids], own, keep_going=True)[0] for engine in engines]
            # In half precision a near-tie may part the answers, and their positions then have nothing in common.
            if len({tuple(answer.token_ids) for answer in answers}) == 1 and not answers[0].error:
                paths.append((len(answers[0].rounds), cheapest_path([answer.rounds for answer in answers], tables)))
        paths = dist.all_gather(paths)
        steps, cost = sum(steps for steps, _ in paths), sum(cost for _, cost in paths)
        round_costs = {drafter.name: table for (drafter, _), table in zip(self.drafters.values(), tables, strict=True)}
        return Oracle(self.source, len(paths), steps / cost if cost else None, round_costs)


def _timed_rounds(answer: RequestOutput) -> list[tuple[Round, float]]:
    timed, position = [], 0
    for each in answer.rounds:
        end = min(position + each.accepted + 1, len(answer.arrivals) - 1)
        timed.append((each, answer.arrivals[end] - answer.arrivals[position]))
        position = end
    return timed


def cheapest_path(probes: Sequence[Sequence[Round]], costs: Sequence[Mapping[int, float]]) -> float:
    """The least cost of one answer. `probes[d][i]` is drafter d's round from position i; a plain step costs 1."""
    count = len(probes[0])
    rest = [0.0] * (count + 1)
    for position in reversed(range(count)):
        drafts = [
            cost + rest[min(position + min(rounds[position].accepted, length) + 1, count)]
            for rounds, by_length in zip(probes, costs, strict=True)
            for length, cost in by_length.items()
            if length <= rounds[position].drafted
        ]
        rest[position] = min([1 + rest[position + 1], *drafts])
    return rest[0]
