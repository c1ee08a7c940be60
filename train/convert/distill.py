"""Train a converted head briefly to give the outputs of the head that it was converted from.

Shapes: R rows, which are anchors at each depth, and H the head's hidden size.
"""

import random
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.support.terminal import progress_bar
from specdec.train.data.packing import Pack
from specdec.train.objectives.base import Objective
from specdec.train.objectives.loss import chunked_loss

LEARNING_RATE = 3e-3
"""The peak size of a step, as a share of each tensor's RMS."""
MAX_EPOCHS = 8
"""More passes over the same few completions gain nothing."""
WARMUP_STEPS = 5


def distill(
    student: Objective,
    teacher: Objective,
    packs: Sequence[Pack],
    held_out: Sequence[Pack],
    deadline: float,
) -> None:
    """Train the student's head until `deadline`, and undo that unless `held_out` shows a gain."""
    head = student.head
    start = time.perf_counter()
    with torch.no_grad():
        held_out_states = [teacher.unroll(pack)[0] for pack in held_out]

    @torch.no_grad()
    def held_out_loss() -> float:
        """Return the loss over all held-out rows."""
        pairs = zip(held_out, held_out_states, strict=True)
        return sum(float(_loss(student, pack, states)) for pack, states in pairs)

    loss_before = held_out_loss()
    weights_before = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    _train(student, teacher, packs, deadline - (time.perf_counter() - start))
    if not held_out_loss() < loss_before:
        head.load_state_dict(weights_before)


def _train(student: Objective, teacher: Objective, packs: Sequence[Pack], deadline: float) -> None:
    """Take a step for each pack, with a learning rate that reaches 0 as time or epochs run out."""
    head = student.head
    for weight in head.output_weights():
        weight.requires_grad_(False)
    parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
    # Folding the norms leaves tensors of very different sizes, so each has its own rate.
    groups = [
        {"params": [parameter], "size": float(parameter.detach().square().mean().sqrt())}
        for parameter in parameters
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95))
    rng = random.Random(0)
    steps = [pack for _ in range(MAX_EPOCHS) for pack in rng.sample(list(packs), len(packs))]
    start = time.perf_counter()
    for step, pack in enumerate(progress_bar(steps, desc="Converting", unit="step")):
        now = time.perf_counter()
        if now >= deadline:
            break
        progress = max(step / len(steps), (now - start) / (deadline - start))
        rate = LEARNING_RATE * min((step + 1) / WARMUP_STEPS, 1 - progress)
        for group in optimizer.param_groups:
            group["lr"] = rate * group["size"]
        with torch.no_grad():
            teacher_states, _ = teacher.unroll(pack)
        (_loss(student, pack, teacher_states) / len(teacher_states)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _loss(student: Objective, pack: Pack, teacher_states: Tensor) -> Tensor:
    """Return the summed divergence of the student's drafts from those of `teacher_states`."""
    states, _ = student.unroll(pack)
    head = student.head
    return chunked_loss(
        states,
        head.output_weights(),
        lambda rows: head.output_layer(teacher_states[rows]).softmax(-1),
        torch.ones_like(states[:, 0]),
    )
