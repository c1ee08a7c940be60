"""The loss against the target's distribution, in chunks, so that all logits never exist at once.

`p` is the label distribution and `q` is the head's.

Shapes: R rows, H the size of the head's readout, V draft vocabulary size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from specdec.errors import SpecdecError
from specdec.ops.cpu_linear import in_few_shapes
from specdec.ops.sampling import best
from specdec.support.compiling import compile_fullgraph, mark_dynamic
from specdec.support.plugins import PLUGIN, load_plugin

CHUNK_LOGITS = {"cpu": 2**21, "other": 2**27}
"""The number of logits in a chunk, by type of device. A CPU is fastest when they stay near its
caches, and a GPU with a few large launches."""
MIN_CHUNK_ROWS = 64
"""A chunk with fewer rows would spend its time reading the output layer."""
MIN_PROBABILITY = 1e-30
"""Probabilities are clamped to this before their logarithm is taken."""

LabelFunction = Callable[[slice], Tensor]
"""Maps a slice of the rows to their labels: float32 probabilities, [rows, V]."""
LossFunction = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps logits and labels [rows, V], and weights [rows], to the weighted sum of the rows' losses and
its gradient with respect to the logits."""


def row_chunks(num_rows: int, vocab_size: int, device: torch.device) -> list[slice]:
    """Split `num_rows` into slices that each have about `CHUNK_LOGITS` logits on `device`."""
    max_logits = CHUNK_LOGITS.get(device.type, CHUNK_LOGITS["other"])
    size = max(MIN_CHUNK_ROWS, max_logits // vocab_size)
    return [slice(start, start + size) for start in range(0, num_rows, size)]


def label_probs(target_logits: Tensor, greedy_weight: float) -> Tensor:
    """Return the target's distribution, with `greedy_weight` of its mass moved to its top token."""
    p = target_logits.softmax(-1, dtype=torch.float32)
    if not greedy_weight:
        return p
    top_token = best(target_logits)[..., None]
    moved_mass = torch.full_like(top_token, greedy_weight, dtype=p.dtype)
    return p.mul_(1 - greedy_weight).scatter_add_(-1, top_token, moved_mass)


def kl_divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return KL(target, head) for each row, in float32, from the head's and the target's logits."""
    log_p = target_logits.float().log_softmax(-1)
    p = log_p.exp()
    return (p * log_p).sum(-1) - (p * logits.float().log_softmax(-1)).sum(-1)


def kl_loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted sum of KL(p, softmax(logits)) over rows, and its gradient in `logits`."""
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    row_losses = p.clamp(min=MIN_PROBABILITY).log_().sub_(log_q).mul_(p).sum(-1)
    total = torch.dot(row_losses, weights)
    gradient = log_q.exp_().sub_(p).mul_(weights[:, None])  # That of KL(p, q) is q - p.
    return total, gradient.to(logits.dtype)


def l1_row_losses(logits: Tensor, p: Tensor) -> Tensor:
    """Return, for each row, 0.9 of the L1 distance of softmax(logits) from `p` plus 0.1 of the KL.

    Draft tokens are accepted at one minus half the L1 distance. Its gradient vanishes far from
    `p`, which is why some KL divergence is added.
    """
    log_q = logits.log_softmax(-1)
    l1_term = 0.9 * (log_q.exp() - p).abs().sum(-1)
    kl_term = 0.1 * (p * (p.clamp(min=MIN_PROBABILITY).log() - log_q)).sum(-1)
    return l1_term + kl_term


def compiled_kl_loss() -> LossFunction:
    """Return `kl_loss` under torch.compile, set up to compile once for any number of rows."""
    function = compile_fullgraph(kl_loss)

    def loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        # `weights` is a view of a longer tensor, whose size and alignment would cause recompiles.
        return function(
            mark_dynamic(logits, 0), mark_dynamic(p, 0), mark_dynamic(weights.clone(), 0)
        )

    return loss


def named_loss(name: str) -> LossFunction:
    """Return the loss function that `train.loss` names: `kl`, `l1` or a plugin's `module:Name`.

    A plugin takes float32 logits and labels, [rows, V] each, and returns each row's loss. Its
    gradient comes from autograd.
    """
    if name == "kl":
        return kl_loss
    if name != "l1" and not PLUGIN.fullmatch(name):
        raise SpecdecError(
            f"train.loss is '{name}'. Use kl or l1, or name a function of your own as module:Name."
        )
    compute_row_losses = l1_row_losses if name == "l1" else load_plugin(name)
    if not callable(compute_row_losses):
        raise SpecdecError(
            f"train.loss {name} is not a function. Name one that takes logits and labels."
        )

    def loss(logits: Tensor, p: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            logits = logits.detach().requires_grad_()
            row_losses = compute_row_losses(logits.float(), p)
            if getattr(row_losses, "shape", None) != weights.shape or not row_losses.requires_grad:
                raise SpecdecError(
                    f"train.loss {name} must return a tensor with a differentiable value for "
                    "each row."
                )
            total = (row_losses * weights).sum()
        return total.detach(), torch.autograd.grad(total, logits)[0]

    return loss


def chunked_loss(
    states: Tensor,
    output_weights: Sequence[Tensor],
    labels: LabelFunction,
    weights: Tensor,
    loss: LossFunction = kl_loss,
) -> Tensor:
    """Apply the output layer and `loss` to `states` [R, H] chunk by chunk, and return the total.

    `output_weights` are the column blocks of the output matrix [V, H], and `weights` [R] weigh the
    rows. The result is differentiable in `states` and `output_weights`.
    """
    return _ChunkedLoss.apply(states, labels, weights, loss, *output_weights)


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    """Return `x @ matrix`. In bfloat16 on a CPU, rows are padded so that few kernels are built."""
    if x.is_cpu and x.dtype == torch.bfloat16:
        return in_few_shapes(lambda rows: rows @ matrix, x)
    return x @ matrix


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradient in the forward pass, so logits are not kept or recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        labels: LabelFunction,
        weights: Tensor,
        loss: LossFunction,
        *blocks: Tensor,
    ) -> Tensor:
        """Return the total loss, and save its gradients in `states` and the matrix's `blocks`."""
        device = states.device
        dtype = states.dtype
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        if len(blocks) > 1:
            matrix = torch.cat([block.to(dtype) for block in blocks], 1)
        else:
            matrix = blocks[0].to(dtype)
        block_sizes = [block.shape[1] for block in blocks]
        total = weights.new_zeros(())
        state_grad = torch.empty_like(states)
        block_grads = [torch.zeros_like(block) if block.requires_grad else None for block in blocks]
        for chunk in row_chunks(len(states), len(matrix), device):
            inputs = states[chunk].to(dtype)
            # The logits get no name, so that they are freed as soon as the loss returns.
            chunk_loss, logit_grad = loss(_product(inputs, matrix.T), labels(chunk), weights[chunk])
            total += chunk_loss
            state_grad[chunk] = _product(logit_grad, matrix)
            for grad, block_inputs in zip(block_grads, inputs.split(block_sizes, 1), strict=True):
                if grad is not None:
                    grad += logit_grad.T @ block_inputs
        ctx.save_for_backward(state_grad, *block_grads)
        return total

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients that `forward` saved, scaled by `output_grad`."""
        state_grad, *block_grads = ctx.saved_tensors
        scaled = [None if grad is None else grad * output_grad for grad in block_grads]
        return state_grad * output_grad, None, None, None, *scaled
