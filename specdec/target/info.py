"""What a target's config says about it. Nothing here loads weights, so mistakes surface at once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from specdec.errors import SpecdecError, first_line
from specdec.support.hub import files_digest
from specdec.support.hub_errors import require_hub_up
from specdec.target.config_files import SIZES, is_known, read_config
from specdec.target.engine_taps import first_release
from specdec.target.families import Family, get_family
from specdec.target.gguf_target import gguf_location, names_gguf, read_gguf_config
from specdec.target.lora import Adapter, base_of, find_adapter
from specdec.target.model_files import ADAPTER_CONFIG, folder_digest, model_files, read_json, weight_digests
from specdec.target.recurrent import MIXERS

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
RECURRENT_LAYERS = {"linear_attention", "conv"}
TEXT_ALONE = ("mistral3",)
"""Multimodal families whose language model is loaded as a family of its own."""
VISION_MODEL_TYPES = {
    *("idefics3", "smolvlm", "gemma3", "gemma4", "mistral3"),
    *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
}
"""The families whose images we read."""
FILE_DETAILS = re.compile(r"([-._](b?f(p?)(16|32)|i?q\d\w*|gguf))+$")
MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class TargetInfo:
    name: str
    """A Hub id, or the absolute path of a folder or a GGUF file."""
    revision: str | None
    """The Hub commit, or a digest of the folder's weights."""
    whole_config: PreTrainedConfig
    adapter: Adapter | None = None
    promises_mtp: bool = False
    brings_code: bool = False
    """Whether its repository has classes of its own."""

    @property
    def config(self) -> PreTrainedConfig:
        """The text decoder's config."""
        return self.whole_config.get_text_config(decoder=True)

    @property
    def family(self) -> Family:
        """The text decoder's row in the table of model families."""
        return get_family(self.config.model_type)

    @property
    def whole_family(self) -> Family:
        """The whole model's row in the table. It differs from `family` if it is multimodal."""
        return get_family(self.whole_config.model_type)

    @property
    def hub_revision(self) -> str | None:
        """What to ask the Hub for. A folder has no revisions."""
        return None if Path(self.name).exists() else self.revision

    @property
    def is_gguf(self) -> bool:
        return names_gguf(self.name)

    @property
    def location(self) -> tuple[str, dict[str, Any]]:
        """What transformers' `from_pretrained` takes: a name, and its keywords."""
        return gguf_location(self.name) if self.is_gguf else (self.name, {"revision": self.hub_revision})

    @property
    def identity(self) -> str:
        """Changes whenever the weights do, and also with any other commit. Compare a stored one by `has_identity`."""
        return f"{self.revision}+{self.adapter.digest}" if self.adapter else str(self.revision)

    def has_identity(self, stored: str) -> bool:
        """Whether a stored `identity` stands for these weights and this adapter."""
        revision, _, adapter = stored.partition("+")
        return adapter == (self.adapter.digest if self.adapter else "") and self.has_weights(revision, self.name)

    def has_weights(self, revision: str, name: str | None) -> bool:
        """Whether its weight files are those that the model `name` had at `revision`, a commit or a digest."""
        if revision == self.revision or self.is_gguf:
            return revision == self.revision
        then = {revision} if name is None or Path(name).is_absolute() else {revision, *weight_digests(name, revision)}
        return not then.isdisjoint(weight_digests(self.name, self.hub_revision))

    @property
    def causal_config(self) -> PreTrainedConfig:
        """The config that transformers builds the language model from."""
        return self.config if self.whole_config.model_type in TEXT_ALONE else self.whole_config

    @property
    def architecture(self) -> str | None:
        """The name by which an engine chooses its class for the target."""
        stated = self.whole_config.architectures
        return stated[0] if stated else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.whole_config.model_type)

    @property
    def quantization_settings(self) -> dict[str, Any]:
        configs = self.whole_config, self.config
        return next(filter(None, (getattr(each, "quantization_config", None) for each in configs)), {})

    @property
    def quantization(self) -> str | None:
        return self.quantization_settings.get("quant_method", "bitsandbytes") if self.quantization_settings else None

    @property
    def mixes_streams(self) -> bool:
        """Whether its final state is a learnt mix of several residual streams, as in DeepSeek-V4 and Kimi K3."""
        return any(getattr(self.config, key, None) for key in ("hc_mult", "attn_res_block_size"))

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
    def sees_images(self) -> bool:
        config = self.whole_config
        return (
            config.model_type in VISION_MODEL_TYPES
            and getattr(config, "vision_config", None) is not None
            and not self.is_gguf
        )

    @property
    def has_position_axes(self) -> bool:
        """Whether an image's tokens have a row and a column as their positions, as in Qwen's M-RoPE."""
        return self.sees_images and self.whole_config.model_type.startswith("qwen")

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
        if self.chunked:
            return tuple(self.config.attention_chunk_size if "chunked" in kind else None for kind in self.layer_types)
        # A stray key in the file means nothing to a family whose config class does not declare it.
        window = self.config.sliding_window or None if hasattr(type(self.config), "sliding_window") else None
        return tuple(window if kind == "sliding_attention" else None for kind in self.layer_types)

    @property
    def chunked(self) -> bool:
        """Whether the windows are fixed chunks of the sequence, as in Llama 4, and do not slide."""
        return "chunked_attention" in self.layer_types

    def is_named(self, served: str) -> bool:
        """Whether a server's name for a model is this target's. It may hold a local copy, or a GGUF file."""
        names = served, self.adapter.name if self.adapter else self.name
        return len({FILE_DETAILS.sub("", name.rstrip("/").rpartition("/")[2].lower()) for name in names}) == 1

    def refusal(self, reason: str) -> SpecdecError:
        """Why our decoder cannot run it, with the way round that."""
        remedy = (
            "vLLM hands out its hidden states, so a head can still be trained: set data.features to server, and "
            "data.server to that vLLM's URL. Measure the head with `specdec eval --server`."
            if first_release("vllm", self.architecture)
            else "Choose a target of a supported family: Llama 2 to 4, Mistral, Qwen2 to 3.6, Gemma 2 to 4, Phi, "
            "gpt-oss, DeepSeek-V3, MiMo, LFM2, SmolVLM, Qwen-VL or GPT-2."
        )
        family = self.whole_config.model_type
        return SpecdecError(f"The target {self.name} ({family}) is not supported: {reason}. {remedy}")

    @property
    def obstacle(self) -> str | None:
        """What rules our decoder out, of that which a short comparison with the stock model could miss or not run."""
        config = self.causal_config
        if not is_known(config):
            code = "it needs code from its repository, which specdec does not run"
            return code if self.brings_code else "this release of transformers does not know its family"
        others = set(getattr(self.config, "layer_types", None) or ()) - ATTENTION_LAYERS
        if others and not (self.config.model_type in MIXERS and others <= RECURRENT_LAYERS):
            return f"it has {' and '.join(sorted(others))} layers"
        loads = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or self.sees_images
        if not loads and getattr(config, "vision_config", None):
            return "it is a multimodal model, and transformers cannot load its language model alone"
        if not loads or config.is_encoder_decoder:
            return "it is not a decoder-only language model"
        if not getattr(self.config, "max_position_embeddings", None):
            return "it is not a transformer with rotary or learned positions"
        return None

    def require_supported(self) -> None:
        if self.obstacle:
            raise self.refusal(self.obstacle)


