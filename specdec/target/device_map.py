"""A target that is too large for one GPU: its layers go to several, and all else stays on the first.

Attention and its cache stay there too, so nothing outside this module knows where a layer is.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specdec.ops.attention import PLAIN, Attend, Recurrence, Scoring
from specdec.target.hf_body import decoder_of
from specdec.target.hf_model import auto_class
from specdec.target.info import TargetInfo

FILL = 0.85
"""The share of a further GPU's memory that layers may take. The rest is for a prefill's activations."""


def empty_model(info: TargetInfo) -> PreTrainedModel:
    """The target's shapes, without weights."""
    config = copy.deepcopy(info.causal_config)
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=False)


def device_map(info: TargetInfo, dtype: torch.dtype, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """The further devices share the layers evenly, as far as they fit. That leaves the first to the cache and head."""
    model = empty_model(info)
    stacks = [c for c in decoder_of(model).children() if isinstance(c, nn.ModuleList) and len(c) == info.layers]
    places: dict[nn.Module, torch.device] = {}
    further = [(device, FILL * _memory(device)) for device in devices[1:]]
    share = -(-info.layers // len(further))
    for layer in reversed(stacks[0] if stacks else []):
        size = dtype.itemsize * sum(parameter.numel() for parameter in layer.parameters())
        while further and (further[-1][1] < size or [*places.values()].count(further[-1][0]) == share):
            further.pop()
        if further:
            places[layer], room = further.pop()
            further.append((places[layer], room - size))

    def assign(name: str, module: nn.Module) -> dict[str, torch.device]:
        if module in places or not any(inner in places for inner in module.modules()):
            return {name: places.get(module, devices[0])}
        own = [*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False)]
        parts = (assign(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children())
        return {key: devices[0] for key, _ in own} | {key: device for part in parts for key, device in part.items()}

    return assign("", model)


def is_spread(model: PreTrainedModel) -> bool:
    return len({parameter.device for parameter in model.parameters()}) > 1


def _memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory


class AttendAt:
    """Takes a layer's queries, keys and values to where the cache is, and brings the output back."""

    def __init__(self, attend: Attend, device: torch.device) -> None:
        self._attend, self._device = attend, device

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN) -> Tensor:
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=scoring.sinks.to(self._device))
        queries, keys, values = (x.to(self._device) for x in (q, k, v))
        return self._attend(layer, queries, keys, values, scoring).to(q.device)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """A recurrent state stays with its layer, whose weights the recurrence reads."""
        return self._attend.recur(layer, recurrence, inputs)
