"""What a plain step, a round, drafting and a training step cost, on a random-weight model of Llama-3.1-8B's shape.

Costs do not depend on the weights' values. Random weights say nothing about acceptance.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.head import HeadDrafter
from specdec.drafters.load import drafter_for
from specdec.evaluation.timing import clock
from specdec.hardware import pick_device, pick_dtype, synchronize
from specdec.report.model import describe_environment
from specdec.report.text import environment_line
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.train.features import compute_states
from specdec.train.head import HeadPlan
from specdec.train.packs import Packer
from specdec.train.recipe import Recipe
from specdec.train.recipe_io import load_recipe
from specdec.train.shards import Sample, new_sample
from specdec.train.step import Learner
from specdec.train.team import Team
from specdec.train.vocabulary import count_tokens

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256},
    "tiny": {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 300},
}
PROMPT, ANSWER = 128, 384
REPEATS = 5
RECIPE = "llama-3.1-8b/eagle3"


def random_target(shape: str, device: torch.device) -> Target:
    config = LlamaConfig(**SHAPES[shape], num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=131072)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=pick_dtype("auto", device))
    return Target(model, TargetInfo(shape, None, model.config))


def random_drafter(target: Target, recipe: Recipe, samples: list[Sample]) -> HeadDrafter:
    head, _ = HeadPlan(recipe, target.info).build(target, count_tokens(samples, target.info.vocab_size))
    return drafter_for(head, target)


def time_decoding(target: Target, recipe: Recipe, samples: list[Sample], new_tokens: int) -> None:
    drafter, size = random_drafter(target, recipe, samples), recipe.eval.draft_tokens[0]
    decoders, prompt = [Decoder(target), Decoder(target, drafter)], samples[0].tokens[:PROMPT].tolist()
    seconds: list[list[float]] = [[], []]
    for _ in range(REPEATS):
        for decoder, timings in zip(decoders, seconds, strict=True):
            (answer,), call = clock(decoder, [prompt], Settings(new_tokens, size, stop_tokens=()))
            timings.append(call.decode_seconds / len(answer.rounds))
    step, round_ = map(statistics.median, seconds)
    read = sum(weight.nbytes for weight in target.stock.parameters()) - target.embedding.nbytes
    print(f"{target.info.name} shape on {environment_line(describe_environment(decoders[0]))}")
    print(
        f"plain step     {step * 1e3:8.2f} ms: {1 / step:.0f} tokens/s, reading weights at {read / step / 1e9:.0f} GB/s"
    )
    print(f"round of {size}     {round_ * 1e3:8.2f} ms: {round_ / step:.2f} plain steps", flush=True)


def median_seconds(work: Callable[[], object], device: torch.device) -> float:
    timings = []
    for _ in range(2 + REPEATS):
        start = time.perf_counter()
        work()
        synchronize(device)
        timings.append(time.perf_counter() - start)
    return statistics.median(timings[2:])


def time_drafting(target: Target, recipe: Recipe, samples: list[Sample], new_tokens: int) -> None:
    """Inside real rounds, for 1 and for 7 drafts."""
    decoder, milliseconds = Decoder(target, random_drafter(target, recipe, samples)), []
    for size in (1, 7):
        (answer,), call = clock(
            decoder, [samples[0].tokens[:PROMPT].tolist()], Settings(new_tokens, size, stop_tokens=())
        )
        milliseconds.append(1e3 * call.draft_seconds / len(answer.rounds))
    one, seven = milliseconds
    print(
        f"{recipe.head.kind} drafting {one:6.2f} ms for 1 token, {seven:.2f} ms for 7: {seven / one:.2f}x", flush=True
    )


def time_training(target: Target, recipe: Recipe, samples: list[Sample]) -> None:
    plan, tokens = HeadPlan(recipe, target.info), sum(len(sample.tokens) for sample in samples)
    taps = plan.config.taps
    states = compute_states(target, samples, taps)
    packer = Packer(samples, False, lambda numbers: [states[number] for number in numbers], recipe.train)
    counts = count_tokens(samples, target.info.vocab_size)
    learner = Learner(recipe, Team(cpu=target.device.type == "cpu"), target, plan, packer, counts)
    parts = {
        "training step ": median_seconds(lambda: learner.step(range(len(samples)), 0, 1e-4), target.device),
        "target's states": median_seconds(lambda: compute_states(target, samples, taps), target.device),
    }
    for name, seconds in parts.items():
        print(f"{name:<15}{seconds * 1e3:8.2f} ms for {tokens} tokens: {tokens / seconds:.0f} tokens/s")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--new-tokens", type=int, default=100, help="in each timed answer")
    parser.add_argument("--samples", type=int, default=16, help=f"of {PROMPT + ANSWER} tokens, in the training step")
    arguments = parser.parse_args(argv)
    torch.manual_seed(0)
    target, recipe = random_target(arguments.shape, pick_device(arguments.device)), load_recipe(RECIPE)
    texts = torch.randint(target.info.vocab_size, (arguments.samples, PROMPT + ANSWER)).tolist()
    samples = [new_sample(text[:PROMPT], text[PROMPT:]) for text in texts]
    time_decoding(target, recipe, samples, arguments.new_tokens)
    for kind in ("eagle3", "peagle"):
        time_drafting(target, load_recipe(RECIPE, {"head.kind": kind, "train.depth": 7}), samples, arguments.new_tokens)
    time_training(target, recipe, samples)
    if target.device.type == "cuda":
        print(f"peak memory    {torch.cuda.max_memory_allocated() / 1e9:8.1f} GB")


if __name__ == "__main__":
    main()
