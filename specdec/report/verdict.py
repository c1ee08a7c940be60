"""The decision: what to serve, how much it gains end to end, and up to which batch size."""

import math
from collections import defaultdict
from collections.abc import Sequence

from specdec.report.intervals import NORMAL, t_quantile
from specdec.report.model import OWN_DECODER, Result, Verdict
from specdec.report.pairing import HIGHER, change, paired_gain
from specdec.support.terminal import counted

PAYS, UNCLEAR, LOSES, NOTHING = "pays", "unclear", "does not pay", "nothing to serve"
FEWEST_TIMINGS = 4
NEGLIGIBLE = 0.05
"""A gain or a loss of less than this share does not matter."""
CLOSE = f"It is too close to call: any gain or loss is under {NEGLIGIBLE:.0%}."
SAME_COST = 0.02
"""Two heads whose shares of a round's time are as close as this cost the same."""
BUSY_SHARE, DRIFTING = 0.85, 0.25


def decide(results: Sequence[Result], engines: Sequence[str]) -> list[Verdict]:
    """One for each prompt source and temperature. `engines` are the user's; none stands for any serving engine."""
    workloads: dict[tuple[str, float], list[Result]] = {}
    for result in results:
        workloads.setdefault((result.prompts, result.temperature), []).append(result)
    return [_verdict(group, engines) for group in workloads.values()]


def outcome(result: Result, engines: Sequence[str] = ()) -> str:
    """A gain or a loss counts only if enough timings show it, with their whole interval. Every line follows this."""
    if result.end_to_end_interval is None or result.timings < FEWEST_TIMINGS:
        return UNCLEAR
    low, high = result.end_to_end_interval
    return PAYS if low * _engine_share(result, engines) > 1 else UNCLEAR if high > 1 else LOSES


def _engine_share(result: Result, engines: Sequence[str]) -> float:
    """How much of our accept length, and so of our speed, is left in a serving engine."""
    if result.engine_accept_length is None or OWN_DECODER in engines or not runners(result, engines):
        return 1.0
    return min(1.0, result.engine_accept_length / result.accept_length)


def timings_needed(result: Result, engines: Sequence[str]) -> int | None:
    """How many more would show a gain, a loss, or that either is negligible. None if the last is shown already."""
    count, least = result.timings, max(FEWEST_TIMINGS, result.timings + 1)
    if result.end_to_end_interval is None or count < 2:
        return least - count
    (low, high), speedup = result.end_to_end_interval, result.end_to_end_speedup
    margin, served = math.log(high / low) / 2, math.log(speedup * _engine_share(result, engines))
    room = math.log1p(NEGLIGIBLE) - abs(served)
    if margin < room and count >= FEWEST_TIMINGS:
        return None
    spread = margin / t_quantile(count - 1) * math.sqrt(count)
    enough = max(abs(served), room)
    total = max(least, math.ceil((NORMAL * spread / enough) ** 2))
    while t_quantile(total - 1) * spread / math.sqrt(total) >= enough:
        total += 1
    return total - count


def machine_notes(results: Sequence[Result]) -> list[str]:
    notes = []
    if (share := min((each.cpu_share or 1 for each in results), default=1)) < BUSY_SHARE:
        notes.append(
            f"The machine was busy: the timed work had a core for only {share:.0%} of the time, which distorts "
            "speedups. Stop other work, and run again. Accept lengths are not affected."
        )
    if (drift := max((each.speed_drift or 0 for each in results), default=0)) > DRIFTING:
        notes.append(
            f"The machine's speed drifted by {drift:.0%} during the timings. Each speedup is paired, and holds; do not "
            "compare tokens a second between settings."
        )
    return notes


def gain(speedup: float, interval: list[float] | None) -> str:
    spread = f"95% interval {interval[0]:.2f} to {interval[1]:.2f}" if interval else "one timing, so no spread"
    return f"{speedup:.2f}x ({spread})"


def runners(result: Result, engines: Sequence[str]) -> list[str]:
    able = [*(title for title, fault in result.engines.items() if fault is None), OWN_DECODER]
    return [title for title in able if title in (engines or result.engines)]


def _best(results: Sequence[Result], engines: Sequence[str]) -> Result | None:
    """Among those with the best outcome, the fastest at the smallest batch size."""

    def rank(result: Result) -> tuple[float, ...]:
        speedup = result.end_to_end_speedup * _engine_share(result, engines)
        return (PAYS, UNCLEAR, LOSES).index(outcome(result, engines)), result.largest_batch, -speedup

    alike = defaultdict(list)
    for each in results:
        alike[each.largest_batch, each.draft_tokens, each.tree_nodes, outcome(each, engines)].append(each)
    contenders = [
        each for group in alike.values() for each in group if not any(_outdoes(rival, each) for rival in group)
    ]
    return min(contenders, key=rank, default=None)


