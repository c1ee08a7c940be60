"""SGLang: its supported heads, launch commands and request format."""

import shlex
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from specdec.engine.requests import RequestParams
from specdec.heads.config import HeadConfig
from specdec.heads.eagle1 import Eagle1Head
from specdec.serving_engines import rules
from specdec.serving_engines.base import NATIVE, Route, ServingEngine
from specdec.serving_engines.deployment import Deployment, json_flag
from specdec.serving_engines.rules import OTHER_TARGET, USE_DFLASH, USE_EAGLE3, Incompatibility
from specdec.serving_engines.server_api import HttpRequest, ServerApi
from specdec.serving_engines.training_free import TrainingFreeSpec
from specdec.target.info import TargetInfo


def _serve(model: str, algorithm: str, deployment: Deployment, stepwise: bool = True) -> list[str]:
    """Return the command that launches `model` with a speculative `algorithm`.

    A `stepwise` drafter runs once for each depth, so it is given the number of steps and the
    top-k of each.
    """
    nodes, width = deployment.tree or (deployment.draft_tokens, 1)
    command = ["python", "-m", "sglang.launch_server", "--model-path", model]
    if deployment.tool_parser:
        command += ["--tool-call-parser", "auto"]
    if deployment.reasoning_parser:
        command += ["--reasoning-parser", "auto"]
    command += json_flag("--default-chat-template-kwargs", deployment.template_options)
    command += ["--speculative-algorithm", algorithm]
    if stepwise:
        command += ["--speculative-num-steps", str(deployment.draft_tokens)]
        command += ["--speculative-eagle-topk", str(width)]
    # SGLang's count includes the root.
    return [*command, "--speculative-num-draft-tokens", str(nodes + 1)]


def _serve_head(algorithm: str, deployment: Deployment, stepwise: bool = True) -> list[str]:
    """Return the command that launches the target with the head as its draft model."""
    command = _serve(deployment.target, algorithm, deployment, stepwise)
    command += ["--speculative-draft-model-path", deployment.head, "--dtype", deployment.dtype]
    if deployment.revision:
        # The head's revision would otherwise default to the target's.
        command += ["--revision", deployment.revision, "--speculative-draft-model-revision", "main"]
    return command


def _serve_dspark(deployment: Deployment) -> list[str]:
    """Return the command that launches the target with a DSpark head."""
    command = _serve_head("DSPARK", deployment, stepwise=False)
    return [*command, "--speculative-dspark-block-size", str(deployment.draft_tokens)]


def _serve_native_mtp(deployment: Deployment) -> list[str]:
    """Return the command that launches a checkpoint that contains its MTP head."""
    return _serve(deployment.head, "EAGLE", deployment)


