"""Which engine runs which kind of head, on what terms. A new kind adds its routes to `ENGINES`."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.publish import launch, rules
from specdec.publish.launch import Deployment
from specdec.publish.rules import OTHER_KIND, Fault, Rule, targets
from specdec.target.info import TargetInfo

log = logging.getLogger(__name__)

NATIVE = "native"
"""The route of an MTP head that belongs in its target's checkpoint."""


@dataclass(frozen=True)
class Route:
    command: Callable[[Deployment], list[str]]
    rules: tuple[Rule, ...]
    options: Callable[[Deployment], dict[str, Any]] | None = None
    """Speculation settings that the engine takes from a file, and not from its command line."""
    whole_block: bool = False
    """Whether the engine sizes the head's block by the draft length, where we never run less than the trained one."""


@dataclass(frozen=True)
class Engine:
    title: str
    routes: Mapping[str, Route]
    """By the head's kind."""
    reads_published_folder: bool = True
    keeps_saved_dtype: bool = False
    """Whether it runs a head in the type of its files, which must then be the target's."""

    def faults(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> list[Fault]:
        """Empty if it computes what we do. `draft_tokens` defaults to the trained depth."""
        route, origin = self.routes.get(route_name(config)), config.specdec
        if route is None:
            return [Fault(f"specdec has no export of {origin.kind} heads of this layout for it", OTHER_KIND)]
        faults = [fault for rule in route.rules if (fault := rule(config, info))]
        if route.whole_block and (draft_tokens or origin.depth) < origin.depth:
            reason = f"It would cut the head's block to {draft_tokens} drafts, which changes each of them"
            faults.append(Fault(reason, f"Draft {origin.depth} tokens, or set train.depth to {draft_tokens}"))
        return faults

    def route(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> Route:
        if faults := self.faults(config, info, draft_tokens):
            raise SpecdecError(f"{self.title} cannot run this head as it was trained. {_joined(faults)}")
        return self.routes[route_name(config)]


_EVERYWHERE = ("llama", "qwen3", "qwen3_moe", "gpt_oss")
_QWEN_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_NATIVE = ("deepseek_v3", *_QWEN_HYBRIDS)
_VLLM_AND_SGLANG = (*_EVERYWHERE, *_NATIVE, "mistral", "qwen2", "phi3", "gemma4_text", "apertus")
_VLLM_TAPS = targets(*_VLLM_AND_SGLANG, "granite")
_SGLANG_TAPS = targets(*_VLLM_AND_SGLANG, "qwen2_moe", "gemma3_text")
_DENSE_ATTENTION = targets("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi3", remedy=OTHER_KIND)
_NATIVE_OR_MIMO = targets(*_NATIVE, "qwen2")
_PLAIN_EAGLE3 = (
    *rules.PLAIN_BLOCK,
    rules.PLAIN_RESIDUAL,
    rules.shared_embedding,
    rules.several_taps,
    rules.layer_outputs,
)
_SGLANG_BLOCK = (
    targets(*_EVERYWHERE, *_NATIVE, "mistral", "gemma4_text", "lfm2"),
    *(rules.shared_embedding, rules.shared_output, rules.layer_outputs, *rules.TWO_WAY_BLOCK),
)

ENGINES = {
    "vllm": Engine(
        "vLLM",
        {
            "eagle3": Route(launch.vllm_eagle3, (_VLLM_TAPS,)),
            "peagle": Route(launch.vllm_peagle, (_VLLM_TAPS,)),
            "mtp": Route(launch.vllm_mtp, (_DENSE_ATTENTION, rules.target_shaped_block)),
            "dflash": Route(launch.vllm_dflash, (_VLLM_TAPS, rules.FIRST_SLOT_IS_ROOT), whole_block=True),
            "dspark": Route(launch.vllm_dspark, (_VLLM_TAPS,), whole_block=True),
            "dflash2": Route(
                launch.vllm_dflash, (_VLLM_TAPS, rules.FIRST_SLOT_IS_ROOT, rules.whole_vocabulary), whole_block=True
            ),
            NATIVE: Route(launch.vllm_native, (_NATIVE_OR_MIMO,)),
        },
    ),
    "sglang": Engine(
        "SGLang",
        {
            "eagle3": Route(launch.sglang_eagle3, (_SGLANG_TAPS, *_PLAIN_EAGLE3, rules.NO_BIAS)),
            "mtp": Route(launch.sglang_mtp, (_DENSE_ATTENTION,)),
            "dflash": Route(launch.sglang_dflash, (*_SGLANG_BLOCK, rules.FIRST_SLOT_IS_ROOT), whole_block=True),
            "dspark": Route(launch.sglang_dspark, _SGLANG_BLOCK, whole_block=True),
            "dflash2": Route(launch.sglang_dflash, (*_SGLANG_BLOCK, rules.FIRST_SLOT_IS_ROOT), whole_block=True),
            NATIVE: Route(launch.sglang_native, (_NATIVE_OR_MIMO,)),
        },
    ),
    "trtllm": Engine(
        "TensorRT-LLM",
        {
            "eagle3": Route(
                launch.trtllm,
                (targets(*_EVERYWHERE, *_NATIVE), *_PLAIN_EAGLE3, rules.one_input_norm),
                launch.trtllm_eagle3_options,
            ),
            NATIVE: Route(launch.trtllm_native, (targets(*_NATIVE),), launch.trtllm_native_options),
        },
        reads_published_folder=False,
        keeps_saved_dtype=True,
    ),
    "gguf": Engine(
        "llama.cpp",
        {
            "eagle3": Route(
                launch.llama_eagle3,
                (
                    targets(*_EVERYWHERE, *_QWEN_HYBRIDS, "mistral", "gemma4_text", "granite", "lfm2"),
                    *(*rules.NO_31_NORMS, *rules.PLAIN_BLOCK, rules.NO_BIAS, rules.three_taps, rules.one_layer),
                ),
            ),
        },
        reads_published_folder=False,
    ),
}


def route_name(config: HeadConfig) -> str:
    return NATIVE if config.specdec.native else config.specdec.kind


def require_servable_name(config: HeadConfig, name: str) -> None:
    """Refuses a name that vLLM's command for this head could not hold."""
    if route := ENGINES["vllm"].routes.get(route_name(config)):
        route.command(Deployment("", None, name, config.taps, config.specdec.depth, ""))


def engine_support(config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> dict[str, str | None]:
    """Each engine's title, with None if it runs this head, and otherwise why not. `config` is fitted to `info`."""
    return {engine.title: _joined(engine.faults(config, info, draft_tokens)) or None for engine in ENGINES.values()}


def warn_about_engines(config: HeadConfig, info: TargetInfo, names: Iterable[str], continued: bool = False) -> None:
    """Before training: say which of the engines in `head.engines` will refuse this head."""
    for engine in (ENGINES[name] for name in names):
        if faults := engine.faults(config, info):
            advice = _joined(faults)
            if continued and "head." in advice and rules.FROM_SCRATCH not in advice:
                advice += f" A continued head keeps its shape, whatever those keys say. {rules.FROM_SCRATCH} too."
            log.warning("head.engines asks for %s, which will not run this head. %s", engine.title, advice)


def _joined(faults: list[Fault]) -> str:
    return " ".join(map(str, faults))
