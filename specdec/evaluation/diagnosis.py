"""Why a head may be weak on these prompts, or look better than it is. Each finding has its remedy."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from specdec.errors import SpecdecError, first_line
from specdec.evaluation.timing import Case, Runs
from specdec.evaluation.workload import HELD_OUT
from specdec.heads.config import origin_for
from specdec.heads.io import HeadSource
from specdec.prompts.chat import Chat
from specdec.prompts.keys import KEYS_FILE, prompt_key
from specdec.report.metrics import Acceptance
from specdec.report.model import LOOPS, OVERLAP, Finding
from specdec.target.model import Target

LOW_COVERAGE = 0.95
ENOUGH_TOKENS = 100
"""A category with fewer is not judged by its coverage."""
LOOP_TOKENS, LONGEST_PERIOD, LOOP_TURNS = 32, 128, 3
"""An answer loops if it ends with so many turns of one stretch of tokens, which fill at least `LOOP_TOKENS`."""
LOOPING_SHARE = 0.2
"""Of the answers' tokens. Small models loop now and then in real use too."""


def looped_tokens(tokens: list[int]) -> int:
    """Count the tokens at an answer's end that only repeat the stretch before them. It is 0 unless they are a loop."""
    backwards, longest = np.array(tokens[::-1]), 0
    for period in range(1, min(LONGEST_PERIOD, len(tokens) // LOOP_TURNS) + 1):
        repeated = int(np.append(backwards[period:] == backwards[:-period], False).argmin())
        if repeated + period >= max(LOOP_TOKENS, LOOP_TURNS * period):
            longest = max(longest, repeated)
    return longest


def looping_findings(drafter: str, case: Case) -> list[Finding]:
    """Report answers that degenerate into a loop, which any drafter foresees."""
    answers = case.plain.answers
    looped = [looped_tokens(answer.token_ids) for answer in answers if answer.finish == "length"]
    share = sum(looped) / sum(len(answer.token_ids) for answer in answers)
    message = (
        f"{sum(map(bool, looped))} of {len(answers)} answers loop: {share:.0%} of the tokens only repeat the ones "
        "before, which flatters any drafter."
    )
    remedy = "Check the target's answers with `specdec generate`, and its chat template and sampling settings."
    return [Finding(drafter, case.source, LOOPS, message, remedy)] if share >= LOOPING_SHARE else []


def line_ending_findings(drafter: str, runs: Runs, source: str, chat: Chat) -> list[Finding]:
    """For a drafter with a lookup. Models write LF, so what they copy from CRLF text matches only within a line."""
    affected = sum(chat.tokenizer.decode(answer.prompt_ids).count("\r\n") > 1 for answer in runs.answers)
    message = (
        f"{affected} of {len(runs.answers)} prompts have CRLF line endings. Models mostly write LF, so a lookup that "
        "copies from them misses at every line's end."
    )
    remedy = "Replace CRLF with LF in the text that your application sends."
    return [Finding(drafter, source, "line_endings", message, remedy)] if affected else []


class Diagnostics:
    def __init__(self, head: HeadSource, target: Target, chat: Chat) -> None:
        self.head, self.target, self.chat, self.origin = head, target, chat, head.config.specdec

    @cached_property
    def _drafts(self) -> np.ndarray:
        """For each target token, whether the head can draft it."""
        config = self.head.config
        drafts = np.full(config.vocab_size, config.draft_vocab_size >= config.vocab_size)
        if not drafts.all():
            drafts[self.head.load(self.target).target_ids().cpu().numpy()] = True
        return drafts

    def coverage(self, plain: Runs) -> float:
        """The share of the target's tokens that the head can draft. An answer's first is never drafted."""
        return float(self._drafts[[token for answer in plain.answers for token in answer.token_ids[1:]]].mean())

    def findings(self, runs: Runs, case: Case) -> list[Finding]:
        source, _, plain = case
        checks = {
            "vocabulary": self._vocabulary(plain),
            "length": self._length(runs),
            "chat_options": self._chat_options(runs),
            "target": self._target(),
            OVERLAP: () if source == HELD_OUT else self._overlap(runs),
        }
        return [Finding(self.head.name, source, kind, *texts) for kind, found in checks.items() for texts in found]

    def _vocabulary(self, plain: Runs) -> Iterator[tuple[str, str]]:
        by_category: dict[str | None, list[int]] = defaultdict(list)
        for asked, answer in zip(plain.asked, plain.answers, strict=True):
            by_category[asked.encoded.category] += answer.token_ids[1:]
        judged = {name: self._drafts[ids].mean() for name, ids in by_category.items() if len(ids) >= ENOUGH_TOKENS}
        low = [f"{share:.0%} in {name}" for name, share in judged.items() if name and share < LOW_COVERAGE]
        if low or self.coverage(plain) < LOW_COVERAGE:
            yield (
                f"Its draft vocabulary of {self.head.config.draft_vocab_size:,} holds {self.coverage(plain):.0%} of "
                f"the target's tokens{''.join(f', {each}' for each in low)}. Any token outside it ends a draft.",
                "Train a new head on these prompts, or with a larger head.draft_vocab. A head continued with head.init "
                "keeps its vocabulary.",
            )

    def _length(self, runs: Runs) -> Iterator[tuple[str, str]]:
        trained = self.origin.trained_length or self.target.context
        longer = [answer for answer in runs.answers if len(answer.prompt_ids) > trained]
        if longer:
            within = [answer for answer in runs.answers if len(answer.prompt_ids) <= trained]
            there, here = (Acceptance.of((r for a in part for r in a.rounds), 0).length for part in (longer, within))
            yield (
                f"{len(longer)} of {len(runs.answers)} prompts are longer than the longest that it was trained on, "
                f"{trained:,} tokens. Their accept length is {there:.2f}"
                + (f", against {here:.2f} for the rest." if within else "."),
                "Continue it (head.init) on prompts of this length, with data.max_length at "
                f"{max(len(answer.prompt_ids) for answer in longer)} or more.",
            )

    def _chat_options(self, runs: Runs) -> Iterator[tuple[str, str]]:
        if self.origin.revision is None:
            return  # A published head does not say how its prompts were rendered.
        trained, differing = copy.copy(self.chat), []
        trained.options = self.origin.chat_options
        for prompt in (asked.encoded.prompt for asked in runs.asked):
            used = self.chat.options | prompt.options
            # An option may only spell out the template's default, so the texts decide.
            with suppress(SpecdecError):
                if used != trained.options and not prompt.raw:
                    as_trained = trained.render(prompt.messages, prompt.tools)
                    differing += [used] if as_trained != self.chat.text(prompt) else []
        if differing:
            now, then = (json.dumps(each, default=str) for each in (differing[0], trained.options))
            yield (
                f"{len(differing)} of {len(runs.asked)} prompts ask for another thinking mode or other template "
                f"options, {now}, than its recipe did: {then if trained.options else 'the defaults'}.",
                f"Serve with the options that it was trained with, or continue it with data.chat_options: {now}.",
            )

    def _target(self) -> Iterator[tuple[str, str]]:
        origin, given = self.origin, origin_for(self.target.info, self.origin.kind, 1)
        if not origin.has_same_target(self.target.info):
            yield (
                f"It was trained for {origin.describe_target()}, and the target is {given.describe_target()}.",
                "Use its own target, or continue it (head.init) with this one as target.model.",
            )

    def _overlap(self, runs: Runs) -> Iterator[tuple[str, str]]:
        path = Path(self.head.name).expanduser().resolve().parent / KEYS_FILE
        if not path.is_file():
            return
        try:
            known = np.load(path, mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            yield f"Overlap with its training prompts is unknown: {first_line(error)}.", f"Restore {path} from a copy."
            return
        keys = np.array([prompt_key(answer.prompt_ids) for answer in runs.answers], np.uint64)
        if seen := int((known.searchsorted(keys, "right") - known.searchsorted(keys)).astype(bool).sum()):
            yield (
                f"{seen} of {len(keys)} evaluation prompts are also training prompts, which flatters it.",
                "Evaluate on prompts that were kept out of data.prompts.",
            )
