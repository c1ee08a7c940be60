"""One optimiser step, and one validation: float32 weights under autocast, on any number of processes."""

import math
import random
from collections import ChainMap
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.support.hardware import has_native_bfloat16
from specdec.support.threads import side_threads
from specdec.target.model import Target
from specdec.train.data.packing import Chunk, Loaded, Pack, Packer
from specdec.train.data.sampler import share_of
from specdec.train.distributed import Distributed
from specdec.train.fit.compile import apply_activation_checkpointing, apply_compile, apply_padding
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.optimizer import new_optimizers
from specdec.train.fit.parallel import Parallel, whole
from specdec.train.fit.validation import validate
from specdec.train.objectives import objective_class
from specdec.train.objectives.loss_vocab import draw_loss_vocabulary
from specdec.train.recipe import Recipe


class TrainStep:
    """A head with its objective and optimisers. `counts` are the token counts that choose its vocabulary."""

    def __init__(
        self, recipe: Recipe, dist: Distributed, target: Target, plan: HeadPlan, packer: Packer, counts: Tensor
    ) -> None:
        self.keys, self.dist, self.target, self.packer = recipe.train, dist, target, packer
        head, vocabulary = plan.build(target, counts)
        self.head = head.to(dist.device)
        self._twin = plan.build(target, counts)[0] if dist.sharded and dist.is_main else None
        # float16 would need loss scaling, so anything but native bfloat16 trains in float32.
        self.mixed = target.dtype == torch.bfloat16 and has_native_bfloat16(dist.device)
        self._vocabulary, self._counts = vocabulary.cpu(), counts
        self.objective = objective_class(head)(self.head, vocabulary, target, recipe)
        if self.keys.compiles_on(dist.device.type):
            apply_compile(self.head)
        if self.mixed and dist.device.type == "cpu":
            apply_padding(self.head)
        if self.keys.checkpoint_activations:
            apply_activation_checkpointing(self.head)
        self.parallel = Parallel(self.objective, dist)
        self.optimizers = new_optimizers(self.head, self.keys, torch.bfloat16 if self.mixed else torch.float32)
        self._loader = side_threads("loader", cores=1 if dist.device.type == "cpu" else torch.get_num_threads())
        self._coming: dict[tuple[int, ...], Future[tuple[Loaded, Tensor | None]]] = {}

    def load_ahead(self, batch: Sequence[int], number: int) -> None:
        """Start reading what that step will need, in the background."""
        self._coming[number, *batch] = self._loader.submit(self._load, batch, number)

    def step(self, batch: Sequence[int], number: int, lr: float) -> dict[str, float]:
        """The gradient is the mean over the batch's anchors, however they are shared out."""
        coming = self._coming.pop((number, *batch), None)
        loaded, covered = coming.result() if coming else self._load(batch, number)
        weight = 1 / self.packer.anchors_in(batch)
        self.objective.step, self.objective.step_seed = number, self._seed(number)
        if covered is not None:
            self.objective.cover(covered)
        if not loaded.micro_batches:
            # Every process must take part in averaging the gradients, so one with no sample runs a weightless one.
            loaded, weight = loaded._replace(micro_batches=self.packer.plan(batch[:1], number)[:1]), 0.0
        packs, count = self._packs(loaded), len(loaded.micro_batches)
        # No name holds a pack, so that it is gone before the target reads the next ones.
        parts = [self._backward(next(packs), weight, last=index == count - 1) for index in range(count)]
        del packs
        terms = {name: torch.stack([part[name] for part in parts if name in part]).sum() for name in ChainMap(*parts)}
        norm = whole(torch.nn.utils.clip_grad_norm_(self.head.parameters(), self.keys.clip)).item()
        metrics = dict(zip(terms, self.dist.all_reduce(torch.stack(list(terms.values()))).tolist(), strict=True))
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
        if self.dist.sharded:
            for name, tensor in self.head.state_dict().items():
                gathered = whole(tensor)
                if self._twin is not None:
                    self._twin.state_dict()[name].copy_(gathered)
        return self._twin or self.head

    def validate(self) -> dict[str, float]:
        return self.judge(self.packer.plan(self._own(self.packer.held_out.tolist()), None))

    def judge(self, micro_batches: list[list[Chunk]]) -> dict[str, float]:
        """Every process must ask, each with its own packs."""
        # Its tensors differ in size from a step's, so neither could use what the allocator keeps for the other.
        torch.cuda.empty_cache()
        with self.parallel.gathered(), self.autocast():
            result = validate(self.objective, self._packs(micro_batches), self.dist)
        torch.cuda.empty_cache()
        return result

    def _backward(self, pack: Pack, weight: float, last: bool) -> dict[str, Tensor]:
        with self.parallel.accumulating(last):
            with self.autocast():
                losses = self.parallel.module(pack)
            (sum(losses.values()) * weight * self.dist.world_size).backward()
        return {name: loss.detach() * weight for name, loss in losses.items()}

    def _own(self, numbers: Sequence[int]) -> list[int]:
        return share_of(numbers, self.packer.lengths, self.dist.rank, self.dist.world_size)

    def _seed(self, number: int) -> int:
        """That of a step. It is the same in every process."""
        return random.Random(f"{self.keys.seed} {number}").getrandbits(62)

    def _load(self, batch: Sequence[int], number: int) -> tuple[Loaded, Tensor | None]:
        """This process's share of the batch, and the part of the vocabulary that the loss covers, if not all."""
        loaded, size = self.packer.load(self._own(batch), number, self.dist.device), self.keys.loss_vocab
        if size is None or size >= len(self._vocabulary):
            return loaded, None
        samples = [loaded.samples.get(each) or self.packer.samples[each] for each in batch]
        return loaded, draw_loss_vocabulary(self._vocabulary, self._counts, samples, size, self._seed(number))

    def _packs(self, plan: list[list[Chunk]] | Loaded) -> Iterator[Pack]:
        return self.packer.packs(plan, self.target.info.width, self.dist.device)

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.dist.device.type, torch.bfloat16, enabled=self.mixed)
