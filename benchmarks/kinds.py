"""The kinds of head side by side: the same answers and training time for each, then each draft length.

The answers are the quickstart's, or with `--data.samples RUN` those of a run. Any recipe key applies to every kind, and
`--KIND.section.key` to one. Training runs on processor time. A rerun keeps the heads in `--output`, and only measures
again.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

import specdec
from benchmarks.defaults import on_processor_time
from specdec.api import Setup
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams, Round
from specdec.evaluation.timing import timed_generate
from specdec.heads import kinds
from specdec.prompts.sources import read_prompts
from specdec.report.metrics import Acceptance, CallTiming, decode_speed
from specdec.report.model import describe_environment
from specdec.report.text import environment_line
from specdec.support.hardware import keep_freed_memory
from specdec.target.describe import inspect_target
from specdec.target.load import load_target
from specdec.target.model import FINAL
from specdec.train.fit.head_init import HeadPlan
from specdec.train.recipe_io import load_recipe, parse_overrides

KINDS = [kind for kind in kinds.KINDS if kind != "assistant"]
"""Those that can be trained from nothing."""


def train_all(output: Path, chosen: list[str], overrides: dict[str, Any]) -> list[Path]:
    """All kinds read one run's answers, and its states if it stored their taps."""
    shared = {key: value for key, value in overrides.items() if key.partition(".")[0] not in KINDS}
    shared |= {"target.device": "cpu"}
    runs = {}
    for kind in chosen:
        own = {key.removeprefix(f"{kind}."): value for key, value in overrides.items() if key.startswith(f"{kind}.")}
        runs[kind] = shared | own | {"output": output / kind, "head.kind": kind}
    if "data.samples" not in shared:
        recipes = [load_recipe("quickstart", keys) for keys in runs.values()]
        info = inspect_target(recipes[0].target.model, recipes[0].target.revision, recipes[0].target.adapter)
        taps = sorted({tap for recipe in recipes for tap in HeadPlan(recipe, info).config.taps} - {FINAL})
        specdec.run_recipe("quickstart", shared | {"output": output / "answers", "head.taps": taps}, "sample")
    with on_processor_time():
        for keys in runs.values():
            specdec.run_recipe("quickstart", {"data.samples": output / "answers"} | keys, "fit")
    return [output / kind / "head" for kind in chosen]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags override the recipe.", allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("checkpoints/kinds"))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--draft-tokens", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--limit", type=int, default=9)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    arguments, overrides = parser.parse_known_args(argv)
    keep_freed_memory()
    setup = Setup.of(None, train_all(arguments.output, arguments.kinds, parse_overrides(overrides)))
    target, chat = load_target(setup.info, device="cpu"), setup.chat(None)
    prompts = [chat.encode(prompt) for prompt in read_prompts("builtin:chat+math+code", arguments.limit).prompts]

    engines = {("plain", 1): Engine(target)}
    for kind, source in zip(arguments.kinds, setup.drafters, strict=True):
        for size in arguments.draft_tokens:
            engines[kind, size] = Engine(target, source.build(target))
    for (_, size), engine in engines.items():
        engine.reserve(list(map(len, prompts)), RequestParams(arguments.max_new_tokens, size))
        engine.generate(prompts[:1], RequestParams(3, size))
    calls: dict[tuple[str, int], list[CallTiming]] = defaultdict(list)
    rounds: dict[tuple[str, int], list[Round]] = defaultdict(list)
    for index, prompt in enumerate(prompts):
        for key in list(engines)[:: -1 if index % 2 else 1]:
            (answer,), call = timed_generate(engines[key], [prompt], RequestParams(arguments.max_new_tokens, key[1]))
            calls[key].append(call)
            rounds[key] += answer.rounds

    plain = decode_speed(calls["plain", 1])
    print(f"{setup.info.name} on {environment_line(describe_environment(engines['plain', 1]))}")
    print(f"Plain decoding: {plain:.1f} tokens/s.\n\nkind    drafts  accept length  drafting ms  speedup")
    for kind, size in list(engines)[1:]:
        length = Acceptance.of(rounds[kind, size], size).length
        milliseconds = 1e3 * sum(call.draft_seconds for call in calls[kind, size]) / len(rounds[kind, size])
        speedup = decode_speed(calls[kind, size]) / plain
        print(f"{kind:<7} {size:>6} {length:>14.2f} {milliseconds:>12.1f} {speedup:>7.2f}x")


if __name__ == "__main__":
    main()
