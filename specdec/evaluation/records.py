"""The prompts and outputs that timed and acceptance-only evaluations both record."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specdec.engine.failures import Failures
from specdec.engine.options import with_options
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.errors import SpecdecError
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.prompts.keys import request_key
from specdec.report.metrics import CallTiming

MIN_OUTPUT_TOKENS = 2
"""The shortest completion that has a round, since prefill produces the first token."""


class EvalPrompt(NamedTuple):
    """One turn of one conversation in a prompt source."""

    number: int
    """The conversation's index in its source."""
    turn: int
    encoded: EncodedPrompt
    key: str
    """A hash of the conversation's first turn, which is the same in every report."""

    @property
    def place(self) -> str:
        """Return a name for messages that is unique in the source, as in `turn 2 of prompt 5`."""
        name = f"prompt {self.number + 1}"
        if self.turn:
            name = f"turn {self.turn + 1} of {name}"
        location = self.encoded.prompt.place
        return f"{name} ({location})" if location else name

    @classmethod
    def first_turns(cls, prompts: Sequence[EncodedPrompt]) -> list["EvalPrompt"]:
        """Number a source's `prompts`, and wrap each as the first turn of its conversation."""
        return [
            cls(number, 0, encoded, f"{request_key(encoded.prompt, False):016x}")
            for number, encoded in enumerate(prompts)
        ]


PromptAndOutput = tuple[EvalPrompt, RequestOutput]


@dataclass(frozen=True)
class Runs:
    """One engine's outputs and timings on one prompt source at one setting.

    Repeats use the same seeds, so only their timings are new.
    """

    prompts: list[EvalPrompt]
    outputs: list[RequestOutput]
    """The first repeat's output for each of `prompts`."""
    timed: list[PromptAndOutput]
    """The prompts and outputs of every repeat. It is empty if nothing was timed."""
    calls: list[CallTiming]
    """The timings that count as independent observations in a confidence interval."""
    peak_memory_bytes: int | None

    @classmethod
    def untimed(cls, pairs: Sequence[PromptAndOutput]) -> "Runs":
        """Create a record without timings, with `pairs` sorted by conversation and turn."""
        ordered = sorted(pairs, key=lambda pair: (pair[0].number, pair[0].turn))
        prompts = [prompt for prompt, _ in ordered]
        outputs = [output for _, output in ordered]
        return cls(prompts, outputs, timed=[], calls=[], peak_memory_bytes=None)


class Case(NamedTuple):
    """One prompt source at one setting, with the baseline's runs on it."""

    source: str
    settings: RequestParams
    baseline: Runs
    """The runs of plain decoding. An acceptance-only evaluation has none, and puts a drafter's."""


class NoRounds(SpecdecError):
    """Every completion ended at its first token, so no draft was ever verified."""

    def __init__(self) -> None:
        super().__init__(
            "Every completion ended at its first token, so there is nothing to measure. "
            "Use prompts that call for longer completions."
        )


def params_per_prompt(
    prompts: Sequence[EvalPrompt], settings: RequestParams
) -> list[RequestParams]:
    """Return each prompt's request parameters: `settings`, overridden by the prompt's options."""
    return [
        with_options(settings, prompt.encoded.options) if prompt.encoded.options else settings
        for prompt in prompts
    ]


def record_failures(
    prompts: Sequence[EvalPrompt], outputs: Sequence[RequestOutput], failures: Failures
) -> None:
    """Add to `failures` each prompt whose output ended with an error in following its schema."""
    for prompt, output in zip(prompts, outputs, strict=True):
        if output.error:
            failures.add(prompt.place, output.error)


def next_turns(
    chat: Chat, prompts: Sequence[EvalPrompt], outputs: Sequence[RequestOutput], max_model_len: int
) -> list[EvalPrompt]:
    """Return the next turn of each conversation that has one, with `outputs` as its history.

    A turn that would leave no room for a completion within `max_model_len` is dropped.
    """
    turns = []
    for prompt, output in zip(prompts, outputs, strict=True):
        if not prompt.encoded.prompt.follow_ups:
            continue
        encoded = chat.encode_follow_up(prompt.encoded, output.token_ids)
        if len(encoded.ids) <= max_model_len - MIN_OUTPUT_TOKENS:
            turns.append(prompt._replace(turn=prompt.turn + 1, encoded=encoded))
    return turns
