"""Load a checkpoint into its transformers class, and reject one whose tensors do not all fit."""

import copy
import logging
import re
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from specdec.errors import SpecdecError, first_line
from specdec.support.hardware import dtype_name
from specdec.target.gguf_target import gguf_dequantize_kwargs
from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors
from specdec.target.lora import VISION_TOWER
from specdec.target.model_files import without_leftovers
from specdec.target.quantized import FP8_SCALE_RENAMES, dequantizing_config, is_renamed_fp8

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

TEXT_MODEL_RENAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
"""Maps the tensor names of a multimodal checkpoint to those of its language model alone."""
MTP_OR_AUDIO = re.compile(r"(^|\.)(mtp\w*|nextn\w*|\w*audio\w*)\.")
"""Matches the tensor names of MTP modules and audio towers."""
ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale", ".q_scale", ".prob_scale")
"""The scales by which an engine rounds activations and its KV cache to FP8.

Dequantised weights compute without that rounding.
"""


def auto_class(config: PreTrainedConfig) -> Any:
    """Return the transformers auto class that loads the language model of `config`.

    That is the image-text class for vision-language families that have no causal LM class.
    """
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return AutoModelForImageTextToText


def load_hf_model(
    info: TargetInfo,
    dtype: torch.dtype,
    device: torch.device | dict[str, torch.device],
    multimodal_config: PreTrainedConfig | None = None,
) -> "PreTrainedModel":
    """Load the target's language model with transformers, without its adapter.

    With a `multimodal_config`, load as much of the whole model as that config describes. `device`
    may be a `device_map`. Missing and misshapen tensors are errors, and so are unused ones unless
    there is a `multimodal_config`.
    """
    from accelerate.utils import patch_environment  # Slow to import.

    config = copy.deepcopy(multimodal_config or info.causal_config)
    options = _loading_options(info, text_only=not multimodal_config)
    dequantizing = dequantizing_config(info)
    if info.quantization:
        config.quantization_config = dequantizing or copy.deepcopy(info.quantization_settings)
    if dequantizing:
        log.info(
            "Dequantising the %s weights to %s, because their kernels are code from the Hub.",
            info.quantization,
            dtype_name(dtype),
        )
    name, location_kwargs = info.location
    try:
        with explaining_load_errors(info.name), ExitStack() as stack:
            # With this default of accelerate's FSDP, transformers leaves the model unfinished in
            # all processes but the first, for FSDP to fill in. A target is never sharded.
            stack.enter_context(patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"))
            if not info.is_gguf:
                name = stack.enter_context(without_leftovers(name, info.hub_revision))
            model_class = AutoModelForImageTextToText if multimodal_config else auto_class(config)
            model, loading_info = model_class.from_pretrained(
                name,
                config=config,
                dtype=dtype,
                device_map=device,
                attn_implementation=None if multimodal_config else "eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **location_kwargs,
                **options,
            )
    except SafetensorError as error:
        raise SpecdecError(
            f"The weights of {info.name} are damaged: {first_line(error)}. Fetch them again."
        ) from error
    _require_all_weights(loading_info, info)
    if not multimodal_config:
        _require_no_unused_tensors(loading_info, info)
    return model


def _loading_options(info: TargetInfo, text_only: bool) -> dict[str, Any]:
    """Return the `from_pretrained` arguments for safe loading, tensor renames and GGUF files."""
    # Kernels from the Hub are remote code, and weights other than safetensors are pickles.
    options: dict[str, Any] = {
        "use_kernels": False,
        "use_safetensors": True,
        "trust_remote_code": False,
    }
    renames: dict[str, str] = {}
    if text_only and info.whole_family.loads_text_model_alone:
        renames |= TEXT_MODEL_RENAMES
    if is_renamed_fp8(info):
        renames |= FP8_SCALE_RENAMES
    if renames:
        options["key_mapping"] = renames
    if info.is_gguf:
        options |= {"use_safetensors": None, **gguf_dequantize_kwargs()}
    return options


def _require_all_weights(loading_info: dict[str, Any], info: TargetInfo) -> None:
    """Raise an error if transformers reports weights that are misshapen or missing."""
    misshapen = sorted(name for name, *_ in loading_info["mismatched_keys"])
    if misshapen:
        raise SpecdecError(
            f"The weights {', '.join(misshapen[:3])} of {info.name} do not have the shapes that "
            "its config.json gives. Use a checkpoint whose config and weights belong together, "
            "and that declares any quantisation there."
        )
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise SpecdecError(
            f"The target {info.name} lacks the weights {', '.join(missing[:5])}, which would be "
            "left random. Give a complete language-model checkpoint."
        )


def _require_no_unused_tensors(loading_info: dict[str, Any], info: TargetInfo) -> None:
    """Raise an error if transformers left out tensors that may belong to the language model."""
    unexpected = loading_info["unexpected_keys"]
    unused = sorted(name for name in unexpected if not _may_be_unused(name, info))
    if unused:
        raise SpecdecError(
            f"The target {info.name} has {len(unused)} tensors that transformers leaves unused, "
            f"such as {', '.join(unused[:3])}, so it would not be the model that an engine "
            "serves. They are often the scales of a quantisation that config.json does not "
            "declare. Use the unquantised checkpoint, or fix its config."
        )


def _may_be_unused(name: str, info: TargetInfo) -> bool:
    """Return whether the language model can do without the checkpoint's tensor `name`.

    That holds for MTP modules, vision and audio towers, and FP8 activation scales.
    """
    if is_renamed_fp8(info) and name.endswith(ACTIVATION_SCALES):
        return True
    if MTP_OR_AUDIO.search(name) or VISION_TOWER.search(name):
        return True
    # Some families store their MTP module as further layers after the last one.
    layer = re.match(r"(?:model\.|language_model\.)*layers\.(\d+)\.", name)
    return layer is not None and info.declares_mtp and int(layer[1]) >= info.layers
