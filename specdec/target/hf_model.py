"""Load a checkpoint into transformers' own class, and refuse one whose tensors do not all find their place."""

import copy
import logging
import re
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from specdec.errors import SpecdecError, first_line
from specdec.support.hardware import dtype_name
from specdec.target.gguf_target import expanding_keywords
from specdec.target.info import TEXT_ALONE, TargetInfo, explaining_load_errors
from specdec.target.lora import TOWERS
from specdec.target.model_files import without_leftovers
from specdec.target.quantized import RENAMED_SCALES, expanding_settings, is_renamed_fp8

log = logging.getLogger(__name__)

TEXT_NAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
SPARE = re.compile(r"(^|\.)(mtp\w*|nextn\w*|\w*audio\w*)\.")
ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale", ".q_scale", ".prob_scale")
"""With these an engine rounds activations and its cache to FP8. Expanded weights compute without that rounding."""


def _is_spare(name: str, info: TargetInfo) -> bool:
    """Whether a tensor belongs to an MTP module or to a tower for images or sound, which the target does without."""
    if is_renamed_fp8(info) and name.endswith(ACTIVATION_SCALES):
        return True
    layer = re.match(r"(?:model\.|language_model\.)*layers\.(\d+)\.", name)
    return bool(
        SPARE.search(name) or TOWERS.search(name) or (layer and info.promises_mtp and int(layer[1]) >= info.layers)
    )


def auto_class(config: PreTrainedConfig) -> Any:
    """Some vision-language families have no class for their language model alone."""
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


def load_hf_model(
    info: TargetInfo,
    dtype: torch.dtype,
    device: torch.device | dict[str, torch.device],
    multimodal: PreTrainedConfig | None = None,
) -> PreTrainedModel:
    """The language model, or as much of the whole one as a `multimodal` config describes."""
    # Kernels from the Hub are remote code, and weights other than safetensors are pickles.
    options: dict[str, Any] = {"use_kernels": False, "use_safetensors": True, "trust_remote_code": False}
    config, renames = copy.deepcopy(multimodal or info.causal_config), dict[str, str]()
    renames |= TEXT_NAMES if info.whole_config.model_type in TEXT_ALONE and not multimodal else {}
    renames |= RENAMED_SCALES if is_renamed_fp8(info) else {}
    options |= {"key_mapping": renames} if renames else {}
    expanding = expanding_settings(info)
    if info.quantization:
        config.quantization_config = expanding or copy.deepcopy(info.quantization_settings)
    name, place = info.location
    if info.is_gguf:
        options |= {"use_safetensors": None, **expanding_keywords()}
    if expanding:
        log.info(
            "Expanding the %s weights to %s: their kernels are code from the Hub.", info.quantization, dtype_name(dtype)
        )
    try:
        with explaining_load_errors(info.name), ExitStack() as stack:
            if not info.is_gguf:
                name = stack.enter_context(without_leftovers(name, info.hub_revision))
            model, loading = (AutoModelForImageTextToText if multimodal else auto_class(config)).from_pretrained(
                name,
                config=config,
                dtype=dtype,
                device_map=device,
                attn_implementation=None if multimodal else "eager",
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **place,
                **options,
            )
    except SafetensorError as error:
        raise SpecdecError(f"The weights of {info.name} are damaged: {first_line(error)}. Fetch them again.") from error
    if misshapen := sorted(name for name, *_ in loading["mismatched_keys"]):
        raise SpecdecError(
            f"The weights {', '.join(misshapen[:3])} of {info.name} do not have the shapes that its config.json gives. "
            "Use a checkpoint whose config and weights belong together, and that declares any quantisation there."
        )
    if loading["missing_keys"]:
        raise SpecdecError(
            f"The target {info.name} lacks the weights {', '.join(sorted(loading['missing_keys'])[:5])}, which would "
            "be left random. Give a complete language-model checkpoint."
        )
    if not multimodal and (unused := sorted(name for name in loading["unexpected_keys"] if not _is_spare(name, info))):
        raise SpecdecError(
            f"The target {info.name} has {len(unused)} tensors that transformers leaves unused, such as "
            f"{', '.join(unused[:3])}, so it would not be the model that an engine serves. They are often the scales "
            "of a quantisation that config.json does not declare. Use the unquantised checkpoint, or mend its config."
        )
    return model
