"""llama.cpp: its supported heads, `llama-server` commands and request format."""

import json
import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from specdec.drafters.lookup import Lookup
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.serving_engines import rules
from specdec.serving_engines.base import NATIVE, Route, ServingEngine
from specdec.serving_engines.deployment import DRAFT_GGUF, Deployment, json_flag
from specdec.serving_engines.rules import FROM_SCRATCH, USE_DFLASH, Incompatibility, Rule
from specdec.serving_engines.server_api import HttpRequest, ServerApi
from specdec.serving_engines.training_free import TrainingFreeSpec
from specdec.target.info import TargetInfo

SAMPLERS = ["penalties", "temperature", "min_p", "top_k", "top_p"]
"""The samplers that requests ask for, in the order in which vLLM applies them."""
PENALTY_WINDOW = 2**17
"""How many of the latest tokens are penalised.

llama.cpp has no value that means all of them, and it allocates a buffer of this size.
"""


def _serve(deployment: Deployment, drafting_flags: list[str]) -> list[str]:
    """Return the `llama-server` command for the target, with these flags for speculation."""
    template = json_flag("--chat-template-kwargs", deployment.template_options)
    return ["llama-server", "-m", deployment.target, *drafting_flags, *template, "--metrics"]


def _draft_type_flags(draft_type: str, deployment: Deployment) -> list[str]:
    """Return the flags that select `--spec-type draft-<draft_type>` and the draft length."""
    length = str(deployment.draft_tokens)
    return ["--spec-type", f"draft-{draft_type}", "--spec-draft-n-max", length]


def _serve_head(draft_type: str, deployment: Deployment) -> list[str]:
    """Return the `llama-server` command that drafts with the head's GGUF file."""
    return _serve(deployment, ["-md", deployment.head, *_draft_type_flags(draft_type, deployment)])


def _training_free_flags(drafter: TrainingFreeSpec, deployment: Deployment) -> list[str]:
    """Return the flags for a draft model or an n-gram lookup, and raise for any other drafter."""
    if drafter.kind == "model":
        drafter.require_same_vocab()
        return ["-md", DRAFT_GGUF, *_draft_type_flags("simple", deployment)]
    if drafter.kind != "ngram" or not isinstance(drafter.proposer, Lookup):
        raise SpecdecError(f"It has no {drafter.kind} drafter.")
    return _ngram_flags(drafter.proposer, drafter.variant, deployment.draft_tokens)


def _ngram_flags(lookup: Lookup, variant: str, draft_tokens: int) -> list[str]:
    """Return the flags for llama.cpp's closest equivalent of an n-gram lookup."""
    if lookup.has_memory:
        raise SpecdecError(
            "Its lookup caches are files of its own. Make one with llama-lookup-create."
        )
    key_length = lookup.n
    if variant == "longest":
        # The closest variant has keys of one length, and drafts nothing shorter than its key.
        variant = "simple"
        key_length = min(lookup.orders)
    options: dict[str, int]
    if variant == "mod":
        min_length = lookup.tuning.get("n-min", 1)
        options = {"n-match": key_length, "n-min": min_length, "n-max": draft_tokens}
    elif variant == "cache":
        options = {}
    else:
        options = {"size-n": key_length, "size-m": draft_tokens}
        if "min-hits" in lookup.tuning:
            options["min-hits"] = lookup.tuning["min-hits"]
    flags = ["--spec-type", f"ngram-{variant}"]
    for name, value in options.items():
        flags += [f"--spec-ngram-{variant}-{name}", str(value)]
    return flags


def needs_conversion(config: HeadConfig) -> bool:
    """Return whether a head is an EAGLE-3 one with a norm of EAGLE 3.1, which llama.cpp lacks."""
    return config.specdec.kind == "eagle3" and (config.fc_norm or config.norm_output)


