"""What an evaluation asks: the prompts of each source, each with the settings that it is answered under."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from specdec.engine.engine import Engine
from specdec.engine.failures import FAILED, Failures
from specdec.evaluation.timing import ProcessGroup
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.prompts.reading import Reading
from specdec.prompts.self_prompts import write_prompts
from specdec.prompts.served import OptionResolver
from specdec.prompts.sources import SELF, PromptSet, PromptStream
from specdec.target.info import TargetInfo
from specdec.target.model import Target

log = logging.getLogger(__name__)

SELF_PROMPTS = 60
SELF_SEED = 2**32
"""Above every recipe's `data.seed`, so that these prompts are not the ones a head was trained on."""
HELD_OUT = "held-out"
"""The source that stands for a run's own validation prompts."""


def left_out_lines(start: str, used: int, skipped: Mapping[str, int]) -> list[str]:
    """State the share of the rows that were skipped, if any were. A repeat of a row that was used is no loss."""
    reasons = {reason: count for reason, count in skipped.items() if count and reason != "repeated"}
    if not (lost := sum(reasons.values())):
        return []
    why = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
    return [f"{start} {lost} of {used + lost} rows ({lost / (used + lost):.0%}): {why}."]


class Workload:
    """The constructor reads the prompts, so that a mistake in them surfaces before any weights load."""

    def __init__(
        self,
        info: TargetInfo,
        chat: Chat,
        sources: Sequence[str],
        limit: int | None,
        reading: Reading | None,
        serving: OptionResolver,
    ) -> None:
        self.info, self.chat, self.limit, self.serving = info, chat, limit, serving
        self.sources = list(dict.fromkeys(sources))
        self.counts: dict[str, dict[str, dict[str, int]]] = {}
        self.prompts: dict[str, list[EncodedPrompt]] = {}
        self.failures = defaultdict[str, Failures](Failures)
        """For each source, the rows whose schema failed while they were answered."""
        reading = replace(reading or Reading(), weights=(), keep_answers=False)
        for name in self.sources:
            if name != SELF:
                self._encode(name, PromptStream(name, limit, reading=reading))

    def _encode(self, source: str, found: PromptSet) -> None:
        remedy = "Give prompts that fit the target's context."
        self.prompts[source] = self.chat.encode_all(found, self.info.context - 2, remedy, self.serving)
        self.counts[source] = {"skipped": dict(found.skipped), "cut": dict(found.cut)}

    def count_failures(self) -> None:
        for source, failures in self.failures.items():
            if failures:
                self.counts[source]["skipped"][FAILED] = len(failures)

    def left_out(self, source: str) -> list[str]:
        used = len(self.prompts[source]) - len(self.failures[source])
        return left_out_lines("This leaves out", used, self.counts[source]["skipped"])

    def add(self, source: str, prompts: list[EncodedPrompt]) -> None:
        self.sources.append(source)
        self.prompts[source], self.counts[source] = prompts, {"skipped": {}, "cut": {}}

    def write_own(self, target: Target, seed: int, dist: ProcessGroup) -> None:
        """Have the target write the prompts of `self`, if that is a source."""
        if SELF in self.sources:
            count = self.limit or SELF_PROMPTS
            written = [write_prompts(Engine(target), self.chat, count, SELF_SEED + seed)] if dist.is_main else []
            self._encode(SELF, dist.all_gather(written)[0])

    def warn_if_fewer(self, batch_size: int) -> None:
        for source, prompts in self.prompts.items():
            if len(prompts) < batch_size:
                log.warning(
                    "%s has %d prompts, which cannot fill a batch of %d. Give more to measure it.",
                    *(source, len(prompts), batch_size),
                )
