"""The loss against the target's distribution, in chunks, so that all logits never exist at once.

Shapes: R rows, H width, V draft vocabulary.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_LOGITS = {"cpu": 2**22, "other": 2**27}
"""Logits in a chunk. A CPU is fastest when they stay near its caches, a GPU with few large launches."""
MINIMUM_ROWS = 64
"""Fewer would spend their time reading the output layer."""

Teacher = Callable[[slice], Tensor]
"""A range of rows to their labels: float32 probabilities, [rows, V]."""


def chunks(rows: int, vocabulary: int, device: torch.device) -> list[slice]:
    size = max(MINIMUM_ROWS, CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["other"]) // vocabulary)
    return [slice(start, start + size) for start in range(0, rows, size)]


def label_probs(target_logits: Tensor, greedy_weight: float) -> Tensor:
    """The target's distribution, with `greedy_weight` of its mass moved to its best token."""
    p = target_logits.float().softmax(-1)
    if not greedy_weight:
        return p
    best = p.argmax(-1, keepdim=True)
    return (p * (1 - greedy_weight)).scatter_add_(-1, best, torch.full_like(best, greedy_weight, dtype=p.dtype))


def divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(target, draft) for each row. Always in float32."""
    log_p = teacher_logits.float().log_softmax(-1)
    p = log_p.exp()
    return (p * log_p).sum(-1) - (p * logits.float().log_softmax(-1)).sum(-1)


def chunked_divergence(states: Tensor, output_weight: Tensor, teacher: Teacher, weights: Tensor) -> Tensor:
    """The sum of `weights` [R] times the divergence of `states` [R, H] read through `output_weight` [V, H]."""
    return _ChunkedDivergence.apply(states, output_weight, teacher, weights)


class _ChunkedDivergence(torch.autograd.Function):
    """Each chunk's gradient is taken at once, so its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, output_weight: Tensor, teacher: Teacher, weights: Tensor) -> Tensor:
        device = states.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else states.dtype
        matrix = output_weight.to(dtype)
        total = weights.new_zeros(())
        state_grad = torch.empty_like(states)
        weight_grad = torch.zeros_like(output_weight) if ctx.needs_input_grad[1] else None
        for chunk in chunks(len(states), len(matrix), device):
            inputs, scale = states[chunk].to(dtype), weights[chunk]
            p = teacher(chunk)
            log_q = F.linear(inputs, matrix).float().log_softmax(-1)
            total += ((p.xlogy(p).sum(-1) - (p * log_q).sum(-1)) * scale).sum()
            # The divergence's gradient with respect to the logits is q - p.
            logit_grad = log_q.exp_().sub_(p).mul_(scale[..., None]).to(dtype)
            state_grad[chunk] = logit_grad @ matrix
            if weight_grad is not None:
                weight_grad += logit_grad.T @ inputs
        ctx.save_for_backward(state_grad, weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        state_grad, weight_grad = ctx.saved_tensors
        return state_grad * grad, None if weight_grad is None else weight_grad * grad, None, None
