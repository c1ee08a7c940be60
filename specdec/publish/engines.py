"""Which engine runs which kind of head, on what terms. A new kind adds its routes to `ENGINES`."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.heads.eagle1 import Eagle1Head
from specdec.publish import launch, rules
from specdec.publish.launch import Deployment
from specdec.publish.rules import OTHER_KIND, OTHER_TARGET, Fault, Rule, ordered, targets
from specdec.target.info import TargetInfo

log = logging.getLogger(__name__)

NATIVE = "native"
"""The route of an MTP head that belongs in its target's checkpoint."""
METHOD_NAMES = ("eagle-", "eagle3", "dflash", "dspark")
"""Before 0.36, vLLM takes any of these in a head's name for the method, and overrules `mtp`."""
WITH_RELEASE = re.compile(r"(.*?)\s*==\s*v?(\d+\.\d+)[\w.+]*")


@dataclass(frozen=True)
class Route:
    command: Callable[[Deployment], list[str]]
    rules: tuple[Rule, ...]
    options: Callable[[Deployment], dict[str, Any]] | None = None
    """Speculation settings that the engine takes from a file, and not from its command line."""
    whole_block: bool = False
    """Whether the engine sizes the head's block by the draft length, where we never run less than the trained one."""
    adapt: Callable[[Any], None] | None = None
    """Changes the head's layout to this engine's own, which the published folder then does not have."""
    cautions: tuple[Rule, ...] = ()
    """Rules that some builds of the engine have and others not, where we cannot tell which the user has."""