def _outdoes(one: Result, other: Result) -> bool:
    """Where two heads' rounds cost the same, their accept lengths say which is faster more surely than timings do."""
    if not (one.head_digest and other.head_digest) or one.draft_tokens == "auto":
        return False
    if abs(one.draft_share - other.draft_share) > SAME_COST:
        return False
    return change(paired_gain(one.by_prompt, other.by_prompt).accept_length_gain_interval) == HIGHER


def _setting(result: Result) -> str:
    return f"{result.drafter} with {result.drafts}"


def _verdict(results: list[Result], engines: Sequence[str]) -> Verdict:
    workload = results[0].prompts, results[0].temperature
    real = [result for result in results if result.exact]
    servable = [result for result in real if runners(result, engines)]
    best, ours = _best(servable, engines), _best(real, engines)
    if ours is None:
        why = "Only a synthetic drafter or sparse verification was measured. That output is not the target's."
        return Verdict(*workload, NOTHING, "There is nothing to serve yet.", [why])
    if best is None:
        faults: dict[str | None, list[str]] = {}
        for title in engines or ours.engines:
            faults.setdefault(ours.engines[title], []).append(title)
        who = f"{' or '.join(engines)} can" if engines else "a serving engine can"
        details = [_own_decoder(ours), *(f"{', '.join(titles)}: {fault}" for fault, titles in faults.items())]
        return Verdict(*workload, NOTHING, f"No measured setting is one that {who} run.", details)
    own, figure = outcome(best, engines), _figure(best)
    only_ours = ours is not best and outcome(ours, engines) == PAYS
    setting = f"The best setting{' that an engine can run' * only_ours}, {_setting(best)}, is {figure}."
    headline = {
        PAYS: f"Serve {_setting(best)}: {figure}.",
        UNCLEAR: f"{'Too few timings to tell' if best.timings < FEWEST_TIMINGS else 'No clear gain'}. {setting}",
        LOSES: f"Speculation does not pay {'in an engine' if only_ours else 'here'}. {setting}",
    }[own]
    stops, details = _under_load(best, servable, engines) if own == PAYS else (None, [])
    needed = timings_needed(best, engines) if own == UNCLEAR else None
    if own == UNCLEAR:
        more = f"About {needed} more would settle it: add prompts, or --repeats." if needed else CLOSE
        details.append(f"This rests on {counted(best.timings, 'timing')}. {more}")
    details += machine_notes(results)
    if (share := _engine_share(best, engines)) < 1:
        details.append(
            f"An engine accepts {best.engine_accept_length:.2f} tokens a round here, and we {best.accept_length:.2f}. "
            f"At our costs, that would make it about {best.end_to_end_speedup * share:.2f}x."
        )
    serving = [title for title in runners(best, engines) if title != OWN_DECODER]
    if serving:
        names = ", ".join(best.releases.get(title, title) for title in serving)
        details.append(
            f"{names} can run this setting. The times are of specdec's decoder, prefill included; "
            "--server times an engine."
        )
    commands = {title: best.commands[title] for title in serving if own == PAYS and title in best.commands}
    details += [f"{title}: {commands[title]}" for title in list(commands)[: len(engines) or 1]]
    if only_ours:
        details.append(_own_decoder(ours))
    chosen = {key: getattr(best, key) for key in ("drafter", "draft_tokens", "batch_size", "end_to_end_speedup")}
    return Verdict(
        *workload, own, headline, details, **chosen, stops_paying_at=stops, commands=commands, timings_needed=needed
    )


def _own_decoder(result: Result) -> str:
    return f"In specdec's own decoder, {_setting(result)} is {_figure(result)}."


def _figure(result: Result) -> str:
    return f"{gain(result.end_to_end_speedup, result.end_to_end_interval)} end to end at batch {result.largest_batch}"


def _under_load(best: Result, results: list[Result], engines: Sequence[str]) -> tuple[int | None, list[str]]:
    larger = sorted(
        (each for each in results if each.largest_batch > best.largest_batch), key=lambda r: r.largest_batch
    )
    same = [each for each in larger if _setting(each) == _setting(best)]
    if not same:
        return None, [
            f"No batch above {best.largest_batch} was measured. Add --batch-size 1 8 32 to see where it stops paying."
        ]
    stop = next((each for each in same if outcome(each, engines) != PAYS), None)
    if stop is None:
        return None, [f"It still pays in the largest batch that was measured: {_figure(same[-1])}."]
    words = "stops paying" if outcome(stop, engines) == LOSES else "is not shown to pay"
    lines = [f"It {words} at batch {stop.largest_batch}: {gain(stop.end_to_end_speedup, stop.end_to_end_interval)}."]
    other = _best([each for each in larger if each.largest_batch == stop.largest_batch], engines)
    if other and outcome(other, engines) == PAYS:
        lines.append(f"There, {_setting(other)} still pays: {other.end_to_end_speedup:.2f}x.")
    return stop.largest_batch, lines
