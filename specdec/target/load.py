"""Load a target's weights, and refuse it unless we compute what the stock model does."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config, PreTrainedModel

from specdec.errors import SpecdecError, first_line
from specdec.hardware import pick_device, pick_dtype
from specdec.target.check import require_exact
from specdec.target.info import TargetInfo, explaining_load_errors
from specdec.target.model import Target

MODES = ("tuned", "eager")


def load_target(info: TargetInfo, dtype: str = "auto", device: str = "auto", mode: str = "tuned") -> Target:
    if mode not in MODES:
        raise SpecdecError(f"Unknown decode mode '{mode}'. Use one of: {', '.join(MODES)}.")
    place = pick_device(device)
    target = Target(_load_stock(info, pick_dtype(dtype, place), place), info, tuned=mode == "tuned")
    require_exact(target)
    return target


def _load_stock(info: TargetInfo, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    # Kernels from the Hub are remote code, and weights other than safetensors are pickles.
    options: dict[str, Any] = {"use_kernels": False, "use_safetensors": True, "trust_remote_code": False}
    revision = None if Path(info.name).is_dir() else info.revision
    try:
        with explaining_load_errors(info.name):
            config = AutoConfig.from_pretrained(info.name, revision=revision, trust_remote_code=False)
            if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
                options["quantization_config"] = Mxfp4Config(dequantize=True)
            model, loading = AutoModelForCausalLM.from_pretrained(
                info.name,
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
