"""Build a copy of the target that skips some layers and shares all of its weights."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from specdec.errors import SpecdecError
from specdec.target.fused_body import FusedBody
from specdec.target.info import TargetInfo
from specdec.target.model import Target


def require_skippable(info: TargetInfo) -> None:
    """Raise an error if the target's layers share keys and values, so none can be skipped."""
    if num_shared := getattr(info.config, "num_kv_shared_layers", 0):
        raise SpecdecError(
            f"The last {num_shared} layers of {info.name} reuse others' keys, so none can be "
            "skipped. Use ngram."
        )


def without_layers(target: Target, skipped: Sequence[int]) -> Target:
    """Return a shallow copy of the target that skips these layers. The target is unchanged."""
    return _copy_without_layers(target, target.info.layers, skipped)


def _copy_without_layers(module: Any, num_layers: int, skipped: Sequence[int]) -> Any:
    """Shallow-copy `module` down to its list of decoder layers, and disable the `skipped` ones."""
    copied = copy.copy(module)
    copied._modules = dict(module._modules)
    for name, child in module.named_children():
        if isinstance(module, FusedBody) and child is module.layers:
            # Fused layers know their own index, so the skipped ones can simply be left out.
            copied._modules[name] = nn.ModuleList(
                layer for index, layer in enumerate(child) if index not in skipped
            )
        elif isinstance(child, nn.ModuleList) and len(child) == num_layers:
            copied._modules[name] = nn.ModuleList(
                _SkippedLayer() if index in skipped else layer for index, layer in enumerate(child)
            )
        elif name in ("body", "decoder"):
            copied._modules[name] = _copy_without_layers(child, num_layers, skipped)
    return copied


class _SkippedLayer(nn.Module):
    """Takes the place of a Hugging Face decoder layer, and does nothing."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        """Return the hidden states unchanged."""
        return hidden_states
