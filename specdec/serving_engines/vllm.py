"""vLLM: its supported heads, launch commands and counters. Its request format is the default."""

import json
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig, llama_layer_fields
from specdec.serving_engines import rules
from specdec.serving_engines.base import NATIVE, Route, ServingEngine, route_name
from specdec.serving_engines.deployment import Deployment, json_flag
from specdec.serving_engines.rules import USE_EAGLE3, Incompatibility
from specdec.serving_engines.server_api import ServerApi
from specdec.serving_engines.training_free import TrainingFreeSpec
from specdec.target.info import TargetInfo

METHOD_NAMES = ("eagle-", "eagle3", "dflash", "dspark")
"""Before 0.36, vLLM infers the method from any of these in a head's name, and overrules `mtp`."""
SUBFOLDER_SINCE = "0.35"
"""The first release that loads a head from a subfolder of its target."""
TARGET_HEAD_DIM_SINCE = "0.35"
"""The first release that gives an MTP block the target's `head_dim`.

Earlier releases divide the hidden size by the number of attention heads.
"""


def _chat_flags(deployment: Deployment) -> list[str]:
    """Return the flags for tool calls, reasoning, the chat template and the image processor."""
    flags = []
    if deployment.tool_parser:
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", deployment.tool_parser]
    if deployment.reasoning_parser:
        flags += ["--reasoning-parser", deployment.reasoning_parser]
    flags += json_flag("--default-chat-template-kwargs", deployment.template_options)
    flags += json_flag("--mm-processor-kwargs", deployment.image_options)
    return flags


def _serve_target(deployment: Deployment) -> list[str]:
    """Return the `vllm serve` command for the target alone, without speculation."""
    revision = ["--revision", deployment.revision] if deployment.revision else []
    return ["vllm", "serve", deployment.target, *revision, *_chat_flags(deployment)]


def _serve(deployment: Deployment, drafter: Mapping[str, Any], **extra: Any) -> list[str]:
    """Return the `vllm serve` command with `drafter` and `extra` in its speculative config."""
    speculation = {**drafter, "num_speculative_tokens": deployment.draft_tokens, **extra}
    return [*_serve_target(deployment), *json_flag("--speculative-config", speculation)]


def _serve_head(method: str, deployment: Deployment, **extra: Any) -> list[str]:
    """Return the `vllm serve` command that runs the head with this speculative `method`."""
    subfolder = deployment.head_subfolder
    place = {"subfolder": subfolder} if subfolder else {"model": deployment.head}
    return _serve(deployment, {"method": method, **place}, **extra)


def _serve_mtp(deployment: Deployment) -> list[str]:
    """Return the `vllm serve` command for an MTP head whose target's config declares none."""
    overrides = json_flag("--hf-overrides", {"num_nextn_predict_layers": 1})
    return [*_serve_head("mtp", deployment), *overrides]


def _serve_native_mtp(deployment: Deployment) -> list[str]:
    """Return the `vllm serve` command for a checkpoint that contains its MTP head."""
    return _serve(deployment._replace(target=deployment.head, revision=None), {"method": "mtp"})


