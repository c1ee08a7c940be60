"""Measure drafters against plain decoding: the same decoder, prompts and mode, timed side by side."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from specdec.api import Name, Setup, make_settings
from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.load import DrafterSource
from specdec.errors import SpecdecError
from specdec.evaluation import oracle as bounds
from specdec.evaluation.diagnosis import Examiner
from specdec.evaluation.engines import engines_for
from specdec.evaluation.memory import Memory
from specdec.evaluation.results import comparison_of, result_of, samples_of
from specdec.evaluation.sweep import Sweep
from specdec.evaluation.timing import Alone, Race, Runs, Team, clock
from specdec.prompts.chat import Chat, Encoded
from specdec.prompts.reading import Reading
from specdec.prompts.sources import SELF, PromptSet, PromptStream
from specdec.prompts.synthetic import write_prompts
from specdec.publish.engines import ENGINES
from specdec.report.model import AUTO, OWN_DECODER, Report, describe_environment
from specdec.report.verdict import decide
from specdec.target.info import TargetInfo
from specdec.target.load import load_target
from specdec.target.model import Target

__all__ = ["Evaluation", "Sweep", "clock", "evaluate"]

log = logging.getLogger(__name__)

SELF_PROMPTS = 60
SELF_SEED = 2**32
"""Above every recipe's `data.seed`, so that these prompts are not the ones a head was trained on."""


class Evaluation:
    """The constructor reads the prompts, so that a mistake in them surfaces before any weights load.

    `engines` are those that the user can serve with, by default any; `samples` is how many answers the page shows.
    """

    def __init__(
        self,
        info: TargetInfo,
        chat: Chat,
        sources: Sequence[str],
        settings: Settings,
        limit: int | None,
        repeats: int,
        *,
        sweep: Sweep | None = None,
        reading: Reading | None = None,
        engines: Sequence[str] = (),
        oracle: bool = False,
        samples: int = 3,
    ) -> None:
        if repeats < 1 or (limit is not None and limit < 1):
            raise SpecdecError(f"The limit is {limit} and repeats is {repeats}. Each must be 1 or more.")
        if settings.max_new_tokens < 2:
            raise SpecdecError("An answer's first token is never drafted. Set max-new-tokens to 2 or more.")
        if samples < 0:
            raise SpecdecError(f"The number of samples is {samples}. Use 0 for none, or more.")
        self.info, self.chat, self.sources = info, chat, list(dict.fromkeys(sources))
        self.settings, self.limit, self.repeats = (sweep or Sweep()).settings(settings), limit, repeats
        self.engines, self.oracle, self.samples = [_engine_title(name) for name in engines], oracle, samples
        if oracle:
            bounds.require_oracle_setting(self.settings)
        reading = replace(reading or Reading(), weights=(), keep_answers=False)
        self.counts: dict[str, dict[str, dict[str, int]]] = {}
        self.prompts = {
            name: self._encode(name, PromptStream(name, limit, reading=reading))
            for name in self.sources
            if name != SELF
        }

    def _encode(self, source: str, found: PromptSet) -> list[Encoded]:
        prompts = self.chat.encode_all(found, self.info.context - 2, "Give prompts that fit the target's context.")
        self.counts[source] = {"skipped": dict(found.skipped), "cut": dict(found.cut)}
        if len(prompts) < (largest := self.settings[-1].batch_size):
            log.warning(
                "%s has %d prompts, which cannot fill a batch of %d. Give more to measure it.",
                *(source, len(prompts), largest),
            )
        return prompts

    def run(self, target: Target, drafters: Sequence[DrafterSource], team: Team | None = None) -> Report:
        """With a `team`, every process calls this, times its own batches and gets the whole report."""
        team, memory, decoders = team or Alone(), Memory(target.device), [Decoder(target)]
        if SELF in self.sources:
            count, seed = self.limit or SELF_PROMPTS, SELF_SEED + self.settings[0].seed
            written = team.gather([write_prompts(Decoder(target), self.chat, count, seed)] if team.main else [])
            self.prompts[SELF] = self._encode(SELF, written[0])
        for number, drafter in enumerate(drafters, 1):
            with memory.watching(number):
                decoders.append(Decoder(target, drafter.build(target)))
        report = Report(self.info.name, describe_environment(decoders[0]), [], self.engines, self.counts)
        examiners = [[Examiner(head, target, self.chat) for head in drafter.heads] for drafter in drafters]
        race, costs = Race(decoders, self.chat, memory, team, self.repeats), {}
        # Settings are the outer loop, since a decoder keeps the buffers of its largest batch.
        for step, settings in enumerate(self.settings, 1):
            label = f"Evaluating {step}/{len(self.settings)}" if len(self.settings) > 1 else "Evaluating"
            for source in self.sources:
                plain, *records = race.run(self.prompts[source], settings, label)
                for number, (drafter, runs) in enumerate(zip(drafters, records, strict=True)):
                    size = decoders[number + 1].draft_size(settings)
                    self._record(report, drafter, examiners[number], source, settings, size, runs, plain)
                    if self.oracle and bounds.applies(settings):
                        costs.setdefault(source, (bounds.RoundCosts(), plain))[0].add(number, runs, plain)
                for (first, other), (second, ours) in combinations(zip(drafters, records, strict=True), 2):
                    report.comparisons.append(comparison_of([second.name, first.name], source, settings, ours, other))
        exact = {number: decoders[number + 1] for number, drafter in enumerate(drafters) if drafter.exact}
        for source, (cost, plain) in costs.items() if exact else ():
            longest = max(filter(bounds.applies, self.settings), key=lambda settings: settings.draft_tokens or 0)
            names, prompts = [drafter.name for drafter in drafters], [answer.prompt_ids for answer in plain.answers]
            report.oracle.append(bounds.oracle_of(source, exact, names, cost, prompts, longest, team))
        report.results.sort(key=lambda result: self.sources.index(result.prompts))
        report.verdicts = decide(report.results, self.engines)
        return report

    def _record(
        self,
        report: Report,
        drafter: DrafterSource,
        examiners: list[Examiner],
        source: str,
        settings: Settings,
        size: int,
        runs: Runs,
        plain: Runs,
    ) -> None:
        more = {
            "engines": engines_for(drafter, settings, self.info),
            "vocabulary_coverage": examiners[0].coverage(plain) if examiners else None,
            "samples": samples_of(runs, drafter, self.chat, self.samples),
        }
        report.results.append(result_of(drafter, source, settings, size, runs, plain, **more))
        if settings is self.settings[0]:
            known = {(each.drafter, each.prompts, each.kind) for each in report.findings}
            found = [finding for examiner in examiners for finding in examiner.findings(source, runs, plain)]
            report.findings += [each for each in found if (each.drafter, each.prompts, each.kind) not in known]
            if unasked := sum(1 + len(each.prompt.follow_ups) for each in self.prompts[source]) - len(runs.asked):
                self.counts[source]["cut"]["later turns that outgrew the context"] = unasked


