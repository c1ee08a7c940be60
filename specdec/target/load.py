"""Load a target's weights, and refuse it unless we compute what the stock model does."""

import copy
import logging
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from specdec.errors import SpecdecError, first_line
from specdec.support.hardware import dtype_name, pick_device, pick_dtype
from specdec.target.check import require_exact
from specdec.target.device_map import device_map
from specdec.target.info import TargetInfo, explaining_load_errors
from specdec.target.lora import apply_adapter
from specdec.target.model import Target, has_quantized_layers

log = logging.getLogger(__name__)

MODES = ("tuned", "eager")
DEQUANTIZED = ("mxfp4", "fp8")


def load_target(info: TargetInfo, dtype: str = "auto", device: str = "auto", mode: str = "tuned") -> Target:
    """`device` may list several GPUs, with commas."""
    if mode not in MODES:
        raise SpecdecError(f"Unknown decode mode '{mode}'. Use one of: {', '.join(MODES)}.")
    places = [pick_device(name.strip()) for name in device.split(",")]
    if len(places) > 1 and (len(set(places)) < len(places) or any(place.type != "cuda" for place in places)):
        raise SpecdecError(f"A target cannot be spread over {device}. List distinct GPUs, as in cuda:0,cuda:1.")
    kind = pick_dtype(dtype, places[0])
    model = _load_hf_model(info, kind, places[0] if len(places) == 1 else device_map(info, kind, places))
    if info.adapter:
        model = apply_adapter(model, info.adapter, merge=not has_quantized_layers(model))
    target = Target(model, info, tuned=mode == "tuned")
    require_exact(target)
    return target


def _load_hf_model(
    info: TargetInfo, dtype: torch.dtype, device: torch.device | dict[str, torch.device]
) -> PreTrainedModel:
    # Kernels from the Hub are remote code, and weights other than safetensors are pickles.
    options: dict[str, Any] = {"use_kernels": False, "use_safetensors": True, "trust_remote_code": False}
    config = copy.deepcopy(info.whole_config)
    if info.quantization in DEQUANTIZED:
        config.quantization_config["dequantize"] = True
        log.info(
            "Expanding the %s weights to %s: their kernels are code from the Hub.", info.quantization, dtype_name(dtype)
        )
    try:
        with explaining_load_errors(info.name):
            model, loading = AutoModelForCausalLM.from_pretrained(
                info.name,
                config=config,
                revision=info.hub_revision,
                dtype=dtype,
                device_map=device,
                attn_implementation="eager",
                output_loading_info=True,
                **options,
            )
    except SafetensorError as error:
        raise SpecdecError(f"The weights of {info.name} are damaged: {first_line(error)}. Fetch them again.") from error
    if loading["missing_keys"]:
        raise SpecdecError(
            f"The target {info.name} lacks the weights {', '.join(sorted(loading['missing_keys'])[:5])}, which would "
            "be left random. Give a complete language-model checkpoint."
        )
    return model
