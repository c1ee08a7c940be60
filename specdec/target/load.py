"""Load a target's weights, and refuse it unless we compute what the stock model does."""

import copy
import logging
import re
from contextlib import suppress
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from specdec.errors import SpecdecError, first_line
from specdec.support.hardware import dtype_name, pick_device, pick_dtype
from specdec.target.check import require_exact
from specdec.target.device_map import device_map
from specdec.target.gguf_target import expanding_keywords
from specdec.target.info import TEXT_ALONE, TargetInfo, explaining_load_errors
from specdec.target.lora import load_adapter, merge_adapter
from specdec.target.model import Target, has_quantized_layers
from specdec.target.quantized import RENAMED_SCALES, expanding_settings, is_renamed_fp8, quantization_obstacle
from specdec.target.reference import record_reference
from specdec.target.serving_files import load_chat_files, stop_tokens

log = logging.getLogger(__name__)

MODES = ("tuned", "eager")
TEXT_NAMES = {r"^language_model\.": "", r"^model\.language_model\.": "model."}
SPARE = re.compile(r"(^|\.)(mtp\w*|nextn\w*|visual|\w*(vision|audio)\w*|multi_?modal_projector|mm_projector)\.")
ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale", ".q_scale", ".prob_scale")
"""With these an engine rounds activations and its cache to FP8. Expanded weights compute without that rounding."""


def load_target(info: TargetInfo, dtype: str = "auto", device: str = "auto", mode: str = "tuned") -> Target:
    """`device` may list several GPUs, with commas."""
    if mode not in MODES:
        raise SpecdecError(f"Unknown decode mode '{mode}'. Use one of: {', '.join(MODES)}.")
    places = [pick_device(name.strip()) for name in device.split(",")]
    if len(places) > 1 and (len(set(places)) < len(places) or any(place.type != "cuda" for place in places)):
        raise SpecdecError(f"A target cannot be spread over {device}. List distinct GPUs, as in cuda:0,cuda:1.")
    kind = pick_dtype(dtype, places[0])
    if reason := quantization_obstacle(info):
        raise info.refusal(reason)
    model = _load_hf_model(info, kind, places[0] if len(places) == 1 else device_map(info, kind, places))
    if not model._can_set_attn_implementation():
        raise info.refusal("its attention cannot be replaced")
    if info.adapter:
        adapted = load_adapter(model, info.adapter)
        reference = record_reference(adapted, info)
        # Quantised weights would be rounded again by a merge, so there the adapter stays beside them.
        model = adapted.get_base_model() if has_quantized_layers(model) else merge_adapter(adapted)
    else:
        reference = record_reference(model, info)
    tokenizer = None
    # Token ids can be decoded without a tokenizer. Whatever needs text has already said that it is missing.
    with suppress(SpecdecError):
        tokenizer = load_chat_files(info).tokenizer
    target = Target(model, info, mode == "tuned", stop_tokens(info, tokenizer), reference, tokenizer)
    target.exact_drafters = dtype == "float32"
    require_exact(target)
    return target


def _is_spare(name: str, info: TargetInfo) -> bool:
    """Whether a tensor belongs to an MTP module or to a tower for images or sound, which the target does without."""
    if is_renamed_fp8(info) and name.endswith(ACTIVATION_SCALES):
        return True
    layer = re.match(r"(?:model\.|language_model\.)*layers\.(\d+)\.", name)
    return bool(SPARE.search(name) or (layer and info.promises_mtp and int(layer[1]) >= info.layers))


def _load_hf_model(
    info: TargetInfo, dtype: torch.dtype, device: torch.device | dict[str, torch.device]
) -> PreTrainedModel:
    # Kernels from the Hub are remote code, and weights other than safetensors are pickles.
    options: dict[str, Any] = {"use_kernels": False, "use_safetensors": True, "trust_remote_code": False}
    config, renames = copy.deepcopy(info.causal_config), dict[str, str]()
    renames |= TEXT_NAMES if info.whole_config.model_type in TEXT_ALONE else {}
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
        with explaining_load_errors(info.name):
            model, loading = AutoModelForCausalLM.from_pretrained(
                name,
                config=config,
                dtype=dtype,
                device_map=device,
                attn_implementation="eager",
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
    if unused := sorted(name for name in loading["unexpected_keys"] if not _is_spare(name, info)):
        raise SpecdecError(
            f"The target {info.name} has {len(unused)} tensors that transformers leaves unused, such as "
            f"{', '.join(unused[:3])}, so it would not be the model that an engine serves. They are often the scales "
            "of a quantisation that config.json does not declare. Use the unquantised checkpoint, or mend its config."
        )
    return model
