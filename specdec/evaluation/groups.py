"""Acceptance broken down: by a prompt's category, length, turn and settings, and by the position in the answer."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from specdec.engine.options import ADJUSTMENTS, with_options
from specdec.engine.requests import RequestOutput, RequestParams, Round
from specdec.evaluation.timing import EvalPrompt, Runs
from specdec.ops.penalties import Penalties
from specdec.report.metrics import Acceptance
from specdec.report.model import Group
from specdec.support.images import images_of
from specdec.target.grammar import ANY_OBJECT

SHORTEST_PROMPTS, FIRST_POSITIONS = 64, 16
MOST_VALUES = 6
"""A setting with more values than this makes one group."""


def setting_names(settings: RequestParams) -> Iterator[str]:
    """Each setting that shapes the answer, with its number if it has one. No text of the user's is in them."""
    sampling, adjustments = settings.sampling, settings.adjustments
    if not sampling.greedy:
        given = {"top_k": sampling.top_k, "top_p": sampling.nucleus, "min_p": sampling.min_p}
        yield from (f"{name} {value:g}" for name, value in given.items() if value)
    for name in ADJUSTMENTS:
        if (value := getattr(adjustments, name)) != getattr(Penalties(), name):
            yield name if name == "logit_bias" else f"{name} {value:g}"
    yield from ["stop"] * bool(settings.stop)
    if settings.schema:
        yield "json_object" if settings.schema == ANY_OBJECT else "json_schema"


def breakdowns(runs: Runs, plain: Runs | None, settings: RequestParams, as_served: bool) -> dict[str, Any]:
    """The fields of a result. A group has a speedup only with the `plain` runs."""
    spellings: dict[str, str] = {}

    def groups(keys: Callable[[EvalPrompt], Iterable[Any]]) -> dict[Any, Group]:
        return _groups(keys, runs, plain)

    def category(asked: EvalPrompt) -> list[str]:
        name = asked.encoded.category
        return [spellings.setdefault(name.casefold(), name)] if name else []

    def named(asked: EvalPrompt) -> list[str]:
        own = with_options(settings, asked.encoded.options)
        return ["greedy" if own.sampling.greedy else f"temperature {own.sampling.temperature:g}", *setting_names(own)]

    categories, turns = groups(category), groups(lambda asked: [f"turn {asked.turn + 1}"])
    modalities = groups(lambda asked: ["image" if images_of(asked.encoded.ids) else "text"])
    lengths = groups(lambda asked: [_bucket(len(asked.encoded.ids), SHORTEST_PROMPTS)])
    return {
        "accept_length_by_category": {name: group.accept_length for name, group in categories.items()},
        "by_category": categories,
        "by_prompt_length": {_span(limit, SHORTEST_PROMPTS): lengths[limit] for limit in sorted(lengths)},
        "by_modality": modalities if "image" in modalities else {},
        "by_turn": turns if len(turns) > 1 else {},
        "by_setting": dict(sorted(groups(_coarse(named, runs.asked)).items())) if as_served else {},
        "by_answer_position": _by_position(runs.answers),
    }


def _coarse(named: Callable[[EvalPrompt], list[str]], every: list[EvalPrompt]) -> Callable[[EvalPrompt], list[str]]:
    values = defaultdict[str, set[str]](set)
    for name in (name for asked in every for name in named(asked)):
        values[name.split()[0]].add(name)
    return lambda asked: [n.split()[0] if len(values[n.split()[0]]) > MOST_VALUES else n for n in named(asked)]


def _bucket(count: int, least: int) -> int:
    return max(least, 1 << (count - 1).bit_length())


def _span(limit: int, least: int) -> str:
    return f"{1 if limit == least else limit // 2 + 1}-{limit}"


def _by_position(answers: list[RequestOutput]) -> dict[str, Group]:
    """A round counts where its first draft stands. A group's prompts are those whose answers have such a round."""
    rounds, reached = defaultdict[int, list[Round]](list), defaultdict[int, set[int]](set)
    for number, answer in enumerate(answers):
        position = 2
        for each in answer.rounds:
            rounds[limit := _bucket(position, FIRST_POSITIONS)].append(each)
            reached[limit].add(number)
            position += each.accepted + 1
    return {
        _span(limit, FIRST_POSITIONS): Group(len(reached[limit]), Acceptance.of(rounds[limit], 0).length, None)
        for limit in sorted(rounds)
    }


def _groups(keys: Callable[[EvalPrompt], Iterable[Any]], runs: Runs, plain: Runs | None) -> dict[Any, Group]:
    def split(pairs: Iterable[tuple[EvalPrompt, RequestOutput]]) -> dict[Any, list[RequestOutput]]:
        parts = defaultdict[Any, list[RequestOutput]](list)
        for asked, answer in pairs:
            for key in keys(asked):
                parts[key].append(answer)
        return parts

    def speed(answers: list[RequestOutput]) -> float:
        tokens = sum(len(answer.token_ids) - 1 for answer in answers)
        return tokens and tokens / sum(answer.arrivals[-1] - answer.arrivals[0] for answer in answers)

    ours, base = split(runs.timed), split(plain.timed if plain else ())
    return {
        name: Group(
            len(answers),
            Acceptance.of((each for answer in answers for each in answer.rounds), 0).length,
            speed(ours[name]) / speed(base[name]) if speed(ours[name]) and speed(base[name]) else None,
        )
        for name, answers in split(zip(runs.asked, runs.answers, strict=True)).items()
    }
