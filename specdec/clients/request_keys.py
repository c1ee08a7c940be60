"""A request's settings under each engine's names. Every sampler is named, as engines have defaults of their own."""

import json
from typing import Any

from specdec.engine.requests import RequestParams

LM_STUDIO = "organization_owner"
"""Its `owned_by`, whatever the model."""
LLAMA_SAMPLERS = ["penalties", "temperature", "min_p", "top_k", "top_p"]
"""In vLLM's order."""
LLAMA_PENALTY_WINDOW = 2**17
"""llama.cpp penalises only so many of the latest tokens, keeps a buffer of this size, and has no value for all."""


def request_keys(settings: RequestParams, owner: str, native: bool = False) -> dict[str, Any]:
    """`owner` is the served model's `owned_by`. The keys are for OpenAI's interface, or the engine's `native` one."""
    sampling, adjustments = settings.sampling, settings.adjustments
    keys: dict[str, Any] = {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or (-1 if native or owner == "sglang" else 0),
        "top_p": sampling.top_p or 1,
        "min_p": sampling.min_p,
        "presence_penalty": adjustments.presence_penalty,
        "frequency_penalty": adjustments.frequency_penalty,
    }
    if owner == "llamacpp":
        keys |= {"repeat_penalty": adjustments.repetition_penalty, "samplers": LLAMA_SAMPLERS}
        keys["repeat_last_n"] = LLAMA_PENALTY_WINDOW
    else:
        keys["repeat_penalty" if owner == LM_STUDIO else "repetition_penalty"] = adjustments.repetition_penalty
    if adjustments.logit_bias:
        keys["logit_bias"] = {str(token): bias for token, bias in adjustments.logit_bias}
    if settings.stop:
        keys["stop"] = list(settings.stop)
    if settings.stop_tokens == ():
        keys["ignore_eos"] = True
    elif settings.stop_tokens and owner != "llamacpp":  # It has no such key, so its callers cut the answer or refuse.
        keys["stop_token_ids"] = list(settings.stop_tokens)
    if settings.schema and owner == "llamacpp":
        keys["json_schema"] = json.loads(settings.schema)
    elif settings.schema and native and owner == "sglang":
        keys["json_schema"] = settings.schema
    elif settings.schema:
        schema = {"name": "answer", "schema": json.loads(settings.schema)}
        keys["response_format"] = {"type": "json_schema", "json_schema": schema}
    return keys
