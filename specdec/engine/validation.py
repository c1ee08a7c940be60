"""Check, before a request is queued, that the engine can serve it."""

from collections.abc import Sequence

from specdec.engine.requests import (
    DraftPlan,
    RequestParams,
    require_known_tokens,
    require_prompt_fits,
)
from specdec.errors import SpecdecError
from specdec.support.images import images_of
from specdec.target.model import Target


def validate_request(
    prompt_ids: Sequence[int],
    params: RequestParams,
    plan: DraftPlan,
    target: Target,
    cache_tokens: int | None,
) -> None:
    """Raise a `SpecdecError` if the target or a KV cache of this size cannot serve a request."""
    vocab_size = target.info.vocab_size
    require_prompt_fits(len(prompt_ids), target.max_model_len)
    if min(prompt_ids) < 0 or max(prompt_ids) >= vocab_size:
        raise SpecdecError(
            f"A prompt has token ids outside the target's vocabulary of {vocab_size}. "
            "Encode it with the target's own tokenizer."
        )
    if images_of(prompt_ids) and target.vision is None:
        raise SpecdecError(f"{target.info.name} reads no images. Use a vision-language target.")
    require_known_tokens(params, vocab_size)
    if params.stop and target.tokenizer is None:
        raise SpecdecError("Stop strings need the target's tokenizer. Save it beside the weights.")
    if params.schema:
        _ = target.grammars  # This raises if the target does not support structured output.
    if target.hybrid and plan.tree_nodes:
        raise SpecdecError(
            "A target with recurrent layers cannot verify a tree. Leave out --tree-nodes."
        )
    max_length = min(len(prompt_ids) + params.max_new_tokens, target.max_model_len)
    if cache_tokens and max_length > cache_tokens:
        raise SpecdecError(
            f"A prompt and its longest output have {max_length} tokens, and the KV cache holds "
            f"{cache_tokens}. Raise cache_tokens, or lower max_new_tokens."
        )
