"""Measure drafters against plain decoding: the same decoder, prompts and mode, timed side by side."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from specdec.api import Name, Setup, make_settings
from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Answer, Round, Settings
from specdec.drafters.load import DrafterSource
from specdec.errors import SpecdecError
from specdec.metrics import Acceptance, Clocked, decode_speed, end_to_end_speed, speedup_interval
from specdec.prompts.chat import Chat, Encoded
from specdec.prompts.sources import SELF, PromptSet, read_prompts
from specdec.prompts.synthetic import write_prompts
from specdec.report.model import Report, Result, describe_environment
from specdec.target.info import TargetInfo
from specdec.target.load import load_target
from specdec.target.model import Target

SELF_PROMPTS = 60
SELF_SEED = 2**32
"""Above every recipe's `data.seed`, so that these prompts are not the ones a head was trained on."""
WARM_UP_ROUNDS = 4


@dataclass
class _Runs:
    """One decoder's record on one prompt source. Repeats use the same seeds, so only their times are new."""

    answers: list[Answer] = field(default_factory=list)
    calls: list[Clocked] = field(default_factory=list)


class Evaluation:
    """The constructor reads the prompts, so that a mistake in them surfaces before any weights load."""

    def __init__(
        self, info: TargetInfo, chat: Chat, sources: Sequence[str], settings: Settings, limit: int | None, repeats: int
    ) -> None:
        if repeats < 1 or (limit is not None and limit < 1):
            raise SpecdecError(f"The limit is {limit} and repeats is {repeats}. Each must be 1 or more.")
        if settings.max_new_tokens < 2:
            raise SpecdecError("An answer's first token is never drafted. Set max-new-tokens to 2 or more.")
        self.info, self.chat, self.sources = info, chat, list(dict.fromkeys(sources))
        self.settings, self.limit, self.repeats = settings, limit, repeats
        self.prompts = {name: self._encode(read_prompts(name, limit)) for name in self.sources if name != SELF}

    def _encode(self, found: PromptSet) -> list[Encoded]:
        return self.chat.encode_all(found, self.info.context - 2, "Give prompts that fit the target's context.")

    def run(self, target: Target, drafters: Sequence[DrafterSource]) -> Report:
        baseline = Decoder(target)
        decoders = [baseline, *(Decoder(target, drafter.build(target)) for drafter in drafters)]
        if SELF in self.sources:
            count, seed = self.limit or SELF_PROMPTS, SELF_SEED + self.settings.seed
            self.prompts[SELF] = self._encode(write_prompts(Decoder(target), self.chat, count, seed))
        results = []
        for source in self.sources:
            plain, *others = self._measure(decoders, source)
            for drafter, decoder, runs in zip(drafters, decoders[1:], others, strict=True):
                results.append(self._result(drafter.name, decoder.draft_size(self.settings), source, runs, plain))
        return Report(self.info.name, describe_environment(baseline), results)

    def _measure(self, decoders: list[Decoder], source: str) -> list[_Runs]:
        prompts, size = [prompt.ids for prompt in self.prompts[source]], self.settings.batch_size
        batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]
        for decoder in decoders:
            decoder.reserve(prompts, self.settings)
            decoder.generate(batches[0], replace(self.settings, max_new_tokens=WARM_UP_ROUNDS + 1))
        records = [_Runs() for _ in decoders]
        turns = list(zip(decoders, records, strict=True))
        with tqdm(total=self.repeats * len(prompts), desc="Evaluating", unit="prompt") as bar:
            for repeat in range(self.repeats):
                for index, batch in enumerate(batches):
                    settings = replace(self.settings, seed=(self.settings.seed * 1_000_003 + index) % 2**63)
                    for decoder, record in turns:
                        answers, call = clock(decoder, batch, settings)
                        record.calls.append(call)
                        record.answers += answers if repeat == 0 else []
                    # Rotated, so that no decoder always runs first while the machine's speed drifts.
                    turns = turns[1:] + turns[:1]
                    bar.update(len(batch))
        if not all(any(call.decoded_tokens for call in record.calls) for record in records):
            raise SpecdecError(
                f"Every answer to {source} ended at its first token, so there is nothing to measure. "
                "Use prompts that call for longer answers."
            )
        return records

    def _result(self, drafter: str, size: int, source: str, runs: _Runs, plain: _Runs) -> Result:
        settings, sampling = self.settings, self.settings.sampling
        acceptance = Acceptance.of((round_ for answer in runs.answers for round_ in answer.rounds), size)
        by_category: dict[str, list[Round]] = defaultdict(list)
        for prompt, answer in zip(self.prompts[source], runs.answers, strict=True):
            if prompt.category is not None:
                by_category[prompt.category] += answer.rounds
        same = [ours.token_ids == base.token_ids for ours, base in zip(runs.answers, plain.answers, strict=True)]
        return Result(
            drafter=drafter,
            prompts=source,
            prompt_count=len(runs.answers),
            batch_size=settings.batch_size,
            draft_tokens=size,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            max_new_tokens=settings.max_new_tokens,
            repeats=self.repeats,
            rounds=acceptance.rounds,
            accept_length=acceptance.length,
            acceptance_rate=acceptance.rate,
            acceptance_by_position=acceptance.by_position,
            accept_length_by_category={key: Acceptance.of(rounds, size).length for key, rounds in by_category.items()},
            tokens_per_second=decode_speed(runs.calls),
            baseline_tokens_per_second=decode_speed(plain.calls),
            speedup=decode_speed(runs.calls) / decode_speed(plain.calls),
            speedup_interval=speedup_interval(runs.calls, plain.calls),
            end_to_end_speedup=end_to_end_speed(runs.calls) / end_to_end_speed(plain.calls),
            identical_outputs=sum(same) / len(same) if sampling.greedy else None,
            outputs=[{"prompt_ids": answer.prompt_ids, "token_ids": answer.token_ids} for answer in runs.answers],
        )


def clock(decoder: Decoder, prompts: Sequence[Sequence[int]], settings: Settings) -> tuple[list[Answer], Clocked]:
    """Decode and time. A call that had to build a graph is run again."""
    answers = decoder.generate(prompts, settings)
    if decoder.timing.captured:
        answers = decoder.generate(prompts, settings)
    decoded = sum(len(answer.token_ids) - 1 for answer in answers)
    return answers, Clocked(len(answers), decoded, decoder.timing.prefill_seconds, decoder.timing.decode_seconds)


def evaluate(
    target: Name | None = None,
    drafter: Name | Sequence[Name] = (),
    prompts: Name | Sequence[Name] = "builtin",
    *,
    limit: int | None = None,
    repeats: int = 1,
    max_new_tokens: int = 128,
    draft_tokens: int | None = 4,
    dtype: str = "auto",
    device: str = "auto",
    mode: str = "tuned",
    adapter: Name | None = None,
    allow_pickle: bool = False,
    chat_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Measure each drafter on each prompt source, against plain decoding. `options` are as for `Model`."""
    if not _names(drafter):
        raise SpecdecError("There is no drafter to evaluate. Name a head's folder or Hub id.")
    settings = make_settings(max_new_tokens, draft_tokens, **options)
    setup = Setup.of(target, _names(drafter), adapter, allow_pickle)
    evaluation = Evaluation(setup.info, setup.chat(chat_options), _names(prompts), settings, limit, repeats)
    return evaluation.run(load_target(setup.info, dtype, device, mode), setup.drafters)


def _names(given: Name | Sequence[Name]) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else [str(name) for name in given]
