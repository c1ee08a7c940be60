"""Our plain decoding beside transformers' `generate`: the same model, type, threads and prompts, taking turns."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

import specdec
from specdec.decoder.requests import Settings
from specdec.evaluation.run import clock
from specdec.metrics import Clocked, decode_speed, end_to_end_speed, speedup_interval
from specdec.prompts.sources import read_prompts
from specdec.report.model import describe_environment
from specdec.report.text import environment_line

GOAL = 1.3


class Stopwatch(BaseStreamer):
    """`generate` streams the prompt and then each token, which lets us leave its prefill out as we do ours."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def clock_stock(model: Any, ids: list[int], count: int) -> tuple[list[int], Clocked]:
    watch, prompt = Stopwatch(), torch.tensor([ids], device=model.device)
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "max_new_tokens": count}
    tokens = model.generate(prompt, streamer=watch, **options)[0, len(ids) :].tolist()
    start, first, last = watch.times[0], watch.times[1], watch.times[-1]
    return tokens, Clocked(1, len(tokens) - 1, first - start, last - first)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--limit", type=int, default=14)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args(argv)

    model = specdec.load(arguments.target, dtype=arguments.dtype, device=arguments.device)
    target, count = model.decoder.target, arguments.max_new_tokens
    stock = AutoModelForCausalLM.from_pretrained(
        arguments.target, dtype=target.dtype, device_map=target.device, use_kernels=False
    )
    prompts = [model.chat.encode(prompt) for prompt in read_prompts("builtin", arguments.limit).prompts]

    def clock_ours(ids: list[int]) -> tuple[list[int], Clocked]:
        answers, call = clock(model.decoder, [ids], Settings(count))
        return answers[0].token_ids, call

    sides = {"specdec": clock_ours, "generate": lambda ids: clock_stock(stock, ids, count)}
    calls: dict[str, list[Clocked]] = {name: [] for name in sides}
    model.decoder.reserve(prompts, Settings(count))
    for side in sides.values():
        side(prompts[0])
    same = 0
    for index, ids in enumerate(prompts):
        runs = {name: sides[name](ids) for name in sorted(sides, reverse=bool(index % 2))}
        same += runs["specdec"][0] == runs["generate"][0]
        for name, (_, call) in runs.items():
            calls[name].append(call)

    print(f"{arguments.target} on {environment_line(describe_environment(model.decoder))}")
    for name, timed in calls.items():
        print(f"{name:<9} {decode_speed(timed):7.1f} tokens/s, {end_to_end_speed(timed):7.1f} with prefill")
    ratio = decode_speed(calls["specdec"]) / decode_speed(calls["generate"])
    low, high = speedup_interval(calls["specdec"], calls["generate"]) or (ratio, ratio)
    print(f"ratio     {ratio:.2f}x (95% interval {low:.2f} to {high:.2f}); the goal is {GOAL}x")
    print(f"the same tokens in {same} of {len(prompts)} answers")


if __name__ == "__main__":
    main()
