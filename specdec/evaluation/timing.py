"""Time engines side by side on the same batches, so that the machine's drift affects all alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from specdec.engine.core import Timing
from specdec.engine.engine import Engine
from specdec.engine.failures import Failures
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.evaluation.machine import MachineWatch
from specdec.evaluation.memory import MemoryTracker
from specdec.evaluation.process_group import ProcessGroup
from specdec.evaluation.records import (
    EvalPrompt,
    NoRounds,
    Runs,
    next_turns,
    params_per_prompt,
    record_failures,
)
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.report.metrics import CallTiming
from specdec.support.terminal import progress_bar

WARM_UP_ROUNDS = 4
ENOUGH_BATCHES = 5
"""With fewer batches than this, each repeat of a batch counts as a separate observation."""


def timed_generate(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    settings: RequestParams | Sequence[RequestParams],
) -> tuple[list[RequestOutput], CallTiming]:
    """Generate completions of `prompts`, and return them with the call's token counts and times.

    The prefix cache and the cache of encoded images are cleared first, so that no call gains from
    an earlier one. A call that had to capture a graph is run again.
    """
    while True:
        engine.clear_prefix_cache()
        if engine.target.vision:
            engine.target.vision.forget()
        timing = Timing()
        engine.timing = timing
        outputs = engine.generate(prompts, settings, keep_going=True)
        if not timing.captured:
            break
        engine.forget()
    return outputs, CallTiming(
        completions=len(outputs),
        decoded_tokens=sum(len(output.token_ids) - 1 for output in outputs),
        prefill_seconds=timing.prefill_seconds,
        decode_seconds=timing.decode_seconds,
        draft_seconds=timing.draft_seconds,
    )


class _TimedCall(NamedTuple):
    """One engine's timed `generate` call, on one turn of one batch in one repeat."""

    batch_index: int
    turn: int
    repeat: int
    engine_index: int
    prompts: list[EvalPrompt]
    outputs: list[RequestOutput]
    clocked: CallTiming
    peak_memory_bytes: int | None


