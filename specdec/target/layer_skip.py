"""A target that passes over some of its layers, and shares every weight with the whole one."""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from specdec.errors import SpecdecError
from specdec.target.fused_body import FusedBody
from specdec.target.info import TargetInfo
from specdec.target.model import Target


def require_skippable(info: TargetInfo) -> None:
    if shared := getattr(info.config, "num_kv_shared_layers", 0):
        raise SpecdecError(
            f"The last {shared} layers of {info.name} reuse others' keys, so none can be skipped. Use ngram."
        )


def without_layers(target: Target, skipped: Sequence[int]) -> Target:
    """A shallow copy of the target, whose `skipped` layers pass their input on. The target itself is unchanged."""
    return _twin(target, target.info.layers, skipped)


def _twin(module: Any, layers: int, skipped: Sequence[int]) -> Any:
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for name, child in module.named_children():
        if isinstance(module, FusedBody) and child is module.layers:
            twin._modules[name] = nn.ModuleList(layer for n, layer in enumerate(child) if n not in skipped)
        elif isinstance(child, nn.ModuleList) and len(child) == layers:
            twin._modules[name] = nn.ModuleList(_Bypass() if n in skipped else layer for n, layer in enumerate(child))
        elif name in ("body", "decoder"):
            twin._modules[name] = _twin(child, layers, skipped)
    return twin


class _Bypass(nn.Module):
    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states
