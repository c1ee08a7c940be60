"""Our engine beside transformers' `generate`: the same model, type, threads and prompts, taking turns.

With `--drafter ngram` or `suffix` it meets prompt lookup, and with `model:ID` assisted generation.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.generation.streamers import BaseStreamer

import specdec
from specdec.drafters.draft_model import ModelDrafter
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.evaluation.timing import timed_generate
from specdec.prompts.chat import Chat
from specdec.prompts.sources import read_prompts
from specdec.report.metrics import CallTiming, decode_speed, end_to_end_speed, speedup_interval
from specdec.report.model import describe_environment
from specdec.report.text import environment_line
from specdec.support.hardware import keep_freed_memory
from specdec.target.model import Target

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
Side = Callable[[list[int]], tuple[list[int], CallTiming]]


class Arrivals(BaseStreamer):
    """`generate` streams the prompt and then each round's tokens, which lets us leave its prefill out as we do ours."""

    def __init__(self) -> None:
        self.rounds: list[tuple[float, int]] = []

    def put(self, value: Any) -> None:
        self.rounds.append((time.perf_counter(), value.numel()))

    def end(self) -> None:
        pass


def builtin_ids(chat: Chat, source: str = "builtin", limit: int | None = None) -> list[list[int]]:
    return [chat.encode(prompt) for prompt in read_prompts(source, limit).prompts]


def stock_model(target: Target) -> Any:
    options = {"dtype": target.dtype, "device_map": target.device, "use_kernels": False}
    return AutoModelForCausalLM.from_pretrained(target.info.name, **options)


@torch.inference_mode()
def clock_stock(model: Any, options: Mapping[str, Any], ids: list[int]) -> tuple[list[int], CallTiming]:
    watch, prompt = Arrivals(), torch.tensor([ids], device=model.device)
    answer = model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=watch, do_sample=False, **options)
    tokens, (start, _), (first, count), (last, _) = answer[0, len(ids) :].tolist(), *watch.rounds[:2], watch.rounds[-1]
    return tokens, CallTiming(count, len(tokens) - count, first - start, last - first)


def clock_ours(engine: Engine, settings: RequestParams, ids: list[int]) -> tuple[list[int], CallTiming]:
    (answer,), call = timed_generate(engine, [ids], settings)
    return answer.token_ids, call


def their_settings(engine: Engine) -> dict[str, dict[str, Any]]:
    """Their default and a shorter draft, since the best depends on the machine."""
    if not engine.proposers:
        return {"generate": {}}
    if not isinstance(engine.proposers[0], ModelDrafter):
        return {f"prompt lookup, {size}": {"prompt_lookup_num_tokens": size} for size in (10, 4)}
    assisted = {"assistant_model": stock_model(engine.proposers[0].model)}
    short = {"num_assistant_tokens": 4, "num_assistant_tokens_schedule": "constant"}
    return {"assisted": assisted, "assisted, 4": assisted | short}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--limit", type=int, default=14)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments = parser.parse_args(argv)
    keep_freed_memory()
    model = specdec.load(arguments.target, arguments.drafter, dtype=arguments.dtype, device=arguments.device)
    engine, settings = model.engine, RequestParams(arguments.max_new_tokens)
    stock, prompts = stock_model(engine.target), builtin_ids(model.chat, limit=arguments.limit)
    sides: dict[str, Side] = {"specdec": partial(clock_ours, engine, settings)}
    for name, options in their_settings(engine).items():
        sides[name] = partial(clock_stock, stock, options | {"max_new_tokens": settings.max_new_tokens})
    engine.reserve(list(map(len, prompts)), settings)
    for side in sides.values():
        side(prompts[0])
    engine.forget()
    runs = [{name: sides[name](ids) for name in sorted(sides, reverse=bool(n % 2))} for n, ids in enumerate(prompts)]

    print(f"{arguments.target} on {environment_line(describe_environment(engine))}")
    calls = {name: [run[name][1] for run in runs] for name in sides}
    for name, timed in calls.items():
        print(f"{name:<18} {decode_speed(timed):7.1f} tokens/s, {end_to_end_speed(timed):7.1f} with prefill")
    best = max(list(sides)[1:], key=lambda name: decode_speed(calls[name]))
    ratio = decode_speed(calls["specdec"]) / decode_speed(calls[best])
    low, high = speedup_interval(calls["specdec"], calls[best]) or (ratio, ratio)
    print(f"{ratio:.2f}x {best} (95% interval {low:.2f} to {high:.2f}); the goal is 1.3x")
    print(f"the same tokens in {sum(run['specdec'][0] == run[best][0] for run in runs)} of {len(prompts)} answers")


if __name__ == "__main__":
    main()
