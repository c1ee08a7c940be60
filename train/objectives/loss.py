"""The loss against the target's distribution, in chunks, so that all logits never exist at once.

Shapes: R rows, H width, V draft vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops.cpu_linear import in_few_shapes
from specdec.ops.sampling import best
from specdec.support.compiling import compiled, varying
from specdec.support.plugins import PLUGIN, load_plugin

CHUNK_LOGITS = {"cpu": 2**21, "other": 2**27}
"""Logits in a chunk. A CPU is fastest when they stay near its caches, a GPU with few large launches."""
MINIMUM_ROWS = 64
"""Fewer would spend their time reading the output layer."""

Teacher = Callable[[slice], Tensor]
"""A range of rows to their labels: float32 probabilities, [rows, V]."""
Loss = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Logits and labels [rows, V], and weights [rows], to the weighted sum and its gradient with respect to the logits."""
TINY = 1e-30


def chunks(rows: int, vocabulary: int, device: torch.device) -> list[slice]:
    size = max(MINIMUM_ROWS, CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["other"]) // vocabulary)
    return [slice(start, start + size) for start in range(0, rows, size)]


def label_probs(target_logits: Tensor, greedy_weight: float) -> Tensor:
    """The target's distribution, with `greedy_weight` of its mass moved to its best token."""
    p = target_logits.softmax(-1, dtype=torch.float32)
    if not greedy_weight:
        return p
    token = best(target_logits)[..., None]
    return p.mul_(1 - greedy_weight).scatter_add_(-1, token, torch.full_like(token, greedy_weight, dtype=p.dtype))


def divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """KL(target, draft) for each row. Always in float32."""
    log_p = teacher_logits.float().log_softmax(-1)
    p = log_p.exp()
    return (p * log_p).sum(-1) - (p * logits.float().log_softmax(-1)).sum(-1)


def kl_loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of KL(p, q) with respect to the logits is q - p."""
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    total = torch.dot(p.clamp(min=TINY).log_().sub_(log_q).mul_(p).sum(-1), weights)
    return total, log_q.exp_().sub_(p).mul_(weights[:, None]).to(logits.dtype)


def l1_rows(logits: Tensor, p: Tensor) -> Tensor:
    """Drafts are accepted at one minus half the L1 distance. Its gradient vanishes far from `p`, so some KL stays."""
    log_q = logits.log_softmax(-1)
    return 0.9 * (log_q.exp() - p).abs().sum(-1) + 0.1 * (p * (p.clamp(min=TINY).log() - log_q)).sum(-1)


def compiled_kl_loss() -> Loss:
    """`kl_loss`, compiled once for any number of rows."""
    function = compiled(kl_loss)

    def loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        # The weights are a part of a longer tensor, whose size and alignment would each make a variant.
        return function(varying(logits, 0), varying(p, 0), varying(weights.clone(), 0))

    return loss


def named_loss(name: str) -> Loss:
    """Ours, or a user's function of float32 logits and labels, [rows, V] each, that returns each row's loss."""
    if name == "kl":
        return kl_loss
    if name != "l1" and not PLUGIN.fullmatch(name):
        raise SpecdecError(f"train.loss is '{name}'. Use kl or l1, or name a function of your own as module:Name.")
    of_rows = l1_rows if name == "l1" else load_plugin(name)
    if not callable(of_rows):
        raise SpecdecError(f"train.loss {name} is not a function. Name one that takes logits and labels.")

    def loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            losses = of_rows(logits.float(), p)
            if getattr(losses, "shape", None) != weights.shape or not losses.requires_grad:
                raise SpecdecError(f"train.loss {name} must return a tensor with a differentiable value for each row.")
            total = (losses * weights).sum()
        return total.detach(), torch.autograd.grad(total, logits)[0]

    return loss


def chunked_loss(
    states: Tensor, output_weights: Sequence[Tensor], teacher: Teacher, weights: Tensor, loss: Loss = kl_loss
) -> Tensor:
    """The sum of `weights` [R] times the loss of `states` [R, H], read through the parts of a matrix [V, H]."""
    return _ChunkedLoss.apply(states, teacher, weights, loss, *output_weights)


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    return in_few_shapes(lambda rows: rows @ matrix, x) if x.is_cpu and x.dtype == torch.bfloat16 else x @ matrix


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradient is taken at once, so its logits are neither kept nor computed twice."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, teacher: Teacher, weights: Tensor, loss: Loss, *parts: Tensor) -> Tensor:
        device = states.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else states.dtype
        matrix = torch.cat([part.to(dtype) for part in parts], 1) if len(parts) > 1 else parts[0].to(dtype)
        total = weights.new_zeros(())
        state_grad = torch.empty_like(states)
        part_grads = [torch.zeros_like(part) if part.requires_grad else None for part in parts]
        for chunk in chunks(len(states), len(matrix), device):
            inputs = states[chunk].to(dtype)
            value, logit_grad = loss(_product(inputs, matrix.T), teacher(chunk), weights[chunk])
            total += value
            state_grad[chunk] = _product(logit_grad, matrix)
            for grad, read in zip(part_grads, inputs.split([part.shape[1] for part in parts], 1), strict=True):
                if grad is not None:
                    grad += logit_grad.T @ read
        ctx.save_for_backward(state_grad, *part_grads)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        state_grad, *part_grads = ctx.saved_tensors
        return state_grad * grad, None, None, None, *(None if own is None else own * grad for own in part_grads)
