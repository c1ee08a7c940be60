"""Train a converted head briefly to give the outputs of the head that it was converted from."""

import random
import time
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from specdec.support.terminal import progress_bar
from specdec.train.convert.fold import rms
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import Objective

LEARNING_RATE = 2e-3
"""The peak size of a step, as a share of each tensor's RMS."""
MAX_EPOCHS = 8
"""More passes over the same few completions gain little."""
WARMUP_STEPS = 5


class LogitError:
    """The squared difference of two heads' logits, less its mean, for heads of one output layer.

    It is computed from their readouts. That is cheaper than the KL divergence, which needs the
    logits themselves, and it overfits less on a few completions.
    """

    def __init__(self, student: Objective, teacher: Objective, packs: Sequence[Pack]) -> None:
        self.student = student
        self.packs = packs
        (output_weight,) = teacher.head.output_weights()
        covariance = torch.cov(output_weight.detach().T)
        self._covariance = covariance / covariance.diagonal().mean()
        self._teacher_readout = cache(lambda index: teacher.unroll(packs[index])[0])

    def __call__(self, index: int) -> Tensor:
        """Return the mean error over the rows of the pack with this index."""
        with torch.no_grad():
            wanted = self._teacher_readout(index)
        difference = self.student.unroll(self.packs[index])[0] - wanted
        return (difference @ self._covariance * difference).mean()


def distill(
    student: Objective,
    teacher: Objective,
    packs: Sequence[Pack],
    held_out: Sequence[Pack],
    deadline: float,
) -> None:
    """Train the student's head until `deadline`, and undo that unless `held_out` shows a gain."""
    if time.perf_counter() >= deadline:
        return
    error = LogitError(student, teacher, [*packs, *held_out])

    @torch.no_grad()
    def held_out_error() -> float:
        """Return the summed error of the held-out packs."""
        return sum(float(error(len(packs) + index)) for index in range(len(held_out)))

    start = time.perf_counter()
    error_before = held_out_error()
    weights_before = {name: tensor.clone() for name, tensor in student.head.state_dict().items()}
    _train(error, len(packs), deadline - (time.perf_counter() - start))
    if not held_out_error() < error_before:
        student.head.load_state_dict(weights_before)


@torch.enable_grad()
def _train(error: LogitError, num_packs: int, deadline: float) -> None:
    """Train on the first `num_packs` packs, at a rate that reaches 0 as time or epochs run out."""
    # Folding the norms leaves tensors of very different sizes, so each has its own rate.
    groups = [
        {"params": [parameter], "size": float(rms(parameter.detach().flatten()))}
        for parameter in error.student.head.parameters()
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95))
    rng = random.Random(0)
    order = [index for _ in range(MAX_EPOCHS) for index in rng.sample(range(num_packs), num_packs)]
    start = time.perf_counter()
    with progress_bar(total=100, desc="Distilling", unit="%") as bar:
        for step, index in enumerate(order):
            now = time.perf_counter()
            if now >= deadline:
                break
            progress = max(step / len(order), (now - start) / (deadline - start))
            rate = LEARNING_RATE * min((step + 1) / WARMUP_STEPS, 1 - progress)
            for group in optimizer.param_groups:
                group["lr"] = rate * group["size"]
            error(index).backward()
            optimizer.step()
            optimizer.zero_grad()
            bar.update(int(100 * progress) - bar.n)
        bar.update(100 - bar.n)
