"""From the timed runs to a report's figures."""

from collections import Counter
from collections.abc import Callable
from itertools import groupby
from typing import Any

from specdec.drafters.load import DrafterSource
from specdec.engine.requests import AUTO, Answer
from specdec.evaluation.timing import Asked, Case, Runs
from specdec.prompts.chat import Chat
from specdec.report.metrics import (
    Acceptance,
    accept_length_interval,
    decode_speed,
    draft_share,
    end_to_end_speed,
    latency,
    speedup_interval,
)
from specdec.report.model import Comparison, Group, Result, Sample
from specdec.support.detokenizer import Detokenizer

SHORTEST_BUCKET = 64


def _setting(case: Case) -> dict[str, Any]:
    source, settings, _ = case
    return {
        "prompts": source,
        "batch_size": settings.batch_size,
        "draft_tokens": settings.draft_tokens or AUTO,
        "temperature": settings.sampling.temperature,
    }


def result_of(drafter: DrafterSource, size: int, runs: Runs, case: Case, **more: Any) -> Result:
    """`size` is the longest draft, and `more` holds the fields that the records do not give."""
    _, settings, plain = case
    rounds = [each for answer in runs.answers for each in answer.rounds]
    acceptance, sampling, share = Acceptance.of(rounds, size), settings.sampling, draft_share(runs.calls)
    same = [ours.token_ids == base.token_ids for ours, base in zip(runs.answers, plain.answers, strict=True)]
    repeats, parts = len(runs.timed) // len(runs.asked), list(drafter.parts)
    spellings: dict[str, str] = {}

    def category(asked: Asked) -> str | None:
        name = asked.encoded.category
        return name and spellings.setdefault(name.casefold(), name)

    def groups(key: Callable[[Asked], Any]) -> dict[Any, Group]:
        return _groups(key, runs, plain, timed=settings.batch_size == 1)

    categories, turns = groups(category), groups(lambda asked: f"turn {asked.turn + 1}")
    lengths = groups(lambda asked: max(SHORTEST_BUCKET, 1 << (len(asked.encoded.ids) - 1).bit_length()))
    proposers = Counter(parts[each.proposer] for each in rounds if each.drafted)
    return Result(
        drafter=drafter.name,
        **_setting(case),
        prompt_count=len(runs.answers),
        largest_batch=min(settings.batch_size, len({asked.number for asked in runs.asked})),
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        draft_rule=settings.rule(len(parts)),
        tree_nodes=settings.tree_nodes,
        max_new_tokens=settings.max_new_tokens,
        repeats=repeats,
        timings=len(runs.calls),
        exact=drafter.exact,
        rounds=acceptance.rounds,
        accept_length=acceptance.length,
        accept_length_interval=accept_length_interval(runs.answers),
        acceptance_rate=acceptance.rate,
        acceptance_by_position=acceptance.by_position,
        accept_length_by_category={name: group.accept_length for name, group in categories.items()},
        by_category=categories,
        by_prompt_length={_span(limit): lengths[limit] for limit in sorted(lengths)},
        by_turn=turns if len(turns) > 1 else {},
        rounds_by_proposer={part: proposers[part] / len(rounds) for part in parts} if len(parts) > 1 else {},
        tokens_per_second=decode_speed(runs.calls),
        baseline_tokens_per_second=decode_speed(plain.calls),
        speedup=decode_speed(runs.calls) / decode_speed(plain.calls),
        speedup_interval=speedup_interval(runs.calls, plain.calls),
        end_to_end_seconds=_seconds(runs) / repeats,
        baseline_end_to_end_seconds=_seconds(plain) / repeats,
        end_to_end_speedup=end_to_end_speed(runs.calls) / end_to_end_speed(plain.calls),
        end_to_end_interval=speedup_interval(runs.calls, plain.calls, end_to_end=True),
        latency=latency([answer for _, answer in runs.timed]),
        baseline_latency=latency([answer for _, answer in plain.timed]),
        peak_memory_bytes=runs.peak,
        baseline_peak_memory_bytes=plain.peak,
        draft_share=share,
        verify_share=1 - share,
        identical_outputs=sum(same) / len(same) if sampling.greedy else None,
        outputs=[{"prompt_ids": answer.prompt_ids, "token_ids": answer.token_ids} for answer in runs.answers],
        **more,
    )


def comparison_of(name: str, ours: Runs, other_name: str, other: Runs, case: Case) -> Comparison:
    ratio = decode_speed(ours.calls) / decode_speed(other.calls)
    interval = speedup_interval(ours.calls, other.calls)
    return Comparison(name, other_name, **_setting(case), ratio=ratio, interval=interval)


def _seconds(runs: Runs) -> float:
    return sum(call.prefill_seconds + call.decode_seconds for call in runs.calls)


def _span(limit: int) -> str:
    return f"{1 if limit == SHORTEST_BUCKET else limit // 2 + 1}-{limit}"


def _groups(key: Callable[[Asked], Any], runs: Runs, plain: Runs, timed: bool) -> dict[Any, Group]:
    """In a larger batch an answer's time depends on its neighbours, so a group has a speedup only if `timed`."""

    def split(pairs: Any) -> dict[Any, list[Answer]]:
        parts: dict[Any, list[Answer]] = {}
        for asked, answer in pairs:
            parts.setdefault(key(asked), []).append(answer)
        return parts

    def speed(answers: list[Answer]) -> float:
        tokens = sum(len(answer.token_ids) - 1 for answer in answers)
        return tokens and tokens / sum(answer.arrivals[-1] - answer.arrivals[0] for answer in answers)

    first, ours, base = split(zip(runs.asked, runs.answers, strict=True)), split(runs.timed), split(plain.timed)
    return {
        name: Group(
            len(answers),
            Acceptance.of((each for answer in answers for each in answer.rounds), 0).length,
            speed(ours[name]) / speed(base[name]) if timed and speed(ours[name]) and speed(base[name]) else None,
        )
        for name, answers in first.items()
        if name is not None
    }


def samples_of(runs: Runs, drafter: DrafterSource, chat: Chat, count: int) -> list[Sample]:
    """The first answers, from different categories where there are any."""
    seen, ranks = Counter[str | None](), []
    for index, asked in enumerate(runs.asked):
        ranks.append((seen[asked.encoded.category], index))
        seen[asked.encoded.category] += 1
    chosen = [(runs.asked[index].encoded, runs.answers[index]) for _, index in sorted(ranks)[:count]]
    return [
        Sample(encoded.prompt.messages[-1]["content"], encoded.category, _pieces(answer, list(drafter.parts), chat))
        for encoded, answer in chosen
    ]


def _pieces(answer: Answer, parts: list[str], chat: Chat) -> list[tuple[str, str | None]]:
    by_round = [each.proposer for each in answer.rounds for _ in range(each.accepted + 1)]
    proposers = [
        parts[proposer] if drafted else None
        for drafted, proposer in zip(answer.from_draft, [0, *by_round], strict=False)
    ]
    pieces: list[tuple[str, str | None]] = []
    detokenizer, end = Detokenizer(chat.tokenizer, answer.prompt_ids), 0
    for proposer, run in groupby(proposers):
        start, end = end, end + len(list(run))
        if text := detokenizer.add(answer.token_ids[start:end], last=end == len(proposers)):
            pieces.append((text, proposer))
    return pieces
