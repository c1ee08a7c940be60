"""Measure drafters against plain decoding: the same engine, prompts and mode, timed side by side."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

from specdec.api import Name, Setup
from specdec.drafters.load import DrafterSource
from specdec.engine.engine import Engine
from specdec.engine.options import as_python, make_settings
from specdec.engine.requests import AUTO, Settings
from specdec.errors import SpecdecError
from specdec.evaluation.diagnosis import Diagnostics
from specdec.evaluation.engines import engines_for
from specdec.evaluation.memory import Memory
from specdec.evaluation.oracle import OracleBound, require_oracle_setting
from specdec.evaluation.results import comparison_of, result_of, samples_of
from specdec.evaluation.sweep import Sweep
from specdec.evaluation.timing import Case, PairedTimer, ProcessGroup, Runs, SingleProcess
from specdec.prompts.chat import Chat, Encoded
from specdec.prompts.reading import Reading
from specdec.prompts.self_prompts import write_prompts
from specdec.prompts.sources import SELF, PromptSet, PromptStream
from specdec.publish.engines import ENGINES
from specdec.report.model import OWN_DECODER, Finding, Report, Result, describe_environment
from specdec.report.verdict import decide
from specdec.target.info import TargetInfo
from specdec.target.load import load_target
from specdec.target.model import Target

log = logging.getLogger(__name__)

SELF_PROMPTS = 60
SELF_SEED = 2**32
"""Above every recipe's `data.seed`, so that these prompts are not the ones a head was trained on."""


class _Candidate(NamedTuple):
    drafter: DrafterSource
    engine: Engine
    diagnostics: list[Diagnostics]
    """One for each head in it."""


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
        self.serving_engines, self.oracle, self.samples = [_engine_title(name) for name in engines], oracle, samples
        if oracle:
            require_oracle_setting(self.settings)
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

    def run(self, target: Target, drafters: Sequence[DrafterSource], dist: ProcessGroup | None = None) -> Report:
        """With `dist`, every process calls this, times its own batches and gets the whole report."""
        dist, memory, baseline = dist or SingleProcess(), Memory(target.device), Engine(target, greedy_graphs=True)
        if SELF in self.sources:
            count, seed = self.limit or SELF_PROMPTS, SELF_SEED + self.settings[0].seed
            written = dist.all_gather([write_prompts(Engine(target), self.chat, count, seed)] if dist.is_main else [])
            self.prompts[SELF] = self._encode(SELF, written[0])
        candidates: list[_Candidate] = []
        for drafter in drafters:
            with memory.watching(len(candidates) + 1):
                engine = Engine(target, drafter.build(target), greedy_graphs=True)
            candidates.append(
                _Candidate(drafter, engine, [Diagnostics(head, target, self.chat) for head in drafter.heads])
            )
        timer = PairedTimer([baseline, *(each.engine for each in candidates)], self.chat, memory, dist, self.repeats)
        report = Report(self.info.name, describe_environment(baseline), [], self.serving_engines, self.counts)
        contestants = [(each.drafter, each.engine) for each in candidates]
        bounds = {source: OracleBound(source, contestants) for source in self.sources if self.oracle}
        # Sources are the inner loop, since an engine keeps the buffers of its largest batch so far.
        for step, (settings, source) in enumerate(product(self.settings, self.sources), 1):
            label = f"Evaluating {step}/{len(self.settings) * len(self.sources)}"
            plain, *records = timer.run(self.prompts[source], settings, label)
            case = Case(source, settings, plain)
            finished = list(zip(candidates, records, strict=True))
            report.results += [self._result(candidate, runs, case) for candidate, runs in finished]
            for (first, other), (second, ours) in combinations(finished, 2):
                report.comparisons.append(comparison_of(second.drafter.name, ours, first.drafter.name, other, case))
            if settings is self.settings[0]:
                report.findings += self._findings(finished, case)
            if self.oracle:
                bounds[source].observe(records, case)
        report.oracle = [bound.probe(dist) for bound in bounds.values()]
        report.results.sort(key=lambda result: self.sources.index(result.prompts))
        report.verdicts = decide(report.results, self.serving_engines)
        return report

    def _result(self, candidate: _Candidate, runs: Runs, case: Case) -> Result:
        drafter, engine, diagnostics = candidate
        if unasked := sum(1 + len(each.prompt.follow_ups) for each in self.prompts[case.source]) - len(runs.asked):
            self.counts[case.source]["cut"]["later turns that outgrew the context"] = unasked
        return result_of(
            *(drafter, engine.draft_size(case.settings), runs, case),
            engines=engines_for(drafter, case.settings, self.info),
            vocabulary_coverage=diagnostics[0].coverage(case.plain) if diagnostics else None,
            samples=samples_of(runs, drafter, self.chat, self.samples),
        )

    def _findings(self, finished: list[tuple[_Candidate, Runs]], case: Case) -> list[Finding]:
        """A head that runs both alone and in a mix is examined once, where it first runs."""
        heads = {
            each.head.name: (each, runs) for candidate, runs in reversed(finished) for each in candidate.diagnostics
        }
        return [found for each, runs in reversed(heads.values()) for found in each.findings(runs, case)]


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
    given = as_python(given)
    return list(map(as_python, given)) if isinstance(given, Sequence) and not isinstance(given, str | Path) else [given]
