"""Speculative decoding with the draft head in this folder's parent, inside `model.generate`.

    model.generate(**inputs, custom_generate=FOLDER_OR_HUB_ID, trust_remote_code=True)

The tokens are those that `generate` gives without the head, greedy or sampled. This code was
written by `specdec export`, and needs only torch and transformers.
"""

from functools import partial
from typing import Any

from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import GenerateDecoderOnlyOutput

from .decoding import Completion, decode
from .head import Drafter
from .loading import load_head, requested_head
from .target import Target

DRAFT_CONFIDENCE = 0.15
"""A draft token that is less likely than this to be accepted costs about as much as it saves."""
CPU_DRAFT_TOKENS = 2
"""The default limit on a CPU, where a matrix product costs much more from four rows on."""
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only")
"""The keywords with which transformers fetched this code, and which apply to the weights too."""
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": (),
    "force_words_ids": (),
    "assistant_model": (),
    "assistant_early_exit": (),
    "prompt_lookup_num_tokens": (),
    "use_mtp": (False,),
    "inputs_embeds": (),
    "token_healing": (False,),
    "output_attentions": (False,),
    "output_hidden_states": (False,),
    "synced_gpus": (False,),
    "use_cache": (True,),
    "cache_implementation": ("dynamic", "hybrid", "offloaded"),
}
"""The settings that are refused, each with the values besides None that it may still have."""


def generate(
    model: PreTrainedModel,
    draft_tokens: int | None = None,
    draft_confidence: float = DRAFT_CONFIDENCE,
    streamer: Any = None,
    **kwargs: Any,
) -> Tensor | GenerateDecoderOnlyOutput:
    """Generate one sequence as `model.generate(**kwargs)` would, with fewer forward passes.

    A round drafts at most `draft_tokens`: by default the head's trained depth, or 2 on a CPU. A
    draft ends early once the head's probability for all of it would be below `draft_confidence`.
    Raises a `ValueError` that names any setting that it cannot follow.
    """
    _require_valid_drafting(draft_tokens, draft_confidence)
    _require_supported_settings(model, kwargs)
    _require_supported_adapter(model)
    hub_options = {key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs}
    head = load_head(requested_head(), model, hub_options)
    if draft_tokens is None:
        depth = head.config["specdec"]["depth"]
        draft_tokens = min(depth, CPU_DRAFT_TOKENS) if head.device.type == "cpu" else depth
    drafter = Drafter(head, model.get_input_embeddings().weight, draft_confidence)

    # transformers prepares everything for a callable, but drops the streamer and the tokenizer.
    stop_strings = _setting("stop_strings", model, kwargs)
    if stop_strings is not None and kwargs.get("tokenizer") is not None:
        criteria = [*(kwargs.get("stopping_criteria") or ())]
        criteria.append(StopStringCriteria(kwargs["tokenizer"], stop_strings))
        kwargs |= {"stopping_criteria": StoppingCriteriaList(criteria), "stop_strings": None}
    loop = partial(_generate_prepared, drafter, draft_tokens, streamer)
    return GenerationMixin.generate(model, custom_generate=loop, **kwargs)


def _generate_prepared(
    drafter: Drafter,
    draft_tokens: int,
    streamer: Any,
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **model_kwargs: Any,
) -> Tensor | GenerateDecoderOnlyOutput:
    """Decode from the arguments that transformers prepared, and return what its own loop would."""
    if len(input_ids) != 1:
        raise ValueError(
            f"A draft head decodes one sequence at a time, not a batch of {len(input_ids)}. "
            "Pass one prompt in each call (in a pipeline, batch_size=1)."
        )
    _require_fixed_rope(model, input_ids.shape[1], generation_config.max_length)
    target = Target(model, drafter.head.aux_layers, model_kwargs)
    completion = Completion(
        input_ids, generation_config, logits_processor, stopping_criteria, streamer
    )
    if streamer is not None:
        streamer.put(input_ids.cpu())
    decode(completion, target, drafter, draft_tokens, model_kwargs.get("attention_mask"))
    if streamer is not None:
        streamer.end()
    if not generation_config.return_dict_in_generate:
        return completion.input_ids
    return GenerateDecoderOnlyOutput(
        sequences=completion.input_ids,
        scores=completion.scores,
        logits=completion.logits,
        **{target.cache_key: target.cache},
    )


def _setting(name: str, model: PreTrainedModel, kwargs: dict[str, Any]) -> Any:
    """Return a setting from the keywords, or else the call's generation config, or the model's."""
    if name in kwargs:
        return kwargs[name]
    value = getattr(kwargs.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if value is None else value


def _require_valid_drafting(draft_tokens: int | None, draft_confidence: float) -> None:
    """Raise a `ValueError` if one of this function's own two keywords is out of range."""
    if draft_tokens is not None and (not isinstance(draft_tokens, int) or draft_tokens < 1):
        raise ValueError(f"draft_tokens is {draft_tokens!r}. Use a whole number, 1 or more.")
    if not isinstance(draft_confidence, int | float) or not 0 <= draft_confidence <= 1:
        raise ValueError(f"draft_confidence is {draft_confidence!r}. Use a number from 0 to 1.")


def _require_supported_settings(model: PreTrainedModel, kwargs: dict[str, Any]) -> None:
    """Raise a `ValueError` that names the first setting that cannot be combined with a head."""
    for name, allowed in UNSUPPORTED.items():
        value = _setting(name, model, kwargs)
        if value is not None and value not in allowed:
            remedy = f"{name}={allowed[0] if allowed else None!r}"
            raise ValueError(
                f"A draft head does not work with this {name}. Pass {remedy}, or leave out "
                "custom_generate."
            )


def _require_supported_adapter(model: PreTrainedModel) -> None:
    """Raise a `ValueError` for a peft adapter that expects one new token in each forward pass."""
    # For prompt learning, peft replaces this method with one of its own wrapper.
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", model)
    for config in getattr(wrapper, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ValueError(
                "A draft head does not work with peft's prompt learning or with activated LoRA. "
                "Leave out custom_generate."
            )


def _require_fixed_rope(model: PreTrainedModel, prompt_length: int, max_length: int) -> None:
    """Raise a `ValueError` if the model's RoPE would change with the length during this call.

    A draft makes the sequence look longer than it is, which would then change the logits.
    """
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "dynamic":
        limit = config.max_position_embeddings
        changes = limit < max_length
    elif rope.get("rope_type") == "longrope":
        limit = rope["original_max_position_embeddings"]
        changes = prompt_length <= limit < max_length
    else:
        return
    if changes:
        raise ValueError(
            f"This model's {rope['rope_type']} RoPE changes after {limit} tokens, where a draft "
            "would alter the text. Lower max_new_tokens, or leave out custom_generate."
        )