class PairedTimer:
    """Times several engines on the same batches, taking turns batch by batch.

    The first engine is the baseline. Its completions are the history of later turns, so that all
    engines get the same prompts.
    """

    def __init__(
        self,
        engines: list[Engine],
        chat: Chat,
        memory: MemoryTracker,
        dist: ProcessGroup,
        repeats: int,
    ) -> None:
        self.engines = engines
        self.chat = chat
        self.memory = memory
        self.dist = dist
        self.repeats = repeats
        self._reset()

    def _reset(self) -> None:
        """Discard the latest run's state: its calls, its machine watch and its engine order."""
        self.watch = MachineWatch(self.engines[0].target)
        """The machine's load and drift during the latest run."""
        self.complete = False
        """Whether the latest run finished all its batches."""
        self._calls: list[_TimedCall] = []
        self._engine_order = list(range(len(self.engines)))

    def run(
        self,
        prompts: list[EncodedPrompt],
        settings: RequestParams,
        label: str,
        failures: Failures,
    ) -> list[Runs]:
        """Warm up, time every engine on all turns of `prompts`, and return each engine's runs.

        The processes share the batches, and each gets all the runs. `label` is the progress bar's.
        A prompt whose schema fails is left out and added to `failures`. If some engine decoded no
        token after prefill, this raises `NoRounds`.
        """
        self._reset()
        first_turns = EvalPrompt.first_turns(prompts)
        size = settings.batch_size
        batches = [first_turns[start : start + size] for start in range(0, len(first_turns), size)]
        local_batches = self.dist.shard(list(enumerate(batches)))
        if local_batches:
            _, first_batch = local_batches[0]
            self._warm_up(first_turns, first_batch, settings)
        total = self.repeats * sum(len(batch) for _, batch in local_batches)
        bar = progress_bar(total=total, desc=label, unit="prompt", disable=not self.dist.is_main)
        with bar:
            for repeat in range(self.repeats):
                for engine in self.engines:
                    engine.forget()
                for index, batch in local_batches:
                    with self.watch.timing():
                        self._calls += self._time_batch(index, repeat, batch, settings, failures)
                    bar.update(len(batch))
        failures.merge(self.dist.all_gather(list(failures.places)))
        runs = self._runs_by_engine(self.dist.all_gather(self._calls))
        self.complete = True
        if not runs:
            raise NoRounds
        return runs

    def finished_batches(self) -> list[Runs]:
        """Return each engine's runs on the batches that all finished before an interruption.

        It covers only this process's batches, and is empty if there are none.
        """
        return self._runs_by_engine(self._calls)

    def _warm_up(
        self, prompts: list[EvalPrompt], batch: list[EvalPrompt], settings: RequestParams
    ) -> None:
        """Reserve each engine's buffers for all `prompts`, and run a few rounds on `batch`."""
        prompt_lengths = [len(prompt.encoded.ids) for prompt in prompts]
        longest = max(params.max_new_tokens for params in params_per_prompt(prompts, settings))
        prompt_ids = [prompt.encoded.ids for prompt in batch]
        warm_up_params = [
            replace(params, max_new_tokens=WARM_UP_ROUNDS + 1)
            for params in params_per_prompt(batch, settings)
        ]
        for engine_index, engine in enumerate(self.engines):
            with self.memory.watching(engine_index):
                engine.reserve(prompt_lengths, replace(settings, max_new_tokens=longest))
                engine.generate(prompt_ids, warm_up_params, keep_going=True)

    def _time_batch(
        self,
        batch_index: int,
        repeat: int,
        batch: list[EvalPrompt],
        settings: RequestParams,
        failures: Failures,
    ) -> list[_TimedCall]:
        """Time every turn of one batch on every engine, and return the calls.

        A turn in which a prompt's schema fails is timed again without that prompt.
        """
        calls: list[_TimedCall] = []
        while True:
            batch = [prompt for prompt in batch if prompt.place not in failures.places]
            if not batch:
                return calls
            failure_count = len(failures)
            by_engine = self._time_turn(batch_index, repeat, batch, settings, failures)
            if len(failures) > failure_count:
                continue
            calls += by_engine.values()
            # The order rotates, so that no engine always runs first while the machine drifts.
            self._engine_order = self._engine_order[1:] + self._engine_order[:1]
            max_model_len = self.engines[0].target.max_model_len
            batch = next_turns(self.chat, batch, by_engine[0].outputs, max_model_len)

    def _time_turn(
        self,
        batch_index: int,
        repeat: int,
        batch: list[EvalPrompt],
        settings: RequestParams,
        failures: Failures,
    ) -> dict[int, _TimedCall]:
        """Time one turn of a batch on every engine, and return the calls by engine index.

        All engines and repeats get the same seed. Prompts that fail are added to `failures`.
        """
        turn = batch[0].turn
        seed = (settings.seed * 1_000_003 + batch_index + (turn << 40)) % 2**63
        params = params_per_prompt(batch, replace(settings, seed=seed))
        prompt_ids = [prompt.encoded.ids for prompt in batch]
        calls = {}
        for engine_index in self._engine_order:
            with self.memory.watching(engine_index):
                outputs, clocked = timed_generate(self.engines[engine_index], prompt_ids, params)
            calls[engine_index] = _TimedCall(
                batch_index, turn, repeat, engine_index, batch, outputs, clocked, self.memory.peak
            )
            record_failures(batch, outputs, failures)
        return calls

    def _runs_by_engine(self, calls: list[_TimedCall]) -> list[Runs]:
        """Merge `calls` into one `Runs` for each engine. Return none if any decoded no token."""
        decoding_engines = {call.engine_index for call in calls if call.clocked.decoded_tokens}
        if len(decoding_engines) < len(self.engines):
            return []
        calls = sorted(calls, key=lambda call: (call.batch_index, call.turn, call.repeat))
        return [
            _merge_calls([call for call in calls if call.engine_index == engine_index])
            for engine_index in range(len(self.engines))
        ]


def _merge_calls(calls: list[_TimedCall]) -> Runs:
    """Combine one engine's timed calls into its `Runs`."""
    all_pairs = []
    first_repeat_pairs = []
    for call in calls:
        pairs = list(zip(call.prompts, call.outputs, strict=True))
        all_pairs += pairs
        if call.repeat == 0:
            first_repeat_pairs += pairs
    peaks = [call.peak_memory_bytes for call in calls if call.peak_memory_bytes is not None]
    return replace(
        Runs.untimed(first_repeat_pairs),
        timed=all_pairs,
        calls=_independent_timings(calls),
        peak_memory_bytes=max(peaks, default=None),
    )


def _independent_timings(calls: list[_TimedCall]) -> list[CallTiming]:
    """Sum one engine's timings over each batch's turns and repeats, into one observation a batch.

    Repeats of a batch say nothing new about other prompts, so they count separately only if there
    are too few batches.
    """
    separate_repeats = len({call.batch_index for call in calls}) < ENOUGH_BATCHES
    groups = defaultdict[tuple[int, int], list[CallTiming]](list)
    for call in calls:
        groups[call.batch_index, call.repeat if separate_repeats else 0].append(call.clocked)
    return [CallTiming._make(map(sum, zip(*group, strict=True))) for group in groups.values()]