def _engine_title(name: str) -> str:
    titles = {key: engine.title for key, engine in ENGINES.items()} | {OWN_DECODER: OWN_DECODER}
    for key, title in titles.items():
        if name.lower() in (key, title.lower()):
            return title
    raise SpecdecError(f"There is no engine '{name}'. Use one of: {', '.join(titles)}.")


def evaluate(
    target: Name | None = None,
    drafter: Name | Sequence[Name] = (),
    prompts: Name | Sequence[Name] = "builtin",
    *,
    limit: int | None = None,
    repeats: int = 1,
    max_new_tokens: int = 128,
    draft_tokens: int | str | Sequence[int | str | None] | None = 4,
    batch_size: int | Sequence[int] = 1,
    temperature: float | Sequence[float] = 0.0,
    dtype: str = "auto",
    device: str = "auto",
    mode: str = "tuned",
    adapter: Name | None = None,
    allow_pickle: bool = False,
    chat_options: Mapping[str, Any] | None = None,
    reading: Reading | None = None,
    engine: str | Sequence[str] = (),
    oracle: bool = False,
    samples: int = 3,
    **options: Any,
) -> Report:
    """Measure each drafter on each prompt source, against plain decoding, at every combination of `draft_tokens`,
    `batch_size` and `temperature`. `options` are as for `Model`."""
    names = list(map(str, _listed(drafter)))
    if not names:
        raise SpecdecError("There is no drafter to evaluate. Name a head's folder or Hub id, or ngram.")
    lengths = [None if length == AUTO else length for length in _listed(draft_tokens)]
    sweep, settings = (
        Sweep(_listed(batch_size), lengths, _listed(temperature)),
        make_settings(max_new_tokens, **options),
    )
    setup = Setup.of(target, names, adapter, allow_pickle)
    evaluation = Evaluation(
        *(setup.info, setup.chat(chat_options), list(map(str, _listed(prompts))), settings, limit, repeats),
        sweep=sweep,
        reading=reading,
        engines=_listed(engine),
        oracle=oracle,
        samples=samples,
    )
    return evaluation.run(load_target(setup.info, dtype, device, mode), setup.drafters)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str | Path) else [given]
