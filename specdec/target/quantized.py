"""Quantised checkpoints: which ones our decoder loads, and single weights to plain numbers and back."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo

EXPANDED = ("mxfp4", "fp8")
RENAMED_SCALES = {r"\.weight_scale$": ".weight_scale_inv"}
"""ModelOpt and compressed-tensors store the same FP8 numbers as transformers does, with another name for the scale."""
FP8 = torch.float8_e4m3fn
SCALES = ("_scale_inv", "_scale")
"""What follows a weight's name in that of its scale. Both multiply it."""
OTHER_SCALES = ("weight_scale_2", "input_scale", "activation_scale", ".k_scale", ".v_scale")
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def is_renamed_fp8(info: TargetInfo) -> bool:
    settings = info.quantization_settings
    if info.quantization == "modelopt":
        return settings.get("quant_algo") == "FP8"
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    eight_bit = {(each.get("type"), each.get("num_bits")) for each in groups} == {("float", 8)}
    altered = settings.get("transform_config") or settings.get("sparsity_config")
    return info.quantization == "compressed-tensors" and eight_bit and not altered


def expanding_settings(info: TargetInfo) -> dict[str, Any] | None:
    """The settings under which transformers expands the weights as it loads them, if it can."""
    if is_renamed_fp8(info):
        return {"quant_method": "fp8", "dequantize": True}
    return info.quantization_settings | {"dequantize": True} if info.quantization in EXPANDED else None


def quantization_obstacle(info: TargetInfo) -> str | None:
    """Transformers would only warn, and read the quantised numbers as if they were the weights."""
    if info.quantization in (None, "bitsandbytes", *AUTO_QUANTIZER_MAPPING) or is_renamed_fp8(info):
        return None
    method = " ".join(filter(None, [info.quantization, info.quantization_settings.get("quant_algo")]))
    return f"it is quantised with {method}, which transformers cannot load"


def expanded(tensors: Mapping[str, Tensor], info: TargetInfo) -> dict[str, Tensor]:
    """The same tensors without their scales. FP8 and NVFP4 weights become bfloat16."""
    weights = {name: tensor for name, tensor in tensors.items() if not name.endswith((*SCALES, *OTHER_SCALES))}
    return {name: _expand(name, tensors, info) for name in weights}


def _expand(name: str, tensors: Mapping[str, Tensor], info: TargetInfo) -> Tensor:
    weight, scale = tensors[name], _scale_name(name, tensors)
    if weight.is_floating_point() and weight.itemsize > 1:
        return weight
    if weight.dtype == FP8 and scale and tensors[scale].is_floating_point():
        return (weight.float() * _spread(tensors[scale].float(), weight, info)).bfloat16()
    if weight.dtype == torch.uint8 and scale and f"{scale}_2" in tensors:
        # Each byte holds two numbers, the earlier in its low half. Their highest bit is the sign.
        values = torch.tensor([sign * value for sign in (1, -1) for value in FP4_VALUES])
        numbers = values[torch.stack([weight & 15, weight >> 4], -1).int()].view(*tensors[scale].shape, -1)
        return (numbers * (tensors[scale].float() * tensors[f"{scale}_2"])[..., None]).flatten(1).bfloat16()
    raise SpecdecError(
        f"{name} of {info.name} is quantised in a way that specdec cannot expand. Use a checkpoint that has this "
        "tensor in plain numbers, FP8 or ModelOpt's NVFP4."
    )


def like_originals(tensors: Mapping[str, Tensor], saved: Mapping[str, Tensor], info: TargetInfo) -> dict[str, Tensor]:
    """Plain tensors in the types of the `saved` ones. Those that were FP8 get new scales."""
    converted = {}
    for name, tensor in tensors.items():
        if scale := _scale_name(name, saved):
            if saved[name].dtype != FP8:
                raise SpecdecError(f"specdec cannot write {name} back in four bits. Use the target's FP8 checkpoint.")
            converted[scale] = _scales(tensor.float(), saved[scale], info)
            limit = torch.finfo(FP8).max
            tensor = (tensor.float() / _spread(converted[scale].float(), tensor, info)).clamp(-limit, limit)
        converted[name] = tensor.to(saved[name].dtype)
    return converted


def _scale_name(name: str, tensors: Mapping[str, Tensor]) -> str | None:
    return next((name + ending for ending in SCALES if name + ending in tensors), None)


def _block(scale: Tensor, weight: Tensor, info: TargetInfo) -> tuple[int, int]:
    """The rows and columns that share a scale. The last block may be cut short, so only the config is sure to say."""
    if stated := info.quantization_settings.get("weight_block_size"):
        return stated[0], stated[1]
    rows, columns = scale.reshape(len(scale) if scale.ndim else 1, -1).shape
    return -(-weight.shape[0] // rows), -(-weight.shape[1] // columns)


def _spread(scale: Tensor, weight: Tensor, info: TargetInfo) -> Tensor:
    """The scale of each of the weight's numbers."""
    (rows, columns), (height, width) = _block(scale, weight, info), weight.shape
    return scale.view(-(-height // rows), -1)[torch.arange(height) // rows][:, torch.arange(width) // columns]


def _scales(weight: Tensor, old: Tensor, info: TargetInfo) -> Tensor:
    largest = F.max_pool2d(weight.abs()[None], _block(old, weight, info), ceil_mode=True)
    scales = (largest / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    if info.quantization_settings.get("scale_fmt") == "ue8m0":
        scales = scales.log2().ceil().exp2()  # Its kernels take powers of two.
    return scales.view(old.shape).to(old.dtype)
