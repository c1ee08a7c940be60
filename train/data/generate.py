"""The target answers its prompts, shard by shard: in our engine, or behind a server."""

import json
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import torch
from tqdm import tqdm

from specdec.engine.engine import Engine
from specdec.engine.failures import FAILED, Failures
from specdec.engine.options import with_options
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for
from specdec.ops.sampling import Sampling
from specdec.prompts.chat import Chat
from specdec.support.formats import write_text
from specdec.support.terminal import counted, progress_bar
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.data.corpus import Corpus
from specdec.train.data.shards import Shard, new_sample, read_samples, write_samples
from specdec.train.data.store import FeatureStore
from specdec.train.distributed import Distributed
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

Answerer = Callable[[Sequence[list[int]], Sequence[RequestParams]], Iterator[tuple[int, RequestOutput]]]
"""Prompts, each with its settings, to their indices and finished answers, in any order."""
QUOTED_TOKENS = 40
MOST_ROWS = 4
"""How many times more rows may run than would fit if every answer reached its limit."""


def answering_size(recipe: Recipe, prompts: int, longest: int, context: int, hybrid: bool) -> tuple[int, int]:
    """The cache's tokens and the most rows, for shards of up to so many `prompts` of up to `longest` tokens.

    The cache grows to hold the longest sample, and shrinks to what a shard can fill.
    """
    data = recipe.data
    length = (blocks_for(min(longest + data.max_new_tokens, context)) + 1) * BLOCK_SIZE
    tokens = min(max(data.batch_tokens, length), prompts * length)
    # Each row of a hybrid holds a recurrent state, however short its answer is.
    return tokens, min(prompts, max(1, (1 if hybrid else MOST_ROWS) * tokens // (1 + data.max_new_tokens)))


def engine_answerer(target: Target, recipe: Recipe, shards: Sequence[Shard], taps: tuple[int, ...] | None) -> Answerer:
    """One engine, with one cache and one set of graphs, for all the `shards`. With `taps`, answers carry states."""
    prompts, longest = max(shard.count for shard in shards), max(shard.longest for shard in shards)
    tokens, rows = answering_size(recipe, prompts, longest, target.context, target.hybrid)
    engine = Engine(target, cache_tokens=tokens, keep_taps=taps, greedy_graphs=True)
    engine.reserve([longest] * rows, RequestParams(recipe.data.max_new_tokens, batch_size=rows))

    def answer(prompts: Sequence[list[int]], settings: Sequence[RequestParams]) -> Iterator[tuple[int, RequestOutput]]:
        engine.forget()  # A shard's answers must not depend, even by rounding, on the shards before it.
        batched = [replace(each, batch_size=rows) for each in settings]
        for update in engine.stream(prompts, batched, keep_going=True):
            if update.finish:
                yield update.request.number, update.answer

    return answer


def time_budget(recipe: Recipe) -> float | None:
    return None if recipe.train.max_steps else recipe.data.max_minutes


def reopen(corpus: Corpus, recipe: Recipe) -> None:
    """Take back the shards that the clock left out, if there is now more time."""
    if corpus.fields.get("left_out") and (time_budget(recipe) or math.inf) > corpus.fields["minutes"]:
        corpus.save({"left_out": []})


def write_answers(
    recipe: Recipe, answerer: Callable[[], Answerer], store: FeatureStore | None, dist: Distributed, chat: Chat
) -> None:
    """With a `store`, the states that decoding computes anyway are kept, which saves reading every sample again."""
    corpus, minutes = Corpus(recipe.output), time_budget(recipe)
    shards = dist.shard(corpus.unanswered())
    done = [shard for shard in corpus.shards if shard.path.exists()]
    timings = [seconds for shard in done if (seconds := shard.seconds()) is not None]
    spent, total = sum(timings) / dist.world_size, sum(shard.count for shard in shards)
    dist.barrier()  # So that every process has divided the same list.
    answerer, failures = cache(answerer), Failures()

    def note_failure(shard: Shard, index: int, answer: RequestOutput) -> str:
        assert answer.error
        number = sum(earlier.count for earlier in corpus.shards[: shard.number]) + index + 1
        ending = chat.decode(answer.prompt_ids[-QUOTED_TOKENS:])
        failures.add(place := f"prompt {number} of the run, which ends {ending!r}", answer.error)
        return f"{place}: {answer.error}\n"

    with progress_bar(
        total=total, desc="Writing answers", unit="answer", smoothing=0, disable=not (dist.is_main and total)
    ) as bar:
        for shard in shards:
            if minutes and timings and spent + sum(timings) / len(timings) > 60 * minutes:
                bar.total = bar.n
                break
            timings.append(_answer_shard(shard, recipe, answerer, store, bar, partial(note_failure, shard)))
            spent += timings[-1]
    dist.barrier()
    if dist.is_main and (failed := sum(shard.failures() for shard in corpus.shards)):
        log.warning("Skipped %s %s. %s names them.", counted(failed, "prompt"), FAILED, corpus.folder / "failed")
    if dist.is_main and corpus.unanswered():
        # Settled for good, so that a rerun trains on the same samples.
        left_out = [shard.number for shard in corpus.shards if not shard.path.exists()]
        corpus.save({"left_out": left_out, "minutes": minutes})
        kept = sum(shard.count for shard in corpus.wanted())
        log.info("data.max_minutes ran out after %d answers. Raise it to answer the other prompts.", kept)
    dist.barrier()


def _answer_shard(
    shard: Shard,
    recipe: Recipe,
    answerer: Callable[[], Answerer],
    store: FeatureStore | None,
    bar: tqdm,
    note_failure: Callable[[int, RequestOutput], str],
) -> float:
    """Returns the seconds that it took."""
    data = recipe.data
    # Seeded by the shard, so that its answers do not depend on which process writes it, or when.
    seed = random.Random(f"{data.seed} {shard.number}").getrandbits(62)
    sampling = Sampling(data.base_temperature, data.top_k, data.top_p)
    shared = RequestParams(data.max_new_tokens, None, sampling, seed)
    samples = dict(enumerate(read_samples(shard.prompts_path)))
    asked = [index for index, sample in samples.items() if not sample.loss_mask.any()]
    bar.update(len(samples) - len(asked))
    settings = [with_options(shared, json.loads(samples[index].options or "{}")) for index in asked]
    settings = [replace(each, max_new_tokens=min(each.max_new_tokens, data.max_new_tokens)) for each in settings]
    answers = answerer()([samples[index].prompt() for index in asked], settings) if asked else ()
    start, failed = time.perf_counter(), list[str]()
    # The states of answers that came with their prompts are left to `collect`, and with them the whole shard's.
    with store.writing(samples) if store and len(asked) == len(samples) else nullcontext() as put:
        for index, answer in answers:
            if answer.error:
                failed.append(note_failure(asked[index], answer))
                answer = _stand_in(answer, store)
            samples[asked[index]] = new_sample(answer.prompt_ids, answer.token_ids, samples[asked[index]].options)
            if put and answer.states is not None:
                put(index, answer.states)
            bar.update()
    seconds = time.perf_counter() - start
    shard.failures_path.unlink(missing_ok=True)
    if failed:
        write_text(shard.failures_path, "".join(failed), private=True)
    write_text(shard.time_path, f"{seconds:.3f}")
    write_samples(shard.path, list(samples.values()))
    return seconds


def _stand_in(failed: RequestOutput, store: FeatureStore | None) -> RequestOutput:
    """Return an answer of one token, which keeps a failed prompt's place in its shard and is never trained on."""
    width = len(store.own.layers) * store.own.width if store else 0
    return RequestOutput(failed.prompt_ids, [0], states=torch.zeros(len(failed.prompt_ids), width, dtype=STATES_DTYPE))
