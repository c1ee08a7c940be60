"""The one training loop: float32 weights under autocast, on any number of processes."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from tqdm import tqdm

from specdec.errors import SpecdecError
from specdec.hardware import has_native_bfloat16
from specdec.heads.io import save_head
from specdec.target.model import Target

from .batches import Order, share_of
from .budget import Budget
from .head import HeadPlan
from .objectives import OBJECTIVES
from .optimizer import new_optimizers
from .packs import Pack, Packer, Piece
from .recipe import Recipe
from .state import Progress, StateFile
from .tracking import Track, tracking
from .validation import validate

log = logging.getLogger(__name__)

BAR = "{l_bar}{bar}| [{elapsed}<{remaining}{postfix}]"


class Trainer:
    def __init__(
        self, recipe: Recipe, accelerator: Accelerator, target: Target, plan: HeadPlan, packer: Packer
    ) -> None:
        self.recipe, self.keys, self.accelerator = recipe, recipe.train, accelerator
        self.target, self.plan, self.packer = target, plan, packer
        head, vocabulary = plan.build(target, [packer.samples[number] for number in packer.trained])
        self.head = head.to(accelerator.device)
        self.order = Order(packer.trained, packer.lengths, self.keys.batch_tokens, self.keys.seed)
        self.budget = Budget.of(self.keys, self.order.steps_per_epoch)
        # float16 would need loss scaling, so anything but native bfloat16 trains in float32.
        self.mixed = target.dtype == torch.bfloat16 and has_native_bfloat16(accelerator.device)
        self.objective = OBJECTIVES[recipe.head.kind](self.head, vocabulary, target, recipe)
        self.parallel = accelerator.prepare(self.objective)
        self.optimizers = new_optimizers(self.head, self.keys, torch.bfloat16 if self.mixed else torch.float32)

    def run(self) -> Progress:
        state, main = StateFile(self.recipe), self.accelerator.is_main_process
        progress = state.progress()
        if progress.step:
            state.restore(self.head, self.optimizers)
        spent = self.budget.spent(progress.step, progress.seconds)
        if spent >= 1:
            log.info("Training finished at step %d; raise its budget to go on.", progress.step)
            if main and not (self.recipe.output / "head").exists():
                save_head(self.head, self.recipe.output / "head", self.target.dtype)
            return progress
        progress.resumed_from_step = progress.step
        with ExitStack() as stack:
            track: Track = stack.enter_context(tracking(self.recipe, progress.step)) if main else lambda *_: None
            bar = stack.enter_context(tqdm(total=1, initial=spent, desc="Training", bar_format=BAR, disable=not main))
            if self.plan.start and self.packer.held_out and not progress.step:
                # Shows at once if the weights were misread, and keeps them unless training improves on them.
                self._keep_if_best(progress, track)
            clock = time.perf_counter() - progress.seconds
            for batch in self.order.batches(progress.step):
                metrics = self.step(
                    batch, progress.step, self.plan.lr * self.budget.rate(progress.step, progress.seconds)
                )
                progress.step += 1
                progress.tokens += sum(self.packer.anchor_counts[number] for number in batch)
                progress.seconds = self._agreed(time.perf_counter() - clock)
                track(progress.step, metrics | {"tokens": progress.tokens, "seconds": progress.seconds})
                spent = self.budget.spent(progress.step, progress.seconds)
                bar.set_postfix_str(f"step {progress.step}, loss {metrics['loss']:.3f}", refresh=False)
                bar.update(min(spent, 1) - bar.n)
                if spent >= 1 or progress.step % self.keys.validation_steps == 0:
                    self._keep_if_best(progress, track)
                if main and (spent >= 1 or progress.step % self.keys.checkpoint_steps == 0):
                    state.save(self.head, self.optimizers, progress)
                if spent >= 1:
                    break
        return progress

    def step(self, batch: Sequence[int], number: int, lr: float) -> dict[str, float]:
        """One optimiser step. The gradient is the mean over the batch's anchors, however they are shared out."""
        accelerator = self.accelerator
        runs, weight = self._own_runs(batch, number), 1 / sum(self.packer.anchor_counts[sample] for sample in batch)
        if not runs:
            # Every process must take part in averaging the gradients, so one with no sample runs a weightless one.
            runs, weight = self.packer.plan(batch[:1], number)[:1], 0.0
        terms: dict[str, torch.Tensor] = {}
        for index, pack in enumerate(self._packs(runs), 1):
            with accelerator.no_sync(self.parallel) if index < len(runs) else nullcontext():
                with self._autocast():
                    losses = self.parallel(pack)
                accelerator.backward(sum(losses.values()) * weight * accelerator.num_processes)
            terms = {name: terms.get(name, 0) + loss.detach() * weight for name, loss in losses.items()}
        norm = torch.nn.utils.clip_grad_norm_(self.head.parameters(), self.keys.clip).item()
        metrics = {name: total.item() for name, total in accelerator.reduce(terms, "sum").items()}
        loss = sum(metrics.values())
        if not math.isfinite(loss + norm):
            raise SpecdecError(
                "The loss is no longer finite, so training stopped; the last checkpoint is untouched. "
                "Start a new run with a lower train.lr, or with a target.dtype other than float16."
            )
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        return {"loss": loss, **(metrics if len(metrics) > 1 else {}), "lr": lr, "gradient_norm": norm}

    def _keep_if_best(self, progress: Progress, track: Track) -> None:
        """With nothing held out, the latest head counts as the best."""
        if self.packer.held_out:
            with self._autocast():
                result = validate(
                    self.objective, self._packs(self._own_runs(self.packer.held_out, None)), self.accelerator
                )
            track(progress.step, {f"validation/{name}": value for name, value in result.items()})
            log.info(
                "Step %d: expected accept length %.2f at %d drafts; accuracy by depth %s; vocabulary covers %.1f%%.",
                progress.step,
                result["accept_length"],
                self.keys.depth,
                " ".join(f"{value:.2f}" for name, value in result.items() if name.startswith("accuracy")),
                100 * result["vocabulary_coverage"],
            )
            if progress.best and result["accept_length"] < progress.best["accept_length"]:
                return
            progress.best = {"step": progress.step, **result}
        if self.accelerator.is_main_process:
            save_head(self.head, self.recipe.output / "head", self.target.dtype)

    def _own_runs(self, numbers: Sequence[int], step: int | None) -> list[list[Piece]]:
        own = share_of(numbers, self.packer.lengths, self.accelerator.process_index, self.accelerator.num_processes)
        return self.packer.plan(own, step)

    def _packs(self, runs: list[list[Piece]]) -> Iterator[Pack]:
        return self.packer.packs(runs, self.target.info.width, self.accelerator.device)

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.accelerator.device.type, torch.bfloat16, enabled=self.mixed)

    def _agreed(self, seconds: float) -> float:
        """The main process's clock, so that all processes use one learning rate and stop together."""
        return broadcast(torch.tensor(seconds, device=self.accelerator.device)).item()
