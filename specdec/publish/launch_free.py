"""The commands that serve training-free drafters. Each engine has its own version of them, with its own limits."""

import shlex
from typing import Any

from specdec.drafters.lookup import Lookup
from specdec.drafters.parse import Proposer, kind_of, words_of
from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.publish.launch import (
    MODELFILE,
    TRTLLM_OPTIONS,
    Deployment,
    llama_command,
    sglang,
    vllm,
    writing_trtllm_options,
)
from specdec.publish.rules import ordered
from specdec.target.info import TargetInfo

DRAFT_GGUF = "DRAFT.gguf"
SHARED_NGRAMS = ("longest", "simple")
"""The other variants are llama.cpp's alone."""


def _variant(name: str) -> str:
    return next((word for word in words_of(name) if "=" not in word), "longest")


def require_release(engine: str, release: str, name: str, info: TargetInfo) -> None:
    """Refuse a drafter that this release of an engine lacks, or that it runs with wrong text."""
    if engine != "vllm":
        return
    recent = ordered(release) >= ordered("0.36")
    if recent and kind_of(name) == "model" and len(words_of(name)) > 1:
        raise SpecdecError("From 0.36 on, it has no draft models of another vocabulary.")
    if not recent and kind_of(name) in ("ngram", "suffix") and "linear_attention" in info.layer_types:
        raise SpecdecError("Before 0.36, its lookups are reported to corrupt the text of linear-attention targets.")


def command(engine: str, name: str, part: Proposer, plan: Deployment) -> str:
    """For any engine but llama-server. Raises a `SpecdecError` that says why, if it has no such drafter."""
    kind, size = kind_of(name), plan.draft_tokens
    options: dict[str, Any]
    if engine == "lmstudio" and kind == "model" and len(words_of(name)) == 1:
        return shlex.join(["lms", "import", "--copy", DRAFT_GGUF])
    if engine in ("ollama", "lmstudio"):
        raise SpecdecError(f"It has no {kind} drafter of this sort.")
    if isinstance(part, Lookup) and (part.tuning or part.has_memory):
        raise SpecdecError("Its lookups take no such options.")
    if kind == "suffix" and engine == "vllm":
        return shlex.join(vllm(plan, {"method": "suffix"}))
    if kind == "ngram" and isinstance(part, Lookup) and _variant(name) in SHARED_NGRAMS:
        own = {"method": "ngram", "prompt_lookup_max": part.n, "prompt_lookup_min": min(part.orders)}
        breadth = [word for end in ("min", "max") for word in (f"--speculative-ngram-{end}-bfs-breadth", "1")]
        in_sglang = [*sglang(plan.target, "NGRAM", plan, chain=False), *breadth]
        options = {"decoding_type": "NGram", "max_matching_ngram_size": part.n}
    elif kind == "model":
        model, *cross = words_of(name)
        if cross and engine != "vllm":
            raise SpecdecError("It has no draft models of another vocabulary.")
        own = {"method": "draft_model", "model": model} | ({"use_heterogeneous_vocab": True} if cross else {})
        in_sglang = [*sglang(plan.target, "STANDALONE", plan), "--speculative-draft-model-path", model]
        options = {"decoding_type": "DraftTarget", "speculative_model": model}
    else:
        raise SpecdecError(f"It has no {f'ngram:{_variant(name)}' if kind == 'ngram' else kind} drafter.")
    if engine != "trtllm":
        return shlex.join(vllm(plan, own) if engine == "vllm" else in_sglang)
    serve = shlex.join(["trtllm-serve", plan.target, "--config", TRTLLM_OPTIONS])
    return f"{writing_trtllm_options(options | {'max_draft_len': size})} && {serve}"


def llama_flags(name: str, part: Proposer, plan: Deployment) -> list[str]:
    """llama-server takes those of several drafters together, and tries its lookups first."""
    kind, size = kind_of(name), str(plan.draft_tokens)
    if kind == "model" and len(words_of(name)) == 1:
        return ["-md", DRAFT_GGUF, "--spec-type", "draft-simple", "--spec-draft-n-max", size]
    if kind == "model":
        raise SpecdecError("It has no draft models of another vocabulary.")
    if kind != "ngram" or not isinstance(part, Lookup):
        raise SpecdecError(f"It has no {kind} drafter.")
    # Its nearest to `longest` has keys of one length, and drafts nothing shorter than its key.
    variant = "simple" if _variant(name) == "longest" else _variant(name)
    key = str(min(part.orders) if _variant(name) == "longest" else part.n)
    values = {"size-n": key, "size-m": size}
    values |= {"min-hits": str(part.tuning["min-hits"])} if "min-hits" in part.tuning else {}
    least = str(part.tuning.get("n-min", 1))
    values = {"mod": {"n-match": key, "n-min": least, "n-max": size}, "cache": {}}.get(variant, values)
    if part.has_memory:
        raise SpecdecError("Its lookup caches are files of its own. Make one with llama-lookup-create.")
    flags = [word for flag, value in values.items() for word in (f"--spec-ngram-{variant}-{flag}", value)]
    return ["--spec-type", f"ngram-{variant}", *flags]


def llama_thresholds(settings: RequestParams) -> list[str]:
    given = {"p-min": settings.draft_p_min, "n-min": settings.draft_n_min}
    return [word for flag, value in given.items() if value for word in (f"--spec-draft-{flag}", str(value))]


def own_mtp(engine: str, plan: Deployment, flags: list[str]) -> str:
    """A target's GGUF file holds its own MTP module, which only needs switching on."""
    size = str(plan.draft_tokens)
    if engine == "lmstudio":
        return shlex.join(["lms", "import", "--copy", plan.target])
    if engine == "ollama":
        lines = shlex.join(["printf", "%s\\n", f"FROM {plan.target}", f"PARAMETER draft_num_predict {size}"])
        return f"{lines} > {MODELFILE} && ollama create drafted -f {MODELFILE}"
    drafting = ["--spec-type", "draft-mtp", "--spec-draft-n-max", size, *flags]
    return shlex.join(llama_command(plan, drafting))