def _reads_layer_inputs(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head that reads the last layer's output, which is not the input of any layer."""
    if info.layers not in config.taps:
        return None
    reason = "It reads layers' inputs, and the head reads the last one's output"
    return Incompatibility(reason, FROM_SCRATCH)


def _reads_three_layers(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head that does not read the auxiliary hidden states of exactly three layers."""
    if len(config.taps) == 3:
        return None
    reason = f"It reads the hidden states of three layers, not {len(config.taps)}"
    return Incompatibility(reason, "Give head.taps three layers")


def _has_one_layer(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a head that has more than one decoder layer."""
    if config.num_hidden_layers == 1:
        return None
    reason = f"It runs one layer, not {config.num_hidden_layers}"
    return Incompatibility(reason, "Set head.layers to 1")


def _selector_fits(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a DFlash 2 head whose selector has more candidates than llama.cpp has room for.

    llama.cpp passes the scores of all pairs of candidates in one vector of the hidden size.
    """
    max_candidates = (math.isqrt(4 * config.hidden_size + 1) - 1) // 2
    if getattr(config, "selector_top_k", 0) <= max_candidates:
        return None
    return Incompatibility(
        f"At this hidden size it has room for {max_candidates} candidates",
        f"Set selector_top_k to {max_candidates} in head.options",
    )


_HIDDEN_STATE_RULES = (
    rules.serves_family("llamacpp hidden states", unwraps=True),
    _reads_layer_inputs,
    rules.NO_ATTENTION_BIAS,
)
_BLOCK_RULES = (*_HIDDEN_STATE_RULES, *rules.BIDIRECTIONAL_BLOCK, rules.has_target_width)
_DFLASH_RULES = (*_BLOCK_RULES, rules.FIRST_SLOT_IS_ROOT)
_SIDECAR_RULES = {
    "dflash": _DFLASH_RULES,
    "dspark": _BLOCK_RULES,
    "dflash2": (*_DFLASH_RULES, rules.selector_has_full_vocab, _selector_fits),
    NATIVE: (rules.serves_family("llamacpp native", USE_DFLASH),),
}


def sidecar_route(
    name: str, command: Callable[[Deployment], list[str]], cautions: tuple[Rule, ...] = ()
) -> Route:
    """Make the route `name` with llama.cpp's rules, for it or an engine that is built on it.

    A sidecar is a block head or a native MTP head in a GGUF file beside the target's.
    """
    return Route(command, _SIDECAR_RULES[name], needs_full_block=name != NATIVE, cautions=cautions)


_ROUTES = {
    "eagle3": Route(
        partial(_serve_head, "eagle3"),
        (
            *_HIDDEN_STATE_RULES,
            *rules.PLAIN_BLOCK,
            _reads_three_layers,
            _has_one_layer,
        ),
    ),
    "dflash": sidecar_route("dflash", partial(_serve_head, "dflash")),
    "dspark": sidecar_route("dspark", partial(_serve_head, "dspark")),
    "dflash2": sidecar_route("dflash2", partial(_serve_head, "dflash2")),
    NATIVE: sidecar_route(NATIVE, partial(_serve_head, "mtp")),
}


class LlamaCppApi(ServerApi):
    """llama-server's HTTP API. Token requests go to its own `/completion` endpoint."""

    title = "llama.cpp"
    owned_by = "llamacpp"
    returns_image_tokens = False
    metrics_hint = "llama-server with --metrics"
    counter_names: ClassVar[Mapping[str, str]] = {"tokens_predicted_total": "generated"}
    """Its counters of drafts have vLLM's names."""
    exact_counter_limit = 10**6
    """It prints six digits."""
    dialect = "llama.cpp"

    def request_fields(self, params: RequestParams, for_tokens: bool = False) -> dict[str, Any]:
        """Return the body fields for `params`, with the sampler order and the penalty window.

        `for_tokens` is set for a request that generates training data as token ids.
        """
        fields = super().request_fields(params, for_tokens)
        # It has no such field, so callers either truncate the output or reject the request.
        fields.pop("stop_token_ids", None)
        return fields | {"samplers": SAMPLERS, "repeat_last_n": PENALTY_WINDOW}

    def schema_fields(self, schema: str, for_tokens: bool) -> dict[str, Any]:
        """Return the body field for a JSON schema, which both endpoints take as an object."""
        return {"json_schema": json.loads(schema)}

    def token_request(
        self, model: str, prompt_ids: list[int], max_tokens: int, params: RequestParams, seed: int
    ) -> HttpRequest:
        """Build a `/completion` request for `prompt_ids` that returns token ids."""
        body = {"model": model, "prompt": prompt_ids, "n_predict": max_tokens, "seed": seed}
        body |= {"return_tokens": True, **self.request_fields(params, for_tokens=True)}
        return HttpRequest("completion", body)

    def output_token_ids(self, response: Any) -> Any:
        """Return the output token ids in a `/completion` response."""
        return response["tokens"]

    def finish_reason(self, response: Any) -> Any:
        """Return a `/completion` response's `stop_type`, or "truncated" if it was truncated."""
        return "truncated" if response.get("truncated") else response.get("stop_type", "eos")

    def require_supported(self, params: RequestParams) -> None:
        """Reject a request with stop token ids, which llama-server would generate past."""
        if params.stop_tokens:
            raise SpecdecError(
                "llama-server takes no stop_token_ids. Give stop strings, or pass --no-as-served."
            )

    def update_draft_counts(
        self, counts: tuple[int, int], event: Mapping[str, Any]
    ) -> tuple[int, int]:
        """Return the (drafted, accepted) totals in an event's `timings`, or else `counts`."""
        timings = event.get("timings")
        if not timings:
            return counts
        return timings.get("draft_n", 0), timings.get("draft_n_accepted", 0)


class LlamaCpp(ServingEngine):
    """The llama.cpp serving engine. Recipes and `--format` call it `gguf`, after its files."""

    key = "gguf"
    title = LlamaCppApi.title
    routes = _ROUTES
    api = LlamaCppApi()
    reads_published_folder = False
    reads_gguf = True
    mixes_drafters = True
    cuts_drafts = True

    def converts(self, config: HeadConfig) -> bool:
        """Return whether the export must replace the head's EAGLE 3.1 norms."""
        return needs_conversion(config)

    def drafting_flags(
        self, drafters: Sequence[TrainingFreeSpec], params: RequestParams, deployment: Deployment
    ) -> list[str]:
        """Return the flags that add `drafters`, and the draft thresholds in `params`.

        llama-server takes the flags of several drafters together, and tries its lookups first.
        """
        flags = []
        for drafter in drafters:
            flags += _training_free_flags(drafter, deployment)
        if params.draft_p_min:
            flags += ["--spec-draft-p-min", str(params.draft_p_min)]
        if params.draft_n_min:
            flags += ["--spec-draft-n-min", str(params.draft_n_min)]
        return flags

    def builtin_mtp_command(
        self, config: HeadConfig, deployment: Deployment, flags: list[str]
    ) -> str:
        """Return the command that switches on the MTP module in the target's GGUF file."""
        return shlex.join(_serve(deployment, [*_draft_type_flags("mtp", deployment), *flags]))

    def training_free_command(
        self, drafter: TrainingFreeSpec, deployment: Deployment, info: TargetInfo, flags: list[str]
    ) -> str:
        """Return the `llama-server` command with `flags`, which already select the drafters."""
        return shlex.join(_serve(deployment, flags))
