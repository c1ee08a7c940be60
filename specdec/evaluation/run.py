"""Measure drafters against plain decoding: the same engine, prompts and mode, timed side by side."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any, NamedTuple

from specdec.drafters.ahead import hit_rate
from specdec.drafters.load import DrafterSource
from specdec.drafters.lookup import Lookup
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.errors import SpecdecError
from specdec.evaluation import untimed
from specdec.evaluation.diagnosis import Diagnostics, line_ending_findings, looping_findings
from specdec.evaluation.divergence import sparse_divergence
from specdec.evaluation.engines import support_for
from specdec.evaluation.memory import Memory
from specdec.evaluation.oracle import OracleBound, require_oracle_setting
from specdec.evaluation.results import acceptance_fields, comparison_of, samples_of, timing_fields
from specdec.evaluation.timing import (
    Case,
    EvalPrompt,
    NoRounds,
    PairedTimer,
    ProcessGroup,
    Runs,
    SingleProcess,
    own_settings,
)
from specdec.evaluation.workload import HELD_OUT, Workload
from specdec.prompts.sources import is_builtin
from specdec.publish.engines import named_engines, parse_engine, warn_if_unchecked
from specdec.report.metrics import Acceptance
from specdec.report.model import LOOPS, OWN_DECODER, AcceptanceResult, Finding, Report, Result, describe_environment
from specdec.report.verdict import decide
from specdec.target.model import Target

log = logging.getLogger(__name__)

PUBLIC_SAMPLES = 3


class _Candidate(NamedTuple):
    drafter: DrafterSource
    engine: Engine
    diagnostics: list[Diagnostics]
    """One for each head in it."""


@dataclass
class Plan:
    """What to measure. The constructor checks it."""

    settings: list[RequestParams]
    repeats: int = 1
    engines: Sequence[str] = ()
    """Those that the user can serve with; by default, any."""
    oracle: bool = False
    samples: int | None = None
    """How many prompts of each source the page quotes. None quotes only `builtin` ones, which are public."""
    timed: bool = True
    newest_first: bool = False
    """A comparison is of a later drafter against an earlier one, or with this the other way round."""

    def __post_init__(self) -> None:
        if self.repeats < 1:
            raise SpecdecError(f"Repeats is {self.repeats}. It must be 1 or more.")
        if self.settings[0].max_new_tokens < 2:
            raise SpecdecError("An answer's first token is never drafted. Set max-new-tokens to 2 or more.")
        if (self.samples or 0) < 0:
            raise SpecdecError(f"The number of samples is {self.samples}. Use 0 for none, or more.")
        if not self.timed and (self.oracle or not all(each.draft_tokens for each in self.settings)):
            raise SpecdecError("--oracle and `auto` rest on timings. Leave them out, or --acceptance-only.")
        if self.oracle:
            require_oracle_setting(self.settings)
        serving = [name for name in self.engines if name.lower() != OWN_DECODER]
        self.releases = named_engines(serving)
        for engine in self.releases.values():
            warn_if_unchecked(engine)
        self.engines = [parse_engine(name)[1].title if name in serving else OWN_DECODER for name in self.engines]

    def samples_from(self, source: str) -> int:
        """How many of this source's prompts the page quotes."""
        if self.samples is None:
            return PUBLIC_SAMPLES if is_builtin(source) else 0
        return 0 if source == HELD_OUT else self.samples


