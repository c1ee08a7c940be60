"""What one long-lived `Model` gains: mixed settings, cached prefixes, more rows in one cache, and flat memory."""

import argparse
import random
import statistics
import time
from collections import Counter
from dataclasses import replace

import psutil

import specdec
from benchmarks.baseline import builtin_ids
from benchmarks.drafters import REFERENCE
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.ops.sampling import Sampling
from specdec.report.model import describe_environment
from specdec.report.text import environment_line
from specdec.support.hardware import keep_freed_memory

TEMPERATURES = (0.0, 0.7, 0.0, 0.8)
SYSTEM_TOKENS, REQUESTS, LIMIT, RESERVED_ROWS = 1000, 2000, 512, 12


def temperatures(engine: Engine, prompts: list[list[int]], scale: float) -> str:
    """The same requests, one at a time, in two orders that take turns."""
    settings = [
        RequestParams(32, sampling=Sampling(TEMPERATURES[n % 4]), seed=n) for n in range(max(4, int(12 * scale)))
    ]
    alternating = list(zip(prompts, settings, strict=False))
    orders = {"alternating": alternating, "grouped": sorted(alternating, key=lambda pair: pair[1].sampling.temperature)}
    totals = dict.fromkeys(orders, 0.0)
    for turn, name in enumerate(["grouped", "alternating", "grouped", "grouped", "alternating"]):
        engine.forget()
        start = time.perf_counter()
        for prompt, own in orders[name]:
            engine.generate([prompt], own)
        totals[name] += (time.perf_counter() - start) * bool(turn)  # The first pass times the costs of `auto`.
    return f"Alternating temperatures take {totals['alternating'] / totals['grouped']:.2f}x the time of grouped ones"


def prefix(engine: Engine, prompts: list[list[int]], scale: float) -> str:
    system = [token for prompt in prompts for token in prompt][: int(SYSTEM_TOKENS * scale)]
    engine.generate(prompts[:1], RequestParams(4))
    ratios = []
    for pair in zip(prompts[:5], prompts[5:], strict=False):
        engine.clear_prefix_cache()
        first, second = (engine.generate([system + prompt], RequestParams(4))[0].arrivals[0] for prompt in pair)
        ratios.append(second / first)
    share = statistics.median(ratios)
    return f"After the same {len(system)} tokens, a second request's first token takes {share:.2f} of the first's time"


def rows(engine: Engine, prompts: list[list[int]], scale: float) -> str:
    """Plain answers that end where the target ends them, as in writing training data."""
    limit, prompts = int(LIMIT * scale), prompts * max(1, int(3 * scale))
    budget = RESERVED_ROWS * (max(map(len, prompts)) + limit)
    settings = RequestParams(limit, sampling=Sampling(0.7), batch_size=len(prompts))
    answers = Engine(engine.target, cache_tokens=budget).generate(prompts, settings)
    # The tokens of one round arrive at the same instant. The last rounds drain a batch however it is scheduled.
    last_start = max(answer.arrivals[0] for answer in answers)
    rounds = Counter(instant for answer in answers for instant in answer.arrivals[1:])
    busy = [count for instant, count in rounds.items() if instant < last_start] or [len(answers)]
    length = statistics.fmean(len(answer.token_ids) for answer in answers)
    return (
        f"A cache that would reserve {limit} tokens for {RESERVED_ROWS} rows runs {statistics.fmean(busy):.1f} at once "
        f"while prompts wait, and {statistics.fmean(rounds.values()):.1f} overall; answers average {length:.0f} tokens"
    )


def memory(engine: Engine, prompts: list[list[int]], scale: float) -> str:
    luck, sizes, settings = random.Random(0), [], RequestParams(batch_size=20)
    for _ in range(max(4, int(REQUESTS * scale) // settings.batch_size)):
        some = [luck.choices(prompt, k=luck.randint(1, len(prompt))) for prompt in luck.sample(prompts, 20)]
        engine.generate(some, replace(settings, max_new_tokens=luck.randint(1, 6)))
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    quarters = ", ".join(f"{sizes[len(sizes) * part // 4 - 1]:.0f}" for part in range(1, 5))
    return f"Resident MB after each quarter of {len(sizes) * settings.batch_size} requests: {quarters}"


CASES = {"temperatures": temperatures, "prefix": prefix, "rows": rows, "memory": memory}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", default=REFERENCE)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1.0, help="below 1 for a quick trial")
    given = parser.parse_args(argv)
    keep_freed_memory()
    model = specdec.load(drafter=given.head)
    print(f"{model.engine.target.info.name} on {environment_line(describe_environment(model.engine))}")
    for name in given.cases:
        print(f"{CASES[name](model.engine, builtin_ids(model.chat), given.scale)}.", flush=True)


if __name__ == "__main__":
    main()
