"""From the timed runs to a report's figures."""

from collections import Counter
from itertools import groupby
from statistics import mode
from typing import Any

from specdec.drafters.load import DrafterSource
from specdec.engine.requests import AUTO, RequestOutput
from specdec.evaluation.groups import breakdowns, setting_names
from specdec.evaluation.timing import Case, Runs, own_settings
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
from specdec.report.model import AcceptanceResult, Comparison, QuotedOutput
from specdec.report.pairing import paired_gain
from specdec.support.detokenizer import Detokenizer


def acceptance_fields(drafter: DrafterSource, size: int, runs: Runs, case: Case, as_served: bool) -> dict[str, Any]:
    """Those of an `AcceptanceResult` that the answers give. `size` is the longest draft."""
    source, settings, plain = case
    rounds, parts = [each for answer in runs.answers for each in answer.rounds], list(drafter.parts)
    acceptance, each_own = Acceptance.of(rounds, size), own_settings(runs.asked, settings)
    proposers = Counter(parts[each.proposer] for each in rounds if each.drafted)
    by_prompt: dict[str, list[int]] = {}
    for asked, answer in zip(runs.asked, runs.answers, strict=True):
        counts = by_prompt.setdefault(asked.key, [0, 0])
        counts[:] = counts[0] + len(answer.rounds), counts[1] + sum(each.accepted for each in answer.rounds)
    # In a larger batch an answer's time depends on its neighbours, so a group has a speedup only at batch 1.
    timed = plain if settings.batch_size == 1 else None
    return {
        "drafter": drafter.name,
        "head_digest": drafter.heads[0].digest if drafter.heads and len(parts) == 1 else None,
        "prompts": source,
        "prompt_count": len(runs.answers),
        "batch_size": settings.batch_size,
        "largest_batch": min(settings.batch_size, len({asked.number for asked in runs.asked})),
        "draft_tokens": settings.draft_tokens or AUTO,
        "as_served": as_served,
        "temperature": mode(each.sampling.temperature for each in each_own),
        "top_k": settings.sampling.top_k,
        "top_p": settings.sampling.top_p,
        "options": [name for name in setting_names(settings) if not name.startswith("top_")],
        "draft_rule": settings.rule(len(parts)),
        "draft_p_min": settings.draft_p_min or None,
        "draft_n_min": settings.draft_n_min or None,
        "tree_nodes": settings.tree_nodes,
        "max_new_tokens": max(each.max_new_tokens for each in each_own),
        "exact": drafter.exact,
        "rounds": acceptance.rounds,
        "accept_length": acceptance.length,
        "accept_length_interval": accept_length_interval(by_prompt),
        "acceptance_rate": acceptance.rate,
        "acceptance_by_position": acceptance.by_position,
        **breakdowns(runs, timed, settings, as_served),
        "by_prompt": by_prompt,
        "rounds_by_proposer": {part: proposers[part] / len(rounds) for part in parts} if len(parts) > 1 else {},
        "outputs": [{"prompt_ids": answer.prompt_ids, "token_ids": answer.token_ids} for answer in runs.answers],
    }


def timing_fields(runs: Runs, case: Case) -> dict[str, Any]:
    """Those that a `Result` adds."""
    _, settings, plain = case
    answers = zip(runs.answers, plain.answers, own_settings(runs.asked, settings), strict=True)
    same = [ours.token_ids == base.token_ids for ours, base, own in answers if own.sampling.greedy]
    repeats, share = len(runs.timed) / len(runs.asked), draft_share(runs.calls)
    return {
        "repeats": int(repeats),
        "timings": len(runs.calls),
        "tokens_per_second": decode_speed(runs.calls),
        "baseline_tokens_per_second": decode_speed(plain.calls),
        "speedup": decode_speed(runs.calls) / decode_speed(plain.calls),
        "speedup_interval": speedup_interval(runs.calls, plain.calls),
        "end_to_end_seconds": _seconds(runs) / repeats,
        "baseline_end_to_end_seconds": _seconds(plain) / repeats,
        "end_to_end_speedup": end_to_end_speed(runs.calls) / end_to_end_speed(plain.calls),
        "end_to_end_interval": speedup_interval(runs.calls, plain.calls, end_to_end=True),
        "latency": latency([answer for _, answer in runs.timed]),
        "baseline_latency": latency([answer for _, answer in plain.timed]),
        "peak_memory_bytes": runs.peak,
        "baseline_peak_memory_bytes": plain.peak,
        "draft_share": share,
        "verify_share": 1 - share,
        "overlap_bound": 1 / (1 - share),
        "identical_outputs": sum(same) / len(same) if same else None,
    }


def comparison_of(result: AcceptanceResult, ours: Runs, other_result: AcceptanceResult, other: Runs) -> Comparison:
    return Comparison(
        *(result.drafter, other_result.drafter, result.prompts),
        *(result.batch_size, result.draft_tokens, result.temperature),
        ratio=decode_speed(ours.calls) / decode_speed(other.calls) if ours.calls else None,
        interval=speedup_interval(ours.calls, other.calls),
        **paired_gain(result.by_prompt, other_result.by_prompt)._asdict(),
    )


def _seconds(runs: Runs) -> float:
    return sum(call.prefill_seconds + call.decode_seconds for call in runs.calls)


def samples_of(runs: Runs, drafter: DrafterSource, chat: Chat, count: int) -> list[QuotedOutput]:
    """The first answers, from different categories where there are any."""
    seen, ranks = Counter[str | None](), []
    for index, asked in enumerate(runs.asked):
        ranks.append((seen[asked.encoded.category], index))
        seen[asked.encoded.category] += 1
    chosen = [(runs.asked[index].encoded, runs.answers[index]) for _, index in sorted(ranks)[:count]]
    return [
        QuotedOutput(
            encoded.prompt.messages[-1]["content"], encoded.category, _pieces(answer, list(drafter.parts), chat)
        )
        for encoded, answer in chosen
    ]


def _pieces(answer: RequestOutput, parts: list[str], chat: Chat) -> list[tuple[str, str | None]]:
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
