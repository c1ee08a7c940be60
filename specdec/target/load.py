"""Load a target's weights, and reject it unless we compute what transformers does."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from specdec.errors import SpecdecError
from specdec.ops.backends import choose_backend
from specdec.support.hardware import pick_device, pick_dtype
from specdec.support.passed_checks import RememberedCheck
from specdec.target.check import (
    relative_error,
    require_exact,
    require_varying_logits,
    sample_logits,
    tolerance,
)
from specdec.target.device_map import device_map
from specdec.target.experts import loop_over_unaligned_experts
from specdec.target.gpu_check import require_sound_graphs, require_sound_kernels
from specdec.target.held_weights import (
    as_float32_model,
    detach_from_files,
    loading_dtype,
    widening_layers,
)
from specdec.target.hf_model import load_hf_model
from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors
from specdec.target.lora import load_adapter, merge_adapter
from specdec.target.model import Target, has_quantized_layers
from specdec.target.outline import Outline
from specdec.target.quantized import unsupported_quantization_reason
from specdec.target.reference import Reference, record_reference
from specdec.target.serving_files import load_chat_files, stop_tokens

log = logging.getLogger(__name__)

MODES = ("tuned", "eager")
SAMPLED_LOGITS = 1024
"""An outline keeps this many logits of each token, to show that its target is the same."""
SLOW_CHECK_PARAMETERS = 10**9
"""From this size on, the check may take long enough to be announced."""


def load_target(
    info: TargetInfo,
    dtype: str = "auto",
    device: str = "auto",
    mode: str = "tuned",
    recheck: bool = False,
    tokenizer: Any = None,
) -> Target:
    """Load the target model with its adapter, and check its logits against transformers.

    `device` may list several GPUs, with commas. The `tuned` mode uses our fused kernels, and
    `eager` runs the Hugging Face modules as they are. A check that has passed before is skipped
    unless `recheck` is set, and the target then has no `reference`. A caller that has already
    loaded the target's `tokenizer` saves time by passing it.
    """
    if mode not in MODES:
        raise SpecdecError(f"Unknown decode mode '{mode}'. Use one of: {', '.join(MODES)}.")
    devices = _parse_devices(device)
    torch_dtype = pick_dtype(dtype, devices[0])
    loader = _Loader(info, torch_dtype, devices, mode == "tuned", recheck, tokenizer)
    target = loader.from_outline() or loader.from_transformers()
    target.exact_drafters = dtype == "float32"
    return target


class _Loader:
    """Loads one target in one dtype, and knows whether it has passed its check before."""

    def __init__(
        self,
        info: TargetInfo,
        dtype: torch.dtype,
        devices: list[torch.device],
        tuned: bool,
        recheck: bool,
        tokenizer: Any,
    ) -> None:
        if reason := unsupported_quantization_reason(info):
            raise info.unsupported_error(reason)
        self._info = info
        self._dtype = dtype
        self._devices = devices
        self._tuned = tuned
        self._recheck = recheck
        self._tokenizer = tokenizer
        self._backend = choose_backend(devices[0], dtype, tuned)
        facts = info.identity, _file_versions(info), info.config_text, dtype, tuned, self._backend
        self._check = RememberedCheck("target", devices, *facts)
        # Quantised weights pass through libraries whose versions the key does not have.
        self._has_passed = self._check.passed and not (recheck or info.quantization)
        self._outline_path = self._check.path.with_suffix(".safetensors")

    def from_outline(self) -> Target | None:
        """Rebuild a target that has passed, or return None if it has no outline that still fits."""
        saved = Outline.read(self._outline_path) if self._has_passed else None
        if saved is None:
            return None
        outline, checked_sample = saved
        with explaining_load_errors(self._info.name):
            model = outline.build(self._info)
        target = self._new_target(model, None)
        sample = sample_logits(target)[:, :SAMPLED_LOGITS]
        if relative_error(sample, checked_sample) <= tolerance(target):
            return target
        log.warning("The target's logits have changed since its check, so it is checked again.")
        self._has_passed = False
        return None

    def from_transformers(self) -> Target:
        """Load the target with transformers, and run the checks that it has not passed before."""
        model, reference = self._load_model()
        outline = Outline.of(model, self._info) if self._backend == "native" else None
        target = self._new_target(model, reference)
        logits = sample_logits(target)
        require_varying_logits(target, logits)
        if self._backend == "triton":
            require_sound_kernels(target, self._recheck)
        if not self._has_passed:
            require_exact(target)
            self._check.remember()
        if self._backend == "triton":
            require_sound_graphs(target, self._recheck)
        if outline is not None and self._check.passed:
            with suppress(OSError):  # Without it, the next start is only slower.
                outline.save(self._outline_path, logits[:, :SAMPLED_LOGITS].contiguous())
        return target

    def _load_model(self) -> tuple[Any, Reference | None]:
        """Return the Hugging Face model with its adapter, and its outputs if a check is due."""
        info = self._info
        devices = self._devices
        placement = devices[0] if len(devices) == 1 else device_map(info, self._dtype, devices)
        dtype = loading_dtype(info, self._dtype, self._backend)
        model = load_hf_model(info, dtype, placement)
        if not model._can_set_attn_implementation():
            raise info.unsupported_error("its attention cannot be replaced")
        if dtype != self._dtype:
            model = as_float32_model(model, info)
        if self._backend in ("native", "cpu") and not info.quantization:
            detach_from_files(model)
        loop_over_unaligned_experts(model)

        peft_model = load_adapter(model, info.adapter) if info.adapter else None
        reference = None
        if not self._has_passed:
            level = (
                logging.INFO if model.num_parameters() > SLOW_CHECK_PARAMETERS else logging.DEBUG
            )
            log.log(level, "Checking %s against transformers.", info.name)
            with widening_layers(model, info):
                reference = record_reference(peft_model or model, info)
        if peft_model is None:
            return model, reference
        if has_quantized_layers(model):
            # A merge would round the weights again, so the adapter stays beside them.
            return peft_model.get_base_model(), reference
        return merge_adapter(peft_model), reference

    def _new_target(self, model: Any, reference: Reference | None) -> Target:
        """Hand the model to a new `Target`, with its tokenizer and its stop tokens."""
        tokenizer = self._tokenizer
        if tokenizer is None:
            # Decoding from token ids needs none. Whatever needs text has already reported it.
            with suppress(SpecdecError):
                tokenizer = load_chat_files(self._info).tokenizer
        stops = stop_tokens(self._info, tokenizer)
        return Target(model, self._info, self._tuned, stops, reference, tokenizer)


def _file_versions(info: TargetInfo) -> list[tuple[str, int, int]]:
    """Return the name, size and time of change of each local file of the target and its adapter.

    A local target's `identity` only samples its weights. That of a Hub model is an exact commit.
    """
    locations = [Path(info.name), *([info.adapter.folder] if info.adapter else [])]
    paths = [path for location in locations for path in (location, *sorted(location.glob("*")))]
    statuses = {str(path): path.stat() for path in paths if path.is_file()}
    return [(name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()]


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