def _mtp_block_matches_target(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail an MTP head that differs from the block that vLLM builds from the target's config."""
    intermediate_size = getattr(info.config, "intermediate_size", None)
    differs = {
        "quantisation": info.quantization is not None,
        "RoPE": info.rope != config.rope_parameters,
        "activation": getattr(info.config, "hidden_act", None) != "silu",
        "multimodal config": info.config is not info.whole_config,
        "MLP width": intermediate_size != config.intermediate_size,
    }
    differences = " and ".join(feature for feature in differs if differs[feature])
    if not differences:
        return None
    reason = f"It would give the MTP block the target's {differences}, unlike ours"
    return Incompatibility(reason, USE_EAGLE3)


def _mtp_head_dim_matches(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail an MTP head in the releases that would build its block with another `head_dim`."""
    suits_older = config.head_dim * config.num_attention_heads == info.hidden_size
    suits_newer = config.head_dim == llama_layer_fields(info)["head_dim"]
    if suits_older and suits_newer:
        return None
    return Incompatibility(
        "It would give the MTP block another head size than ours",
        "Train a new head, with your release of vLLM in head.engines",
        since=TARGET_HEAD_DIM_SINCE if suits_older else "0.0",
        before=TARGET_HEAD_DIM_SINCE if suits_newer else None,
    )


_HIDDEN_STATES = rules.exposes_hidden_states("vllm")
_ROUTES = {
    "eagle3": Route(partial(_serve_head, "eagle3"), (_HIDDEN_STATES,)),
    "peagle": Route(
        # Without this option vLLM runs the head one token at a time, and only the first is right.
        partial(_serve_head, "eagle3", parallel_drafting=True),
        (_HIDDEN_STATES, rules.rejects_all("It has dropped P-EAGLE", USE_EAGLE3, since="0.34")),
    ),
    "mtp": Route(
        _serve_mtp,
        (
            rules.serves_family("vllm mtp", USE_EAGLE3),
            _mtp_block_matches_target,
            _mtp_head_dim_matches,
        ),
    ),
    "dflash": Route(
        partial(_serve_head, "dflash"),
        (_HIDDEN_STATES, rules.FIRST_SLOT_IS_ROOT),
        needs_full_block=True,
    ),
    "dspark": Route(partial(_serve_head, "dspark"), (_HIDDEN_STATES,), needs_full_block=True),
    "dflash2": Route(
        partial(_serve_head, "dflash"),
        (_HIDDEN_STATES, rules.FIRST_SLOT_IS_ROOT, rules.selector_has_full_vocab),
        needs_full_block=True,
    ),
    "eagle1": Route(
        partial(_serve_head, "eagle"),
        (
            rules.serves_family("vllm eagle1", USE_EAGLE3),
            rules.ignores_field("fc_bias", "bias on EAGLE-1's fc"),
            rules.NO_QKV_BIAS,
        ),
    ),
    "assistant": Route(partial(_serve_head, "mtp")),
    NATIVE: Route(_serve_native_mtp, (rules.serves_family("vllm native"),)),
}


class VllmApi(ServerApi):
    """vLLM's HTTP API."""

    title = "vLLM"
    owned_by = "vllm"
    metrics_hint = "vLLM without --disable-log-stats"
    counter_names: ClassVar[Mapping[str, str]] = {
        "spec_decode_num_drafts_total": "rounds",
        "spec_decode_num_draft_tokens_total": "drafted",
        "spec_decode_num_accepted_tokens_total": "accepted",
        "generation_tokens_total": "generated",
    }


class Vllm(ServingEngine):
    """The vLLM serving engine."""

    key = "vllm"
    title = VllmApi.title
    routes = _ROUTES
    releases = ("0.32", "0.33", "0.34", "0.35", "0.36")
    api = VllmApi()

    @property
    def mtp_uses_target_head_dim(self) -> bool:
        """Whether an MTP block gets the target's `head_dim`, and not hidden size / heads."""
        return not self.is_before(TARGET_HEAD_DIM_SINCE)

    def baseline_command(self, deployment: Deployment) -> list[str]:
        """Return the arguments that serve the target without a drafter."""
        return _serve_target(deployment)

    def require_servable_name(self, config: HeadConfig, name: str) -> None:
        """Reject an MTP head's path or Hub id if vLLM would infer another method from it."""
        if not self.is_before("0.36") or route_name(config) not in ("mtp", "assistant", NATIVE):
            return
        for method in METHOD_NAMES:
            if method in name.lower():
                raise SpecdecError(
                    f"{self.name} would not run an MTP head named {name} as MTP, because the name "
                    f"contains '{method}'. Choose a folder or repository without it."
                )

    def require_params(self, requests: Sequence[RequestParams]) -> None:
        """Reject parameters that vLLM cannot speculate with, such as `min_p` before 0.36."""
        super().require_params(requests)
        if not self.is_before("0.36"):
            return
        if any(params.sampling.min_p or params.adjustments.logit_bias for params in requests):
            raise SpecdecError(
                "Before 0.36, it refuses requests with min_p or logit_bias while it speculates."
            )

    def training_free_command(
        self, drafter: TrainingFreeSpec, deployment: Deployment, info: TargetInfo, flags: list[str]
    ) -> str:
        """Return the `vllm serve` command for a draft model, a suffix lookup or an n-gram one."""
        self._require_release_runs(drafter, info)
        speculation: dict[str, Any]
        if drafter.kind == "model":
            speculation = {"method": "draft_model", "model": drafter.draft_model}
            if drafter.is_cross_vocab:
                speculation["use_heterogeneous_vocab"] = True
        elif drafter.kind == "suffix":
            drafter.require_no_lookup_options()
            speculation = {"method": "suffix"}
        else:
            lookup = drafter.as_common_ngram()
            speculation = {
                "method": "ngram",
                "prompt_lookup_max": lookup.n,
                "prompt_lookup_min": min(lookup.orders),
            }
        return shlex.join(_serve(deployment, speculation))

    def _require_release_runs(self, drafter: TrainingFreeSpec, info: TargetInfo) -> None:
        """Reject a drafter that this release lacks, or with which it generates wrong text."""
        is_older = self.is_before("0.36")
        if not is_older and drafter.is_cross_vocab:
            raise SpecdecError("From 0.36 on, it has no draft models of another vocabulary.")
        if is_older and drafter.is_lookup and "linear_attention" in info.layer_types:
            raise SpecdecError(
                "Before 0.36, its lookups are reported to corrupt the text of linear-attention "
                "targets."
            )


def extraction_command(
    info: TargetInfo, layer_ids: list[int], folder: Path, max_model_len: int
) -> list[str]:
    """Return the `vllm serve` command that writes each request's hidden states to a file.

    The files go into a subfolder of `folder` whose name lists the `layer_ids`, because neither
    the files nor vLLM's responses do.
    """
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layer_ids}},
    }
    storage = folder / "-".join(map(str, ["layers", *layer_ids]))
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(storage)},
    }
    command = ["vllm", "serve", info.name]
    if info.hub_revision:
        command += ["--revision", info.hub_revision]
    command += ["--speculative-config", json.dumps(speculation)]
    command += json_flag("--kv-transfer-config", transfer)
    command += ["--no-enable-prefix-caching", "--no-enable-chunked-prefill"]
    return [*command, "--max-model-len", str(max_model_len)]
