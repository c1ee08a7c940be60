"""For scheduled jobs: a report against an earlier one, and against fixed minimums."""

from collections.abc import Collection
from typing import Any

from specdec.report.intervals import NORMAL, Estimate
from specdec.report.metrics import accept_length_estimate
from specdec.report.model import Drift, Report
from specdec.report.pairing import Gain, change, paired_gain
from specdec.report.stored import StoredReport, StoredResult

SETTING = ("batch_size", "draft_tokens", "as_served")
CONDITIONS = (
    *("drafter", "prompts", "prompt_count", "max_new_tokens", "top_k", "top_p", "options"),
    *("draft_rule", "tree_nodes", "draft_p_min", "draft_n_min", "sparse_verify", "chat_options"),
)


def drift(new: StoredReport, old: StoredReport) -> list[Drift]:
    before, now = (each.environment | {"target": each.target} for each in (old, new))
    shared = _differences(before, now, ("target", "hardware", "threads", "dtype", "decode_mode"))
    return [_drift(result, _counterpart(result, new, old), shared) for result in new.every]


def _counterpart(result: StoredResult, new: StoredReport, old: StoredReport) -> StoredResult | None:
    """Fresh traffic or a retrained head has a new name, so one name that is gone stands for one that is new."""

    def matches(before: StoredResult, key: str) -> bool:
        then, now = ({getattr(each, key) for each in report.every} for report in (old, new))
        names = getattr(before, key), getattr(result, key)
        return names[0] == names[1] or (then - now, now - then) == ({names[0]}, {names[1]})

    alike = [each for each in old.every if all(getattr(each, key) == getattr(result, key) for key in SETTING)]
    alike = [each for each in alike if matches(each, "drafter") and matches(each, "prompts")]
    # As served, the temperature is only the commonest of the requests', which may change with the traffic.
    lone = alike[0] if result.as_served and len(alike) == 1 else None
    return next((each for each in alike if each.temperature == result.temperature), lone)


def _differences(before: dict[str, Any], now: dict[str, Any], keys: tuple[str, ...]) -> list[str]:
    return [f"{key} was {before[key]}" for key in keys if key in before and key in now and before[key] != now[key]]


def _drift(result: StoredResult, old: StoredResult | None, shared: list[str]) -> Drift:
    names = result.drafter, result.prompts, result.batch_size, result.draft_tokens, result.temperature
    if old is None:
        return Drift(*names, "not in the old report")
    gain, before, now = _gain(result, old), old.accept_length_by_category, result.accept_length_by_category
    return Drift(
        *names,
        change(gain.accept_length_gain_interval),
        (old.accept_length, result.accept_length),
        None if old.speedup is None or result.speedup is None else (old.speedup, result.speedup),
        {name: (before[name], value) for name, value in now.items() if name in before},
        _differences(old.model_dump(), result.model_dump(), CONDITIONS) + shared,
        **gain._asdict(),
    )


def _gain(new: StoredResult, old: StoredResult) -> Gain:
    """Paired, if the two share at least half of the fewer prompts. Otherwise they count as independent."""
    paired = paired_gain(new.by_prompt, old.by_prompt)
    if 2 * paired.paired_prompts >= max(1, min(len(new.by_prompt), len(old.by_prompt))):
        return paired
    ours, theirs = _estimate(new), _estimate(old)
    return Gain(new.accept_length - old.accept_length, ours.less(theirs).interval if ours and theirs else None)


def _estimate(result: StoredResult) -> Estimate | None:
    if result.by_prompt or not result.accept_length_interval:
        return accept_length_estimate(result.by_prompt)
    low, high = result.accept_length_interval  # The first release kept only a bootstrap's interval.
    return Estimate(result.accept_length, (high - low) / (2 * NORMAL), max(1, result.prompt_count - 1))


def missed_minimums(
    report: Report, accept_length: float | None, speedup: float | None, draft_lengths: Collection[int | None]
) -> list[str]:
    """Describe each result below a minimum. An untimed pass adds shorter drafts, and only `draft_lengths` count."""
    asked_for = [result for result in report.acceptance if result.draft_tokens in draft_lengths]
    return [
        f"Missed: the {name} of {result.drafter} on {result.prompts} ({result.drafts}, {result.sampling}, batch "
        f"{result.batch_size}) is {value:.3f}, and the minimum is {minimum:g}."
        for result in (*report.results, *asked_for)
        for name, value, minimum in (
            ("accept length", result.accept_length, accept_length),
            ("speedup", getattr(result, "end_to_end_speedup", None), speedup),
        )
        if minimum is not None and value is not None and value < minimum
    ]
