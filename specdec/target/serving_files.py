"""Load a target's tokenizer, chat templates, generation config and stop tokens.

They come from every file that transformers, peft and vLLM read.
"""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, GenerationConfig
from transformers.utils import cached_file

from specdec.errors import SpecdecError
from specdec.sampling_params import OPTION_SPECS
from specdec.target.ancestors import find_tokenizer_lender
from specdec.target.info import TargetInfo
from specdec.target.load_errors import explaining_load_errors

log = logging.getLogger(__name__)

Templates = str | dict[str, str] | None
"""One chat template, or several by name, such as `default` and `tool_use`."""
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
GENERATION_CONFIG = "generation_config.json"
HF_ONLY_SETTINGS = (
    "no_repeat_ngram_size",
    "min_length",
    "min_new_tokens",
    "bad_words_ids",
    "suppress_tokens",
    "sequence_bias",
    "stop_strings",
)
"""The generation settings by which transformers changes even greedy output, and vLLM does not.

Each has no effect when it is zero or empty.
"""


class ChatFiles(NamedTuple):
    """A target's tokenizer and chat templates."""

    tokenizer: Any
    """Its `chat_template` is the one for requests that have tools."""
    plain_template: Templates
    """The one for requests without tools, where vLLM prefers a multimodal model's processor's."""
    base_template: Templates
    """The one of the base model's tokenizer, by which stored runs identify their target."""


def load_chat_files(info: TargetInfo) -> ChatFiles:
    """Load the target's tokenizer and chat templates, preferring its adapter's to the base's."""
    adapter_folder = info.adapter.folder if info.adapter else None
    adapter_has_tokenizer = adapter_folder is not None and any(
        (adapter_folder / filename).is_file() for filename in TOKENIZER_FILES
    )
    base_template = None
    try:
        tokenizer = _load_tokenizer(info, *info.location)
        base_template = tokenizer.chat_template
    except SpecdecError:
        if not adapter_has_tokenizer:
            folder = Path(info.name)
            if not folder.is_dir() or any((folder / name).exists() for name in TOKENIZER_FILES):
                raise
            # A Trainer that was given no tokenizer saves none in its checkpoints.
            tokenizer = _load_tokenizer(info, find_tokenizer_lender(info.name, TOKENIZER_FILES), {})
            base_template = tokenizer.chat_template

    adapter_template = None
    if adapter_has_tokenizer:
        tokenizer = _load_tokenizer(info, str(adapter_folder), {})
        adapter_template = tokenizer.chat_template
    if adapter_folder is not None and not adapter_template:
        adapter_template = _read_processor_template(str(adapter_folder), None)

    processor_template = None
    is_multimodal = info.whole_config is not info.config
    if (is_multimodal or not base_template) and not info.is_gguf:
        processor_template = _read_processor_template(info.name, info.hub_revision)

    tokenizer.chat_template = adapter_template or base_template or processor_template
    plain_template = adapter_template or processor_template or base_template
    return ChatFiles(tokenizer, plain_template, base_template)


def _load_tokenizer(info: TargetInfo, name: str, location_kwargs: dict[str, Any]) -> Any:
    """Load the tokenizer at `name`, the target or its adapter, and check that it can encode."""
    with explaining_load_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(
            name, **location_kwargs, config=info.whole_config, trust_remote_code=False
        )
    # For a GGUF file, transformers 5.17 wrongly takes the BOS token for the EOS token.
    if info.is_gguf and isinstance(info.config.eos_token_id, int):
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(info.config.eos_token_id)
    # This first use also turns off the tokenizer's own padding and truncation, which two threads
    # cannot do at once.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise SpecdecError(f"{name} has no tokenizer files. Save its tokenizer beside it.")
    return tokenizer


def _read_processor_template(name: str, revision: str | None) -> Templates:
    """Read the chat template from a model's processor files, without building the processor.

    Those are chat_template.jinja, chat_template.json and the processor's config.
    """
    from transformers import ProcessorMixin  # Slow to import.

    with explaining_load_errors(name):
        fields, other_fields = ProcessorMixin.get_processor_dict(name, revision=revision)
    return fields.get("chat_template") or other_fields.get("chat_template")


def generation_config(info: TargetInfo) -> GenerationConfig:
    """Load the adapter's generation config, or else the target's.

    If neither has such a file, derive it from the model's config.
    """
    name = info.name
    revision = info.hub_revision
    if info.adapter and (info.adapter.folder / GENERATION_CONFIG).is_file():
        name = str(info.adapter.folder)
        revision = None
    elif info.is_gguf:
        return GenerationConfig.from_model_config(info.whole_config)
    with explaining_load_errors(name):
        path = cached_file(
            name, GENERATION_CONFIG, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        if path is None:
            return GenerationConfig.from_model_config(info.whole_config)
        return GenerationConfig.from_pretrained(Path(path).parent)


def stop_tokens(info: TargetInfo, tokenizer: Any) -> tuple[int, ...]:
    """Return the ids of the tokens that end a completion, without duplicates.

    As in vLLM, the tokenizer's EOS token comes first, and then those of the generation config.
    """
    eos_ids = generation_config(info).eos_token_id
    if eos_ids is None:
        whole_model_eos = getattr(info.whole_config, "eos_token_id", None)
        eos_ids = whole_model_eos or getattr(info.config, "eos_token_id", None)
    config_tokens = eos_ids if isinstance(eos_ids, list | tuple) else [eos_ids]
    tokens = [getattr(tokenizer, "eos_token_id", None), *config_tokens]
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def warn_of_generation_settings(info: TargetInfo) -> None:
    """Warn if the generation config has settings that transformers follows and specdec ignores."""
    config = generation_config(info)
    applied = {name for name, spec in OPTION_SPECS.items() if spec.in_generation_config}
    ignored = []
    for name in HF_ONLY_SETTINGS:
        value = getattr(config, name, None)
        if value and name not in applied:
            ignored.append(f"{name} {value}")
    if ignored:
        log.warning(
            "The generation config of %s sets %s. specdec leaves that out, as vLLM does, so its "
            "completions differ from those of transformers' generate.",
            info.name,
            ", ".join(ignored),
        )
