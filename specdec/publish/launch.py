"""The command that serves a head, for each engine."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from specdec.errors import SpecdecError

TRTLLM_OPTIONS, TARGET_GGUF, MODELFILE = "trtllm.yaml", "TARGET.gguf", "Modelfile"


class Tree(NamedTuple):
    nodes: int
    width: int


class Deployment(NamedTuple):
    target: str
    """As the engine is to be given it: a Hub id, a folder or a GGUF file."""
    revision: str | None
    head: str
    """For a native MTP head, the checkpoint that holds it."""
    taps: tuple[int, ...]
    draft_tokens: int
    dtype: str
    """The target's type, for engines that would otherwise run the head in another."""
    tree: Tree | None = None
    """With this, `draft_tokens` is its depth."""
    tool_parser: str | None = None
    """vLLM's name for it, if the target can call tools."""
    template_options: Mapping[str, Any] = {}
    image_options: Mapping[str, Any] = {}
    """The chat options that were measured: those of the chat template, and those of the image processor."""


def vllm_eagle3(plan: Deployment) -> list[str]:
    return _vllm(plan, "eagle3")


def vllm_peagle(plan: Deployment) -> list[str]:
    # Without the flag, vLLM runs the head one token at a time, and only its first draft is right.
    return _vllm(plan, "eagle3", parallel_drafting=True)


def vllm_eagle1(plan: Deployment) -> list[str]:
    return _vllm(plan, "eagle")


def vllm_assistant(plan: Deployment) -> list[str]:
    return _vllm(plan, "mtp")


def vllm_dflash(plan: Deployment) -> list[str]:
    return _vllm(plan, "dflash")


def vllm_dspark(plan: Deployment) -> list[str]:
    return _vllm(plan, "dspark")


def vllm_mtp(plan: Deployment) -> list[str]:
    return [*_vllm(plan, "mtp"), "--hf-overrides", json.dumps({"num_nextn_predict_layers": 1})]


def vllm_native(plan: Deployment) -> list[str]:
    settings = {"method": "mtp", "num_speculative_tokens": plan.draft_tokens}
    return ["vllm", "serve", plan.head, *_vllm_chat_flags(plan), "--speculative-config", json.dumps(settings)]


def _vllm(plan: Deployment, method: str, **more: Any) -> list[str]:
    return vllm(plan, {"method": method, "model": plan.head}, **more)


def vllm(plan: Deployment, drafter: dict[str, Any], **more: Any) -> list[str]:
    settings = {**drafter, "num_speculative_tokens": plan.draft_tokens, **more}
    return [*vllm_plain(plan), "--speculative-config", json.dumps(settings, ensure_ascii=False)]


def vllm_plain(plan: Deployment) -> list[str]:
    """The target without a drafter."""
    revision = ["--revision", plan.revision] if plan.revision else []
    return ["vllm", "serve", plan.target, *revision, *_vllm_chat_flags(plan)]


def _vllm_chat_flags(plan: Deployment) -> list[str]:
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", plan.tool_parser] if plan.tool_parser else []
    template = _json_flag("--default-chat-template-kwargs", plan.template_options)
    return [*tools, *template, *_json_flag("--mm-processor-kwargs", plan.image_options)]


def _json_flag(flag: str, options: Mapping[str, Any]) -> list[str]:
    return [flag, json.dumps(options, ensure_ascii=False)] if options else []


def sglang_eagle3(plan: Deployment) -> list[str]:
    return _sglang_with_head(plan, "EAGLE3")


def sglang_eagle(plan: Deployment) -> list[str]:
    """For EAGLE-1, and for MTP."""
    return _sglang_with_head(plan, "EAGLE")


def sglang_assistant(plan: Deployment) -> list[str]:
    return _sglang_with_head(plan, "NEXTN")


def sglang_dflash(plan: Deployment) -> list[str]:
    return _sglang_with_head(plan, "DFLASH", chain=False)


def sglang_dspark(plan: Deployment) -> list[str]:
    return [*_sglang_with_head(plan, "DSPARK", chain=False), "--speculative-dspark-block-size", str(plan.draft_tokens)]


