"""The dry run's range of times, beside finished runs on this CPU and beside others' published times on GPUs.

Each case is given its real lengths, so this checks the speeds and not the guess at how long completions are.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, PreTrainedConfig

from benchmarks.shapes import SHAPES, config_of
from specdec.support.formats import read_metrics
from specdec.support.gpus import Gpu, Hardware, parse_hardware
from specdec.support.hardware import DTYPES, has_native_bfloat16
from specdec.support.terminal import suppress_logs, table_lines
from specdec.target.describe import describe_target
from specdec.target.info import TargetInfo
from specdec.train.checks.footprint import Shapes
from specdec.train.checks.hours import StageClock
from specdec.train.checks.machine import Machine
from specdec.train.checks.peaks import FAST, SLOW, Peaks
from specdec.train.checks.roofline import Roofline
from specdec.train.checks.run_sizes import RunSizes
from specdec.train.data.corpus import Corpus
from specdec.train.data.features import common_prefixes
from specdec.train.data.limits import PromptStats
from specdec.train.data.shards import Samples
from specdec.train.fit.head_init import HeadPlan
from specdec.train.pipeline import STAGES
from specdec.train.recipe_io import load_recipe
from specdec.train.resolve import Source, resolve

LLAMA_8B = config_of("llama-3.1-8b")
QWEN_06B = AutoConfig.for_model(
    **SHAPES["qwen3-8b"]
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
)
LAPTOP_4070 = Hardware(1, Gpu("RTX4070-Laptop", 8, 8188, 31, 15.6, 256))


class Case(NamedTuple):
    name: str
    seconds: float
    """How long it really took."""
    run: RunSizes
    machine: Machine
    peaks: Peaks
    work: Callable[[StageClock], float]
    fill: float = 1.0

    def estimates(self) -> list[float]:
        paces = (pace._replace(completion_fill=self.fill) for pace in (FAST, SLOW))
        run = self.run
        return [
            self.work(StageClock(run, Roofline(run.recipe, run.shapes, self.machine, self.peaks, pace)))
            for pace in paces
        ]


def published(
    name: str,
    seconds: float,
    hardware: Hardware | str,
    config: PreTrainedConfig,
    lengths: tuple[int, int, int],
    work: Callable[[StageClock], float] | None = None,
    keys: dict[str, Any] | None = None,
) -> Case:
    """`lengths` are the number of prompts, and the mean tokens of a prompt and of a completion."""
    count, prompt, completion = lengths
    sizes = {"data.max_new_tokens": completion, "data.shard_size": count, "data.validation": 0}
    recipe = resolve({Source.OVERRIDE: {"output": "unused", "target.model": "unused", **sizes, **(keys or {})}})
    info = TargetInfo("unused", None, config)
    shapes = Shapes.of(info, HeadPlan(recipe, info), torch.bfloat16, None)
    machine = Machine.of(parse_hardware(hardware) if isinstance(hardware, str) else hardware)
    run = RunSizes(recipe, shapes, PromptStats(count, count * prompt, prompt), STAGES)
    peaks = Peaks.of(machine, torch.bfloat16)
    return Case(name, seconds, run, machine, peaks, work or (lambda clock: clock.generation(*lengths)))


def published_cases() -> Iterator[Case]:
    """docs/hardware.md links each source, and says what had to be assumed."""
    cache = "data.batch_tokens"
    yield published(
        "SGLang, 5,000 completions, A100", 5000 / 22.03, "A100-80GB", LLAMA_8B, (5000, 230, 194), keys={cache: 400_000}
    )
    yield published(
        "nano-vllm, 256 completions, RTX 4070 Laptop",
        93.41,
        LAPTOP_4070,
        QWEN_06B,
        (256, 562, 523),
        keys={cache: 47_000},
    )
    yield published("vLLM, 1,000 tokens alone, H100", 1000 / 133, "H100", LLAMA_8B, (1, 100, 1000))
    for gpu, decoded, prefilled in (("RTX4090", 54.34, 9056.26), ("A100-80GB-PCIe", 54.56, 7504.24)):
        yield published(f"llama.cpp, 1,024 tokens alone, {gpu}", 1024 / decoded, gpu, LLAMA_8B, (1, 1, 1024))
        name = f"llama.cpp, a prefill of 1,024, {gpu}"
        yield published(name, 1024 / prefilled, gpu, LLAMA_8B, (1, 1, 1023), lambda clock: clock.hidden_states(1))

    # speculators computes every position at every depth, so all of a sample counts as its completion.
    # With a server the completions take no time, as when they come with the data.
    ultrachat = "2xH100", LLAMA_8B, (5000, 1, 1200)
    keys = {"data.features": "store", "train.epochs": 5, "train.batch_tokens": 16384, "data.server": "unused"}
    for name, seconds, stage in (("hidden states", 143, "collect"), ("5 epochs", 327, "fit")):
        work = lambda clock, stage=stage: clock.timeline().seconds[stage]  # noqa: E731
        yield published(f"speculators, {name}, 2xH100", seconds, *ultrachat, work, keys | {"data.validation": 0.1})
    yield published(
        "speculators, one step, A100",
        0.0723,
        "A100-80GB",
        QWEN_06B,
        (1, 1, 2047),
        lambda clock: clock.roofline.training_step(1, 1, 2047),
        {"head.draft_vocab": None},
    )


def run_cases(folder: Path, peaks: Peaks | None) -> Iterator[Case]:
    """The completions and the training of a run that one process made on a CPU."""
    recipe = load_recipe(folder / "recipe.yaml", {"output": folder})
    info = describe_target(recipe.target.model, recipe.target.revision, recipe.target.adapter)
    dtype = DTYPES[json.loads((folder / "run.json").read_bytes())["dtype"]]
    with suppress_logs():
        shapes = Shapes.of(info, HeadPlan(recipe, info), dtype, None)
    shards = Corpus(folder).wanted()
    samples = list(Samples(shards))
    stats = PromptStats.of(len(sample.prompt()) for sample in samples)
    completion = sum(int(sample.loss_mask.sum()) for sample in samples) / len(samples)
    prefixes = common_prefixes([sample.prompt() for sample in samples])
    run = RunSizes(recipe, shapes, stats, STAGES, prefix_length=min(map(len, prefixes), default=0))
    machine = Machine("CPU", "cpu", 0, has_native_bfloat16(torch.device("cpu")))
    setting = run, machine, peaks or Peaks.of(machine, dtype)
    fill = completion / recipe.data.max_new_tokens
    name = Path(info.name).name

    def generation(clock: StageClock) -> float:
        return sum(clock.generation(shard.count, shard.tokens / shard.count, completion) for shard in shards)

    seconds = sum(shard.seconds() or 0 for shard in shards)
    yield Case(f"{name}, {len(samples):,} completions", seconds, *setting, generation, fill)
    last = [record for record in read_metrics(folder / "metrics.jsonl") if "seconds" in record][-1]
    batch = last["tokens"] / last["step"] / completion
    training = lambda clock: last["step"] * clock.training_step(batch, len(samples))  # noqa: E731
    yield Case(f"{name}, {last['step']:,} steps", last["seconds"], *setting, training, fill)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="the folder of a run on this CPU")
    parser.add_argument(
        "--peaks", nargs=2, type=float, metavar=("GFLOPS", "GBPS"), help="the CPU's peaks, which are otherwise timed"
    )
    given = parser.parse_args(argv)
    peaks = given.peaks and Peaks(1e9 * given.peaks[0], 1e9 * given.peaks[0], 1e9 * given.peaks[1])
    rows = [["Work", "Seconds", "Estimate", "Outcome"]]
    for case in [*(case for folder in given.runs for case in run_cases(folder, peaks)), *published_cases()]:
        low, high = case.estimates()
        outcome = "within"
        if not low <= case.seconds <= high:
            outcome = f"missed: {case.seconds / (high if case.seconds > high else low):.2f} of the nearer end"
        rows.append([case.name, f"{case.seconds:.3g}", f"{low:.3g} to {high:.3g}", outcome])
    print("\n".join(table_lines(rows)))


if __name__ == "__main__":
    main()
