"""Load a target's weights, and refuse it unless we compute what the stock model does."""

from contextlib import suppress

from specdec.errors import SpecdecError
from specdec.support.hardware import pick_device, pick_dtype
from specdec.target.check import require_exact
from specdec.target.device_map import device_map
from specdec.target.experts import loop_over_unaligned_experts
from specdec.target.hf_model import load_hf_model
from specdec.target.info import TargetInfo
from specdec.target.lora import load_adapter, merge_adapter
from specdec.target.model import Target, has_quantized_layers
from specdec.target.quantized import quantization_obstacle
from specdec.target.reference import record_reference
from specdec.target.serving_files import load_chat_files, stop_tokens

MODES = ("tuned", "eager")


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
    model = load_hf_model(info, kind, places[0] if len(places) == 1 else device_map(info, kind, places))
    if not model._can_set_attn_implementation():
        raise info.refusal("its attention cannot be replaced")
    loop_over_unaligned_experts(model)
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
