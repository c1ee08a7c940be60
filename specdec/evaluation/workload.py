"""The prompts that an evaluation runs, by source, each with its own sampling parameters."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from specdec.engine.engine import Engine
from specdec.engine.failures import SCHEMA_FAILED, Failures
from specdec.evaluation.process_group import ProcessGroup
from specdec.evaluation.records import MIN_OUTPUT_TOKENS
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.prompts.reading import Reading
from specdec.prompts.self_prompts import sample_self_prompts
from specdec.prompts.served import OptionResolver
from specdec.prompts.sources import SELF, PromptSet, PromptStream
from specdec.target.info import TargetInfo
from specdec.target.model import Target

log = logging.getLogger(__name__)

DEFAULT_SELF_PROMPTS = 60
"""How many prompts the target writes for the source `self`, if no limit is given."""
SELF_SEED_OFFSET = 2**32
"""It is above every recipe's `data.seed`, so that no head was trained on these `self` prompts."""
HELD_OUT = "held-out"
"""The name of the source that holds a training run's validation prompts."""


def left_out_lines(prefix: str, used: int, skipped: Mapping[str, int]) -> list[str]:
    """Return a sentence on how many rows of a source were skipped and why, or none if none were.

    It begins with `prefix`. `used` counts the rows that were kept, and `skipped` the others by
    reason. Duplicates of rows that were used do not count as skipped.
    """
    reasons = {reason: count for reason, count in skipped.items() if count and reason != "repeated"}
    skipped_count = sum(reasons.values())
    if not skipped_count:
        return []
    total = used + skipped_count
    listed_reasons = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
    return [
        f"{prefix} {skipped_count} of {total} rows ({skipped_count / total:.0%}): {listed_reasons}."
    ]


class Workload:
    """An evaluation's tokenized prompts by source, with counts of the rows that were left out.

    The constructor reads the prompts, so that a mistake in them surfaces before any weights load.
    """

    def __init__(
        self,
        info: TargetInfo,
        chat: Chat,
        sources: Sequence[str],
        limit: int | None,
        reading: Reading | None,
        serving: OptionResolver,
    ) -> None:
        """Read up to `limit` prompts from each source but `self`, which needs the target's weights.

        `reading` says how to parse prompt files, and `serving` gives each prompt its options.
        """
        self.info = info
        self.chat = chat
        self.limit = limit
        self.serving = serving
        self.sources = list(dict.fromkeys(sources))
        self.prompts: dict[str, list[EncodedPrompt]] = {}
        self.counts: dict[str, dict[str, dict[str, int]]] = {}
        """For each source, the counts of `skipped` and `cut` rows, by reason."""
        self.failures = defaultdict[str, Failures](Failures)
        """For each source, the prompts whose schema failed during generation."""
        reading = replace(reading or Reading(), weights=(), keep_answers=False)
        for source in self.sources:
            if source != SELF:
                self._encode(source, PromptStream(source, limit, reading=reading))

    def _encode(self, source: str, prompt_set: PromptSet) -> None:
        """Tokenize and store the prompts of `source`, with its counts of skipped and cut rows."""
        max_length = self.info.max_model_len - MIN_OUTPUT_TOKENS
        remedy = "Give prompts that fit the target's context."
        self.prompts[source] = self.chat.encode_all(prompt_set, max_length, remedy, self.serving)
        self.counts[source] = {"skipped": dict(prompt_set.skipped), "cut": dict(prompt_set.cut)}

    def add(self, source: str, prompts: list[EncodedPrompt]) -> None:
        """Add a source whose `prompts` are already tokenized."""
        self.sources.append(source)
        self.prompts[source] = prompts
        self.counts[source] = {"skipped": {}, "cut": {}}

    def generate_self_prompts(self, target: Target, seed: int, dist: ProcessGroup) -> None:
        """Have the target write the prompts of the source `self`, if that is among the sources.

        The main process generates them, and every process stores them.
        """
        if SELF not in self.sources:
            return
        prompt_sets = []
        if dist.is_main:
            count = self.limit or DEFAULT_SELF_PROMPTS
            prompt_set = sample_self_prompts(
                Engine(target), self.chat, count, SELF_SEED_OFFSET + seed
            )
            prompt_sets.append(prompt_set)
        self._encode(SELF, dist.all_gather(prompt_sets)[0])

    def count_failures(self) -> None:
        """Record the prompts that failed during generation in each source's `skipped` counts."""
        for source, failures in self.failures.items():
            if failures:
                self.counts[source]["skipped"][SCHEMA_FAILED] = len(failures)

    def count_dropped_turns(self, source: str, completed_turns: int) -> None:
        """Count as `cut` the turns of `source` that neither completed nor failed.

        Those are the later turns whose history had outgrown the max model length.
        """
        total_turns = sum(1 + len(encoded.prompt.follow_ups) for encoded in self.prompts[source])
        dropped_turns = total_turns - completed_turns - len(self.failures[source])
        if dropped_turns > 0:
            self.counts[source]["cut"]["later turns that outgrew the context"] = dropped_turns

    def describe_skipped(self, source: str) -> list[str]:
        """Return a sentence on the rows of `source` that were skipped, or none if none were."""
        used = len(self.prompts[source]) - len(self.failures[source])
        return left_out_lines("This leaves out", used, self.counts[source]["skipped"])

    def warn_if_fewer(self, batch_size: int) -> None:
        """Log a warning for each source that has too few prompts to fill one batch."""
        for source, prompts in self.prompts.items():
            if len(prompts) < batch_size:
                log.warning(
                    "%s has %d prompts, which cannot fill a batch of %d. Give more to measure it.",
                    source,
                    len(prompts),
                    batch_size,
                )
