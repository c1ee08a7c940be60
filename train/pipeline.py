"""Run a recipe's stages in order: sample, collect, fit, eval. Each reuses whatever an earlier run finished."""

import logging
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs

from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.load import DrafterSource
from specdec.errors import SpecdecError
from specdec.evaluation.run import Evaluation
from specdec.formats import write_text
from specdec.heads.io import find_head
from specdec.prompts.chat import Chat
from specdec.report.model import Report
from specdec.sampling import Sampling
from specdec.target.info import inspect_target
from specdec.target.load import load_target
from specdec.target.model import Target

from .corpus import Corpus, CorpusPlan, Shard
from .features import FeatureStore, computed_source
from .head import HeadPlan
from .loop import Trainer
from .packs import Packer
from .recipe import Recipe
from .recipe_io import dump_recipe, load_recipe
from .sample import write_answers
from .state import StateFile

log = logging.getLogger(__name__)

STAGES = ("sample", "collect", "fit", "eval")
PATIENCE = timedelta(days=1)
"""How long a process waits for the others, which may still be writing a whole shard of answers."""


def run_recipe(
    recipe: str | Path, overrides: Mapping[str, Any] | None = None, stage: str | None = None
) -> Report | None:
    """Run every stage of a recipe, or one alone. The main process returns the closing evaluation, if it ran."""
    if stage not in (None, *STAGES):
        raise SpecdecError(f"Unknown stage '{stage}'. Use one of: {', '.join(STAGES)}.")
    return _Run(load_recipe(recipe, overrides)).execute(STAGES if stage is None else (stage,))


class _Run:
    """The constructor finds every mistake that it can, before any weights load or any file is written."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.accelerator = Accelerator(
            cpu=recipe.target.device == "cpu",
            # The loop casts by the target's type, and accumulates by tokens.
            mixed_precision="no",
            gradient_accumulation_steps=1,
            kwargs_handlers=[
                InitProcessGroupKwargs(timeout=PATIENCE),
                DistributedDataParallelKwargs(broadcast_buffers=False),
            ],
        )
        if self.accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            raise SpecdecError("specdec trains with plain data parallelism. Launch it without FSDP or DeepSpeed.")
        self.main = self.accelerator.is_main_process
        if not self.main:
            logging.getLogger("specdec").setLevel(logging.ERROR)
        self.info = inspect_target(recipe.target.model, recipe.target.revision, recipe.target.adapter)
        self.head_plan = HeadPlan(recipe, self.info)
        self.taps = self.head_plan.config.taps
        chat = Chat(self.info, recipe.data.chat_options)
        keys = recipe.eval
        settings = Settings(keys.max_new_tokens, keys.draft_tokens, Sampling(keys.temperature), 0, keys.batch_size)
        self.evaluation = Evaluation(self.info, chat, keys.prompts, settings, keys.limit, keys.repeats)
        self.plan = CorpusPlan(recipe, self.info, chat)
        self.store = FeatureStore(recipe, self.info, self.taps) if recipe.data.features == "store" else None
        self.state = StateFile(recipe)
        self.state.progress()

    def execute(self, stages: Sequence[str]) -> Report | None:
        recipe = self.recipe
        self._require_earlier_work(stages)
        self.accelerator.wait_for_everyone()
        if self.main:
            write_text(recipe.output / "recipe.yaml", dump_recipe(recipe))
        device = self.accelerator.device
        target = load_target(self.info, recipe.target.dtype, str(device) if device.type == "cuda" else device.type)
        log.info("Loaded %s on %s in %s.", self.info.name, target.device, target.dtype)
        if "sample" in stages:
            self._sample(target)
        corpus = self.plan.open()
        if self.store and {"collect", "fit"} & set(stages):
            self._reserve(corpus)
            self.store.collect(corpus, self._own(corpus.shards), target, quiet=not self.main)
            self.accelerator.wait_for_everyone()
        if "fit" in stages:
            self._fit(target, corpus)
        self.accelerator.wait_for_everyone()
        self.accelerator.end_training()
        self.accelerator.free_memory()
        return self._evaluate(target, corpus) if "eval" in stages and self.main else None

    def _require_earlier_work(self, stages: Sequence[str]) -> None:
        if "sample" not in stages and (not self.plan.begun or self.plan.open().unanswered()):
            raise SpecdecError(f"{self.recipe.output} lacks its answers. Run --stage sample first, or every stage.")
        if stages == ("collect",) and self.store is None:
            raise SpecdecError("The collect stage stores hidden states on disk. Set data.features to store to opt in.")
        if stages == ("eval",):
            find_head(self.recipe.output.resolve() / "head")

    def _own(self, shards: list[Shard]) -> list[Shard]:
        return shards[self.accelerator.process_index :: self.accelerator.num_processes]

    def _reserve(self, corpus: Corpus) -> None:
        if self.store and self.main:
            self.store.reserve(corpus)
        self.accelerator.wait_for_everyone()

    def _sample(self, target: Target) -> None:
        decoder = Decoder(target, time_kernels=False)
        if self.main and not self.plan.begun:
            self.plan.begin(decoder)
        self.accelerator.wait_for_everyone()
        corpus = self.plan.open()
        # Listed before the barrier in `_reserve`, so that every process divides the same list.
        shards = self._own(corpus.unanswered())
        self._reserve(corpus)
        write_answers(corpus, shards, decoder, self.recipe, self.store, quiet=not self.main)
        self.accelerator.wait_for_everyone()
        if self.main:
            self.plan.close()
        self.accelerator.wait_for_everyone()

    def _fit(self, target: Target, corpus: Corpus) -> None:
        samples = corpus.samples()
        answer_tokens = sum(int(sample.loss_mask.sum()) for sample in samples)
        log.info("%d answers with %d tokens; %d held out.", len(samples), answer_tokens, corpus.held_out)
        if self.store:
            states = self.store.source(corpus)
        else:
            states = computed_source(target, samples, self.taps, self.recipe.data.features, quiet=not self.main)
        packer = Packer(samples, corpus.held_out, states, self.recipe.train)
        Trainer(self.recipe, self.accelerator, target, self.head_plan, packer).run()

    def _evaluate(self, target: Target, corpus: Corpus) -> Report:
        trained_on = {tuple(prompt.tokens.tolist()) for shard in corpus.shards for prompt in shard.prompts}
        seen = sum(tuple(p.ids) in trained_on for prompts in self.evaluation.prompts.values() for p in prompts)
        if seen:
            log.warning("%d evaluation prompts are also training prompts, which flatters the head.", seen)
        # The head is read back from disk, so that the figures are those of the files.
        report = self.evaluation.run(target, [DrafterSource.of_head(find_head(self.recipe.output / "head"))])
        progress = self.state.progress()
        report.training = {
            "steps": progress.step,
            "tokens": progress.tokens,
            "resumed_from_step": progress.resumed_from_step,
            "minutes": progress.seconds / 60,
            "validation": progress.best,
        }
        report.save(self.recipe.output / "report.json")
        log.info("The head is in %s, and these figures in report.json beside it.", self.recipe.output / "head")
        return report
