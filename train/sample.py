"""The target answers its prompts, shard by shard."""

import math
import random
import time
from collections.abc import Sequence
from itertools import groupby

import torch
from tqdm import tqdm

from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Answer, Settings
from specdec.sampling import Sampling

from .corpus import Corpus, Shard
from .features import FeatureStore
from .recipe import DataKeys, Recipe
from .shards import new_sample, write_samples, write_states


def write_answers(
    corpus: Corpus, shards: Sequence[Shard], decoder: Decoder, recipe: Recipe, store: FeatureStore | None, quiet: bool
) -> None:
    """With a `store`, the states that decoding computes anyway are kept, which saves reading every sample again."""
    data, start = recipe.data, time.perf_counter()
    seconds = 60 * data.max_minutes if data.max_minutes and not recipe.train.max_steps else math.inf
    total = sum(len(shard.prompts) for shard in shards)
    with tqdm(total=total, desc="Writing answers", unit="answer", smoothing=0, disable=quiet or not total) as bar:
        for done, shard in enumerate(shards):
            if done and (time.perf_counter() - start) * (done + 1) / done > seconds:
                bar.total = bar.n
                break
            answers = _answer_shard(shard, decoder, data, store.taps if store else None, bar)
            samples = [new_sample(answer.prompt_ids, answer.token_ids) for answer in answers]
            if store:
                write_states(store.folder / shard.name, samples, [torch.cat(answer.states) for answer in answers])
            write_samples(corpus.folder / shard.name, samples)


def _answer_shard(
    shard: Shard, decoder: Decoder, data: DataKeys, taps: tuple[int, ...] | None, bar: tqdm
) -> list[Answer]:
    # Seeded by the shard, so that its answers do not depend on which process writes it, or when.
    seeds = random.Random(f"{data.seed} {shard.number}")
    sampling = Sampling(data.temperature, data.top_k, data.top_p)
    prompts = [prompt.tokens.tolist() for prompt in shard.prompts]
    answers = {}
    for members in length_groups([len(prompt) + data.max_new_tokens for prompt in prompts]):
        rows = max(1, data.batch_tokens // (len(prompts[members[0]]) + data.max_new_tokens))
        settings = Settings(data.max_new_tokens, sampling=sampling, seed=seeds.getrandbits(62), batch_size=rows)
        for index, answer, _ in decoder.stream([prompts[member] for member in members], settings, taps):
            if answer.finish:
                answers[members[index]] = answer
                bar.update()
    return [answers[index] for index in range(len(prompts))]


def length_groups(lengths: Sequence[int]) -> list[list[int]]:
    """Indices, longest first, in groups within a factor of two, so that one long prompt does not shrink every batch."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shortest = lengths[order[-1]]
    return [list(group) for _, group in groupby(order, lambda index: (lengths[index] // shortest).bit_length())]
