"""The DFlash head, which drafts a block of tokens in one forward pass.

A block is the root, which is the newest token, followed by mask tokens. Its slots attend to each
other and to the context: the target's fused hidden states at every position before the root.

Shapes: B batch size, T slots, S context positions, H hidden size, V vocabulary size.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.heads.config import AUX_LAYERS_KEY, HeadConfig
from specdec.heads.layers import Attention, DecoderLayer, Norm, Rotary
from specdec.heads.tapped import TappedHead
from specdec.ops.attention import Attend
from specdec.target.info import TargetInfo
from specdec.target.model import Target

NUM_AUX_LAYERS = 5
CPU_MAX_ANCHORS = 64
"""The `train.max_anchors` that is planned on a CPU."""
UNSUPPORTED_KEYS = (
    "use_swa",
    "swa_window_size",
    "conv_kernel_size",
    "selector_rank",
    "projector_type",
    "attention_sink_bias",
    "attention_value_scale",
    "final_logit_softcapping",
    "mtp_t1_residual",
)
"""The config keys of later variants, which compute something other than DFlash."""


class DFlashConfig(HeadConfig):
    """The config of a DFlash head."""

    sample_from_anchor: bool = False
    """Whether each slot predicts the token after its own, so that the root's slot drafts too."""
    is_causal: bool | None = None
    """Whether attention within a block is causal. None means causal in sliding-window layers, and
    bidirectional in the others."""

    @property
    def first_slot(self) -> int:
        """The index within a block of the slot that yields the first draft token."""
        return 0 if self.sample_from_anchor else 1

    @property
    def block_size(self) -> int:
        """The number of slots in a block that drafts to the trained depth."""
        return self.first_slot + self.specdec.depth

    def pattern(self, layer: int) -> tuple[int | None, bool]:
        """Return a layer's sliding window over the context, and whether it is causal in a block."""
        window = self.window(layer)
        if self.is_causal is None:
            return window, window is not None
        return window, self.is_causal


class BlockAttend(Attend, Protocol):
    """An `Attend` whose queries are whole blocks of `block_size` slots, laid end to end."""

    block_size: int


def random_projection(table: Tensor, rank: int) -> Tensor:
    """Project `table` [V, H] randomly to [V, rank], centre it, and give each row unit RMS.

    Tokens that are similar in `table` stay similar, which makes a good initial embedding.
    """
    projected = (table @ torch.randn(table.shape[1], rank).to(table)).float()
    return F.rms_norm(projected - projected.mean(0), (rank,))


