"""A head's accept length on each prompt source, greedy and sampled, with and without the answers that loop.

A small model repeats itself, which flatters any drafter. No baseline is timed, so this is quicker than `specdec eval`.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import specdec
from benchmarks.baseline import builtin_ids
from benchmarks.drafters import MIXED, REFERENCE
from specdec.engine.options import make_params
from specdec.engine.requests import RequestOutput
from specdec.report.metrics import Acceptance, accept_length_interval
from specdec.support.hardware import keep_freed_memory

DRAFTS, RUN, REPEATED = 4, 10, 0.25


def loops(tokens: Sequence[int]) -> bool:
    """Whether a quarter of an answer's runs of ten tokens occurred earlier in it."""
    runs = [tuple(tokens[start : start + RUN]) for start in range(len(tokens) - RUN + 1)]
    return len(set(runs)) < (1 - REPEATED) * len(runs)


def by_prompt(answers: Sequence[RequestOutput]) -> dict[str, list[int]]:
    return {str(n): [len(each.rounds), sum(r.accepted for r in each.rounds)] for n, each in enumerate(answers)}


def figure(answers: Sequence[RequestOutput]) -> str:
    length = Acceptance.of((each for answer in answers for each in answer.rounds), DRAFTS).length
    low, high = accept_length_interval(by_prompt(answers)) or (length, length)
    return f"{length:.2f} ({low:.2f} to {high:.2f}; {len(answers)} answers)"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=[MIXED], help="sources; a row gives only its first turn")
    parser.add_argument("--head", default=REFERENCE)
    parser.add_argument("--limit", type=int, default=30, help="prompts, spread evenly over each source")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0, 1])
    parser.add_argument("--draft-rule")
    arguments = parser.parse_args(argv)
    keep_freed_memory()
    model = specdec.load(drafter=arguments.head, dtype="float32")
    for source in arguments.prompts:
        every = builtin_ids(model.chat, source)
        count = min(arguments.limit, len(every))
        prompts = [every[index * len(every) // count] for index in range(count)]
        for temperature in arguments.temperatures:
            settings = make_params(
                arguments.max_new_tokens, draft_tokens=DRAFTS, temperature=temperature, batch_size=15
            )
            answers = model.engine.generate(prompts, replace(settings, draft_rule=arguments.draft_rule))
            plain = [answer for answer in answers if not loops(answer.token_ids)]
            print(f"{source} at {temperature:g}: {figure(answers)}; without loops {figure(plain)}", flush=True)


if __name__ == "__main__":
    main()
