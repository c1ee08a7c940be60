"""A bound on the speedup: what if each round had known its best drafter and length?

It joins two measurements: what a draft from every position would have gained, and what rounds of each length cost.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from tqdm import tqdm

from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Answer, Round, Settings
from specdec.errors import SpecdecError
from specdec.evaluation.timing import Runs, Team
from specdec.report.model import Oracle


def applies(settings: Settings) -> bool:
    return settings.batch_size == 1 and settings.sampling.greedy and not settings.tree_nodes


def require_oracle_setting(settings: Sequence[Settings]) -> None:
    if not any(applies(each) and each.draft_tokens for each in settings):
        raise SpecdecError(
            "The oracle bound is for greedy chains at batch 1. Include temperature 0, batch size 1 and a fixed draft "
            "length, without --tree-nodes."
        )


class RoundCosts:
    """What a round costs in plain steps, by drafter and by the number of tokens that it drafted."""

    def __init__(self) -> None:
        self._samples: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, drafter: int, runs: Runs, plain: Runs) -> None:
        step = fmean(seconds for _, answer in plain.timed for _, seconds in _timed_rounds(answer))
        for _, answer in runs.timed:
            for each, seconds in _timed_rounds(answer):
                self._samples[drafter][each.drafted].append(seconds / step)

    def of(self, drafter: int) -> dict[int, float]:
        return {length: fmean(costs) for length, costs in sorted(self._samples[drafter].items()) if length}


def _timed_rounds(answer: Answer) -> list[tuple[Round, float]]:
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


def oracle_of(
    source: str,
    decoders: Mapping[int, Decoder],
    names: Sequence[str],
    costs: RoundCosts,
    prompts: list[list[int]],
    settings: Settings,
    team: Team,
) -> Oracle:
    """`settings` have the longest draft that was timed."""
    tables, paths = [costs.of(number) for number in decoders], []
    for decoder in decoders.values():
        decoder.forget()
    for ids in tqdm(team.own(prompts), desc="Probing every position", unit="prompt", disable=not team.main):
        answers = [decoder.generate([ids], replace(settings, probe=True))[0] for decoder in decoders.values()]
        # In half precision a near-tie may part the answers, and their positions then have nothing in common.
        if all(answer.token_ids == answers[0].token_ids for answer in answers):
            paths.append((len(answers[0].rounds), cheapest_path([answer.rounds for answer in answers], tables)))
    paths = team.gather(paths)
    steps, cost = sum(steps for steps, _ in paths), sum(cost for _, cost in paths)
    round_costs = {names[number]: table for number, table in zip(decoders, tables, strict=True)}
    return Oracle(source, len(paths), steps / cost if cost else None, round_costs)
