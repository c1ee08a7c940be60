"""The one training loop: steps, validations and checkpoints, until the budget is spent or a signal comes."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from time import perf_counter

import torch

from specdec.clients.connection import ServerDown
from specdec.heads.io import CONFIG, save_head
from specdec.support.hardware import DTYPES
from specdec.support.hub import WEIGHTS
from specdec.support.tensor_files import is_intact
from specdec.support.terminal import progress_bar
from specdec.target.model import Target
from specdec.train.data.packing import Packer
from specdec.train.data.sampler import BatchSampler
from specdec.train.distributed import Distributed
from specdec.train.fit.checkpoint import Progress, StateFile
from specdec.train.fit.draft_vocab import count_tokens, keep_unused_token
from specdec.train.fit.forecast import forecast, in_words
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.schedule import Schedule
from specdec.train.fit.step import TrainStep
from specdec.train.fit.tracking import Track, tracking
from specdec.train.guards import deferred_signals, leave_as_signalled
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

REPORTS = ("report.json", "report.html")
"""They describe a head, so they go when it is replaced."""
BAR = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


class Trainer:
    """`shards` names the data, so that a resumed run notices when there is more of it, or other."""

    def __init__(
        self, recipe: Recipe, dist: Distributed, target: Target, plan: HeadPlan, packer: Packer, shards: Sequence[str]
    ) -> None:
        self.recipe, self.keys, self.dist, self.plan, self.packer = recipe, recipe.train, dist, plan, packer
        self.state = StateFile(recipe)
        self.progress = progress = self.state.progress()
        self.state.require_shards(shards)
        resized = self.state.resized()
        self.changed = resized or (bool(progress.step) and len(shards) > len(progress.shards))
        progress.shards = list(shards)
        progress.answers, progress.answer_tokens = len(packer.trained), packer.answer_tokens
        if progress.step and not resized:
            self.counts = self.state.token_counts()
        else:
            self.counts = count_tokens(packer.trained_samples(), target.info.vocab_size)
        if resized:
            keep_unused_token(self.counts, self.state.token_counts())
        self.train_step = TrainStep(recipe, dist, target, plan, packer, self.counts)
        if progress.step:
            self.state.restore(self.train_step.head, self.train_step.optimizers)
        self.sampler = BatchSampler(packer.trained, packer.lengths, self.keys.batch_tokens, self.keys.seed)
        self.schedule = Schedule.of(self.keys, self.sampler.steps_per_epoch)
        self.curve: list[tuple[int, float]] = []

    def run(self) -> Progress:
        progress, main = self.progress, self.dist.is_main
        spent = self.schedule.spent(progress.step, progress.seconds)
        lost = progress.step and any(self.dist.all_gather([main and not self._head_is_intact()]))
        if lost and progress.best:
            log.warning("The head's files are missing or damaged, so they are written from the training state.")
        if spent >= 1:
            log.info("Training finished at step %d; raise its budget to go on.", progress.step)
            if lost:
                # The state has the last weights, which may not be those that validated best.
                progress.best = None
                self._keep_if_best(lambda *_: None)
                self._save_state()
            return progress
        self.changed |= bool(lost and progress.best)
        progress.resumed_from_step = progress.step
        with ExitStack() as stack:
            track: Track = stack.enter_context(tracking(self.recipe, progress.step)) if main else lambda *_: None
            bar = stack.enter_context(
                progress_bar(total=1, initial=spent, desc="Training", bar_format=BAR, disable=not main)
            )
            signals = stack.enter_context(deferred_signals())
            stack.enter_context(self._saving_if_the_server_is_lost())
            if len(self.packer.held_out) and (self.changed or (self.plan.start and not progress.step)):
                # Shows at once if the weights were misread, and keeps them unless training improves on them. More
                # held-out answers, or another vocabulary, mean that earlier validations no longer compare.
                progress.best = None
                self._keep_if_best(track)
            clock, saved = perf_counter() - progress.seconds, progress.seconds
            for batch, following in pairwise(self.sampler.batches(progress.step)):
                self.train_step.load_ahead(following, progress.step + 1)
                rate = self.schedule.rate(progress.step, progress.seconds)
                metrics = self.train_step.step(batch, progress.step, self.plan.lr * rate)
                progress.step += 1
                progress.tokens += self.packer.anchors_in(batch)
                progress.seconds, stop = self._agreed(perf_counter() - clock, bool(signals))
                track(progress.step, metrics | {"tokens": progress.tokens, "seconds": progress.seconds})
                spent = self.schedule.spent(progress.step, progress.seconds)
                bar.set_postfix_str(f"step {progress.step}, loss {metrics['loss']:.3f}", refresh=False)
                bar.update(min(spent, 1) - bar.n)
                if spent >= 1 or progress.step % self.keys.validation_steps == 0:
                    self._keep_if_best(track)
                overdue = progress.seconds - saved >= 60 * self.keys.checkpoint_minutes
                if spent >= 1 or stop or overdue or progress.step % self.keys.checkpoint_steps == 0:
                    self._save_state()
                    saved = progress.seconds
                if spent >= 1 or stop:
                    break
            self.dist.barrier()  # A launcher kills the others once one process has left.
        if signals or stop:
            log.info("Saved at step %d. Run the same command to go on.", progress.step)
            leave_as_signalled(signals[0] if signals else None)
        return progress

    @contextmanager
    def _saving_if_the_server_is_lost(self) -> Iterator[None]:
        """States are fetched between steps, so the weights are whole. Under FSDP no process can save them alone."""
        try:
            yield
        except ServerDown:
            # A state that has spent its budget would count as validated.
            unfinished = self.schedule.spent(self.progress.step, self.progress.seconds) < 1
            if self.progress.step and unfinished and not self.dist.sharded:
                self._save_state()
            raise

    def _keep_if_best(self, track: Track) -> None:
        """With nothing held out, the latest head counts as the best."""
        progress = self.progress
        if len(self.packer.held_out):
            result = self.train_step.validate()
            track(progress.step, {f"validation/{name}": value for name, value in result.items()})
            log.info(
                "Step %d: expected accept length %.2f at %d drafts; accuracy by depth %s; vocabulary covers %.1f%%.",
                progress.step,
                result["accept_length"],
                self.keys.depth,
                " ".join(f"{value:.2f}" for name, value in result.items() if name.startswith("accuracy")),
                100 * result["vocabulary_coverage"],
            )
            self.curve.append((progress.step, result["accept_length"]))
            spent = self.schedule.spent(progress.step, progress.seconds)
            if expected := forecast(self.curve, spent):
                log.info("%s", in_words(expected, finished=spent >= 1))
            if progress.best and result["accept_length"] < progress.best["accept_length"]:
                return
            progress.best = {"step": progress.step, **result}
        self._save_head()

    def _head_is_intact(self) -> bool:
        folder = self.recipe.output / "head"
        try:
            json.loads((folder / CONFIG).read_bytes())
        except (OSError, ValueError):
            return False
        return is_intact(folder / WEIGHTS)

    def _save_state(self) -> None:
        step = self.train_step
        self.state.save(step.head, step.optimizers, self.counts, self.progress, write=self.dist.is_main)

    def _save_head(self) -> None:
        head = self.train_step.whole_head()
        if self.dist.is_main:
            for name in REPORTS:
                (self.recipe.output / name).unlink(missing_ok=True)
            save_head(
                head, self.recipe.output / "head", DTYPES.get(self.recipe.head.dtype, self.train_step.target.dtype)
            )

    def _agreed(self, seconds: float, signalled: bool) -> tuple[float, bool]:
        """The main process's clock and anyone's signal, so that all use one learning rate and stop together."""
        seconds, signals = self.dist.all_reduce(torch.tensor([seconds * self.dist.is_main, signalled])).tolist()
        return seconds, signals > 0