@dataclass(frozen=True)
class ServingEngine:
    title: str
    routes: Mapping[str, Route]
    """By the head's kind."""
    releases: tuple[str, ...] = ()
    """Those whose source the rules were checked against, from the oldest on. Empty if that was one commit."""
    reads_published_folder: bool = True
    keeps_saved_dtype: bool = False
    """Whether it runs a head in the type of its files, which must then be the target's."""
    reads_gguf: bool = False
    named: str | None = None
    """The release that the user has, if they say."""

    @property
    def release(self) -> str:
        """The one that a head is checked against: the nearest that there are rules for."""
        known = self.releases or ("0.0",)
        return max(
            (each for each in known if not self.named or ordered(each) <= ordered(self.named)),
            key=ordered,
            default=known[0],
        )

    @property
    def name(self) -> str:
        return f"{self.title} {self.named or self.release}" if self.releases else self.title

    def faults(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> list[Fault]:
        """Empty if it computes what we do. `draft_tokens` defaults to the trained depth."""
        route, origin = self.routes.get(route_name(config)), config.specdec
        if route is None:
            remedy = OTHER_KIND if "eagle3" in self.routes else "Train a new head with this engine in head.engines"
            return [Fault(f"specdec has no export of {origin.kind} heads of this layout for it", remedy)]
        faults = [fault for rule in route.rules if (fault := rule(config, info)) and fault.holds_in(self.release)]
        if route.whole_block and (draft_tokens or origin.depth) < origin.depth:
            reason = f"It would cut the head's block to {draft_tokens} drafts, which changes each of them"
            faults.append(Fault(reason, f"Draft {origin.depth} tokens, or set train.depth to {draft_tokens}"))
        return faults

    def cautions(self, config: HeadConfig, info: TargetInfo) -> list[Fault]:
        route = self.routes.get(route_name(config))
        return [fault for rule in (route.cautions if route else ()) if (fault := rule(config, info))]

    def running(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> list[str]:
        """The releases that run the head."""
        return [each for each in self.releases if not replace(self, named=each).faults(config, info, draft_tokens)]

    def needed(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> str | None:
        """As in `vLLM up to 0.33`, if some releases run the head and others do not."""
        running = self.running(config, info, draft_tokens)
        if len(running) in (0, len(self.releases)):
            return None
        start = f" from {running[0]}" if running[0] != self.releases[0] else ""
        return self.title + start + (f" up to {running[-1]}" if running[-1] != self.releases[-1] else "")

    def refusal(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> str | None:
        """Why it cannot run the head, and which of its releases can."""
        words = list(map(str, self.faults(config, info, draft_tokens)))
        if words and (needed := self.needed(config, info, draft_tokens)):
            release = self.running(config, info, draft_tokens)[-1]
            words.append(f"As it is, the head needs {needed}: name the engine as {self.title.lower()}=={release}.")
        return " ".join(words) or None

    def able(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> "ServingEngine":
        """Unless the user has named a release, the newest that runs the head, if any does."""
        running = [] if self.named else self.running(config, info, draft_tokens)
        return replace(self, named=running[-1]) if running else self

    def require_servable_name(self, config: HeadConfig, name: str) -> None:
        """Refuse a name from which this release would guess another method than the head's."""
        if self.title != "vLLM" or ordered(self.release) >= ordered("0.36"):
            return
        word = next((word for word in METHOD_NAMES if word in name.lower()), None)
        if word and route_name(config) in ("mtp", "assistant", NATIVE):
            raise SpecdecError(
                f"{self.name} would not run an MTP head named {name} as MTP, because the name contains '{word}'. "
                "Choose a folder or repository without it."
            )

    def route(self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> Route:
        if refusal := self.refusal(config, info, draft_tokens):
            raise SpecdecError(f"{self.name} cannot run this head as it was trained. {refusal}")
        return self.routes[route_name(config)]


_EVERYWHERE = ("llama", "qwen3", "qwen3_moe", "gpt_oss")
_QWEN_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_NATIVE = ("deepseek_v3", *_QWEN_HYBRIDS)
_VLLM_TAPS = rules.tapped("vllm")
_SGLANG_TAPS = (
    rules.tapped("sglang eagle3"),
    rules.never("Its taps of this family lack the residual stream", OTHER_TARGET, "gemma3_text"),
    rules.deepseek_first_tap,
)
_NO_PEAGLE = rules.never("It has dropped P-EAGLE", OTHER_KIND, since="0.34")
_SCALED_EMBEDDING = rules.never(
    "It would scale DSpark's embeddings as Gemma's", "Set head.kind to dflash", "gemma4_text"
)
_DENSE_ATTENTION = targets("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "phi3", remedy=OTHER_KIND)
_NATIVE_OR_MIMO = targets(*_NATIVE, "glm4_moe", "glm4_moe_lite", "qwen2")
_PLAIN_EAGLE3 = (
    *rules.PLAIN_BLOCK,
    rules.PLAIN_RESIDUAL,
    rules.shared_embedding,
    rules.several_taps,
    rules.layer_outputs,
)
_SGLANG_BLOCK = (rules.shared_embedding, rules.shared_output, rules.layer_outputs, *rules.TWO_WAY_BLOCK)
_SGLANG_DFLASH = (rules.tapped("sglang dflash"), *_SGLANG_BLOCK, rules.FIRST_SLOT_IS_ROOT)
_SGLANG_DSPARK = (rules.tapped("sglang dspark", "sglang dflash"), *_SGLANG_BLOCK, _SCALED_EMBEDDING)
_EAGLE1_TARGETS = targets("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", remedy=OTHER_KIND)
_LLAMA_TAPS = (
    targets(*_EVERYWHERE, *_QWEN_HYBRIDS, "mistral", "gemma4_text", "granite", "lfm2", unwraps=True),
    *(rules.layer_inputs, rules.NO_BIAS),
)
_LLAMA_BLOCK = (*_LLAMA_TAPS, *rules.TWO_WAY_BLOCK)
_SIDECARS = {
    "dflash": (*_LLAMA_BLOCK, rules.FIRST_SLOT_IS_ROOT),
    "dspark": _LLAMA_BLOCK,
    "dflash2": (*_LLAMA_BLOCK, rules.FIRST_SLOT_IS_ROOT, rules.whole_vocabulary, rules.selector_fits),
    NATIVE: (targets(*_QWEN_HYBRIDS, remedy="Set head.kind to dflash"),),
}
"""The rules of the heads that llama.cpp, and so the runners that are built on it, take from a file of their own."""


_AS_DFLASH = rules.never("It runs every block head as plain DFlash", "Set head.kind to dflash")
_OLD_LLAMA = {"dflash": (rules.shared_output,), "dspark": (_AS_DFLASH,), "dflash2": (_AS_DFLASH,)}
"""What the llama.cpp of August 2026 lacks, which Ollama 0.33 is built on."""


def _sidecars(
    command: Callable[[str], Callable[[Deployment], list[str]]],
    *kinds: str,
    cautions: Mapping[str, tuple[Rule, ...]] = {},
) -> dict[str, Route]:
    return {
        kind: Route(command(kind), _SIDECARS[kind], whole_block=kind != NATIVE, cautions=cautions.get(kind, ()))
        for kind in kinds
    }


ENGINES = {
    "vllm": ServingEngine(
        "vLLM",
        {
            "eagle3": Route(launch.vllm_eagle3, (_VLLM_TAPS,)),
            "peagle": Route(launch.vllm_peagle, (_VLLM_TAPS, _NO_PEAGLE)),
            "mtp": Route(launch.vllm_mtp, (_DENSE_ATTENTION, rules.target_shaped_block, rules.mtp_head_size)),
            "dflash": Route(launch.vllm_dflash, (_VLLM_TAPS, rules.FIRST_SLOT_IS_ROOT), whole_block=True),
            "dspark": Route(launch.vllm_dspark, (_VLLM_TAPS,), whole_block=True),
            "dflash2": Route(
                launch.vllm_dflash, (_VLLM_TAPS, rules.FIRST_SLOT_IS_ROOT, rules.whole_vocabulary), whole_block=True
            ),
            "eagle1": Route(
                launch.vllm_eagle1, (_EAGLE1_TARGETS, rules.lacks("fc_bias", "bias on EAGLE-1's fc"), rules.NO_QKV_BIAS)
            ),
            "assistant": Route(launch.vllm_assistant, ()),
            NATIVE: Route(launch.vllm_native, (_NATIVE_OR_MIMO,)),
        },
        ("0.32", "0.33", "0.34", "0.35", "0.36"),
    ),
    "sglang": ServingEngine(
        "SGLang",
        {
            "eagle3": Route(launch.sglang_eagle3, (*_SGLANG_TAPS, *_PLAIN_EAGLE3, rules.NO_BIAS)),
            "mtp": Route(launch.sglang_eagle, (_DENSE_ATTENTION,)),
            "dflash": Route(launch.sglang_dflash, _SGLANG_DFLASH, whole_block=True),
            "dspark": Route(launch.sglang_dspark, _SGLANG_DSPARK, whole_block=True),
            "dflash2": Route(launch.sglang_dflash, _SGLANG_DFLASH, whole_block=True),
            "eagle1": Route(
                launch.sglang_eagle,
                (_EAGLE1_TARGETS, rules.shared_embedding, rules.NO_QKV_BIAS),
                adapt=Eagle1Head.add_bias,
            ),
            "assistant": Route(launch.sglang_assistant, ()),
            NATIVE: Route(launch.sglang_native, (_NATIVE_OR_MIMO,)),
        },
        ("1.0",),
    ),
    "trtllm": ServingEngine(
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
    "gguf": ServingEngine(
        "llama.cpp",
        {
            "eagle3": Route(
                partial(launch.llama_server, "eagle3"),
                (*_LLAMA_TAPS, *rules.NO_31_NORMS, *rules.PLAIN_BLOCK, rules.three_taps, rules.one_layer),
            ),
            **_sidecars(lambda kind: partial(launch.llama_server, "mtp" if kind == NATIVE else kind), *_SIDECARS),
        },
        reads_published_folder=False,
        reads_gguf=True,
    ),
    "ollama": ServingEngine(
        "Ollama",
        _sidecars(lambda _: launch.ollama, *_SIDECARS, cautions=_OLD_LLAMA),
        reads_published_folder=False,
        reads_gguf=True,
    ),
    "lmstudio": ServingEngine(
        "LM Studio",
        _sidecars(lambda _: launch.lm_studio, "dflash", "dspark", NATIVE),
        reads_published_folder=False,
        reads_gguf=True,
    ),
}


def route_name(config: HeadConfig) -> str:
    return NATIVE if config.specdec.native else config.specdec.kind


def exported_name(key: str, stem: str) -> str:
    """What to export a head to, for this engine. Ollama's file has a folder around it."""
    return f"{stem}.gguf" if ENGINES[key].reads_gguf and key != "ollama" else stem


def needs_target_gguf(key: str, config: HeadConfig) -> bool:
    """Whether the export itself names or reads the target's GGUF file."""
    return key == "ollama" or (ENGINES[key].reads_gguf and route_name(config) == NATIVE)


def parse_engine(text: str) -> tuple[str, ServingEngine]:
    """An engine's key in `ENGINES`, and the engine, given its key or its title and perhaps a release: `vllm==0.33`."""
    found = WITH_RELEASE.fullmatch(text.strip())
    name, release = found.groups() if found else (text.strip(), None)
    name = re.sub("[ _-]", "", name.lower())
    key = next((key for key, each in ENGINES.items() if name in (key, each.title.lower().replace("-", ""))), None)
    if key is None:
        raise SpecdecError(f"There is no engine '{text}'. Use one of {', '.join(ENGINES)}, or as in vllm==0.33.")
    if release and not ENGINES[key].releases:
        raise SpecdecError(f"specdec has rules for only one version of {ENGINES[key].title}. Name it as {key}.")
    return key, replace(ENGINES[key], named=release)


def known_engine(text: str) -> str:
    parse_engine(text)
    return text


def named_engines(names: Iterable[str]) -> dict[str, ServingEngine]:
    """Every engine, in the release that `names` give it, or else in its newest."""
    return ENGINES | dict(map(parse_engine, names))


def warn_if_unchecked(engine: ServingEngine) -> None:
    if engine.named and engine.named != engine.release:
        log.warning("specdec has no rules for %s, so it goes by those of %s.", engine.name, engine.release)


def warn_of_cautions(engine: ServingEngine, config: HeadConfig, info: TargetInfo) -> None:
    for fault in engine.cautions(config, info):
        log.warning("This head needs a recent %s. With the llama.cpp of August 2026: %s", engine.title, fault)


def engine_support(config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None) -> dict[str, str | None]:
    """Each engine's title, with None if it runs this head, and otherwise why not. `config` is fitted to `info`."""
    return {engine.title: engine.refusal(config, info, draft_tokens) for engine in ENGINES.values()}


def warn_about_engines(config: HeadConfig, info: TargetInfo, names: Iterable[str], continued: bool = False) -> None:
    """Before training: say which of the engines in `head.engines` will refuse this head.

    With none named, it says so only if the newest release of an engine refuses what an older one ran.
    """
    asked = [engine for _, engine in map(parse_engine, names)]
    for engine in asked or [each for each in ENGINES.values() if each.running(config, info)]:
        warn_if_unchecked(engine)
        warn_of_cautions(engine, config, info)
        if advice := engine.refusal(config, info):
            if continued and "head." in advice and rules.FROM_SCRATCH not in advice:
                advice += f" A continued head keeps its shape, whatever those keys say. {rules.FROM_SCRATCH} too."
            who = f"head.engines asks for {engine.name}, which" if asked else engine.name
            log.warning("%s will not run this head. %s", who, advice)
