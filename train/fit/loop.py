"""The training loop, which runs steps, validations and checkpoints for every kind of head."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from time import perf_counter
from typing import Any

import torch

from specdec.clients.connection import ServerDown
from specdec.heads.io import CONFIG, save_head
from specdec.support.hardware import DTYPES
from specdec.support.hub import WEIGHTS
from specdec.support.tensor_files import is_intact
from specdec.support.terminal import progress_bar
from specdec.target.model import Target
from specdec.train.data.draft_vocab import count_tokens, preserve_mask_token
from specdec.train.data.packing import Packer
from specdec.train.data.sampler import BatchSampler
from specdec.train.distributed import Distributed
from specdec.train.fit.checkpoint import Progress, StateFile
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.schedule import Schedule
from specdec.train.fit.step import TrainStep
from specdec.train.fit.trackers import Trackers
from specdec.train.fit.tracking import MetricLogger, discard_metrics, open_metric_logger
from specdec.train.fit.validation_log import ValidationLog
from specdec.train.guards import deferred_signals, exit_for_signal
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

REPORT_FILES = ("report.json", "report.html")
"""They describe the saved head, so they are deleted when it is replaced."""
BAR_FORMAT = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


class Trainer:
    """Trains a head, resuming from the checkpoint in the recipe's output folder if there is one.

    `shards` are the digests of the data shards, by which a resumed run notices new or other data.
    `trackers` are those of a run that goes on after training. Without them it opens its own.
    """

    def __init__(
        self,
        recipe: Recipe,
        dist: Distributed,
        target: Target,
        plan: HeadPlan,
        packer: Packer,
        shards: Sequence[str],
        trackers: Trackers | None = None,
    ) -> None:
        self.recipe = recipe
        self.keys = recipe.train
        self.dist = dist
        self.plan = plan
        self.packer = packer
        self.trackers = trackers
        self.state = StateFile(recipe)
        self.progress = self.state.progress()
        self.state.require_shards(shards)

        progress = self.progress
        is_resumed = progress.step > 0
        was_resized = self.state.vocabulary_was_resized()
        has_new_data = is_resumed and len(shards) > len(progress.shards)
        # After either change, earlier validations are no longer comparable with new ones.
        self._best_is_stale = was_resized or has_new_data
        progress.shards = list(shards)
        progress.answers = len(packer.trained)
        progress.answer_tokens = packer.answer_tokens

        if is_resumed and not was_resized:
            self.token_counts = self.state.token_counts()
        else:
            self.token_counts = count_tokens(packer.trained_samples(), target.info.vocab_size)
        if was_resized:
            preserve_mask_token(self.token_counts, self.state.token_counts())
        self.train_step = TrainStep(recipe, dist, target, plan, packer, self.token_counts)
        if is_resumed:
            self.state.restore(self.train_step.head, self.train_step.optimizers)
        self.sampler = BatchSampler(
            packer.trained, packer.lengths, self.keys.batch_tokens, self.keys.seed
        )
        self.schedule = Schedule.of(self.keys, self.sampler.steps_per_epoch)
        self._validation_log = ValidationLog(self.keys.depth)

    def run(self) -> Progress:
        """Train until the budget is spent, saving the best head, and return the final progress.

        A stop signal saves a checkpoint after the current step, and then ends the process.
        """
        progress = self.progress
        is_main = self.dist.is_main
        head_is_lost = progress.step > 0 and self._saved_head_is_lost()
        if head_is_lost and progress.best:
            log.warning(
                "The head's files are missing or damaged, so they are written from the training "
                "state."
            )
            self._best_is_stale = True
        if self._budget_spent() >= 1:
            log.info("Training finished at step %d; raise its budget to go on.", progress.step)
            if head_is_lost:
                # The checkpoint has the last weights, which may not be those that validated best.
                progress.best = None
                self._validate_and_save_best(discard_metrics)
                self._save_checkpoint()
            return progress

        progress.resumed_from_step = progress.step
        with ExitStack() as stack:
            log_metrics: MetricLogger = discard_metrics
            if is_main:
                trackers = self.trackers or stack.enter_context(Trackers(self.recipe))
                metric_logger = open_metric_logger(self.recipe, progress.step, trackers)
                log_metrics = stack.enter_context(metric_logger)
            signals = stack.enter_context(deferred_signals())
            stack.enter_context(self._checkpoint_on_server_failure())
            starts_from_trained_head = self.plan.start is not None and not progress.step
            if len(self.packer.held_out) and (self._best_is_stale or starts_from_trained_head):
                # This shows at once if the initial weights were misread, and keeps them unless
                # training improves on them.
                progress.best = None
                self._validate_and_save_best(log_metrics)
            # Opened only now, so that the validation above does not distort its remaining time.
            bar = stack.enter_context(
                progress_bar(
                    total=1,
                    initial=self._budget_spent(),
                    desc="Training",
                    bar_format=BAR_FORMAT,
                    disable=not is_main,
                )
            )
            was_stopped = self._run_steps(log_metrics, bar, signals)
            self.dist.barrier()  # A launcher kills the other processes once one has exited.
        if signals or was_stopped:
            log.info("Saved at step %d. Run the same command to go on.", progress.step)
            exit_for_signal(signals[0] if signals else None)
        return progress

    def _run_steps(self, log_metrics: MetricLogger, bar: Any, signals: Sequence[Any]) -> bool:
        """Take optimiser steps, with validations and checkpoints, until the budget is spent.

        Returns whether a process was signalled to stop, which ends the loop early. `signals` fills
        up with this process's signals, and `bar` is the progress bar.
        """
        progress = self.progress
        start_time = perf_counter() - progress.seconds
        checkpoint_seconds = progress.seconds
        should_stop = False
        for batch, next_batch in pairwise(self.sampler.batches(progress.step)):
            step_start = perf_counter()
            self.train_step.prefetch(next_batch, progress.step + 1)
            lr = self.plan.lr * self.schedule.rate(progress.step, progress.seconds)
            metrics = self.train_step.step(batch, progress.step, lr)
            progress.step += 1
            step_tokens = self.packer.anchors_in(batch)
            progress.tokens += step_tokens
            metrics["tokens_per_second"] = step_tokens / (perf_counter() - step_start)
            elapsed = perf_counter() - start_time
            progress.seconds, should_stop = self._sync_clock_and_stop(elapsed, bool(signals))
            totals = {"tokens": progress.tokens, "seconds": progress.seconds}
            log_metrics(progress.step, metrics | totals)
            spent = self._budget_spent()
            bar.set_postfix_str(f"step {progress.step}, loss {metrics['loss']:.3f}", refresh=False)
            bar.update(min(spent, 1) - bar.n)

            if spent >= 1 or progress.step % self.keys.validation_steps == 0:
                self._validate_and_save_best(log_metrics)
            is_last_step = spent >= 1 or should_stop
            is_overdue = progress.seconds - checkpoint_seconds >= 60 * self.keys.checkpoint_minutes
            if is_last_step or is_overdue or progress.step % self.keys.checkpoint_steps == 0:
                self._save_checkpoint()
                checkpoint_seconds = progress.seconds
            if is_last_step:
                break
        return should_stop

    def _budget_spent(self) -> float:
        """Return the fraction of the training budget that has been used."""
        return self.schedule.spent(self.progress.step, self.progress.seconds)

    @contextmanager
    def _checkpoint_on_server_failure(self) -> Iterator[None]:
        """Save a checkpoint if the server of hidden states goes down in the block, and re-raise.

        States are fetched between optimiser updates, so the weights are consistent. Nothing is
        saved under FSDP, where no process can gather the weights alone.
        """
        try:
            yield
        except ServerDown:
            # A checkpoint that has spent its budget would be taken as validated.
            if self.progress.step and self._budget_spent() < 1 and not self.dist.sharded:
                self._save_checkpoint()
            raise

    def _validate_and_save_best(self, log_metrics: MetricLogger) -> None:
        """Validate the head, and save it unless an earlier one had a higher accept length.

        With no held-out samples, the latest head is always saved.
        """
        progress = self.progress
        if len(self.packer.held_out):
            metrics = self.train_step.validate()
            log_metrics(progress.step, {f"validation/{key}": metrics[key] for key in metrics})
            self._validation_log.add(progress.step, self._budget_spent(), metrics)
            if progress.best and metrics["accept_length"] < progress.best["accept_length"]:
                return
            progress.best = {"step": progress.step, **metrics}
        self._save_head()

    def _saved_head_is_lost(self) -> bool:
        """Return whether the main process finds the saved head missing or damaged.

        Every process must call this, and all get the same result.
        """
        return any(self.dist.all_gather([self.dist.is_main and not self._saved_head_is_intact()]))

    def _saved_head_is_intact(self) -> bool:
        """Return whether the saved head has a readable config, and weights that pass a checksum."""
        folder = self.recipe.output / "head"
        try:
            json.loads((folder / CONFIG).read_bytes())
        except (OSError, ValueError):
            return False
        return is_intact(folder / WEIGHTS)

    def _save_checkpoint(self) -> None:
        """Save the state that a resumed run needs. Every process must call this."""
        head = self.train_step.head
        optimizers = self.train_step.optimizers
        self.state.save(head, optimizers, self.token_counts, self.progress, write=self.dist.is_main)

    def _save_head(self) -> None:
        """Save the current head, and delete the old one's reports. Every process must call this."""
        head = self.train_step.gather_head()
        if self.dist.is_main:
            for name in REPORT_FILES:
                (self.recipe.output / name).unlink(missing_ok=True)
            dtype = DTYPES.get(self.recipe.head.dtype, self.train_step.target.dtype)
            save_head(head, self.recipe.output / "head", dtype)

    def _sync_clock_and_stop(self, seconds: float, signalled: bool) -> tuple[float, bool]:
        """Return the main process's elapsed `seconds`, and whether any process was `signalled`.

        That way all processes use one learning rate, and stop together.
        """
        local_values = torch.tensor([seconds * self.dist.is_main, signalled])
        main_seconds, num_signalled = self.dist.all_reduce(local_values).tolist()
        return main_seconds, num_signalled > 0
