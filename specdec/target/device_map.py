"""Split the layers of a target that is too large for one GPU over several.

Everything else, including attention and the KV cache, stays on the first GPU. So no other module
needs to know where a layer is.
"""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from specdec.ops.attention import PLAIN, Attend, Recurrence, Scoring
from specdec.target.hf_body import find_layer_stacks, get_decoder
from specdec.target.hf_model import auto_class
from specdec.target.info import TargetInfo

MAX_MEMORY_FRACTION = 0.85
"""The share of each further GPU that layers may fill. The rest is for a prefill's activations."""


def empty_model(info: TargetInfo) -> PreTrainedModel:
    """Build the target's Hugging Face model on the meta device: its shapes, without weights."""
    config = copy.deepcopy(info.causal_config)
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=False)


def device_map(
    info: TargetInfo, dtype: torch.dtype, devices: Sequence[torch.device]
) -> dict[str, torch.device]:
    """Return a transformers `device_map` that shares the layers evenly among `devices[1:]`.

    The first device takes all other modules, and the early layers that fit nowhere else. That
    leaves most of it to the KV cache and the draft head.
    """
    model = empty_model(info)
    stacks = find_layer_stacks(get_decoder(model), info.layers)
    layers = list(stacks[0]) if stacks else []
    max_layers_per_device = math.ceil(info.layers / (len(devices) - 1))
    layer_devices: dict[nn.Module, torch.device] = {}
    # Fill the devices from the last to the second, with the layers from the last to the first.
    for device in reversed(devices[1:]):
        free_bytes = MAX_MEMORY_FRACTION * _total_memory(device)
        for _ in range(min(max_layers_per_device, len(layers))):
            num_parameters = sum(parameter.numel() for parameter in layers[-1].parameters())
            layer_bytes = dtype.itemsize * num_parameters
            if free_bytes < layer_bytes:
                break
            layer_devices[layers.pop()] = device
            free_bytes -= layer_bytes
    return _build_device_map("", model, layer_devices, devices[0])


def _build_device_map(
    name: str,
    module: nn.Module,
    layer_devices: Mapping[nn.Module, torch.device],
    default_device: torch.device,
) -> dict[str, torch.device]:
    """Return the `device_map` entries that cover `module`, whose full name is `name`.

    The layers in `layer_devices` go to their devices, and everything else to `default_device`.
    """
    if module in layer_devices:
        return {name: layer_devices[module]}
    if not any(descendant in layer_devices for descendant in module.modules()):
        return {name: default_device}
    direct_tensors = [
        *module.named_parameters(name, recurse=False),
        *module.named_buffers(name, recurse=False),
    ]
    entries = {tensor_name: default_device for tensor_name, _ in direct_tensors}
    for child_name, child in module.named_children():
        full_name = f"{name}.{child_name}".lstrip(".")
        entries |= _build_device_map(full_name, child, layer_devices, default_device)
    return entries


def is_multi_device(model: PreTrainedModel) -> bool:
    """Return whether the model's parameters are on more than one device."""
    return len({parameter.device for parameter in model.parameters()}) > 1


def _total_memory(device: torch.device) -> int:
    """Return a GPU's total memory in bytes."""
    return torch.cuda.get_device_properties(device).total_memory


class CrossDeviceAttend:
    """An `Attend` for layers on any GPU, which runs `attend` on `device`, where the KV cache is."""

    def __init__(self, attend: Attend, device: torch.device) -> None:
        self._attend = attend
        self._device = device

    def __call__(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring = PLAIN
    ) -> Tensor:
        """Compute attention on the KV cache's device, and return the output on that of `q`."""
        if scoring.sinks is not None:
            scoring = scoring._replace(sinks=scoring.sinks.to(self._device))
        queries, keys, values = (tensor.to(self._device) for tensor in (q, k, v))
        return self._attend(layer, queries, keys, values, scoring).to(q.device)

    def recur(self, layer: int, recurrence: Recurrence, inputs: list[Tensor]) -> Tensor:
        """Run a recurrence on its layer's own device, where its weights and its state are."""
        return self._attend.recur(layer, recurrence, inputs)
