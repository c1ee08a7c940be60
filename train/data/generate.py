"""Generate the target's completions shard by shard, in specdec's engine or on a server."""

import json
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from statistics import fmean

import torch
from tqdm import tqdm

from specdec.engine.engine import Engine
from specdec.engine.failures import SCHEMA_FAILED, Failures
from specdec.engine.options import with_options
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.ops.kv_cache import BLOCK_SIZE, blocks_for
from specdec.ops.sampling import Sampling
from specdec.prompts.chat import Chat
from specdec.prompts.served import OptionResolver
from specdec.support.formats import write_text
from specdec.support.terminal import format_count, progress_bar
from specdec.target.info import TargetInfo
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.data.closed_thoughts import GenerateFn, ResumedOutput, ThoughtLimit
from specdec.train.data.corpus import Corpus
from specdec.train.data.shards import Sample, Shard, new_sample, read_samples, write_samples
from specdec.train.data.store import FeatureStore
from specdec.train.distributed import Distributed
from specdec.train.recipe import DataKeys, Recipe
from specdec.train.shared_folder import sync_files

log = logging.getLogger(__name__)

QUOTED_TOKENS = 40
"""How many of a failed prompt's last tokens its error message quotes."""
OVERSUBSCRIPTION = 4
"""How many times more requests may run than would fit if every completion reached its limit."""
MIN_BATCH_FRACTION = 0.3
"""A small batch is slow for its size, so none is started under this fraction of a whole one."""


