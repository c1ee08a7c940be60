"""The tokenizer, chat template and stop tokens of a target, from every file that transformers, peft and vLLM read."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, GenerationConfig, ProcessorMixin
from transformers.utils import cached_file

from specdec.errors import SpecdecError
from specdec.target.info import TargetInfo, explaining_load_errors

log = logging.getLogger(__name__)

Templates = str | dict[str, str] | None
"""One template, or several by name, such as `default` and `tool_use`."""
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
NEUTRAL = {
    "repetition_penalty": 1,
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "sequence_bias", "stop_strings")),
}
"""Settings of a generation config that change even greedy answers, each with the value that changes nothing."""


class ChatFiles(NamedTuple):
    tokenizer: Any
    """Its `chat_template` is the one for requests that have tools."""
    plain_template: Templates
    """The template for requests without tools, for which vLLM prefers a multimodal model's processor."""
    base_template: Templates
    """That of the base model's tokenizer, by which stored runs know their target."""


def load_chat_files(info: TargetInfo) -> ChatFiles:
    """An adapter's own tokenizer and template come before its base model's."""
    folder = info.adapter.folder if info.adapter else None
    own = folder is not None and any((folder / name).is_file() for name in TOKENIZER_FILES)
    base = None
    with suppress(*[SpecdecError] * own):
        base = _tokenizer(info, *info.location)
    tokenizer = _tokenizer(info, str(folder), {}) if own else base
    assert tokenizer is not None
    base_template = base.chat_template if base is not None else None
    adapted = (tokenizer.chat_template if own else None) or (folder and _processor_template(str(folder), None))
    multimodal = info.whole_config is not info.config
    asks_processor = (multimodal or not base_template) and not info.is_gguf
    processor = _processor_template(info.name, info.hub_revision) if asks_processor else None
    tokenizer.chat_template = adapted or base_template or processor
    return ChatFiles(tokenizer, adapted or processor or base_template, base_template)


def _tokenizer(info: TargetInfo, name: str, place: dict[str, Any]) -> Any:
    with explaining_load_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name, **place, config=info.whole_config, trust_remote_code=False)
    if info.is_gguf and isinstance(last := info.config.eos_token_id, int):  # transformers 5.17 names the first token.
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(last)
    # This first use also turns off the tokenizer's own padding and truncation, which two threads cannot do at once.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise SpecdecError(f"{name} has no tokenizer files. Save its tokenizer beside it.")
    return tokenizer


def _processor_template(name: str, revision: str | None) -> Templates:
    """From chat_template.jinja, chat_template.json or the processor's config. No processor is built."""
    with explaining_load_errors(name):
        fields, more = ProcessorMixin.get_processor_dict(name, revision=revision)
    return fields.get("chat_template") or more.get("chat_template")


def generation_config(info: TargetInfo) -> GenerationConfig:
    """The adapter's, or else the target's. Without either file, it comes from the model's config."""
    name, revision = info.name, info.hub_revision
    if info.adapter and (info.adapter.folder / "generation_config.json").is_file():
        name, revision = str(info.adapter.folder), None
    elif info.is_gguf:
        return GenerationConfig.from_model_config(info.whole_config)
    with explaining_load_errors(name):
        found = cached_file(
            name, "generation_config.json", revision=revision, _raise_exceptions_for_missing_entries=False
        )
        if found is None:
            return GenerationConfig.from_model_config(info.whole_config)
        return GenerationConfig.from_pretrained(Path(found).parent)


def stop_tokens(info: TargetInfo, tokenizer: Any) -> tuple[int, ...]:
    """The tokens that end an answer: the tokenizer's own first, and then the generation config's, as in vLLM."""
    named = generation_config(info).eos_token_id
    if named is None:
        named = getattr(info.whole_config, "eos_token_id", None) or getattr(info.config, "eos_token_id", None)
    every = [getattr(tokenizer, "eos_token_id", None), *(named if isinstance(named, list | tuple) else [named])]
    return tuple(dict.fromkeys(token for token in every if token is not None))


def warn_of_generation_settings(info: TargetInfo, applied: Collection[str]) -> None:
    """Name the settings of the generation config that transformers follows, and that are not `applied` here."""
    config = generation_config(info)
    given = {name: getattr(config, name, None) for name in NEUTRAL if name not in applied}
    if left_out := [f"{name} {value}" for name, value in given.items() if value and value != NEUTRAL[name]]:
        log.warning(
            "The generation config of %s sets %s. specdec leaves that out, as vLLM does, so its answers differ from "
            "those of transformers' generate.",
            info.name,
            ", ".join(left_out),
        )
