"""For scheduled jobs: a report against an earlier one, and against fixed minimums."""

from typing import Any

from specdec.report.model import Drift, Report, Result
from specdec.report.stored import StoredReport, StoredResult

SETTING = ("batch_size", "draft_tokens", "temperature")
CONDITIONS = ("drafter", "prompts", "prompt_count", "max_new_tokens", "top_k", "top_p", "draft_rule", "tree_nodes")


def drift(report: Report, old: StoredReport) -> list[Drift]:
    before, now = old.environment | {"target": old.target}, report.environment | {"target": report.target}
    shared = _differences(before, now, ("target", "hardware", "threads", "dtype", "decode_mode"))
    return [_drift(result, _counterpart(result, report, old), shared) for result in report.results]


def _counterpart(result: Result, report: Report, old: StoredReport) -> StoredResult | None:
    """Fresh traffic or a retrained head has a new name, so one name that is gone stands for one that is new."""

    def matches(before: StoredResult, key: str) -> bool:
        then, now = ({getattr(each, key) for each in results} for results in (old.results, report.results))
        names = getattr(before, key), getattr(result, key)
        return names[0] == names[1] or (then - now, now - then) == ({names[0]}, {names[1]})

    alike = (each for each in old.results if all(getattr(each, key) == getattr(result, key) for key in SETTING))
    return next((each for each in alike if matches(each, "drafter") and matches(each, "prompts")), None)


def _differences(before: dict[str, Any], now: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    return [f"{key} was {before[key]}" for key in keys if key in before and before[key] != now[key]]


def _drift(result: Result, old: StoredResult | None, shared: list[str]) -> Drift:
    names = result.drafter, result.prompts, result.batch_size, result.draft_tokens, result.temperature
    if old is None:
        return Drift(*names, "not in the old report")
    change = "of unknown significance"
    if old.accept_length_interval and result.accept_length_interval:
        (old_low, old_high), (low, high) = old.accept_length_interval, result.accept_length_interval
        change = "lower" if high < old_low else "higher" if low > old_high else "within the noise"
    before, now = old.accept_length_by_category, result.accept_length_by_category
    return Drift(
        *names,
        change,
        (old.accept_length, result.accept_length),
        (old.speedup, result.speedup),
        {name: (before[name], value) for name, value in now.items() if name in before},
        _differences(old.model_dump(), vars(result), CONDITIONS) + shared,
    )


def missed_minimums(report: Report, accept_length: float | None, speedup: float | None) -> list[str]:
    """Every result must reach them."""
    return [
        f"Missed: the {name} of {result.drafter} on {result.prompts} ({result.drafts}, {result.sampling}, batch "
        f"{result.batch_size}) is {value:.3f}, and the minimum is {minimum:g}."
        for result in report.results
        for name, value, minimum in (
            ("accept length", result.accept_length, accept_length),
            ("speedup", result.speedup, speedup),
        )
        if minimum is not None and value < minimum
    ]
