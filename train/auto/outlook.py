"""Tell the user what to expect of a planned run: how the time is spent, and whether it will pay."""

import math

from specdec.train.auto.budget import SampleCost, TimeSplit

TOKENS_PER_HIDDEN_UNIT = 200
"""The training tokens, per unit of hidden size, that took SmolLM2-135M's head to an accept length
of 1.5."""
GAIN_PER_DOUBLING = 0.22
"""The accept length that doubling the training tokens adds."""
TOO_MANY_EPOCHS = 20


def new_head_accept_length(tokens: float, hidden_size: int) -> float:
    """Return, by a rule of thumb, a new head's accept length after training on `tokens`."""
    doublings = math.log2(max(tokens, 1) / (TOKENS_PER_HIDDEN_UNIT * hidden_size))
    return max(1.0, 1.5 + GAIN_PER_DOUBLING * doublings)


def tokens_for_accept_length(accept_length: float, hidden_size: int) -> float:
    """Return, by the same rule, the training tokens with which a new head reaches that length."""
    return TOKENS_PER_HIDDEN_UNIT * hidden_size * 2 ** ((accept_length - 1.5) / GAIN_PER_DOUBLING)


def outlook_lines(
    split: TimeSplit, cost: SampleCost, round_cost: float, evaluation_seconds: float
) -> list[str]:
    """Describe how the planned run will spend its time, and from which accept length a head pays.

    `round_cost` is the time of a speculative round, in plain decode steps.
    """
    data_minutes = (split.self_prompt_seconds + split.generation_seconds) / 60
    mapping = f"{split.mapping_seconds / 60:.1f} to map the head, " if split.mapping_seconds else ""
    lines = [
        f"Time: about {data_minutes:.1f} minutes for {split.count:,} completions "
        f"({split.user_prompts:,} of your prompts, {split.self_prompts:,} of the target's own), "
        f"{mapping}"
        f"{split.training_seconds / 60:.1f} for {split.epochs:.1f} passes over them, "
        f"which train on {_training_tokens(split, cost):,.0f} tokens, "
        f"and {evaluation_seconds / 60:.1f} to measure the head.",
        f"A round costs about {round_cost:.1f} plain steps here, "
        "so the head pays from that accept length on.",
    ]
    if cost.image_seconds:
        lines.append(
            f"An image takes {cost.image_seconds:.2g} seconds to encode, "
            "which no head makes shorter."
        )
    return lines


def budget_warnings(
    split: TimeSplit, cost: SampleCost, round_cost: float, hidden_size: int, continued: bool
) -> list[str]:
    """Return a warning if there is too little data for the time, or too little time for a new head.

    A head has enough time if, by a rule of thumb, its accept length would reach `round_cost`.
    """
    if split.epochs > TOO_MANY_EPOCHS:
        return [
            "There is too little data for this budget: each answer would be trained on "
            f"{split.epochs:,.0f} times. Give more prompts, or fewer --minutes."
        ]
    tokens = _training_tokens(split, cost)
    needed_tokens = tokens_for_accept_length(min(round_cost, 4.5), hidden_size)
    if continued or tokens >= needed_tokens:
        return []
    seconds = split.self_prompt_seconds + split.generation_seconds + split.training_seconds
    needed_minutes = math.ceil(seconds / 60 * needed_tokens / tokens) + 1
    return [
        "This budget is probably too small to pay: by a rule of thumb, a head for this target "
        f"needs {needed_tokens:,.0f} training tokens. Give --minutes {needed_minutes:,} or more, "
        "or use a faster machine."
    ]


def _training_tokens(split: TimeSplit, cost: SampleCost) -> float:
    """Return how many completion tokens the run trains on, counted once in each epoch."""
    return split.epochs * split.count * cost.completion_length
