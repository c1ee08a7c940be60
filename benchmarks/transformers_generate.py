"""Time transformers' `generate` plainly, with an exported head, and with its own speculation.

    python -m benchmarks.transformers_generate TARGET FOLDER PROMPTS.jsonl [--assistant SMALL_MODEL]

It imports nothing of specdec, so it runs where only torch and transformers are installed. The methods take turns on
each prompt, in a rotating order, so that a change in the machine's speed affects them alike. Decoding is greedy, and
times include the prefill. To run the file by its path, use `python -P`, or transformers imports the kernels.py here.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

PLAIN = "plain"
RESAMPLES = 2000
WARM_UP_TOKENS = 8


class Answer(NamedTuple):
    """One method's completion of one prompt, with the seconds and the target's forward passes that it took."""

    tokens: list[int]
    seconds: float
    passes: int


def read_conversations(path: Path, limit: int) -> list[list[dict[str, Any]]]:
    """Return the first `limit` rows of a JSONL file, each of which has `messages` or a `prompt`."""
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines if line.strip()][:limit]
    return [row.get("messages") or [{"role": "user", "content": row["prompt"]}] for row in rows]


def timed(model: Any, inputs: Any, max_new_tokens: int, keywords: dict[str, Any]) -> Answer:
    """Generate a greedy completion with these `keywords`, and time it."""
    passes: list[None] = []
    with model.register_forward_pre_hook(lambda *_: passes.append(None)):
        start = time.perf_counter()
        output = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, **keywords)
        tokens = output[0, inputs["input_ids"].shape[1] :].tolist()  # This waits for a GPU.
        return Answer(tokens, time.perf_counter() - start, len(passes))


def tokens_per_second(answers: list[Answer]) -> float:
    """Return the total number of tokens over the total time."""
    return sum(len(answer.tokens) for answer in answers) / sum(answer.seconds for answer in answers)


def speedup_interval(answers: list[Answer], plain: list[Answer]) -> tuple[float, float]:
    """Return the 95% interval of the speedup, by a paired bootstrap over the prompts."""
    generator = random.Random(0)
    ratios = []
    for _ in range(RESAMPLES):
        chosen = generator.choices(range(len(plain)), k=len(plain))
        ratios.append(tokens_per_second([answers[i] for i in chosen]) / tokens_per_second([plain[i] for i in chosen]))
    ratios.sort()
    return ratios[RESAMPLES // 40], ratios[-1 - RESAMPLES // 40]


def print_table(results: dict[str, list[Answer]]) -> None:
    """Print a Markdown table with a row for each method."""
    plain = results[PLAIN]
    print("| Method | Tokens/s | Speedup | 95% interval | Tokens per pass | Same tokens |\n|---|---|---|---|---|---|")
    for method, answers in results.items():
        speed = tokens_per_second(answers)
        low, high = speedup_interval(answers, plain)
        per_pass = sum(len(answer.tokens) for answer in answers) / sum(answer.passes for answer in answers)
        same = sum(answer.tokens == expected.tokens for answer, expected in zip(answers, plain, strict=True))
        print(
            f"| {method} | {speed:.1f} | {speed / tokens_per_second(plain):.2f}x | {low:.2f} to {high:.2f} "
            f"| {per_pass:.2f} | {same} of {len(plain)} |"
        )


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", help="the model's folder or Hub id")
    parser.add_argument("head", help="what `specdec export --format transformers` wrote. Its code is run")
    parser.add_argument("prompts", type=Path, help="a JSONL file whose rows have `messages` or a `prompt`")
    parser.add_argument("--assistant", help="a small model with the same tokenizer, for assisted generation")
    parser.add_argument("--limit", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--draft-tokens", type=int, help="the head's longest draft, if not its default")
    parser.add_argument("--draft-confidence", type=float, help="where its drafts end, if not at its default")
    parser.add_argument("--lookup-tokens", type=int, nargs="*", default=[2, 10], help="prompt lookup's draft lengths")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    """Time every method on every prompt, and print the table."""
    arguments = parse_arguments(argv)
    tokenizer = AutoTokenizer.from_pretrained(arguments.target)
    model = AutoModelForCausalLM.from_pretrained(arguments.target, dtype=arguments.dtype).to(arguments.device)
    drafting = {"draft_tokens": arguments.draft_tokens, "draft_confidence": arguments.draft_confidence}
    drafting = {name: value for name, value in drafting.items() if value is not None}
    methods: dict[str, dict[str, Any]] = {
        PLAIN: {},
        "head": {"custom_generate": arguments.head, "trust_remote_code": True, **drafting},
        **{f"prompt lookup, {count} tokens": {"prompt_lookup_num_tokens": count} for count in arguments.lookup_tokens},
    }
    if arguments.assistant:
        assistant = AutoModelForCausalLM.from_pretrained(arguments.assistant, dtype=arguments.dtype)
        methods["assisted"] = {"assistant_model": assistant.to(arguments.device)}
    prompts = [
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(arguments.device)
        for messages in read_conversations(arguments.prompts, arguments.limit)
    ]

    for keywords in methods.values():
        timed(model, prompts[0], WARM_UP_TOKENS, keywords)
    names = list(methods)
    results: dict[str, list[Answer]] = {name: [] for name in names}
    for index, inputs in enumerate(prompts):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(timed(model, inputs, arguments.max_new_tokens, methods[name]))
    print(
        f"{arguments.target}, {arguments.dtype} on {arguments.device} with {torch.get_num_threads()} threads, "
        f"transformers {transformers.__version__}, {len(prompts)} prompts of {arguments.prompts.name}\n"
    )
    print_table(results)


if __name__ == "__main__":
    main()
