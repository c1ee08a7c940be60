"""The target answers its prompts, shard by shard: in our decoder, or behind a server."""

import logging
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor
from tqdm import tqdm

from specdec.engine.engine import Engine
from specdec.engine.requests import Answer, Settings
from specdec.engine.shared import Job
from specdec.ops.sampling import Sampling
from specdec.support.formats import write_text
from specdec.support.terminal import progress_bar
from specdec.train.data.corpus import Corpus
from specdec.train.data.prefixes import best_prefix, shared_prefixes
from specdec.train.data.shards import Shard, new_sample, read_samples, write_samples
from specdec.train.data.store import FeatureStore
from specdec.train.distributed import Distributed
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

Answerer = Callable[[Sequence[Tensor], Settings], Iterator[tuple[int, Answer]]]
"""Prompts to their indices and finished answers, in any order."""
LONG_PREFIX = 256
"""Prompts that share this much are worth a batch of their own."""


def engine_answerer(engine: Engine, recipe: Recipe, shards: Sequence[Shard], taps: tuple[int, ...] | None) -> Answerer:
    """It keeps one cache, and its graphs, for all the `shards`."""
    data, longest = recipe.data, max(shard.longest for shard in shards)
    prompts = max(shard.count for shard in shards)
    engine.share_cache(Job(data.batch_tokens, prompts, 1 + data.max_new_tokens, longest + data.max_new_tokens))

    def answer(prompts: Sequence[Tensor], settings: Settings) -> Iterator[tuple[int, Answer]]:
        seeds = random.Random(settings.seed)
        for members in batch_groups(prompts, settings.max_new_tokens):
            own = Settings(settings.max_new_tokens, None, settings.sampling, seeds.getrandbits(62), len(members))
            for index, each, _ in engine.stream([prompts[member].tolist() for member in members], own, taps):
                if each.finish:
                    yield members[index], each

    return answer


def batch_groups(prompts: Sequence[Tensor], new_tokens: int) -> list[list[int]]:
    """Indices, longest first. A group's lengths are within a factor of two, so that one long prompt does not shrink
    every batch, and it has one system prompt, if that is long."""
    lengths, prefixes = [len(prompt) + new_tokens for prompt in prompts], shared_prefixes(prompts, LONG_PREFIX)
    shortest, groups = min(lengths), defaultdict(list)
    for index in sorted(range(len(prompts)), key=lambda index: -lengths[index]):
        prefix, _ = best_prefix(prompts[index], prefixes, LONG_PREFIX)
        groups[prefix, (lengths[index] // shortest).bit_length()].append(index)
    return list(groups.values())


def time_budget(recipe: Recipe) -> float | None:
    return None if recipe.train.max_steps else recipe.data.max_minutes


def reopen(corpus: Corpus, recipe: Recipe) -> None:
    """Take back the shards that the clock left out, if there is now more time."""
    if corpus.fields.get("left_out") and (time_budget(recipe) or math.inf) > corpus.fields["minutes"]:
        corpus.save({"left_out": []})


def write_answers(
    recipe: Recipe, answerer: Callable[[], Answerer], store: FeatureStore | None, dist: Distributed
) -> None:
    """With a `store`, the states that decoding computes anyway are kept, which saves reading every sample again."""
    corpus, minutes = Corpus(recipe.output), time_budget(recipe)
    shards = dist.shard(corpus.unanswered())
    done = [shard for shard in corpus.shards if shard.path.exists()]
    timings = [float(shard.time_path.read_bytes()) for shard in done if shard.time_path.exists()]
    spent, total = sum(timings) / dist.world_size, sum(shard.count for shard in shards)
    dist.barrier()  # So that every process has divided the same list.
    answerer = cache(answerer)
    with progress_bar(
        total=total, desc="Writing answers", unit="answer", smoothing=0, disable=not (dist.is_main and total)
    ) as bar:
        for shard in shards:
            if minutes and timings and spent + sum(timings) / len(timings) > 60 * minutes:
                bar.total = bar.n
                break
            timings.append(_answer_shard(shard, recipe, answerer, store, bar))
            spent += timings[-1]
    dist.barrier()
    if dist.is_main and corpus.unanswered():
        # Settled for good, so that a rerun trains on the same samples.
        left_out = [shard.number for shard in corpus.shards if not shard.path.exists()]
        corpus.save({"left_out": left_out, "minutes": minutes})
        kept = sum(shard.count for shard in corpus.wanted())
        log.info("data.max_minutes ran out after %d answers. Raise it to answer the other prompts.", kept)
    dist.barrier()


def _answer_shard(
    shard: Shard, recipe: Recipe, answerer: Callable[[], Answerer], store: FeatureStore | None, bar: tqdm
) -> float:
    """Returns the seconds that it took."""
    data = recipe.data
    # Seeded by the shard, so that its answers do not depend on which process writes it, or when.
    seed = random.Random(f"{data.seed} {shard.number}").getrandbits(62)
    settings = Settings(data.max_new_tokens, None, Sampling(data.temperature, data.top_k, data.top_p), seed)
    samples = dict(enumerate(read_samples(shard.prompts_path)))
    asked = [index for index, sample in samples.items() if not sample.loss_mask.any()]
    bar.update(len(samples) - len(asked))
    answers = answerer()([samples[index].tokens for index in asked], settings) if asked else ()
    start = time.perf_counter()
    # The states of answers that came with their prompts are left to `collect`, and with them the whole shard's.
    with store.writing(samples) if store and len(asked) == len(samples) else nullcontext() as put:
        for index, answer in answers:
            samples[asked[index]] = new_sample(answer.prompt_ids, answer.token_ids)
            if put:
                put(index, torch.cat(answer.states))
            bar.update()
    seconds = time.perf_counter() - start
    write_text(shard.time_path, f"{seconds:.3f}")
    write_samples(shard.path, list(samples.values()))
    return seconds