def generation_capacity(
    recipe: Recipe, shard_prompts: int, longest_prompt: int, max_model_len: int, hybrid: bool
) -> tuple[int, int]:
    """Return the KV cache's size in tokens and the batch size for generating completions.

    A shard has up to `shard_prompts` prompts of up to `longest_prompt` tokens. The cache is
    `data.batch_tokens`, grown to hold the longest sample or shrunk to what the shards of one batch
    can fill.
    """
    data = recipe.data
    num_prompts = shard_prompts * data.batch_shards
    longest_sample = min(longest_prompt + data.max_new_tokens, max_model_len)
    sample_tokens = (blocks_for(longest_sample) + 1) * BLOCK_SIZE
    cache_tokens = min(max(data.batch_tokens, sample_tokens), num_prompts * sample_tokens)
    # Each request of a hybrid model holds a recurrent state, however short its completion is.
    oversubscription = 1 if hybrid else OVERSUBSCRIPTION
    batch_size = max(1, oversubscription * cache_tokens // (1 + data.max_new_tokens))
    return cache_tokens, min(num_prompts, batch_size)


def engine_generate_fn(
    target: Target,
    recipe: Recipe,
    shards: Sequence[Shard],
    taps: tuple[int, ...] | None,
    thought_limit: ThoughtLimit | None,
) -> GenerateFn:
    """Build one engine that is sized for all `shards`, and return a function to generate with it.

    The shards share its KV cache and CUDA graphs. With `taps`, each output also has the auxiliary
    hidden states of those layers, and the final ones.
    """
    shard_prompts = max(shard.count for shard in shards)
    longest_prompt = max(shard.longest for shard in shards)
    cache_tokens, batch_size = generation_capacity(
        recipe, shard_prompts, longest_prompt, target.max_model_len, target.hybrid
    )
    engine = Engine(target, cache_tokens=cache_tokens, keep_aux_layers=taps, greedy_graphs=True)
    largest_request = RequestParams(recipe.data.max_new_tokens, batch_size=batch_size)
    engine.reserve([longest_prompt] * batch_size, largest_request)

    def stream(
        prompts: Sequence[list[int]], params: Sequence[RequestParams]
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Yield (prompt index, output) as each request finishes."""
        batched = [replace(request_params, batch_size=batch_size) for request_params in params]
        for update in engine.stream(prompts, batched, keep_going=True):
            if update.finish:
                yield update.request.number, update.output

    def generate(
        prompts: Sequence[list[int]], params: Sequence[RequestParams]
    ) -> Iterator[tuple[int, RequestOutput]]:
        """Clear the prefix cache and generate. A closed thought goes on from its cached blocks."""
        # A batch's completions must not depend, even by rounding, on the batches before it.
        engine.forget()
        if thought_limit:
            return thought_limit.generate(stream, prompts, params)
        return stream(prompts, params)

    return generate


def time_budget(recipe: Recipe) -> float | None:
    """Return the minutes allowed for generating completions, or None for no limit.

    A recipe with `train.max_steps` has no limit.
    """
    return None if recipe.train.max_steps else recipe.data.max_minutes


def restore_left_out_shards(corpus: Corpus, recipe: Recipe) -> None:
    """Take back the shards that were left out for lack of time, if the recipe now allows more."""
    if corpus.fields.get("left_out"):
        minutes = time_budget(recipe) or math.inf
        if minutes > corpus.fields["minutes"]:
            corpus.save({"left_out": []})


def generate_completions(
    recipe: Recipe,
    make_generate_fn: Callable[[], GenerateFn],
    store: FeatureStore | None,
    dist: Distributed,
    chat: Chat,
) -> None:
    """Generate and save the completions of the shards that lack them, until time runs out.

    The processes divide the shards. `make_generate_fn` is called once at most. With a `store`, the
    hidden states that decoding computes anyway are saved, which spares a prefill of every sample.
    """
    corpus = Corpus(recipe.output)
    minutes = time_budget(recipe)
    shards = dist.shard(corpus.pending_shards())
    recorded_seconds = [shard.seconds() for shard in corpus.shards if shard.path.exists()]
    shard_seconds = [seconds for seconds in recorded_seconds if seconds is not None]
    elapsed = sum(shard_seconds) / dist.world_size
    total = sum(shard.count for shard in shards)
    dist.barrier()  # So that every process has divided the same list.
    make_generate_fn = cache(make_generate_fn)
    failures = Failures()

    def record_failure(shard: Shard, index: int, output: RequestOutput) -> str:
        """Count the failure of a shard's prompt, and return its line for the `failed` folder."""
        assert output.error
        number = sum(earlier.count for earlier in corpus.shards[: shard.number]) + index + 1
        ending = chat.decode(output.prompt_ids[-QUOTED_TOKENS:])
        place = f"prompt {number} of the run, which ends {ending!r}"
        failures.add(place, output.error)
        return f"{place}: {output.error}\n"

    visible = dist.is_main and total
    title = "Writing completions"
    if minutes:
        title += f", for up to {tqdm.format_interval(max(0, 60 * minutes - elapsed))}"
    with progress_bar(total=total, desc=title, uneven=True, disable=not visible) as bar:
        while shards:
            affordable = len(shards)
            if minutes and shard_seconds:
                mean_seconds = max(fmean(shard_seconds), 1e-9)
                affordable = int((60 * minutes - elapsed) / mean_seconds)
            count = next_batch_shards(len(shards), affordable, recipe.data.batch_shards)
            if not count:
                bar.total = bar.n
                break
            batch, shards = shards[:count], shards[count:]
            seconds = _generate_shards(batch, recipe, make_generate_fn, store, bar, record_failure)
            shard_seconds += [seconds / count] * count
            elapsed += seconds
    sync_files(recipe.output, dist)  # A shard that the main process cannot see would be left out.
    if dist.is_main:
        _finish_generation(corpus, minutes)
    dist.barrier()


def next_batch_shards(pending: int, affordable: int, batch_shards: int) -> int:
    """Return how many of the `pending` shards to generate together next, or 0 to stop.

    There is time for `affordable` of them.
    """
    if affordable < min(pending, MIN_BATCH_FRACTION * batch_shards):
        return 0
    return min(pending, affordable, batch_shards)


def _finish_generation(corpus: Corpus, minutes: float | None) -> None:
    """Warn of failed prompts, and record in the manifest the shards that time ran out for."""
    num_failed = sum(shard.failures() for shard in corpus.shards)
    if num_failed:
        prompts = format_count(num_failed, "prompt")
        log.warning(
            "Skipped %s %s. %s names them.", prompts, SCHEMA_FAILED, corpus.folder / "failed"
        )
    if corpus.pending_shards():
        # Recorded, so that a rerun trains on the same samples.
        left_out = [shard.number for shard in corpus.shards if not shard.path.exists()]
        corpus.save({"left_out": left_out, "minutes": minutes})
        log.info(
            "data.max_minutes ran out after %d completions. Raise it to write the others.",
            sum(shard.count for shard in corpus.wanted()),
        )


def _generate_shards(
    shards: Sequence[Shard],
    recipe: Recipe,
    make_generate_fn: Callable[[], GenerateFn],
    store: FeatureStore | None,
    bar: tqdm,
    on_failure: Callable[[Shard, int, RequestOutput], str],
) -> float:
    """Generate the completions of `shards` in one batch, save them, and return the seconds taken.

    A prompt with a logged completion keeps it. `on_failure` gets a failed prompt's shard, index
    and output, and returns the line to save about it.
    """
    samples = {shard: dict(enumerate(read_samples(shard.prompts_path))) for shard in shards}
    places: list[tuple[Shard, int]] = []
    params = []
    states_come_along = []
    for shard, by_index in samples.items():
        pending = [index for index, sample in by_index.items() if not sample.loss_mask.any()]
        bar.update(len(by_index) - len(pending))
        places += [(shard, index) for index in pending]
        params += _request_params(recipe, shard, [by_index[index] for index in pending])
        # Logged completions have no states yet, so `FeatureStore.collect` computes their shard's.
        if len(pending) == len(by_index):
            states_come_along.append(shard)
    prompts = [samples[shard][index].prompt() for shard, index in places]
    outputs = make_generate_fn()(prompts, params) if places else ()

    start = time.perf_counter()
    failure_lines: dict[Shard, list[str]] = {shard: [] for shard in shards}
    with ExitStack() as stack:
        writers = {
            shard: stack.enter_context(store.writing(samples[shard]))
            for shard in states_come_along
            if store
        }
        for prompt_index, output in outputs:
            shard, index = places[prompt_index]
            if output.error:
                failure_lines[shard].append(on_failure(shard, index, output))
                output = _placeholder_output(output, store)
            sample = new_sample(output.prompt_ids, output.token_ids, samples[shard][index].options)
            if isinstance(output, ResumedOutput):
                sample = sample._replace(forced=output.forced)
            samples[shard][index] = sample
            if shard in writers and output.states is not None:
                writers[shard](index, output.states)
            bar.update()
    seconds = time.perf_counter() - start

    for shard in shards:
        shard.failures_path.unlink(missing_ok=True)
        if failure_lines[shard]:
            write_text(shard.failures_path, "".join(failure_lines[shard]), private=True)
        write_text(shard.time_path, f"{seconds / len(shards):.3f}")
        write_samples(shard.path, list(samples[shard].values()))
    return seconds


def _recipe_params(data: DataKeys, seed: int) -> RequestParams:
    """Return the parameters of a sample that has no options of its own."""
    sampling = Sampling(data.base_temperature, data.top_k, data.top_p)
    return RequestParams(data.max_new_tokens, None, sampling, seed)


def plain_params(recipe: Recipe, info: TargetInfo) -> RequestParams:
    """Return the parameters with which the run completes a prompt whose row states none."""
    data = recipe.data
    stated = data.stated_options()
    options = OptionResolver(info, stated, data.as_served).defaults() | stated
    options.pop("max_new_tokens", None)
    return with_options(_recipe_params(data, data.seed), options)


def _request_params(recipe: Recipe, shard: Shard, samples: list[Sample]) -> list[RequestParams]:
    """Return each sample's sampling parameters: the recipe's, overridden by the sample's options.

    None may generate more than `data.max_new_tokens`.
    """
    data = recipe.data
    # Seeded by the shard, so that its completions do not depend on the process, or on the order.
    seed = random.Random(f"{data.seed} {shard.number}").getrandbits(62)
    defaults = _recipe_params(data, seed)
    all_params = []
    for sample in samples:
        params = with_options(defaults, json.loads(sample.options or "{}"))
        max_new_tokens = min(params.max_new_tokens, data.max_new_tokens)
        all_params.append(replace(params, max_new_tokens=max_new_tokens))
    return all_params


def _placeholder_output(failed: RequestOutput, store: FeatureStore | None) -> RequestOutput:
    """Return a one-token output that holds a failed prompt's place, and is never trained on."""
    state_size = len(store.own.layers) * store.own.hidden_size if store else 0
    states = torch.zeros(len(failed.prompt_ids), state_size, dtype=STATES_DTYPE)
    return RequestOutput(failed.prompt_ids, [0], states=states)
