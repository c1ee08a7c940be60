"""Run a recipe's stages in order: sample, collect, fit and eval.

Each stage reuses whatever an earlier run in the same folder finished.
"""

import gc
import json
import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from specdec.errors import SpecdecError
from specdec.heads.io import find_head
from specdec.prompts.chat import Chat
from specdec.report.model import Report
from specdec.serving_engines.support import warn_about_engines
from specdec.support.hardware import dtype_name, pick_dtype
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.checks.compiled_step import check_compiled_step
from specdec.train.checks.oom_probe import probe_memory
from specdec.train.checks.processes import require_alike_processes
from specdec.train.data.completion_sources import source_class
from specdec.train.data.corpus import Corpus, write_prompt_keys
from specdec.train.data.cut_completions import log_cut_completions
from specdec.train.data.features import (
    MAX_IN_MEMORY_STATE_BYTES,
    StateReader,
    StateStream,
    states_in_memory,
)
from specdec.train.data.generate import generate_completions, restore_left_out_shards
from specdec.train.data.limits import PackLimits, PromptStats, longest_sample, pack_limits
from specdec.train.data.packing import Packer, StateSource
from specdec.train.data.prompts import PromptPlan
from specdec.train.data.repair import repair_samples
from specdec.train.data.reuse import open_reused, require_same_target
from specdec.train.data.seen_prompts import seen_prompt_keys
from specdec.train.data.shards import Samples, Shard, read_samples
from specdec.train.data.store import FeatureStore
from specdec.train.distributed import Distributed
from specdec.train.final_eval import FinalEvaluation, report_without_decoding
from specdec.train.fit.checkpoint import StateFile
from specdec.train.fit.for_engines import keys_for_engines
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.loop import Trainer
from specdec.train.fit.mapped_start import map_starting_head
from specdec.train.fit.run_layers import with_begun_run, with_continued_head, with_reused_data
from specdec.train.fit.thinking_split import measure_parts, split_by_thinking
from specdec.train.fit.trackers import Trackers
from specdec.train.guards import (
    GENERATION_OOM_REMEDY,
    TRAINING_OOM_REMEDY,
    explain_compile_errors,
    explain_oom,
    lock_folder,
)
from specdec.train.objectives import objective_class
from specdec.train.objectives.loss import named_loss
from specdec.train.recipe_io import load_recipe
from specdec.train.resolve import ResolvedRecipe, Source
from specdec.train.run_folder import (
    RUN_FORMAT,
    back_up_earlier_head,
    require_no_foreign_files,
    save_recipe,
    target_dtype_name,
)
from specdec.train.shared_folder import require_shared_folder, sync_files

log = logging.getLogger(__name__)

STAGES = ("sample", "collect", "fit", "eval")
MAPPING_OOM_REMEDY = "Start from the head of a smaller target, or raise target.gpus"


def run_recipe(
    recipe: str | Path, overrides: Mapping[str, Any] | None = None, stage: str | None = None
) -> Report | None:
    """Run every stage of a recipe, or only `stage`, with the dotted keys in `overrides` applied.

    `recipe` is a YAML file or the name of a packaged recipe. The main process returns the report
    of the `eval` stage if that ran; otherwise the result is None.
    """
    if stage not in (None, *STAGES):
        raise SpecdecError(f"Unknown stage '{stage}'. Use one of: {', '.join(STAGES)}.")
    stages = STAGES if stage is None else (stage,)
    return Run(load_recipe(recipe, overrides), stages).execute()


class Run:
    """One training run, which `execute` carries out.

    The constructor adds the recipe's remaining layers and raises for every mistake that it can
    find, before any weights load or the run folder changes. Every process must construct it.
    """

    def __init__(self, recipe: ResolvedRecipe, stages: Sequence[str] = STAGES) -> None:
        self.stages = stages
        self.dist = Distributed(cpu=recipe.target.device == "cpu")
        require_shared_folder(recipe.output, self.dist)
        for reused_run in recipe.data.samples or ():
            sync_files(reused_run, self.dist)
        self.trackers = Trackers(recipe)
        require_no_foreign_files(recipe.output)
        self.reused = open_reused(recipe)
        recipe = with_begun_run(with_continued_head(recipe))
        has_begun = (recipe.output / "run.json").exists()
        recipe = with_reused_data(recipe, self.reused, has_begun)

        self.dist.target_devices(recipe.target.gpus)  # Raises if there are too few GPUs.
        source_type = source_class(recipe)
        self.info = source_type.find_target(recipe.target)
        if engine_keys := keys_for_engines(recipe, self.info):
            changes = [f"{key} is {json.dumps(value)}" for key, value in engine_keys.items()]
            log.info("For head.engines: %s.", ", ".join(changes))
            recipe = recipe.with_keys(Source.ENGINES, engine_keys)
        self.recipe = recipe

        self.head_plan = HeadPlan(recipe, self.info)
        self.taps = self.head_plan.config.taps
        run = weakref.proxy(self)  # A cycle would keep the target in memory after the run.
        self.source = source_type(
            recipe, self.info, self.taps, lambda: run.target, lambda: run.shards()
        )
        self.source.require_supported(any(corpus.has_images for corpus in self.reused))
        is_continued = bool(self.head_plan.start)
        warn_about_engines(self.head_plan.config, self.info, recipe.head.engines, is_continued)

        self.chat = Chat(self.info, recipe.data.chat_options)
        require_same_target(self.reused, self.info, self.chat)
        self.final_eval = FinalEvaluation(recipe, self.info, self.chat)
        self.prompts: PromptPlan | None = None
        if not self.reused:
            self.prompts = PromptPlan(
                recipe, self.info, self.chat, self.dist.is_main, self.source.longest_prompt
            )
        self.store: FeatureStore | None = None
        if recipe.data.stores:
            reused_runs = [corpus.folder.parent for corpus in self.reused]
            self.store = FeatureStore(recipe, self.info, self.taps, reused_runs)

        named_loss(recipe.train.loss)  # Raises if there is no such loss.
        self.state = StateFile(recipe)
        self.state.progress()  # Raises if the checkpoint was trained with other settings.
        self.dtype = pick_dtype(target_dtype_name(recipe, self.dist.device), self.dist.device)
        require_alike_processes(recipe, self.info, self.dtype, self.dist)
        self.extra_record: dict[str, Any] = {}
        """Further fields to write to run.json."""

    def execute(self) -> Report | None:
        """Run the stages, and return the report on the main process if `eval` is among them."""
        self.check_prerequisites()
        lock = lock_folder(self.recipe.output) if self.dist.is_main else nullcontext()
        with lock, self.dist.working(), self.source.closing, self.trackers:
            self.dist.barrier()  # The others must have read the folder before it changes.
            if self.dist.is_main:
                self._set_up_folder()
            self._sync_files()
            if "sample" in self.stages and self.prompts:
                with explain_oom("generating prompts", GENERATION_OOM_REMEDY):
                    self.prompts.write(self.source.prompt_generator, self.dist)
                self._sync_files()
            self._check_resources()
            if "sample" in self.stages and self.prompts:
                self._generate_completions()
                self._sync_files()
            if self.store and ("collect" in self.stages or "fit" in self.stages):
                remedy = "Set a lower data.max_length in a new run"
                with explain_oom("collecting hidden states", remedy):
                    self.store.collect(self.shards(), self._state_stream, self.dist)
                self._sync_files()
            if "fit" in self.stages:
                with explain_oom("training", TRAINING_OOM_REMEDY), explain_compile_errors():
                    self.trainer().run()
                self._sync_files()
                self._free_memory()
            report = self._evaluate() if "eval" in self.stages else None
            if report is not None:
                self.trackers.log_report(self.recipe, report)
            return report

    def check_prerequisites(self) -> None:
        """Raise if a requested stage lacks an earlier stage's output, or access to the Hub."""
        output = self.recipe.output
        if "sample" not in self.stages and any(
            not corpus.begun or corpus.pending_shards() for corpus in self.corpora()
        ):
            raise SpecdecError(
                f"{output} lacks its completions. Run --stage sample first, or every stage."
            )
        if self.stages == ("collect",) and self.store is None:
            raise SpecdecError(
                "The collect stage stores hidden states on disk. "
                "Set data.features to store to opt in."
            )
        if self.stages == ("eval",):
            find_head(output.resolve() / "head")
        if "eval" in self.stages and self.dist.is_main:
            self.final_eval.require_hub_access(self.head_plan.config)

    def check_stored_files(self, dry_run: bool) -> None:
        """Raise if the checkpoint is damaged or was trained on other data, and repair the samples.

        With `dry_run`, the samples are checked and no file changes.
        """
        if "fit" in self.stages:
            self.state.require_intact()
            if shards := self.shards():
                self.state.require_shards([shard.digest for shard in shards])
        if self.stages != ("eval",):
            own_corpus = Corpus(self.recipe.output) if self.prompts else None
            repair_samples(own_corpus, self.reused, "sample" in self.stages, dry_run)

    def corpora(self) -> list[Corpus]:
        """Return the stored samples of the runs in `data.samples`, or else this run's own."""
        return self.reused or [Corpus(self.recipe.output)]

    def has_pending_prompts(self) -> bool:
        """Return whether any stored prompt still lacks its completion."""
        return any(corpus.pending_shards() for corpus in self.corpora())

    def stored_stats(self) -> PromptStats:
        """Count the stored prompts and their tokens."""
        shards = self.shards()
        return PromptStats(
            sum(shard.count for shard in shards),
            sum(shard.tokens for shard in shards),
            max((shard.longest for shard in shards), default=0),
        )

    def shards(self) -> list[Shard]:
        """Return the shards of samples that the run uses: its own, or those of `data.samples`."""
        return [shard for corpus in self.corpora() for shard in corpus.wanted()]

    @cached_property
    def target(self) -> Target:
        """The target model, loaded on first use."""
        return self.source.load_target(self.dtype, self.dist, self.chat.tokenizer)

    @cached_property
    def reader(self) -> StateReader:
        """What computes the hidden states of samples with the target, created on first use."""
        return self._new_reader()

    def trainer(self) -> Trainer:
        """Build the `Trainer` of the `fit` stage, over the stored samples."""
        recipe = self.recipe
        samples = Samples(self.shards())
        held_out = np.concatenate([corpus.held_out() for corpus in self.corpora()])
        limits = self._pack_limits(self.stored_stats())
        states = self._training_states(samples)
        packer = Packer(samples, held_out, states, recipe.train, recipe.data.limit, limits)
        log.info(
            "%d completions with %d tokens; %d more held out.",
            len(packer.trained),
            packer.answer_tokens,
            len(packer.held_out),
        )
        log_cut_completions(samples, packer.trained.tolist(), self.chat)
        self.head_plan.note_length(max(shard.longest for shard in samples.shards))
        with explain_oom("mapping the head", MAPPING_OOM_REMEDY):
            map_starting_head(recipe, self.head_plan, self.target, packer, self.dist)
        self._free_memory()
        self.before_training()
        digests = [shard.digest for shard in samples.shards]
        return Trainer(
            self.recipe, self.dist, self.target, self.head_plan, packer, digests, self.trackers
        )

    def before_training(self) -> None:
        """Do nothing. A subclass may change `recipe` here, when only training is left of `fit`."""

    def _sync_files(self) -> None:
        """Wait until every process has finished writing, and sees what the others wrote."""
        sync_files(self.recipe.output, self.dist)

    def _set_up_folder(self) -> None:
        """Check the run folder's files, then write run.json, the new prompts and the recipe."""
        output = self.recipe.output
        self.check_stored_files(dry_run=False)
        if not self.state.path.exists() and self.stages != ("eval",):
            back_up_earlier_head(output)
        # This marks the folder as a run's, so it comes before the run's other files.
        record = {"dtype": dtype_name(self.dtype), **self.extra_record}
        RUN_FORMAT.write(output / "run.json", record)
        if self.prompts is None:
            reused_keys = [corpus.index()["prompt"] for corpus in self.reused]
            write_prompt_keys(output, [*reused_keys, seen_prompt_keys(self.recipe)])
        elif "sample" in self.stages:
            self.prompts.store()
            restore_left_out_shards(Corpus(output), self.recipe)
        save_recipe(self.recipe)

    def _check_resources(self) -> None:
        """Connect to any server, reserve disk space, try the largest batch and check the GPU.

        A failure of any of these then shows before the long wait for completions.
        """
        shards = self.shards()
        has_pending_prompts = self.has_pending_prompts()
        if has_pending_prompts:
            self.source.connect()
        if self.store and self.dist.is_main and self.stages != ("eval",):
            self.store.reserve(shards)
        if "fit" in self.stages and (has_pending_prompts or not self.state.progress().step):
            self._try_largest_batch()
            self._free_memory()
        if "fit" in self.stages and self.dist.device.type == "cuda":
            # After the trial, since compiled kernels are tuned to the first size that they meet.
            with explain_oom("checking the GPU", TRAINING_OOM_REMEDY), explain_compile_errors():
                check_compiled_step(self.recipe, self.target, self.head_plan)
            self._free_memory()
        self._sync_files()

    def _try_largest_batch(self) -> None:
        """Train a throwaway head on the largest micro-batch, and raise if memory runs out."""
        stats = self.stored_stats()
        longest = longest_sample(self.recipe, stats, self.info.max_model_len)
        limits = self._pack_limits(stats)
        with (
            explain_oom("trying the worst batch", TRAINING_OOM_REMEDY),
            explain_compile_errors(),
        ):
            source = self._new_reader() if self.source.has_layers else self.target
            probe_memory(self.recipe, self.dist, source, self.head_plan, limits, longest)

    def _generate_completions(self) -> None:
        """Generate and store the missing completions, and their hidden states where possible."""
        with explain_oom("generating completions", GENERATION_OOM_REMEDY):
            store = self.store if self.source.gives_states else None
            make_generator = partial(self.source.generate_fn, with_states=bool(store))
            generate_completions(self.recipe, make_generator, store, self.dist, self.chat)
        self._free_memory()  # Releasing the KV cache makes room for the head.

    def _evaluate(self) -> Report | None:
        """Run the `eval` stage, and return its report on the main process."""
        progress = self.state.progress()
        if not self.source.has_layers:
            return report_without_decoding(self.recipe, self.info, self.dtype, progress, self.dist)
        self.final_eval.add_held_out(self.corpora())
        with explain_oom("evaluating", "Lower eval.batch_size or eval.max_new_tokens"):
            if self.chat.output_format.thinking and self.dist.is_main:
                self.final_eval.thinking_parts = self._measure_thinking_parts()
            return self.final_eval.run(self.target, self.head_plan, progress, self.dist)

    def _measure_thinking_parts(self) -> dict[str, float]:
        """Return the head's accept length inside, after and without the held-out thoughts."""
        samples = Samples(self.shards())
        held_out = np.concatenate([corpus.held_out() for corpus in self.corpora()])
        parts = split_by_thinking(samples, np.flatnonzero(held_out).tolist(), self.chat)
        if not parts:
            return {}
        is_stored = self.store and not self.store.missing(samples.shards)
        states = self.store.source(samples) if self.store and is_stored else self.reader
        limits = self._pack_limits(self.stored_stats())
        return measure_parts(parts, self.recipe, self.target, states, limits)

    def _training_states(self, samples: Samples) -> StateSource | StateReader:
        """Return where training gets hidden states: the store, a server, memory or the target."""
        if self.store:
            return self.store.source(samples)
        if server_states := self.source.server_state_client():
            return server_states.source(samples)
        token_bytes = (len(self.taps) + 1) * self.info.hidden_size * STATES_DTYPE.itemsize
        total_bytes = token_bytes * sum(len(sample.tokens) for sample in samples)
        if self.recipe.data.features == "online" or total_bytes > MAX_IN_MEMORY_STATE_BYTES:
            log.info("Hidden states (%.2f GB) are recomputed for each batch.", total_bytes / 1e9)
            return self.reader
        log.debug("Hidden states (%.2f GB) are held in memory.", total_bytes / 1e9)
        states = states_in_memory(self.reader, samples, self.dist)
        return lambda indices: [states[index] for index in indices]

    def _state_stream(self) -> StateStream:
        """Return what computes hidden states for the store: a server, or else `reader`."""
        return self.source.server_state_client() or self.reader

    def _new_reader(self) -> StateReader:
        """Create a `StateReader` that caches the common prefixes of the first shard's samples."""
        shard = self.shards()[0]
        examples = read_samples(shard.path if shard.path.exists() else shard.prompts_path)
        max_tokens = self._pack_limits(self.stored_stats()).slots
        return StateReader(self.target, self.taps, examples, max_tokens)

    def _pack_limits(self, stats: PromptStats) -> PackLimits:
        """Return the size limits of a packed micro-batch, for prompts with these `stats`."""
        block_rows = objective_class(self.head_plan.kind).block_rows(self.head_plan.config)
        return pack_limits(
            self.recipe, stats, self.info.max_model_len, block_rows, self.dist.world_size
        )

    def _free_memory(self) -> None:
        """Collect garbage, and return cached accelerator memory to the device."""
        if self.dist.device.type != "cpu":
            self.dist.accelerator.free_memory()
        gc.collect(1)