def sglang_native(plan: Deployment) -> list[str]:
    return sglang(plan.head, "EAGLE", plan)


def _sglang_with_head(plan: Deployment, algorithm: str, chain: bool = True) -> list[str]:
    # Left alone, the head's revision would be the target's.
    revision = ["--revision", plan.revision, "--speculative-draft-model-revision", "main"] if plan.revision else []
    head = ["--speculative-draft-model-path", plan.head, "--dtype", plan.dtype]
    return [*sglang(plan.target, algorithm, plan, chain), *head, *revision]


def sglang(model: str, algorithm: str, plan: Deployment, chain: bool = True) -> list[str]:
    """The count of draft tokens includes the root. A head that drafts step by step is told how wide to branch."""
    size, width = plan.tree or (plan.draft_tokens, 1)
    steps = {"num-steps": plan.draft_tokens, "eagle-topk": width} if chain else {}
    flags = {"algorithm": algorithm, **steps, "num-draft-tokens": size + 1}
    words = [word for flag, value in flags.items() for word in (f"--speculative-{flag}", str(value))]
    tools = ["--tool-call-parser", "auto"] if plan.tool_parser else []
    template = _json_flag("--default-chat-template-kwargs", plan.template_options)
    return ["python", "-m", "sglang.launch_server", "--model-path", model, *tools, *template, *words]


def trtllm(plan: Deployment) -> list[str]:
    return ["trtllm-serve", plan.target, "--config", str(PurePath(plan.head, TRTLLM_OPTIONS))]


def trtllm_native(plan: Deployment) -> list[str]:
    return trtllm(plan._replace(target=plan.head))


def trtllm_eagle3_options(plan: Deployment) -> dict[str, Any]:
    keys = ("max_total_draft_tokens", "dynamic_tree_max_topK")
    return {
        "decoding_type": "Eagle3",
        **({"use_dynamic_tree": True, **dict(zip(keys, plan.tree, strict=True))} if plan.tree else {}),
        "max_draft_len": plan.draft_tokens,
        "speculative_model": plan.head,
        # TensorRT-LLM reads no taps from the head's config, and counts layer outputs.
        "eagle3_layers_to_capture": [tap - 1 for tap in plan.taps],
    }


def trtllm_native_options(plan: Deployment) -> dict[str, Any]:
    return {"decoding_type": "MTP", "max_draft_len": plan.draft_tokens}


def writing_trtllm_options(options: dict[str, Any]) -> str:
    """A shell command that writes them. JSON is YAML too."""
    return f"{shlex.join(['printf', '%s', json.dumps({'speculative_config': options})])} > {TRTLLM_OPTIONS}"


def llama_server(drafter: str, plan: Deployment) -> list[str]:
    drafting = ["--spec-type", f"draft-{drafter}", "--spec-draft-n-max", str(plan.draft_tokens)]
    return llama_command(plan, ["-md", plan.head, *drafting])


def llama_command(plan: Deployment, drafting: list[str]) -> list[str]:
    template = _json_flag("--chat-template-kwargs", plan.template_options)
    return ["llama-server", "-m", plan.target, *drafting, *template, "--metrics"]


def ollama_name(plan: Deployment) -> str:
    """The folder's name, as far as Ollama allows its characters in a model's."""
    return re.sub(r"[^a-z0-9_.-]+", "-", PurePath(plan.head).name.lower()).strip("_.-")[:80] or "drafted"


def ollama(plan: Deployment) -> list[str]:
    return ["ollama", "create", ollama_name(plan), "-f", str(PurePath(plan.head, MODELFILE))]


def modelfile(plan: Deployment, head_file: str) -> str:
    if '"' in plan.target or not plan.target.isprintable():
        raise SpecdecError(f"A Modelfile cannot name the file {plan.target!r}. Rename it, or give a link to it.")
    target = f'"{plan.target}"' if " " in plan.target else plan.target
    return f"FROM {target}\nDRAFT ./{head_file}\nPARAMETER draft_num_predict {plan.draft_tokens}\n"


def lm_studio(plan: Deployment) -> list[str]:
    return ["lms", "import", "--copy", plan.head]
