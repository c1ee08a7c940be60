"""One optimiser step, and one validation: float32 weights under autocast, on any number of processes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.hardware import has_native_bfloat16
from specdec.heads.base import Head
from specdec.target.model import Target

from .batches import share_of
from .head import HeadPlan
from .objectives import objective_class
from .optimizer import new_optimizers
from .packs import Pack, Packer, Piece
from .parallel import Parallel, whole
from .recipe import Recipe
from .speed import speed_up
from .team import Team
from .validation import validate


class Learner:
    """A head with its objective and optimisers. `counts` are the token counts that choose its vocabulary."""

    def __init__(
        self, recipe: Recipe, team: Team, target: Target, plan: HeadPlan, packer: Packer, counts: Tensor
    ) -> None:
        self.keys, self.team, self.target, self.packer = recipe.train, team, target, packer
        head, vocabulary = plan.build(target, counts)
        self.head = head.to(team.device)
        self._twin = plan.build(target, counts)[0] if team.sharded and team.main else None
        # float16 would need loss scaling, so anything but native bfloat16 trains in float32.
        self.mixed = target.dtype == torch.bfloat16 and has_native_bfloat16(team.device)
        self.objective = objective_class(head)(self.head, vocabulary, target, recipe)
        speed_up(self.objective, team.device)
        self.parallel = Parallel(self.objective, team)
        self.optimizers = new_optimizers(self.head, self.keys, torch.bfloat16 if self.mixed else torch.float32)

    def step(self, batch: Sequence[int], number: int, lr: float) -> dict[str, float]:
        """The gradient is the mean over the batch's anchors, however they are shared out."""
        runs, weight = self._own_runs(batch, number), 1 / self.packer.anchors_in(batch)
        if not runs:
            # Every process must take part in averaging the gradients, so one with no sample runs a weightless one.
            runs, weight = self.packer.plan(batch[:1], number)[:1], 0.0
        terms: dict[str, Tensor] = {}
        for index, pack in enumerate(self._packs(runs), 1):
            with self.parallel.accumulating(last=index == len(runs)):
                with self._autocast():
                    losses = self.parallel.module(pack)
                (sum(losses.values()) * weight * self.team.count).backward()
            terms = {name: terms.get(name, 0) + loss.detach() * weight for name, loss in losses.items()}
        norm = whole(torch.nn.utils.clip_grad_norm_(self.head.parameters(), self.keys.clip)).item()
        metrics = dict(zip(terms, self.team.total(torch.stack(list(terms.values()))).tolist(), strict=True))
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

    def whole_head(self) -> Head:
        """Every process must ask, and the main one gets the current weights."""
        if self.team.sharded:
            for name, tensor in self.head.state_dict().items():
                gathered = whole(tensor)
                if self._twin is not None:
                    self._twin.state_dict()[name].copy_(gathered)
        return self._twin or self.head

    def validate(self) -> dict[str, float]:
        with self.parallel.gathered(), self._autocast():
            return validate(self.objective, self._packs(self._own_runs(self.packer.held_out.tolist(), None)), self.team)

    def _own_runs(self, numbers: Sequence[int], step: int | None) -> list[list[Piece]]:
        return self.packer.plan(share_of(numbers, self.packer.lengths, self.team.index, self.team.count), step)

    def _packs(self, runs: list[list[Piece]]) -> Iterator[Pack]:
        return self.packer.packs(runs, self.target.info.width, self.team.device)

    def _autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.team.device.type, torch.bfloat16, enabled=self.mixed)
