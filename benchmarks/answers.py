"""Writing training answers beside transformers' batched `generate`: the same prompts, batch size, type and threads."""

import argparse
import time
from itertools import cycle, islice
from typing import Any

import torch

import specdec
from benchmarks.baseline import TARGET, builtin_ids, stock_model
from specdec.engine.requests import RequestParams
from specdec.ops.sampling import Sampling
from specdec.report.model import describe_environment
from specdec.report.text import environment_line
from specdec.support.hardware import keep_freed_memory


@torch.inference_mode()
def stock_tokens(model: Any, prompts: list[list[int]], stops: tuple[int, ...], count: int, temperature: float) -> int:
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.arange(width) >= torch.tensor([width - len(prompt) for prompt in prompts])[:, None]
    drawing = {"do_sample": True, "temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    answers = model.generate(ids, attention_mask=mask.to(ids), max_new_tokens=count, **drawing)[:, width:].tolist()
    return sum(next((n for n, token in enumerate(answer, 1) if token in stops), len(answer)) for answer in answers)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--count", type=int, default=192, help="answers, to the builtin prompts in turn")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args(argv)
    keep_freed_memory()
    model, size, longest = specdec.load(arguments.target), arguments.batch_size, arguments.max_new_tokens
    target, prompts = model.engine.target, list(islice(cycle(builtin_ids(model.chat)), arguments.count))
    stock, settings = (
        stock_model(target),
        RequestParams(longest, sampling=Sampling(arguments.temperature), batch_size=size),
    )

    start = time.perf_counter()
    tokens = sum(len(answer.token_ids) for answer in model.engine.generate(prompts, settings))
    ours, start = tokens / (time.perf_counter() - start), time.perf_counter()
    prompts.sort(key=len)  # So that `generate` pads as little as it can.
    batches = [prompts[first : first + size] for first in range(0, len(prompts), size)]
    tokens = sum(stock_tokens(stock, batch, target.stop_tokens, longest, arguments.temperature) for batch in batches)
    theirs = tokens / (time.perf_counter() - start)
    print(f"{arguments.target} on {environment_line(describe_environment(model.engine))}")
    print(f"Answer tokens a second, with prefill: specdec {ours:.0f}, generate {theirs:.0f}")
    print(f"Ratio {ours / theirs:.2f}x; the goal is 3x")


if __name__ == "__main__":
    main()
