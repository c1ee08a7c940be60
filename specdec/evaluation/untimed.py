"""Measure acceptance alone: generate in large batches, with no baseline and no timing."""

from collections.abc import Sequence
from dataclasses import replace

from specdec.drafters.lookup import Lookup, propose_latest
from specdec.engine.engine import Engine
from specdec.engine.failures import Failures
from specdec.engine.requests import SAMPLED_DRAFT_RULES, RequestOutput, RequestParams, Round
from specdec.evaluation.process_group import ProcessGroup
from specdec.evaluation.records import (
    EvalPrompt,
    PromptAndOutput,
    Runs,
    next_turns,
    params_per_prompt,
    record_failures,
)
from specdec.prompts.chat import Chat, EncodedPrompt
from specdec.support.terminal import progress_bar

BATCH_SIZE = 64
"""The default batch size of an acceptance-only evaluation."""


def generate_outputs(
    engine: Engine, prompts: Sequence[EvalPrompt], settings: RequestParams, label: str | None = None
) -> list[RequestOutput]:
    """Generate one output for each prompt, in order, showing a progress bar if there is a `label`.

    Lookup drafters forget earlier completions first. A prompt that fails has its output's `error`
    set, and the others go on.
    """
    engine.forget()
    prompt_ids = [prompt.encoded.ids for prompt in prompts]
    params = params_per_prompt(prompts, settings)
    outputs: dict[int, RequestOutput] = {}
    with progress_bar(total=len(prompts), desc=label, uneven=True, disable=label is None) as bar:
        for update in engine.stream(prompt_ids, params, keep_going=True):
            if update.finish:
                outputs[update.request.number] = update.output
                bar.update()
    return [outputs[number] for number in range(len(prompts))]


def run_conversations(
    engine: Engine,
    chat: Chat,
    prompts: Sequence[EncodedPrompt],
    settings: RequestParams,
    label: str,
    failures: Failures,
) -> Runs:
    """Generate every turn of every prompt without timing, and return the runs.

    A later turn follows this engine's own completion. A prompt whose schema fails is left out and
    added to `failures`. `label` is the progress bar's.
    """
    batch = EvalPrompt.first_turns(prompts)
    pairs: list[PromptAndOutput] = []
    while batch:
        seed = (settings.seed + (batch[0].turn << 40)) % 2**63
        outputs = generate_outputs(engine, batch, replace(settings, seed=seed), label)
        record_failures(batch, outputs, failures)
        batch = [prompt for prompt, output in zip(batch, outputs, strict=True) if not output.error]
        outputs = [output for output in outputs if not output.error]
        pairs += zip(batch, outputs, strict=True)
        batch = next_turns(chat, batch, outputs, engine.target.max_model_len)
    return Runs.untimed(pairs)


def samples_drafts(engine: Engine, prompts: Sequence[EvalPrompt], settings: RequestParams) -> bool:
    """Return whether the engine samples its draft tokens for any of `prompts`.

    That needs a proposer other than a lookup, a request that samples, and a sampling draft rule.
    """
    only_lookups = all(isinstance(proposer, Lookup) for proposer in engine.proposers)
    all_greedy = all(params.sampling.greedy for params in params_per_prompt(prompts, settings))
    return (
        not (only_lookups or all_greedy)
        and settings.rule(len(engine.proposers)) in SAMPLED_DRAFT_RULES
    )


def rerun_like_serving_engine(
    engine: Engine, runs: Runs, settings: RequestParams, dist: ProcessGroup
) -> list[RequestOutput] | None:
    """Generate the prompts of `runs` again, drafting as a serving engine such as vLLM would.

    Serving engines draft greedily, do not draft the tokens that a schema forces, and make no tree
    of a mix. Return the outputs that did not fail, or None if `runs` was already drafted that way.
    """
    has_schema = any(params.schema for params in params_per_prompt(runs.prompts, settings))
    # No engine has `auto`, so there is no figure of theirs to give for it.
    is_fixed_mix = len(engine.proposers) > 1 and settings.draft_tokens and not settings.tree_nodes
    if not (has_schema or is_fixed_mix or samples_drafts(engine, runs.prompts, settings)):
        return None
    greedy_draft_params = replace(
        settings, draft_rule="best", drafts_forced=False, drafts_trees=False
    )
    outputs = generate_outputs(engine, dist.shard(runs.prompts), greedy_draft_params)
    return dist.all_gather([output for output in outputs if not output.error])


def one_pass_gives_every_length(
    engine: Engine, prompts: Sequence[EvalPrompt], settings: RequestParams
) -> bool:
    """Return whether one pass that drafts from every position gives the rounds of shorter drafts.

    It does if a shorter draft is a prefix of a longer one, and depends only on the text before it.
    That rules out trees, mixes, sampled or truncated drafts, and lookups that learn.
    """
    proposer, *other_proposers = engine.proposers
    if isinstance(proposer, Lookup):
        depends_only_on_text = proposer.rule is propose_latest
    else:
        # A synthetic drafter with a set accept length adapts its acceptance to the draft's length.
        depends_only_on_text = not getattr(proposer, "length", None)
    is_fixed_chain = settings.draft_tokens is not None and not (
        settings.tree_nodes or settings.cuts_drafts
    )
    return (
        depends_only_on_text
        and is_fixed_chain
        and not other_proposers
        and not samples_drafts(engine, prompts, settings)
    )


def replay_at_length(probed: Sequence[RequestOutput], draft_length: int) -> list[RequestOutput]:
    """Return copies of the `probed` outputs, with the rounds that `draft_length` would have given.

    The outputs must come from a probing pass, which records a round from every position.
    """
    return [replace(output, rounds=_replay_rounds(output, draft_length)) for output in probed]


def _replay_rounds(probed: RequestOutput, draft_length: int) -> list[Round]:
    """Return the rounds that drafts of `draft_length` make, given a round from every position."""
    rounds = []
    position = 0
    position_count = len(probed.rounds)
    while position < position_count:
        drafted, accepted, proposer = probed.rounds[position]
        accepted = min(accepted, draft_length)
        # As in a real round, drafts past a stop token do not count, but past the length limit do.
        counted = min(accepted, position_count - position) if probed.finish == "stop" else accepted
        rounds.append(Round(min(drafted, draft_length), counted, proposer))
        position += accepted + 1
    return rounds
