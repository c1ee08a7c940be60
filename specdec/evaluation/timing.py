"""Time engines side by side on the same batches, so that the machine's drift falls on all alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeVar

from specdec.engine.core import Timing
from specdec.engine.engine import Engine
from specdec.engine.failures import Failures
from specdec.engine.options import with_options
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.errors import SpecdecError
from specdec.evaluation.machine import MachineWatch
from specdec.evaluation.memory import Memory
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.prompts.keys import request_key
from specdec.report.metrics import Clocked
from specdec.support.terminal import progress_bar

Item = TypeVar("Item")
WARM_UP_ROUNDS = 4
ENOUGH_BATCHES = 5


class ProcessGroup(Protocol):
    """The processes that share an evaluation."""

    @property
    def is_main(self) -> bool: ...

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's share."""

    def all_gather(self, items: list[Item]) -> list[Item]:
        """Every process's items, joined."""


class SingleProcess:
    is_main = True

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        return items

    def all_gather(self, items: list[Item]) -> list[Item]:
        return items


class EvalPrompt(NamedTuple):
    number: int
    turn: int
    encoded: EncodedPrompt
    key: str
    """Of its first turn, the same in every report."""

    @property
    def place(self) -> str:
        """Name it for the user, as no other prompt or turn of its source is named."""
        turn, row = f"turn {self.turn + 1} of " if self.turn else "", self.encoded.prompt.place
        return f"{turn}prompt {self.number + 1}" + (f" ({row})" if row else "")

    @classmethod
    def first_turns(cls, prompts: Sequence[EncodedPrompt]) -> list["EvalPrompt"]:
        return [cls(n, 0, each, f"{request_key(each.prompt, False):016x}") for n, each in enumerate(prompts)]


class NoRounds(SpecdecError):
    def __init__(self) -> None:
        super().__init__(
            "Every answer ended at its first token, so there is nothing to measure. "
            "Use prompts that call for longer answers."
        )


def own_settings(asked: Sequence[EvalPrompt], settings: RequestParams) -> list[RequestParams]:
    return [with_options(settings, each.encoded.options) if each.encoded.options else settings for each in asked]


def without_failed(
    batch: Sequence[EvalPrompt], answers: Sequence[RequestOutput], failures: Failures
) -> list[tuple[EvalPrompt, RequestOutput]]:
    """Pair each prompt with its answer. Those whose schema failed are added to the `failures` instead."""
    for asked, answer in zip(batch, answers, strict=True):
        if answer.error:
            failures.add(asked.place, answer.error)
    return [(asked, answer) for asked, answer in zip(batch, answers, strict=True) if not answer.error]


def later_turns(
    chat: Chat, batch: Sequence[EvalPrompt], answers: Sequence[RequestOutput], context: int
) -> list[EvalPrompt]:
    """The next turn of each prompt that has one, if it fits."""
    later = [
        each._replace(turn=each.turn + 1, encoded=chat.followed(each.encoded, answer.token_ids))
        for each, answer in zip(batch, answers, strict=True)
        if each.encoded.prompt.follow_ups
    ]
    return [each for each in later if len(each.encoded.ids) <= context - 2]


class _Call(NamedTuple):
    batch: int
    turn: int
    repeat: int
    engine: int
    asked: list[EvalPrompt]
    answers: list[RequestOutput]
    clocked: Clocked
    peak: int | None


@dataclass(frozen=True)
class Runs:
    """One engine's record at one setting. Repeats use the same seeds, so only their times are new."""

    asked: list[EvalPrompt]
    answers: list[RequestOutput]
    """Of the first repeat, beside `asked`."""
    timed: list[tuple[EvalPrompt, RequestOutput]]
    """Of every repeat."""
    calls: list[Clocked]
    """The units of an interval."""
    peak: int | None

    @classmethod
    def of(cls, calls: list[_Call]) -> "Runs":
        timed = [pair for call in calls for pair in zip(call.asked, call.answers, strict=True)]
        first = [pair for call in calls if not call.repeat for pair in zip(call.asked, call.answers, strict=True)]
        first.sort(key=lambda pair: pair[0][:2])
        # Repeats of a batch say nothing new about other prompts, so they count apart only where batches are few.
        apart, units = len({call.batch for call in calls}) < ENOUGH_BATCHES, dict[tuple[int, int], list[Clocked]]()
        for call in calls:
            units.setdefault((call.batch, call.repeat if apart else 0), []).append(call.clocked)
        peak = max((call.peak for call in calls if call.peak is not None), default=None)
        return cls([a for a, _ in first], [a for _, a in first], timed, list(map(_joined, units.values())), peak)


class Case(NamedTuple):
    """One prompt source at one setting, with the baseline's record there."""

    source: str
    settings: RequestParams
    plain: Runs