def _captures_residual(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a target whose auxiliary hidden states SGLang captures without the residual stream."""
    if "sglang eagle3" not in info.family.miscomputed_by:
        return None
    reason = "Its auxiliary hidden states of this family lack the residual stream"
    return Incompatibility(reason, OTHER_TARGET)


def _keeps_embedding_scale(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a target for which SGLang would scale a DSpark head's embeddings."""
    if "sglang dspark" not in info.family.miscomputed_by:
        return None
    return Incompatibility("It would scale DSpark's embeddings as Gemma's", USE_DFLASH)


def _mla_layers_align(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head for a latent-attention (MLA) target unless its first auxiliary layer is 2.

    SGLang's MLA models take the layer ids to mean layers' outputs only if the first id is 1.
    """
    if not getattr(info.config, "kv_lora_rank", None) or config.taps[0] == 2:
        return None
    reason = "It would capture each auxiliary hidden state of this family one layer early"
    return Incompatibility(reason, "Start head.taps at 2")


def _image_embeddings_fit(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail an EAGLE-3 head that is not as wide as its target, if that target takes images."""
    if not (config.target_hidden_size and info.supports_images):
        return None
    reason = "For a prompt with images it gives the head the target's embeddings, of another width"
    return Incompatibility(reason, rules.FROM_SCRATCH)


_BLOCK_RULES = (
    rules.shares_embedding,
    rules.shares_lm_head,
    rules.reads_layer_outputs,
    *rules.BIDIRECTIONAL_BLOCK,
)
_DFLASH = Route(
    partial(_serve_head, "DFLASH", stepwise=False),
    (rules.exposes_hidden_states("sglang dflash"), *_BLOCK_RULES, rules.FIRST_SLOT_IS_ROOT),
    needs_full_block=True,
)
_ROUTES = {
    "eagle3": Route(
        partial(_serve_head, "EAGLE3"),
        (
            rules.exposes_hidden_states("sglang eagle3"),
            _captures_residual,
            _mla_layers_align,
            _image_embeddings_fit,
            *rules.PLAIN_EAGLE3,
            rules.NO_ATTENTION_BIAS,
        ),
    ),
    "mtp": Route(partial(_serve_head, "EAGLE"), (rules.serves_family("sglang mtp", USE_EAGLE3),)),
    "dflash": _DFLASH,
    "dspark": Route(
        _serve_dspark,
        (
            rules.exposes_hidden_states("sglang dspark", "sglang dflash"),
            *_BLOCK_RULES,
            _keeps_embedding_scale,
        ),
        needs_full_block=True,
    ),
    "dflash2": _DFLASH,
    "eagle1": Route(
        partial(_serve_head, "EAGLE"),
        (
            rules.serves_family("sglang eagle1", USE_EAGLE3),
            rules.shares_embedding,
            rules.NO_QKV_BIAS,
        ),
        adapt=Eagle1Head.add_bias,
    ),
    "assistant": Route(partial(_serve_head, "NEXTN")),
    NATIVE: Route(_serve_native_mtp, (rules.serves_family("sglang native"),)),
}


class SglangApi(ServerApi):
    """SGLang's HTTP API. Token requests go to its own `/generate` endpoint."""

    title = "SGLang"
    owned_by = "sglang"
    returns_image_tokens = False
    metrics_hint = "SGLang with --enable-metrics"
    counter_names: ClassVar[Mapping[str, str]] = {
        "spec_verify_calls_total": "passes",
        "generation_tokens_total": "generated",
    }

    def sampler_fields(self, params: RequestParams) -> dict[str, Any]:
        """Return the numeric sampling parameters, with -1 for a `top_k` that is switched off."""
        fields = super().sampler_fields(params)
        return fields | {"top_k": fields["top_k"] or -1}

    def schema_fields(self, schema: str, for_tokens: bool) -> dict[str, Any]:
        """Return the body fields for a JSON schema, which `/generate` takes as JSON text."""
        return {"json_schema": schema} if for_tokens else super().schema_fields(schema, for_tokens)

    def token_request(
        self, model: str, prompt_ids: list[int], max_tokens: int, params: RequestParams, seed: int
    ) -> HttpRequest:
        """Build a `/generate` request for `prompt_ids`. The model and the seed are not sent."""
        fields = self.request_fields(params, for_tokens=True)
        sampling_params = {"max_new_tokens": max_tokens, **fields}
        return HttpRequest(
            "generate", {"input_ids": prompt_ids, "sampling_params": sampling_params}
        )

    def output_token_ids(self, response: Any) -> Any:
        """Return the output token ids in a `/generate` response, without any that precede them."""
        return response["output_ids"][-response["meta_info"]["completion_tokens"] :]

    def finish_reason(self, response: Any) -> Any:
        """Return the type of a `/generate` response's finish reason, or None if it is null."""
        reason = response["meta_info"].get("finish_reason", {"type": "stop"})
        return (reason or {}).get("type")


class Sglang(ServingEngine):
    """The SGLang serving engine."""

    key = "sglang"
    title = SglangApi.title
    routes = _ROUTES
    releases = ("1.0",)
    api = SglangApi()
    drafts_trees = True

    def training_free_command(
        self, drafter: TrainingFreeSpec, deployment: Deployment, info: TargetInfo, flags: list[str]
    ) -> str:
        """Return the SGLang launch command for a draft model or an n-gram lookup."""
        if drafter.kind == "model":
            drafter.require_same_vocab()
            command = _serve(deployment.target, "STANDALONE", deployment)
            command += ["--speculative-draft-model-path", drafter.draft_model]
        else:
            drafter.as_common_ngram()
            command = _serve(deployment.target, "NGRAM", deployment, stepwise=False)
            command += ["--speculative-ngram-min-bfs-breadth", "1"]
            command += ["--speculative-ngram-max-bfs-breadth", "1"]
        return shlex.join(command)
