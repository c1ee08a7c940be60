"""What a target's config says about it. Nothing here loads weights, so mistakes surface at once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig, Qwen2Config

from specdec.errors import SpecdecError, first_line
from specdec.support.hub import weights_digest
from specdec.support.hub_errors import require_hub_up
from specdec.target.lora import Adapter, find_adapter
from specdec.target.recurrent import MIXERS

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
RECURRENT_LAYERS = {"linear_attention", "conv"}
FILE_DETAILS = re.compile(r"([-._](b?f(p?)(16|32)|i?q\d\w*|gguf))+$")
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class TargetInfo:
    name: str
    """A Hub id or an absolute folder."""
    revision: str | None
    """The Hub commit, or a digest of the folder's weights."""
    whole_config: PreTrainedConfig
    adapter: Adapter | None = None
    promises_mtp: bool = False

    @property
    def config(self) -> PreTrainedConfig:
        """The text decoder's config."""
        return self.whole_config.get_text_config(decoder=True)

    @property
    def hub_revision(self) -> str | None:
        """What to ask the Hub for. A folder has no revisions."""
        return None if Path(self.name).is_dir() else self.revision

    @property
    def identity(self) -> str:
        """Changes whenever the weights do."""
        return f"{self.revision}+{self.adapter.digest}" if self.adapter else str(self.revision)

    @property
    def quantization(self) -> str | None:
        configs = self.whole_config, self.config
        settings = next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), None)
        return settings.get("quant_method", "bitsandbytes") if settings else None

    @property
    def layer_types(self) -> list[str]:
        return getattr(self.config, "layer_types", None) or ["sliding_attention"] * self.layers

    @property
    def layers(self) -> int:
        return self.config.num_hidden_layers

    @property
    def width(self) -> int:
        return self.config.hidden_size

    @property
    def vocab_size(self) -> int:
        return (self.adapter and self.adapter.vocab_size) or self.config.vocab_size

    @property
    def rope(self) -> dict[str, Any]:
        """The RoPE parameters of the full-attention layers; empty for a model with learned positions."""
        parameters = getattr(self.config, "rope_parameters", None) or {}
        return dict(parameters.get("full_attention", parameters))

    @property
    def rope_varies(self) -> bool:
        """Whether the frequencies change once a sequence outgrows `context`."""
        return self.rope.get("rope_type") in ("dynamic", "longrope")

    @property
    def context(self) -> int:
        """The most tokens, prompt and answer together, that we decode exactly."""
        if self.rope.get("rope_type") == "longrope":
            # Past this the stock model swaps frequencies and recomputes every key, which a cache cannot follow.
            return self.rope["original_max_position_embeddings"]
        return self.config.max_position_embeddings

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's sliding window. From the config, as some families never pass it to the attention function."""
        # A stray key in the file means nothing to a family whose config class does not declare it.
        window = self.config.sliding_window or None if hasattr(type(self.config), "sliding_window") else None
        return tuple(window if kind == "sliding_attention" else None for kind in self.layer_types)

    def is_named(self, served: str) -> bool:
        """Whether a server's name for a model is this target's. It may hold a local copy, or a GGUF file."""
        names = served, self.adapter.name if self.adapter else self.name
        return len({FILE_DETAILS.sub("", name.rstrip("/").rpartition("/")[2].lower()) for name in names}) == 1

    def refusal(self, reason: str) -> SpecdecError:
        return SpecdecError(
            f"The target {self.name} ({self.whole_config.model_type}) is not supported: {reason}. Choose a target of a "
            "supported family: Llama, Mistral, Qwen2 to 3.6, Gemma 2 to 4, Phi, gpt-oss, DeepSeek-V3, MiMo, LFM2 "
            "or GPT-2."
        )

    def require_supported(self) -> None:
        """Refuse what a short comparison with the stock model could miss, or could not run."""
        others = set(getattr(self.config, "layer_types", None) or ()) - ATTENTION_LAYERS
        if others and not (self.config.model_type in MIXERS and others <= RECURRENT_LAYERS):
            raise self.refusal(f"it has {' and '.join(sorted(others))} layers")
        if not getattr(self.config, "max_position_embeddings", None):
            raise self.refusal("it is not a transformer with rotary or learned positions")


def inspect_target(name: str | Path, revision: str | None = None, adapter: str | Path | None = None) -> TargetInfo:
    folder = Path(name).expanduser()
    name = str(folder.resolve()) if folder.is_dir() else str(name)
    if folder.is_dir() and not (folder / "config.json").is_file():
        lora = (folder / "adapter_config.json").is_file()
        remedy = "It is a LoRA: name it as the adapter of its base model" if lora else "Give a transformers model's"
        raise SpecdecError(f"The target folder {name} has no config.json. {remedy}.")
    with explaining_load_errors(name):
        document, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        if document.get("model_type") == "mimo":
            # MiMo is Qwen2 with an MTP module beside it, so its repository's code is not needed.
            config = Qwen2Config.from_dict({k: v for k, v in document.items() if k not in ("model_type", "auto_map")})
        else:
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    commit = weights_digest(folder) if folder.is_dir() else _hub_commit(name, revision)
    promises_mtp = any(part.get(key) for part in (document, document.get("text_config") or {}) for key in MTP_COUNTS)
    info = TargetInfo(name, commit, config, None if adapter is None else find_adapter(adapter), promises_mtp)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and getattr(config, "vision_config", None):
        raise info.refusal("it is a multimodal model, and transformers cannot load its language model alone")
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise info.refusal("it is not a decoder-only language model")
    if hasattr(config, "draft_vocab_size"):
        raise SpecdecError(f"{name} is a draft head, not a target. Pass it as the drafter.")
    info.require_supported()
    return info


@contextmanager
def explaining_load_errors(name: str) -> Iterator[None]:
    """Turn what transformers raises for a target that cannot be had into a cause and a remedy."""
    try:
        yield
    except ImportError as error:
        raise SpecdecError(f"The target {name} needs a package that is not installed. {error}".strip()) from error
    except SpecdecError:
        raise
    except Exception as error:
        require_hub_up(error, name)
        if not isinstance(error, OSError | ValueError):
            raise
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise SpecdecError(
                f"The target {name} is gated. Ask for access at https://huggingface.co/{name}, "
                "then run `hf auth login` or set HF_TOKEN."
            ) from error
        if "trust_remote_code" in str(error):
            raise SpecdecError(
                f"The target {name} needs code from its repository, which specdec does not run. "
                "Use a checkpoint whose class is part of transformers."
            ) from error
        raise SpecdecError(
            f"The target {name} could not be loaded: {first_line(error)}. Give the Hub id or folder of a model with "
            "safetensors weights and a tokenizer; for a private or gated one, run `hf auth login` first."
        ) from error


def _hub_commit(name: str, revision: str | None) -> str | None:
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision
