"""Run a recipe's stages in order: sample, collect, fit, eval. Each reuses whatever an earlier run finished."""

import gc
import json
import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.errors import SpecdecError
from specdec.heads.io import find_head
from specdec.prompts.chat import Chat
from specdec.publish.engines import warn_about_engines
from specdec.report.model import Report
from specdec.support.hardware import dtype_name, has_native_bfloat16, pick_dtype
from specdec.support.images import PlacedImage, largest_image
from specdec.target.model import STATES_DTYPE, Target
from specdec.train.checks.dry_run import SELF_PROMPT_TOKENS, estimate_lines
from specdec.train.checks.footprint import Footprint, Shapes, footprint
from specdec.train.checks.oom_probe import probe_memory
from specdec.train.data.answer_sources import source_class
from specdec.train.data.corpus import Corpus, write_prompt_keys
from specdec.train.data.features import StateReader, StateStream, states_in_memory
from specdec.train.data.generate import reopen, write_answers
from specdec.train.data.limits import Limits, PromptStats, longest_sample, pack_limits
from specdec.train.data.packing import Packer, StateSource
from specdec.train.data.prompts import PromptPlan, as_begun
from specdec.train.data.repair import repair_samples
from specdec.train.data.reuse import adopt, open_reused, require_same_target
from specdec.train.data.shards import Sample, Samples, Shard, read_samples
from specdec.train.data.store import FeatureStore
from specdec.train.distributed import Distributed
from specdec.train.final_eval import FinalEvaluation, replayed_report
from specdec.train.fit.checkpoint import StateFile
from specdec.train.fit.for_engines import keys_for_engines
from specdec.train.fit.head_init import HeadPlan, inherit
from specdec.train.fit.loop import Trainer
from specdec.train.guards import TO_ANSWER, TO_TRAIN, explaining_compilation, explaining_memory, sole_use
from specdec.train.objectives import objective_class
from specdec.train.objectives.loss import named_loss
from specdec.train.recipe import Recipe
from specdec.train.recipe_io import load_recipe
from specdec.train.run_folder import RUN_FORMAT, keep_earlier_head, require_ours, save_recipe

log = logging.getLogger(__name__)

STAGES = ("sample", "collect", "fit", "eval")
MEMORY_BYTES = 2 * 10**9


def run_recipe(
    recipe: str | Path, overrides: Mapping[str, Any] | None = None, stage: str | None = None
) -> Report | None:
    """Run every stage of a recipe, or one alone. The main process returns the closing evaluation, if it ran."""
    if stage not in (None, *STAGES):
        raise SpecdecError(f"Unknown stage '{stage}'. Use one of: {', '.join(STAGES)}.")
    return Run(load_recipe(recipe, overrides), STAGES if stage is None else (stage,)).execute()


class Run:
    """The constructor finds every mistake that it can, before any weights load or any file is written."""

    def __init__(self, recipe: Recipe, stages: Sequence[str] = STAGES) -> None:
        require_ours(recipe.output)
        self.reused = open_reused(recipe)
        self.recipe = recipe = inherit(adopt(as_begun(recipe), self.reused))
        self.stages, data = stages, recipe.data
        self.dist = dist = Distributed(cpu=recipe.target.device == "cpu")
        self.devices = dist.target_devices(recipe.target.gpus)
        source = source_class(recipe)
        self.info = source.find_target(recipe.target)
        if chosen := keys_for_engines(recipe, self.info):
            log.info("For head.engines: %s.", ", ".join(f"{key} is {json.dumps(each)}" for key, each in chosen.items()))
            self.recipe = recipe = recipe.choosing(chosen)
        self.head_plan = HeadPlan(recipe, self.info)
        self.taps = self.head_plan.config.taps
        run = weakref.proxy(self)  # A cycle would keep the target in memory after the run.
        self.source = source(recipe, self.info, self.taps, lambda: run.target, lambda: run.shards())
        self.source.require_able(any(corpus.has_images for corpus in self.reused))
        warn_about_engines(self.head_plan.config, self.info, recipe.head.engines, bool(self.head_plan.start))
        self.chat = chat = Chat(self.info, data.chat_options)
        require_same_target(self.reused, self.info, chat)
        self.final_eval = FinalEvaluation(recipe, self.info, chat)
        self.prompts = (
            None if self.reused else PromptPlan(recipe, self.info, chat, dist.is_main, self.source.longest_prompt)
        )
        reused_runs = [corpus.folder.parent for corpus in self.reused]
        self.store = FeatureStore(recipe, self.info, self.taps, reused_runs) if data.stores else None
        named_loss(recipe.train.loss)
        self.state = StateFile(recipe)
        self.state.progress()
        self.dtype = self._settle_dtype()
        self._largest_image: PlacedImage | None = None
        self.notes: dict[str, Any] = {}
        """Further fields of run.json."""

    def stats(self) -> PromptStats:
        """Of the prompts, which need not be stored yet. It uses them up, so the run cannot be executed afterwards."""
        if self.prompts is None:
            return self._stored_stats()
        new = (len(self._noting_images(entry.sample).tokens) for entry in self.prompts.entries)
        stats = PromptStats.of(new, after=self._stored_stats() if self.shards() else None)
        missing = max(0, self.prompts.wanted - stats.prompts) if self.prompts.written else 0
        return PromptStats.of(repeat(SELF_PROMPT_TOKENS, missing), after=stats)

    def _noting_images(self, sample: Sample) -> Sample:
        self._largest_image = largest_image([*filter(None, [self._largest_image]), *sample.images])
        return sample

    def memory(self, stats: PromptStats) -> Footprint:
        if any(corpus.has_images for corpus in self._corpora()):
            for shard in self.shards():
                for sample in read_samples(shard.prompts_path):
                    self._noting_images(sample)
        shapes = Shapes(self.info, self.head_plan.config, self.dtype, self.devices, self._largest_image)
        return footprint(self.recipe, shapes, stats, self._limits(stats), self.dist)

    def estimate(self) -> list[str]:
        """For `--dry-run`. It refuses what `execute` would before its long work, and changes no file."""
        self.require_earlier_work()
        self._require_sound_files(dry=True)
        stored, stats = self._stored_stats() if self.shards() else PromptStats(0, 0, 0), self.stats()
        unanswered = stats != stored or any(each.unanswered() for each in self._corpora())
        if unanswered:
            self.source.connect(dry=True)
        if self.store and self.stages != ("eval",):
            new = stats.tokens - stored.tokens + (stats.prompts - stored.prompts) * self.recipe.data.max_new_tokens
            self.store.require_room(self.store.bytes_needed(self.shards()) + new * self.store.own.row_bytes)
        lines = estimate_lines(self.recipe, self.info, self.head_plan.config, stats, self.dtype, self.memory(stats))
        return [*lines, *self.source.instructions(stats.longest)]

    def execute(self) -> Report | None:
        recipe, dist, stages = self.recipe, self.dist, self.stages
        self.require_earlier_work()
        with sole_use(recipe.output) if dist.is_main else nullcontext(), dist.working(), self.source.closing:
            if dist.is_main:
                self._begin()
            dist.barrier()
            if "sample" in stages and self.prompts:
                with explaining_memory("writing prompts", TO_ANSWER):
                    self.prompts.write(self.source.prompt_writer, dist)
            self._prepare()
            if "sample" in stages and self.prompts:
                with explaining_memory("writing answers", TO_ANSWER):
                    store = self.store if self.source.gives_states else None
                    answerer = partial(self.source.answerer, with_states=bool(store))
                    write_answers(recipe, answerer, store, dist, self.chat)
                self._free_memory()  # The answers' cache makes room for the head.
            if self.store and {"collect", "fit"} & set(stages):
                with explaining_memory("collecting hidden states", "Set a lower data.max_length in a new run"):
                    self.store.collect(self.shards(), self._state_stream, dist)
            if "fit" in stages:
                with explaining_memory("training", TO_TRAIN), explaining_compilation():
                    self.trainer().run()
                self._free_memory()
            if "eval" not in stages:
                return None
            if not self.source.has_layers:
                return replayed_report(self.recipe, self.info, self.dtype, self.state.progress(), dist)
            self.final_eval.add_held_out(self._corpora())
            with explaining_memory("evaluating", "Lower eval.batch_size or eval.max_new_tokens"):
                return self.final_eval.run(self.target, self.head_plan.start, self.state.progress(), dist)

    @cached_property
    def target(self) -> Target:
        return self.source.load_target(self.dtype, self.dist, self.chat.tokenizer)

    @cached_property
    def reader(self) -> StateReader:
        return self._new_reader()

    def _state_stream(self) -> StateStream:
        return self.source.handed_states() or self.reader

    def _new_reader(self) -> StateReader:
        first = self.shards()[0]
        examples = read_samples(first.path if first.path.exists() else first.prompts_path)
        return StateReader(self.target, self.taps, examples, self._limits(self._stored_stats()).slots)

    def _stored_stats(self) -> PromptStats:
        shards = self.shards()
        return PromptStats(sum(s.count for s in shards), sum(s.tokens for s in shards), max(s.longest for s in shards))

    def _limits(self, stats: PromptStats) -> Limits:
        block = objective_class(self.head_plan.kind).block_rows(self.head_plan.config)
        return pack_limits(self.recipe, stats, self.info.context, block, self.dist.world_size)

    def _corpora(self) -> list[Corpus]:
        return self.reused or [Corpus(self.recipe.output)]

    def shards(self) -> list[Shard]:
        return [shard for corpus in self._corpora() for shard in corpus.wanted()]

    def _settle_dtype(self) -> torch.dtype:
        """`auto` keeps the type that the run began in, wherever it resumes."""
        name, path, device = self.recipe.target.dtype, self.recipe.output / "run.json", self.dist.device
        if name == "auto" and path.exists():
            if not isinstance(name := RUN_FORMAT.read(path).get("dtype", 0), str):
                raise SpecdecError(f"{path} is damaged. Set target.dtype to the type that the run began in.")
            if name == "bfloat16" and not has_native_bfloat16(device):
                log.warning("This run began in bfloat16, which is slow here. To change it, set target.dtype.")
        return pick_dtype(name, device)

    def require_earlier_work(self) -> None:
        output, stages = self.recipe.output, self.stages
        if "sample" not in stages and any(not corpus.begun or corpus.unanswered() for corpus in self._corpora()):
            raise SpecdecError(f"{output} lacks its answers. Run --stage sample first, or every stage.")
        if stages == ("collect",) and self.store is None:
            raise SpecdecError("The collect stage stores hidden states on disk. Set data.features to store to opt in.")
        if stages == ("eval",):
            find_head(output.resolve() / "head")
        if "eval" in stages and self.dist.is_main:
            self.final_eval.require_hub_access(self.head_plan.config)

    def _require_sound_files(self, dry: bool) -> None:
        if "fit" in self.stages:
            self.state.require_intact()
            if shards := self.shards():
                self.state.require_shards([shard.digest for shard in shards])
        if self.stages != ("eval",):
            own = Corpus(self.recipe.output) if self.prompts else None
            repair_samples(own, self.reused, "sample" in self.stages, dry)

    def _begin(self) -> None:
        recipe = self.recipe
        self._require_sound_files(dry=False)
        if not self.state.path.exists() and self.stages != ("eval",):
            keep_earlier_head(recipe.output)
        # This marks the folder as a run's, so it comes before the run's other files.
        RUN_FORMAT.write(recipe.output / "run.json", {"dtype": dtype_name(self.dtype), **self.notes})
        if self.prompts is None:
            write_prompt_keys(recipe.output, [corpus.index()["prompt"] for corpus in self.reused])
        elif "sample" in self.stages:
            self.prompts.store()
            reopen(Corpus(recipe.output), recipe)
        save_recipe(recipe)

    def _prepare(self) -> None:
        """Whatever can fail for lack of a server, disk or memory fails here, before the long wait."""
        shards, waiting = self.shards(), any(corpus.unanswered() for corpus in self._corpora())
        if waiting:
            self.source.connect()
        if self.store and self.dist.is_main and self.stages != ("eval",):
            self.store.reserve(shards)
        if "fit" in self.stages and (waiting or not self.state.progress().step):
            stats = self._stored_stats()
            longest = longest_sample(self.recipe, stats, self.info.context)
            with explaining_memory("trying the worst batch", TO_TRAIN), explaining_compilation():
                source = self._new_reader() if self.source.has_layers else self.target
                probe_memory(self.recipe, self.dist, source, self.head_plan, self._limits(stats), longest)
                del source
            self._free_memory()
        self.dist.barrier()

    def _free_memory(self) -> None:
        if self.dist.device.type != "cpu":
            self.dist.accelerator.free_memory()
        gc.collect(1)

    def trainer(self) -> Trainer:
        recipe, samples = self.recipe, Samples(self.shards())
        held_out = np.concatenate([corpus.held_out() for corpus in self._corpora()])
        limits = self._limits(self._stored_stats())
        packer = Packer(samples, held_out, self._states(samples), recipe.train, recipe.data.limit, limits)
        log.info(
            "%d answers with %d tokens; %d more held out.",
            len(packer.trained),
            packer.answer_tokens,
            len(packer.held_out),
        )
        self.head_plan.note_length(max(shard.longest for shard in samples.shards))
        return Trainer(recipe, self.dist, self.target, self.head_plan, packer, [s.digest for s in samples.shards])

    def _states(self, samples: Samples) -> StateSource | StateReader:
        if self.store:
            return self.store.source(samples)
        if handed := self.source.handed_states():
            return handed.source(samples)
        token_bytes = (len(self.taps) + 1) * self.info.width * STATES_DTYPE.itemsize
        size = token_bytes * sum(len(sample.tokens) for sample in samples)
        if self.recipe.data.features == "online" or size > MEMORY_BYTES:
            log.info("Hidden states (%.2f GB) are recomputed for each batch.", size / 1e9)
            return self.reader
        log.info("Hidden states (%.2f GB) are held in memory.", size / 1e9)
        states = states_in_memory(self.reader, samples, self.dist)
        return lambda numbers: [states[number] for number in numbers]