def _joined(calls: list[Clocked]) -> Clocked:
    return Clocked._make(map(sum, zip(*calls, strict=True)))


def clock(
    engine: Engine, prompts: Sequence[Sequence[int]], settings: RequestParams | Sequence[RequestParams]
) -> tuple[list[RequestOutput], Clocked]:
    """Decode and time, from an empty prefix cache, with no image encoded, so that no call gains from an earlier one.

    A call that had to capture a graph is run again.
    """
    while True:
        engine.clear_prefix_cache()
        if engine.target.vision:
            engine.target.vision.forget()
        timing = engine.timing = Timing()
        answers = engine.generate(prompts, settings, keep_going=True)
        if not timing.captured:
            break
        engine.forget()
    decoded = sum(len(answer.token_ids) - 1 for answer in answers)
    return answers, Clocked(len(answers), decoded, timing.prefill_seconds, timing.decode_seconds, timing.draft_seconds)


class PairedTimer:
    """The first engine is the baseline. Its answers are the history of later turns, so that all get the same."""

    def __init__(self, engines: list[Engine], chat: Chat, memory: Memory, dist: ProcessGroup, repeats: int) -> None:
        self.engines, self.chat, self.memory, self.dist, self.repeats = engines, chat, memory, dist, repeats
        self._order = list(range(len(engines)))
        self.watch, self.complete = MachineWatch(engines[0].target), False
        """Both are of the latest run."""
        self._calls: list[_Call] = []

    def run(self, prompts: list[EncodedPrompt], settings: RequestParams, label: str, failures: Failures) -> list[Runs]:
        asked, size = EvalPrompt.first_turns(prompts), settings.batch_size
        self.watch, self.complete, self._calls = MachineWatch(self.engines[0].target), False, []
        longest = replace(settings, max_new_tokens=max(each.max_new_tokens for each in own_settings(asked, settings)))
        batches = self.dist.shard(list(enumerate(asked[start : start + size] for start in range(0, len(asked), size))))
        self._order.sort()
        for number, engine in enumerate(self.engines if batches else []):
            with self.memory.watching(number):
                engine.reserve([len(each.ids) for each in prompts], longest)
                warm_up = [replace(s, max_new_tokens=WARM_UP_ROUNDS + 1) for s in own_settings(batches[0][1], settings)]
                engine.generate([each.encoded.ids for each in batches[0][1]], warm_up, keep_going=True)
        total = self.repeats * sum(len(batch) for _, batch in batches)
        with progress_bar(total=total, desc=label, unit="prompt", disable=not self.dist.is_main) as bar:
            for repeat in range(self.repeats):
                for engine in self.engines:
                    engine.forget()
                for index, batch in batches:
                    with self.watch.timing():
                        self._calls += self._converse(index, repeat, batch, settings, failures)
                    bar.update(len(batch))
        failures.merge(self.dist.all_gather(list(failures.places)))
        records, self.complete = self._records(self.dist.all_gather(self._calls)), True
        if not records:
            raise NoRounds
        return records

    def finished_batches(self) -> list[Runs]:
        """After a run was cut short: each engine's record of the batches that this process had them all answer."""
        return self._records(self._calls)

    def _records(self, calls: list[_Call]) -> list[Runs]:
        calls = sorted(calls, key=lambda call: call[:4])
        decoded = {call.engine for call in calls if call.clocked.decoded_tokens}
        if len(decoded) < len(self.engines):
            return []
        return [Runs.of([call for call in calls if call.engine == number]) for number in sorted(decoded)]

    def _converse(
        self, index: int, repeat: int, batch: list[EvalPrompt], settings: RequestParams, failures: Failures
    ) -> list[_Call]:
        """Time every turn of a batch on every engine. A turn in which a schema fails is timed again without it."""
        calls: list[_Call] = []
        while batch := [asked for asked in batch if asked.place not in failures.places]:
            turn, ids, known_failures = batch[0].turn, [each.encoded.ids for each in batch], len(failures)
            seeded = replace(settings, seed=(settings.seed * 1_000_003 + index + (turn << 40)) % 2**63)
            each_own, by_engine = own_settings(batch, seeded), dict[int, _Call]()
            for number in self._order:
                with self.memory.watching(number):
                    answers, clocked = clock(self.engines[number], ids, each_own)
                by_engine[number] = _Call(index, turn, repeat, number, batch, answers, clocked, self.memory.peak)
                without_failed(batch, answers, failures)
            if len(failures) > known_failures:
                continue
            calls += by_engine.values()
            # Rotated, so that no engine always runs first while the machine's speed drifts.
            self._order = self._order[1:] + self._order[:1]
            batch = later_turns(self.chat, batch, by_engine[0].answers, self.engines[0].target.context)
        return calls
