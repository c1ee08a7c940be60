"""Load a target's weights, and refuse it unless we compute what the stock model does."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from specdec.errors import SpecdecError, first_line
from specdec.hardware import dtype_name, pick_device, pick_dtype
from specdec.target.adapter import apply_adapter
from specdec.target.check import require_exact
from specdec.target.info import TargetInfo, explaining_load_errors
from specdec.target.model import Target, has_quantized_layers

log = logging.getLogger(__name__)

MODES = ("tuned", "eager")
EXPANDED = ("mxfp4", "fp8")


def load_target(info: TargetInfo, dtype: str = "auto", device: str = "auto", mode: str = "tuned") -> Target:
    if mode not in MODES:
        raise SpecdecError(f"Unknown decode mode '{mode}'. Use one of: {', '.join(MODES)}.")
    place = pick_device(device)
    model = _load_stock(info, pick_dtype(dtype, place), place)
    if info.adapter:
        model = apply_adapter(model, info.adapter, merge=not has_quantized_layers(model))
    target = Target(model, info, tuned=mode == "tuned")
    require_exact(target)
    return target


def _load_stock(info: TargetInfo, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    # Kernels from the Hub are remote code, and weights other than safetensors are pickles.
    options: dict[str, Any] = {"use_kernels": False, "use_safetensors": True, "trust_remote_code": False}
    revision = None if Path(info.name).is_dir() else info.revision
    config = copy.deepcopy(info.whole_config)
    if info.quantization in EXPANDED:
        config.quantization_config["dequantize"] = True
        log.info(
            "Expanding the %s weights to %s: their kernels are code from the Hub.", info.quantization, dtype_name(dtype)
        )
    try:
        with explaining_load_errors(info.name):
            model, loading = AutoModelForCausalLM.from_pretrained(
                info.name,
                config=config,
                revision=revision,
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
