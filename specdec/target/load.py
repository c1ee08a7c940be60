"""Load a target's weights, and reject it unless we compute what transformers does."""

from contextlib import suppress

import torch

from specdec.errors import SpecdecError
from specdec.support.hardware import pick_device, pick_dtype
from specdec.target.check import require_exact
from specdec.target.device_map import device_map
from specdec.target.experts import loop_over_unaligned_experts
from specdec.target.hf_model import load_hf_model
from specdec.target.info import TargetInfo
from specdec.target.lora import load_adapter, merge_adapter
from specdec.target.model import Target, has_quantized_layers
from specdec.target.quantized import unsupported_quantization_reason
from specdec.target.reference import record_reference
from specdec.target.serving_files import load_chat_files, stop_tokens

MODES = ("tuned", "eager")


def load_target(
    info: TargetInfo, dtype: str = "auto", device: str = "auto", mode: str = "tuned"
) -> Target:
    """Load the target model with its adapter, and check its logits against transformers.

    `device` may list several GPUs, with commas. The `tuned` mode uses our fused kernels, and
    `eager` runs the Hugging Face modules as they are.
    """
    if mode not in MODES:
        raise SpecdecError(f"Unknown decode mode '{mode}'. Use one of: {', '.join(MODES)}.")
    devices = _parse_devices(device)
    torch_dtype = pick_dtype(dtype, devices[0])
    if reason := unsupported_quantization_reason(info):
        raise info.unsupported_error(reason)
    placement = devices[0] if len(devices) == 1 else device_map(info, torch_dtype, devices)
    model = load_hf_model(info, torch_dtype, placement)
    if not model._can_set_attn_implementation():
        raise info.unsupported_error("its attention cannot be replaced")
    loop_over_unaligned_experts(model)

    if info.adapter:
        peft_model = load_adapter(model, info.adapter)
        reference = record_reference(peft_model, info)
        if has_quantized_layers(model):
            # A merge would round the weights again, so the adapter stays beside them.
            model = peft_model.get_base_model()
        else:
            model = merge_adapter(peft_model)
    else:
        reference = record_reference(model, info)

    tokenizer = None
    # Decoding from token ids needs no tokenizer. Whatever needs text has already reported it.
    with suppress(SpecdecError):
        tokenizer = load_chat_files(info).tokenizer
    stops = stop_tokens(info, tokenizer)
    target = Target(model, info, mode == "tuned", stops, reference, tokenizer)
    target.exact_drafters = dtype == "float32"
    require_exact(target)
    return target


def _parse_devices(names: str) -> list[torch.device]:
    """Parse a comma-separated list of devices. If there are several, they must be distinct GPUs."""
    devices = [pick_device(name.strip()) for name in names.split(",")]
    are_distinct = len(set(devices)) == len(devices)
    are_gpus = all(device.type == "cuda" for device in devices)
    if len(devices) > 1 and not (are_distinct and are_gpus):
        raise SpecdecError(
            f"A target cannot be split over {names}. List distinct GPUs, as in cuda:0,cuda:1."
        )
    return devices