def default_low_rank(hidden_size: int) -> int:
    """Return the default rank of a low-rank token table: `hidden_size` / 16, from 64 to 256."""
    return min(256, max(64, hidden_size // 16))


def context_mask(distance: Tensor, window: int | None) -> Tensor:
    """Return whether a block attends to each position that lies `distance` before its root."""
    if window:
        return (distance > 0) & (distance <= window)
    return distance > 0


def block_slot_mask(size: int, causal: bool, device: torch.device) -> Tensor:
    """Return the boolean attention mask among the slots of one block, [size, size]."""
    mask = torch.ones(size, size, dtype=torch.bool, device=device)
    return mask.tril() if causal else mask


class DFlashHead(TappedHead):
    """Qwen3 layers over a block of mask tokens, with the target's states as keys and values."""

    title = "DFlash"
    drafter = "block"
    objective = "block"
    config_class: type[HeadConfig] = DFlashConfig
    recipe_keys = (*TappedHead.recipe_keys, "mask_token")
    defaults: Mapping[str, Any] = {"head.layers": 2, "train.depth": 4, "train.max_anchors": 512}

    config: DFlashConfig

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        """Return the config fields of a Qwen3 layer that reads five evenly spaced target layers."""
        if info.layers >= NUM_AUX_LAYERS + 3:
            lowest = 2
            highest = info.layers - 2
        else:
            highest = info.layers - 1
            lowest = min(1, highest)
        aux_layers = {
            round(lowest + (highest - lowest) * index / (NUM_AUX_LAYERS - 1))
            for index in range(NUM_AUX_LAYERS)
        }
        return super().shape(info) | {AUX_LAYERS_KEY: sorted(aux_layers), "qk_norm": True}

    @classmethod
    def matches_published(cls, published: Mapping[str, Any]) -> bool:
        """Return whether a config has a `dflash_config`, or a DFlash or DSpark architecture."""
        architecture = "".join(published.get("architectures", ()))
        return "dflash_config" in published or "DFlash" in architecture or "DSpark" in architecture

    @classmethod
    def published_fields(cls, published: Mapping[str, Any]) -> dict[str, Any]:
        """Translate another trainer's auxiliary layers and block settings to our fields and depth.

        Raises `NotImplementedError`, with the reason, for a variant that specdec does not run.
        """
        for key in UNSUPPORTED_KEYS:
            if published.get(key) and published[key] != "dspark":
                raise NotImplementedError(f"it sets {key}")
        model_type = published.get("model_type", "qwen3")
        if model_type != "qwen3" and "speculators_model_type" not in published:
            raise NotImplementedError(f"its layers are {model_type}'s, not Qwen3's")
        aux_layers = published.get("aux_hidden_state_layer_ids")
        if not aux_layers:
            # `target_layer_ids` counts layer outputs, and ours counts inputs.
            aux_layers = [layer + 1 for layer in published.get("target_layer_ids", ())]
        if not aux_layers or "block_size" not in published:
            raise NotImplementedError("its config lacks target_layer_ids or block_size")

        # DeepSpec's DFlash is its DSpark without the Markov head, so its root's slot drafts too.
        is_dspark = "DSpark" in str(published.get("architectures"))
        kind_default = cls.config_class.model_fields["sample_from_anchor"].default
        sample_from_anchor = published.get("sample_from_anchor", kind_default or is_dspark)
        causal_default = False if published.get("sliding_window_non_causal") else None
        return {
            AUX_LAYERS_KEY: sorted(aux_layers),
            "qk_norm": True,
            "sample_from_anchor": sample_from_anchor,
            "is_causal": published.get("is_causal", published.get("causal", causal_default)),
            "depth": published["block_size"] - (0 if sample_from_anchor else 1),
        }

    @classmethod
    def planned_keys(cls, draft_tokens: int, on_cpu: bool) -> dict[str, Any]:
        """Return the recipe keys that `specdec train MODEL` sets: fewer anchors, on a CPU."""
        return {"train.max_anchors": CPU_MAX_ANCHORS} if on_cpu else {}

    def __init__(self, config: DFlashConfig, target: Target) -> None:
        super().__init__(config, target)
        aux_size = len(config.taps) * config.aux_hidden_size
        self.fc = nn.Linear(aux_size, config.hidden_size, bias=False)
        self.hidden_norm = Norm(config)
        self.rotary = Rotary(config)
        self.layers = nn.ModuleList(map(self.new_layer, range(config.num_hidden_layers)))

    def new_layer(self, index: int) -> nn.Module:
        """Build the decoder layer with this index. A subclass may build another type."""
        return DecoderLayer(self.config, index, reads_tokens=False)

    def project(self, features: Tensor) -> Tensor:
        """Fuse the concatenated auxiliary hidden states into normed context states, [B, S, H]."""
        return self.hidden_norm(self.fc(self.fc_input(features)))

    def context(self, states: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each layer's keys and values for context `states`, without running any block.

        This is how a prompt is prefilled.
        """
        cos_sin = self.rotary(positions, states.dtype)
        return (
            module.keys_and_values(states, cos_sin)
            for module in self.modules()
            if isinstance(module, Attention)
        )

    def blocks(self, roots: Tensor, size: int) -> Tensor:
        """Return each token of `roots` [...] followed by `size - 1` mask tokens, as [..., size]."""
        return F.pad(roots[..., None], (0, size - 1), value=self.config.mask_token_id)

    def forward(
        self,
        tokens: Tensor,
        states: Tensor,
        positions: Tensor,
        attend: Attend,
        keep: Tensor | None = None,
    ) -> Tensor:
        """Return the output states of the blocks' `tokens` [B, T], or of the slots in `keep`.

        `states` [B, S, H] are new context states, which have keys and values but no queries. They
        come first in `positions` [B, S + T], and in the keys and values that `attend` gets.
        """
        x = self.embed(tokens).to(states.dtype)
        cos_sin = self.rotary(positions, states.dtype)
        for layer in self.layers:
            x = layer(x, cos_sin, attend, None, context=states)
        return self.norm(x if keep is None else x[:, keep])

    def rescored(self, logits: Tensor, output: Tensor, previous: Tensor) -> Tensor:
        """Return a slot's final logits, given the `previous` token that was drafted before it.

        `output` is the slot's output state and `logits` is `lm_head(output)`. The result equals
        that of `output_layer`. Drafting calls this slot by slot, after the one forward pass.
        """
        return self.biased(logits, previous)

    def biased(self, logits: Tensor, previous: Tensor) -> Tensor:
        """Return `logits` plus any bias that depends on the `previous` token. DFlash has none.

        A subclass overrides this instead of `rescored` if it does not need the slot's output.
        """
        return logits

    def engine_keys(self) -> dict[str, Any]:
        """Return the config.json keys that give engines the architecture and block settings."""
        config = self.config
        # Some engines read these at the top level, and others in `dflash_config`.
        block_keys = {
            "block_size": config.block_size,
            "mask_token_id": config.mask_token_id,
            "target_layer_ids": [layer - 1 for layer in config.taps],  # It counts layer outputs.
        }
        dflash_config = dict(block_keys)
        if config.is_causal is not None:
            dflash_config["causal"] = config.is_causal
        return block_keys | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "use_sliding_window": config.sliding_window is not None,
            "num_target_layers": config.specdec.target_layers,
            "dflash_config": dflash_config,
        }
