"""The decision: what to serve, how much it gains end to end, and up to which batch size."""

from collections.abc import Sequence

from specdec.report.model import OWN_DECODER, Result, Verdict
from specdec.support.terminal import counted

PAYS, UNCLEAR, LOSES, NOTHING = "pays", "unclear", "does not pay", "nothing to serve"
FEW_TIMINGS = 5


def decide(results: Sequence[Result], engines: Sequence[str]) -> list[Verdict]:
    """One for each prompt source and temperature. `engines` are the user's; none stands for any serving engine."""
    workloads: dict[tuple[str, float], list[Result]] = {}
    for result in results:
        workloads.setdefault((result.prompts, result.temperature), []).append(result)
    return [_verdict(group, engines) for group in workloads.values()]


def outcome(result: Result) -> str:
    """A gain or a loss counts only if the whole interval shows it."""
    low, high = result.end_to_end_interval or (0, result.end_to_end_speedup)
    return PAYS if low > 1 else UNCLEAR if high > 1 else LOSES


def gain(speedup: float, interval: list[float] | None) -> str:
    spread = f"95% interval {interval[0]:.2f} to {interval[1]:.2f}" if interval else "one timing, so no spread"
    return f"{speedup:.2f}x ({spread})"


def runners(result: Result, engines: Sequence[str]) -> list[str]:
    able = [*(title for title, fault in result.engines.items() if fault is None), OWN_DECODER]
    return [title for title in able if title in (engines or result.engines)]


def _best(results: Sequence[Result]) -> Result | None:
    """At the smallest batch size where anything pays; failing that, at the smallest."""
    pool = [result for result in results if outcome(result) == PAYS] or results
    return min(pool, key=lambda result: (result.largest_batch, -result.end_to_end_speedup), default=None)


def _setting(result: Result) -> str:
    return f"{result.drafter} with {result.drafts}"


def _verdict(results: list[Result], engines: Sequence[str]) -> Verdict:
    workload = results[0].prompts, results[0].temperature
    real = [result for result in results if result.exact]
    servable = [result for result in real if runners(result, engines)]
    best, ours = _best(servable), _best(real)
    if ours is None:
        why = "Only a synthetic drafter was measured. Its acceptance is set, and its output is not the target's."
        return Verdict(*workload, NOTHING, "There is nothing to serve yet.", [why])
    if best is None:
        faults: dict[str | None, list[str]] = {}
        for title in engines or ours.engines:
            faults.setdefault(ours.engines[title], []).append(title)
        who = f"{' or '.join(engines)} can" if engines else "a serving engine can"
        details = [_own_decoder(ours), *(f"{', '.join(titles)}: {fault}" for fault, titles in faults.items())]
        return Verdict(*workload, NOTHING, f"No measured setting is one that {who} run.", details)
    figure = _figure(best)
    headline = {
        PAYS: f"Serve {_setting(best)}: {figure}.",
        UNCLEAR: f"No clear gain. The best setting, {_setting(best)}, is {figure}.",
        LOSES: f"Speculation does not pay here. The best setting, {_setting(best)}, is {figure}.",
    }[outcome(best)]
    stops, details = _under_load(best, servable) if outcome(best) == PAYS else (None, [])
    if outcome(best) == UNCLEAR or best.timings < FEW_TIMINGS:
        details.append(f"This rests on {counted(best.timings, 'timing')}. More prompts or --repeats firm it up.")
    if serving := [title for title in runners(best, engines) if title != OWN_DECODER]:
        details.append(
            f"{', '.join(serving)} can run this setting. The times are of specdec's decoder, prefill included; "
            "--server times an engine."
        )
    if ours is not best and outcome(ours) == PAYS:
        details.append(_own_decoder(ours))
    setting = {key: getattr(best, key) for key in ("drafter", "draft_tokens", "batch_size", "end_to_end_speedup")}
    return Verdict(*workload, outcome(best), headline, details, **setting, stops_paying_at=stops)


def _own_decoder(result: Result) -> str:
    return f"In specdec's own decoder, {_setting(result)} is {_figure(result)}."


def _figure(result: Result) -> str:
    return f"{gain(result.end_to_end_speedup, result.end_to_end_interval)} end to end at batch {result.largest_batch}"


def _under_load(best: Result, results: list[Result]) -> tuple[int | None, list[str]]:
    larger = sorted(
        (each for each in results if each.largest_batch > best.largest_batch), key=lambda r: r.largest_batch
    )
    same = [each for each in larger if _setting(each) == _setting(best)]
    if not same:
        return None, [
            f"No batch above {best.largest_batch} was measured. Add --batch-size 1 8 32 to see where it stops paying."
        ]
    stop = next((each for each in same if outcome(each) != PAYS), None)
    if stop is None:
        return None, [f"It still pays in the largest batch that was measured: {_figure(same[-1])}."]
    words = "stops paying" if outcome(stop) == LOSES else "no longer clearly pays"
    lines = [f"It {words} at batch {stop.largest_batch}: {gain(stop.end_to_end_speedup, stop.end_to_end_interval)}."]
    other = _best([each for each in larger if each.largest_batch == stop.largest_batch])
    if other and outcome(other) == PAYS:
        lines.append(f"There, {_setting(other)} still pays: {other.end_to_end_speedup:.2f}x.")
    return stop.largest_batch, lines
