"""Acceptance alone: answers in large batches, with no baseline and no clock."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from specdec.drafters.lookup import Lookup, latest
from specdec.engine.engine import Engine
from specdec.engine.failures import Failures
from specdec.engine.requests import DRAWING_RULES, RequestOutput, RequestParams, Round
from specdec.evaluation.timing import EvalPrompt, ProcessGroup, Runs, later_turns, own_settings, without_failed
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.support.terminal import progress_bar

BATCH_SIZE = 64


def answer_all(
    engine: Engine, asked: Sequence[EvalPrompt], settings: RequestParams, label: str | None = None
) -> list[RequestOutput]:
    engine.forget()
    answers: dict[int, RequestOutput] = {}
    with progress_bar(total=len(asked), desc=label, unit="prompt", disable=label is None) as bar:
        for update in engine.stream(
            [each.encoded.ids for each in asked], own_settings(asked, settings), keep_going=True
        ):
            if update.finish:
                answers[update.request.number] = update.answer
                bar.update()
    return [answers[number] for number in range(len(asked))]


def converse(
    engine: Engine,
    chat: Chat,
    prompts: Sequence[EncodedPrompt],
    settings: RequestParams,
    label: str,
    failures: Failures,
) -> Runs:
    """Every turn of every prompt. A later turn follows this engine's own answer."""
    batch, pairs = EvalPrompt.first_turns(prompts), list[tuple[EvalPrompt, RequestOutput]]()
    while batch:
        seeded = replace(settings, seed=(settings.seed + (batch[0].turn << 40)) % 2**63)
        answered = without_failed(batch, answer_all(engine, batch, seeded, label), failures)
        pairs += answered
        batch = later_turns(chat, [asked for asked, _ in answered], [own for _, own in answered], engine.target.context)
    pairs.sort(key=lambda pair: pair[0][:2])
    return Runs([asked for asked, _ in pairs], [answer for _, answer in pairs], [], [], None)


def draws_drafts(engine: Engine, asked: Sequence[EvalPrompt], settings: RequestParams) -> bool:
    on_device = not all(isinstance(part, Lookup) for part in engine.parts)
    sampled = not all(each.sampling.greedy for each in own_settings(asked, settings))
    return on_device and sampled and settings.rule(len(engine.parts)) in DRAWING_RULES


def as_an_engine_drafts(
    engine: Engine, runs: Runs, settings: RequestParams, dist: ProcessGroup
) -> list[RequestOutput] | None:
    """Serving engines draft their likeliest tokens, and none that a schema forces. None if we drafted just so."""
    constrained = any(each.schema for each in own_settings(runs.asked, settings))
    if not (constrained or draws_drafts(engine, runs.asked, settings)):
        return None
    plainer = replace(settings, draft_rule="best", drafts_forced=False)
    return dist.all_gather(
        [answer for answer in answer_all(engine, dist.shard(runs.asked), plainer) if not answer.error]
    )


def one_pass_gives_every_length(engine: Engine, asked: Sequence[EvalPrompt], settings: RequestParams) -> bool:
    """It does if a shorter draft is the start of a longer one, and depends on nothing but the text before it."""
    part, *others = engine.parts
    steady = part.rule is latest if isinstance(part, Lookup) else not getattr(part, "length", None)
    chain = settings.draft_tokens is not None and not (settings.tree_nodes or settings.cuts_drafts)
    return steady and chain and not others and not draws_drafts(engine, asked, settings)


def at_length(probed: RequestOutput, length: int) -> RequestOutput:
    """The answer with the rounds that drafts of this length make, given one with a round from every position."""
    return replace(probed, rounds=list(_rounds(probed, length)))


def _rounds(probed: RequestOutput, length: int) -> Iterator[Round]:
    position, count = 0, len(probed.rounds)
    while position < count:
        drafted, accepted, proposer = probed.rounds[position]
        accepted = min(accepted, length)
        # As in a real round, drafts past a stop do not count, and those past the length limit do.
        kept = min(accepted, count - position) if probed.finish == "stop" else accepted
        yield Round(min(drafted, length), kept, proposer)
        position += accepted + 1
