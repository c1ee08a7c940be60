"""Measure the accept length inside the completions' thoughts, and after them."""

from collections.abc import Sequence

from specdec.engine.requests import RequestOutput, Round
from specdec.prompts.chat import Chat
from specdec.prompts.thoughts import find_thought
from specdec.report.metrics import Acceptance
from specdec.report.results import Reasoning


def measure_reasoning(outputs: Sequence[RequestOutput], chat: Chat) -> Reasoning | None:
    """Return the figures of the `outputs` that have a thought, or None if none has.

    A round counts where its first draft token lies.
    """
    inside: list[Round] = []
    after: list[Round] = []
    is_unfinished = []
    for output in outputs:
        thought = find_thought(chat, output.prompt_ids, output.token_ids)
        if thought is None:
            continue
        is_unfinished.append(not thought.is_finished)
        position = 1  # The first token comes from the prefill.
        for round_ in output.rounds:
            (inside if position < thought.length else after).append(round_)
            position += round_.accepted + 1
    if not is_unfinished:
        return None
    return Reasoning(
        accept_length_inside=Acceptance.of(inside, 0).length if inside else None,
        accept_length_after=Acceptance.of(after, 0).length if after else None,
        unfinished_share=sum(is_unfinished) / len(is_unfinished),
    )