def inspect_target(name: str | Path, revision: str | None = None, adapter: str | Path | None = None) -> TargetInfo:
    """A target for our own decoder."""
    info = describe_target(name, revision, adapter)
    info.require_supported()
    return info


def describe_target(name: str | Path, revision: str | None = None, adapter: str | Path | None = None) -> TargetInfo:
    """A target that only an engine may be able to run."""
    folder = Path(name).expanduser()
    if names_gguf(name):
        config, found = read_gguf_config(folder), None if adapter is None else find_adapter(adapter)
        return TargetInfo(str(folder.absolute()), files_digest([folder]), config, found)
    name = str(folder.resolve()) if folder.is_dir() else str(name)
    with explaining_load_errors(name):
        # Weights beside an adapter are merged ones. Axolotl saves the base's config.json beside a bare adapter.
        if (lora := read_json(name, ADAPTER_CONFIG, revision)) is not None and not model_files(name, revision):
            if adapter is not None:
                raise SpecdecError(
                    f"The target {name} is itself a LoRA. Name its base model, or leave out the adapter."
                )
            base = describe_target(base_of(name, lora), lora.get("revision"))
            if base.adapter:
                raise SpecdecError(f"The base of the LoRA {name} is a LoRA too. Merge that one, and name it as target.")
            return replace(base, adapter=find_adapter(name, revision))
        if folder.is_dir() and not (folder / "config.json").is_file():
            raise SpecdecError(f"The target folder {name} has no config.json. {_saves_inside(folder)}")
        document, _ = PreTrainedConfig.get_config_dict(name, revision=revision)
        config = read_config(name, revision, document)
    if "draft_vocab_size" in document:
        raise SpecdecError(f"{name} is a draft head, not a target. Pass it as the drafter.")
    commit = folder_digest(folder) if folder.is_dir() else _hub_commit(name, revision)
    promises_mtp = any(part.get(key) for part in (document, document.get("text_config") or {}) for key in MTP_COUNTS)
    found = None if adapter is None else find_adapter(adapter)
    info = TargetInfo(name, commit, config, found, promises_mtp, "auto_map" in document)
    if not all(getattr(info.config, size, None) for size in SIZES):
        raise info.refusal(info.obstacle or "its config lacks the sizes of a transformer")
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


def _saves_inside(folder: Path) -> str:
    """Point to the models in a trainer's output folder. Which of them is wanted is the user's to say."""
    patterns = [f"{depth}/{name}" for depth in ("*", "*/*") for name in ("config.json", ADAPTER_CONFIG)]
    saves = {path.parent for pattern in patterns for path in folder.glob(pattern)}
    newest = sorted(saves, key=lambda save: save.stat().st_mtime, reverse=True)[:3]
    if not newest:
        return "Give the folder of a transformers model or of a LoRA."
    return f"Name one of the checkpoints inside it, of which the newest is first: {', '.join(map(str, newest))}."


def _hub_commit(name: str, revision: str | None) -> str | None:
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else revision
