"""Drafting while the target verifies, on two cores, beside ordinary speculation on one and on both. They take turns."""

import argparse

import torch

from benchmarks.baseline import TARGET, builtin_ids
from benchmarks.drafters import MIXED
from specdec.api import Setup
from specdec.drafters.hooks import proposer_statistics
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.evaluation.timing import timed_generate
from specdec.report.metrics import CallTiming, decode_speed, draft_share, speedup_interval
from specdec.target.load import load_target


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=TARGET)
    parser.add_argument("--draft-tokens", type=int, default=4)
    parser.add_argument("--limit", type=int, default=6)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    arguments = parser.parse_args(argv)
    setups = [Setup.of(arguments.target, [f"model:{arguments.draft}"], draft_device=place) for place in (None, "cpu")]
    target = load_target(setups[0].info, device="cpu")
    ordinary, ahead = (Engine(target, setup.drafters[0].build(target)) for setup in setups)
    ways = {"ordinary, one core": (ordinary, 1), "ahead": (ahead, 1), "ordinary, both cores": (ordinary, 2)}
    calls: dict[str, list[CallTiming]] = {name: [] for name in ways}
    settings, threads = RequestParams(arguments.max_new_tokens, arguments.draft_tokens), torch.get_num_threads()
    for prompt in builtin_ids(setups[0].chat(None), MIXED, arguments.limit):
        for name, (engine, own) in ways.items():
            torch.set_num_threads(own)
            calls[name].append(timed_generate(engine, [prompt], settings)[1])
    torch.set_num_threads(threads)
    base = calls["ordinary, one core"]
    hit_rate = proposer_statistics(ahead.proposers).get("hit_rate")
    print(f"The most to gain is {1 / (1 - draft_share(base)):.3f}x. The hit rate is {hit_rate}.")
    for name, timed in calls.items():
        speed = decode_speed(timed)
        print(f"{name}: {speed:.2f} tokens/s, {speed / decode_speed(base):.3f}x {speedup_interval(timed, base)}")


if __name__ == "__main__":
    main()