class Evaluation:
    """With `dist`, every process runs one, times its own batches and gets the whole report."""

    def __init__(
        self,
        workload: Workload,
        plan: Plan,
        target: Target,
        drafters: Sequence[DrafterSource],
        dist: ProcessGroup | None = None,
    ) -> None:
        self.workload, self.plan, self.dist = workload, plan, dist or SingleProcess()
        self._memory, self._baseline = Memory(target.device), Engine(target, greedy_graphs=True)
        workload.write_own(target, plan.settings[0].seed, self.dist)
        self._hit_rates: dict[Engine, float | None] = {}
        self._candidates: list[_Candidate] = []
        for number, drafter in enumerate(drafters, 1):
            with self._memory.watching(number):
                engine = Engine(target, drafter.build(target), greedy_graphs=True, sparse_verify=drafter.sparse_verify)
            engine.forget()
            diagnostics = [Diagnostics(head, target, workload.chat) for head in drafter.heads]
            self._candidates.append(_Candidate(drafter, engine, diagnostics))
        environment = describe_environment(self._baseline)
        self.report = Report(target.info.name, environment, [], list(plan.engines), workload.counts)

    def run(self) -> Report:
        """An exception that ends it early has what was measured until then as its `report`, if anything was."""
        report = self.report
        try:
            self._time() if self.plan.timed else self._count()
        except BaseException as error:
            report.interrupted = True
            vars(error)["report"] = report if report.results or report.acceptance else None
            raise
        finally:
            self.workload.count_failures()
            for results in (report.results, report.acceptance):
                results.sort(key=lambda result: self.workload.sources.index(result.prompts))
            report.verdicts = decide(report.results, report.engines)
            for verdict in report.verdicts:
                verdict.details[:0] = self._caveats(verdict.prompts)
        return report

    def _caveats(self, source: str) -> list[str]:
        """Say what makes a source's figures differ from those of its real traffic."""
        loops = [each.message for each in self.report.findings if (each.prompts, each.kind) == (source, LOOPS)]
        return loops + self.workload.left_out(source)

    def _time(self) -> None:
        plan, workload, engines = self.plan, self.workload, [each.engine for each in self._candidates]
        timer = PairedTimer([self._baseline, *engines], workload.chat, self._memory, self.dist, plan.repeats)
        contestants = [(each.drafter, each.engine) for each in self._candidates]
        bounds = {source: OracleBound(source, contestants) for source in workload.sources if plan.oracle}
        # Sources are the inner loop, since an engine keeps the buffers of its largest batch so far.
        for step, (settings, source) in enumerate(product(plan.settings, workload.sources), 1):
            label = f"Evaluating {step}/{len(plan.settings) * len(workload.sources)}"
            try:
                plain, *records = timer.run(workload.prompts[source], settings, label, workload.failures[source])
                self._hit_rates = {engine: hit_rate(engine.parts) for engine in engines}
                pairs = zip(engines, records, strict=True)
                plainer = [untimed.as_an_engine_drafts(*pair, settings, self.dist) for pair in pairs]
            except NoRounds:
                if source != HELD_OUT:
                    raise
                log.warning("The answers to the held-out prompts all ended at once, so they have no result.")
                continue
            except BaseException:
                if finished := timer.finished_batches():
                    self._add_timed(Case(source, settings, finished[0]), finished[1:], [None] * len(engines), timer)
                raise
            self._add_timed(case := Case(source, settings, plain), records, plainer, timer)
            if plan.oracle:
                bounds[source].observe(records, case)
        self.report.oracle = [bound.probe(self.dist) for bound in bounds.values()]

    def _add_timed(
        self, case: Case, records: list[Runs], plainer: Sequence[list[RequestOutput] | None], timer: PairedTimer
    ) -> None:
        machine: dict[str, Any] = {"cpu_share": timer.watch.cpu_share, "speed_drift": timer.watch.speed_drift}
        shown, results = self.plan.samples_from(case.source), []
        for candidate, runs, answers in zip(self._candidates, records, plainer, strict=True):
            samples = samples_of(runs, candidate.drafter, self.workload.chat, shown)
            fields = self._fields(candidate, runs, case, answers) | timing_fields(runs, case) | machine
            results.append(Result(**fields, samples=samples, hit_rate=self._hit_rates.get(candidate.engine)))
        self.report.results += results
        self._compare(list(zip(results, records, strict=True)))
        if case.settings is self.plan.settings[0]:
            self.report.findings += self._findings(records, case)
        turns = sum(1 + len(each.prompt.follow_ups) for each in self.workload.prompts[case.source])
        unasked = turns - len(case.plain.asked) - len(self.workload.failures[case.source])
        if timer.complete and unasked > 0:
            self.workload.counts[case.source]["cut"]["later turns that outgrew the context"] = unasked

    def _count(self) -> None:
        """Settings that differ only in their draft length are taken together, since one pass may give them all."""
        lengths: dict[RequestParams, list[int]] = {}
        for each in self.plan.settings:
            lengths.setdefault(replace(each, draft_tokens=1), []).append(each.draft_tokens or 0)
        for number, ((settings, asked_for), source) in enumerate(product(lengths.items(), self.workload.sources)):
            found: dict[int, list[tuple[AcceptanceResult, Runs]]] = {}
            for candidate in self._candidates:
                for length, (runs, plainer) in self._passes(candidate, source, settings, asked_for).items():
                    case = Case(source, replace(settings, draft_tokens=length), runs)
                    self.report.acceptance.append(AcceptanceResult(**self._fields(candidate, runs, case, plainer)))
                    found.setdefault(length, []).append((self.report.acceptance[-1], runs))
            for length in dict.fromkeys(asked_for):
                self._compare(found[length])
            if number < len(self.workload.sources):
                records = [runs for _, runs in found[max(asked_for)]]
                self.report.findings += self._findings(records, Case(source, settings, records[0]))

    def _passes(
        self, candidate: _Candidate, source: str, settings: RequestParams, lengths: list[int]
    ) -> dict[int, tuple[Runs, list[RequestOutput] | None]]:
        """For each length: the runs, and the answers that an engine's way of drafting gives, where that differs."""
        engine, prompts = candidate.engine, self.workload.prompts[source]

        def run(own: RequestParams) -> tuple[Runs, list[RequestOutput] | None]:
            label = f"{candidate.drafter.name} on {source}"
            runs = untimed.converse(engine, self.workload.chat, prompts, own, label, self.workload.failures[source])
            if not any(answer.rounds for answer in runs.answers):
                raise NoRounds
            return runs, untimed.as_an_engine_drafts(engine, runs, own, self.dist)

        at_once = untimed.one_pass_gives_every_length(engine, EvalPrompt.first_turns(prompts), settings)
        if not (at_once and candidate.drafter.exact) or candidate.drafter.ahead:
            return {length: run(replace(settings, draft_tokens=length)) for length in lengths}
        probed, plainer = run(replace(settings, draft_tokens=max(lengths), probe=True))
        return {
            length: (
                replace(probed, answers=[untimed.at_length(each, length) for each in probed.answers]),
                plainer and [untimed.at_length(each, length) for each in plainer],
            )
            for length in range(1, max(lengths) + 1)
        }

    def _fields(
        self, candidate: _Candidate, runs: Runs, case: Case, plainer: list[RequestOutput] | None
    ) -> dict[str, Any]:
        drafter, engine, diagnostics = candidate
        each = own_settings(runs.asked, case.settings)
        chat_options = self.workload.chat.options
        support = support_for(drafter, engine.parts, each, self.workload.info, self.plan.releases, chat_options)
        as_served = self.workload.serving.as_served or any(asked.encoded.options for asked in runs.asked)
        return {
            **acceptance_fields(drafter, engine.draft_size(case.settings), runs, case, as_served),
            "chat_options": chat_options,
            **support._asdict(),
            "sparse_verify": drafter.sparse_verify or None,
            "divergence": sparse_divergence(engine.target, runs.answers, sparse)
            if (sparse := drafter.sparse_verify)
            else None,
            "vocabulary_coverage": diagnostics[0].coverage(case.plain) if diagnostics else None,
            "engine_accept_length": plainer and Acceptance.of((r for a in plainer for r in a.rounds), 0).length,
        }

    def _compare(self, finished: Sequence[tuple[AcceptanceResult, Runs]]) -> None:
        for earlier, later in combinations(finished, 2):
            pair = (earlier, later) if self.plan.newest_first else (later, earlier)
            self.report.comparisons.append(comparison_of(*pair[0], *pair[1]))

    def _findings(self, records: list[Runs], case: Case) -> list[Finding]:
        """A head that runs both alone and in a mix is examined once, where it first runs."""
        finished = reversed(list(zip(self._candidates, records, strict=True)))
        heads = {each.head.name: (each, runs) for candidate, runs in finished for each in candidate.diagnostics}
        findings = [found for each, runs in reversed(heads.values()) for found in each.findings(runs, case)]
        findings += looping_findings(self._candidates[0].drafter.name, case)
        for (drafter, engine, _), runs in zip(self._candidates, records, strict=True):
            if any(isinstance(part, Lookup) for part in engine.parts):
                return findings + line_ending_findings(drafter.name, runs, case.source, self.workload.chat)
        return findings
