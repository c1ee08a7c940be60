"""Ollama: its supported heads, Modelfile and request format. It is built on llama.cpp."""

import json
import re
import shlex
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any

from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.serving_engines import rules
from specdec.serving_engines.base import NATIVE, ServingEngine
from specdec.serving_engines.deployment import Deployment
from specdec.serving_engines.llama_cpp import sidecar_route
from specdec.serving_engines.server_api import HttpRequest, ServerApi, TimedReply

MODELFILE = "Modelfile"
DEFAULT_MODEL_NAME = "drafted"


def _model_name(deployment: Deployment) -> str:
    """Derive a model name that Ollama allows from the name of the exported folder."""
    name = re.sub(r"[^a-z0-9_.-]+", "-", PurePath(deployment.head).name.lower())
    return name.strip("_.-")[:80] or DEFAULT_MODEL_NAME


def _create_model(deployment: Deployment) -> list[str]:
    """Return the `ollama create` command for the Modelfile in the exported folder."""
    modelfile = PurePath(deployment.head, MODELFILE)
    return ["ollama", "create", _model_name(deployment), "-f", str(modelfile)]


_RUNS_AS_DFLASH = rules.rejects_all("It runs every block head as plain DFlash", rules.USE_DFLASH)
_ROUTES = {
    "dflash": sidecar_route("dflash", _create_model, cautions=(rules.shares_lm_head,)),
    "dspark": sidecar_route("dspark", _create_model, cautions=(_RUNS_AS_DFLASH,)),
    "dflash2": sidecar_route("dflash2", _create_model, cautions=(_RUNS_AS_DFLASH,)),
    NATIVE: sidecar_route(NATIVE, _create_model),
}


class OllamaApi(ServerApi):
    """Ollama's own HTTP API, under `/api`."""

    title = "Ollama"
    takes_token_ids = False
    has_metrics = False
    reloads_model = True
    dialect = "llama.cpp"
    event_prefix = b""

    def probe(self, get_json: Callable[[str], Any]) -> bool:
        """Return whether the server has Ollama's version page.

        Its `owned_by` cannot identify it, because that is each model's namespace.
        """
        page = get_json("api/version")
        return isinstance(page, dict) and "version" in page

    def require_supported(self, params: RequestParams) -> None:
        """Reject a request with stop token ids or a logit bias."""
        if params.stop_tokens is not None or params.adjustments.logit_bias:
            raise SpecdecError("Ollama takes no token ids. Leave out stop_tokens and logit_bias.")

    def timed_request(
        self,
        model: str,
        prompt: Mapping[str, Any],
        params: RequestParams,
        cache_salt: str,
        drafting: bool,
    ) -> HttpRequest:
        """Build an `/api/chat` request, or an `/api/generate` one for a raw prompt.

        `drafting=False` switches speculation off for the request. `cache_salt` is not sent.
        """
        options = self.sampler_fields(params)
        options |= {"seed": params.seed, "num_predict": params.max_new_tokens}
        if not drafting:
            options["draft_num_predict"] = 0
        if params.stop:
            options["stop"] = list(params.stop)
        body: dict[str, Any] = {"model": model, "options": options}
        if params.schema:
            body["format"] = json.loads(params.schema)
        if "messages" not in prompt:
            return HttpRequest("api/generate", body | {"prompt": prompt["prompt"], "raw": True})
        body["messages"] = [_convert_message(message) for message in prompt["messages"]]
        body["tools"] = prompt.get("tools")
        enable_thinking = prompt.get("chat_template_kwargs", {}).get("enable_thinking")
        if enable_thinking is not None:
            body["think"] = enable_thinking
        return HttpRequest("api/chat", body)

    def read_stream(self, events: Iterable[dict[str, Any]], start: float) -> TimedReply:
        """Collect the `events` of a request sent at `start`, with Ollama's own decode time."""
        pieces = []
        first_seconds = None
        for event in events:
            first_seconds = first_seconds or time.perf_counter() - start
            message = event.get("message") or event
            pieces += [message.get(key) or "" for key in ("thinking", "content", "response")]
            if event.get("done"):
                seconds = first_seconds + event["eval_duration"] / 1e9
                return TimedReply("".join(pieces), event["eval_count"], first_seconds, seconds)
        raise ValueError("the completion broke off")


def _convert_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Convert an OpenAI chat message to Ollama's format.

    The text becomes one string, the images a list in base64, and tool-call arguments an object.
    """
    converted = dict(message)
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    if functions:
        converted["tool_calls"] = [
            {"function": function | {"arguments": json.loads(function["arguments"])}}
            for function in functions
        ]
    parts = message["content"]
    if isinstance(parts, list):
        converted["content"] = "\n".join(part["text"] for part in parts if part["type"] == "text")
        data_urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
        converted["images"] = [url.partition(",")[2] for url in data_urls]
    return converted


class Ollama(ServingEngine):
    """The Ollama serving engine. An export is a folder with a GGUF file and a Modelfile."""

    key = "ollama"
    title = OllamaApi.title
    routes = _ROUTES
    api = OllamaApi()
    cautioned_builds = "the llama.cpp of August 2026"
    """Ollama 0.33 is built on it."""
    reads_published_folder = False
    reads_gguf = True
    config_file = MODELFILE
    takes_chat_options = False

    def config_text(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return the Modelfile that pairs the target with the head's GGUF file."""
        target = deployment.target
        if '"' in target or not target.isprintable():
            raise SpecdecError(
                f"A Modelfile cannot name the file {target!r}. Rename it, or give a link to it."
            )
        if " " in target:
            target = f'"{target}"'
        return (
            f"FROM {target}\n"
            f"DRAFT ./{deployment.head_file}\n"
            f"PARAMETER draft_num_predict {deployment.draft_tokens}\n"
        )

    def command_after_export(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return the shell command that creates the Ollama model and then runs it."""
        run = shlex.join(["ollama", "run", _model_name(deployment)])
        return f"{super().command_after_export(config, deployment)} && {run}"

    def builtin_mtp_command(
        self, config: HeadConfig, deployment: Deployment, flags: list[str]
    ) -> str:
        """Return a shell command that creates a model that drafts with the target's own MTP."""
        lines = [
            f"FROM {deployment.target}",
            f"PARAMETER draft_num_predict {deployment.draft_tokens}",
        ]
        write = shlex.join(["printf", "%s\\n", *lines])
        return f"{write} > {MODELFILE} && ollama create {DEFAULT_MODEL_NAME} -f {MODELFILE}"
