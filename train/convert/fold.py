"""Replace the norms of EAGLE 3.1 with the two that llama.cpp has, in closed form.

The result is close, and not exact: it takes a norm's divisor to be the same for every token.

Shapes: N tokens, H the head's hidden size, A the size of the concatenated auxiliary hidden states.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.heads.eagle3 import Eagle3Head
from specdec.target.model import Target

MIN_NORM_WEIGHT = 0.01
"""The smallest weight of the final norm that is divided by, as a share of the weights' RMS."""
RIDGE = 0.05
"""The ridge penalty, as a share of an input's squared length."""


def rms(x: Tensor) -> Tensor:
    """Return the root mean square over the last dimension, which is kept."""
    return x.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-12)


@torch.no_grad()
def fold_norms(original: Eagle3Head, target: Target, features: Tensor) -> Eagle3Head:
    """Return a head without `fc_norm` and `norm_output` that drafts nearly as `original` does.

    `features` [N, A] are auxiliary hidden states of typical tokens.
    """
    config = original.config
    tensors = {name: tensor.detach() for name, tensor in original.to_files().items()}
    changes = {"fc_norm": False, "norm_output": False}
    if config.fc_norm:
        _fold_fc_norm(original, tensors, features.float())
        changes["norm_before_fc"] = True
    if config.norm_output:
        _fold_norm_output(original, tensors)
        changes["norm_before_residual"] = True
    converted = Eagle3Head(config.model_copy(update=changes), target).to(target.device)
    converted.from_files(tensors)
    if config.fc_norm:
        _refit_fc(original, converted, features)
    return converted


def _fold_fc_norm(original: Eagle3Head, tensors: dict[str, Tensor], features: Tensor) -> None:
    """Replace the norm of each auxiliary hidden state in `tensors` with one norm over them all.

    Its weight also divides each state by the RMS that it typically has after that joint norm.
    """
    num_layers = len(original.config.taps)
    joint_weight = tensors.get("input_norm.weight", torch.ones_like(features[0]))
    by_layer = (joint_weight * features / rms(features)).chunk(num_layers, -1)
    # A median, since the states of an attention sink are larger by orders of magnitude.
    weights = [
        tensors.pop(f"fc_norm.{index}.weight") / rms(states).median()
        for index, states in enumerate(by_layer)
    ]
    tensors["input_norm.weight"] = joint_weight * torch.cat(weights)


def _fold_norm_output(original: Eagle3Head, tensors: dict[str, Tensor]) -> None:
    """Move the norm between draft steps, in `tensors`, to the start of the next step.

    With `norm_before_residual`, `hidden_norm` then does the final norm's work. Its own weight moves
    into the attention's projections, and `fc` undoes the weight that its output will now get.
    """
    final = _final_norm_weight(original)
    hidden = tensors["layers.0.hidden_norm.weight"] / rms(final)
    tensors["fc.weight"] = tensors["fc.weight"] / final[:, None]
    if original.config.norm_before_residual:
        tensors["layers.0.hidden_norm.weight"] = final * hidden
        return
    tensors["layers.0.hidden_norm.weight"] = final
    column_scales = torch.cat([torch.ones_like(hidden), hidden])  # The embedding's come first.
    for projection in "qkv":
        name = f"layers.0.self_attn.{projection}_proj.weight"
        tensors[name] = tensors[name] * column_scales


def _final_norm_weight(head: Eagle3Head) -> Tensor:
    """Return the weight of the head's final norm, with no element too near 0 to divide by."""
    weight = head.norm.weight.detach()
    return weight.abs().maximum(MIN_NORM_WEIGHT * rms(weight)).copysign(weight)


def _refit_fc(original: Eagle3Head, converted: Eagle3Head, features: Tensor) -> None:
    """Correct the converted head's `fc` by ridge regression towards the original's fused states."""
    inputs = converted.fc_input(features)
    fused = converted.fc(inputs)
    wanted = original.project(features)
    if original.config.norm_output:
        wanted = wanted / _final_norm_weight(original)
    if converted.config.norm_before_residual:
        wanted = F.normalize(wanted, dim=-1) * fused.norm(dim=-1, keepdim=True)  # Only directions.
    # Every token gets the same weight, however large its input is.
    scales = rms(inputs)
    inputs, errors = inputs / scales, (wanted - fused) / scales
    # The dual form, whose system has a row for each token, however wide the target is.
    gram = (inputs @ inputs.T).cpu().double()
    gram.diagonal().add_(RIDGE * inputs.shape[1])
    coefficients = torch.linalg.solve(gram, errors.cpu().double()).float()
    converted.fc.weight += coefficients.to(inputs.device).T @ inputs
