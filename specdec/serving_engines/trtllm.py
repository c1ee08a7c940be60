"""TensorRT-LLM: its supported heads and launch commands. It reads speculation from a YAML file."""

import json
import shlex
from pathlib import PurePath
from typing import Any

import yaml

from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.serving_engines import rules
from specdec.serving_engines.base import NATIVE, Route, ServingEngine, route_name
from specdec.serving_engines.deployment import Deployment, TreeShape
from specdec.serving_engines.rules import FROM_SCRATCH, Incompatibility
from specdec.serving_engines.training_free import TrainingFreeSpec
from specdec.target.info import TargetInfo

CONFIG_FILE = "trtllm.yaml"


def _serve_head(deployment: Deployment) -> list[str]:
    """Return the command that serves the target with the config file in the exported folder."""
    config_path = PurePath(deployment.head, CONFIG_FILE)
    return ["trtllm-serve", deployment.target, "--config", str(config_path)]


def _serve_native_mtp(deployment: Deployment) -> list[str]:
    """Return the command that serves an exported checkpoint that contains its MTP head."""
    return _serve_head(deployment._replace(target=deployment.head))


def _write_config_and_serve(model: str, speculation: dict[str, Any]) -> str:
    """Return a shell command that writes a config file with `speculation`, then serves `model`."""
    text = json.dumps({"speculative_config": speculation})  # JSON is valid YAML.
    write = shlex.join(["printf", "%s", text])
    serve = shlex.join(["trtllm-serve", model, "--config", CONFIG_FILE])
    return f"{write} > {CONFIG_FILE} && {serve}"


def _speculative_config(config: HeadConfig, deployment: Deployment) -> dict[str, Any]:
    """Return the config file's `speculative_config` section for a native MTP or EAGLE-3 head."""
    if route_name(config) == NATIVE:
        return {"decoding_type": "MTP", "max_draft_len": deployment.draft_tokens}
    speculation: dict[str, Any] = {"decoding_type": "Eagle3"}
    if deployment.tree:
        speculation["use_dynamic_tree"] = True
        speculation["max_total_draft_tokens"] = deployment.tree.nodes
        speculation["dynamic_tree_max_topK"] = deployment.tree.width
    speculation["max_draft_len"] = deployment.draft_tokens
    speculation["speculative_model"] = deployment.head
    # TensorRT-LLM ignores the layer ids in the head's config, and it numbers layers' outputs.
    speculation["eagle3_layers_to_capture"] = [layer - 1 for layer in deployment.taps]
    return speculation


def _has_one_input_norm(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail an EAGLE-3 head that has both `fc_norm` and `norm_before_fc`."""
    if config.fc_norm and config.norm_before_fc:
        return Incompatibility("It applies only one of the head's two input norms", FROM_SCRATCH)
    return None


_ROUTES = {
    "eagle3": Route(
        _serve_head,
        (rules.serves_family("trtllm eagle3"), *rules.PLAIN_EAGLE3, _has_one_input_norm),
    ),
    NATIVE: Route(_serve_native_mtp, (rules.serves_family("trtllm native"),)),
}


class TensorRtLlm(ServingEngine):
    """The TensorRT-LLM serving engine."""

    key = "trtllm"
    title = "TensorRT-LLM"
    routes = _ROUTES
    reads_published_folder = False
    keeps_saved_dtype = True
    config_file = CONFIG_FILE
    takes_chat_options = False
    drafts_trees = True

    def config_text(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return the YAML that tells `trtllm-serve` how to speculate with the head."""
        speculation = _speculative_config(config, deployment)
        return yaml.safe_dump({"speculative_config": speculation}, sort_keys=False)

    def require_tree(self, tree: TreeShape, depth: int) -> None:
        """Reject a tree with fewer nodes than its depth, or more than its depth times its width."""
        max_nodes = depth * tree.width
        if not depth <= tree.nodes <= max_nodes:
            raise SpecdecError(
                f"At this depth and width, its trees have from {depth} to {max_nodes} nodes."
            )

    def head_command(self, config: HeadConfig, deployment: Deployment, flags: list[str]) -> str:
        """Return the shell command that serves an exported head.

        An export's config file drafts a chain, so for a tree the command writes another.
        """
        if not deployment.tree:
            return super().head_command(config, deployment, flags)
        return _write_config_and_serve(deployment.target, _speculative_config(config, deployment))

    def builtin_mtp_command(
        self, config: HeadConfig, deployment: Deployment, flags: list[str]
    ) -> str:
        """Return a shell command that writes a config file and serves the target's own MTP."""
        return _write_config_and_serve(deployment.target, _speculative_config(config, deployment))

    def training_free_command(
        self, drafter: TrainingFreeSpec, deployment: Deployment, info: TargetInfo, flags: list[str]
    ) -> str:
        """Return a shell command that configures and serves a draft model or an n-gram lookup."""
        speculation: dict[str, Any]
        if drafter.kind == "model":
            drafter.require_same_vocab()
            speculation = {"decoding_type": "DraftTarget", "speculative_model": drafter.draft_model}
        else:
            lookup = drafter.as_common_ngram()
            speculation = {"decoding_type": "NGram", "max_matching_ngram_size": lookup.n}
        speculation["max_draft_len"] = deployment.draft_tokens
        return _write_config_and_serve(deployment.target, speculation)
