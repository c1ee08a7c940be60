"""DFlash: draft a whole block in one pass, with the target's states as every layer's keys and values.

A block is the root followed by mask tokens. Its slots see each other, and the context: every position before the root.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.heads.config import HeadConfig
from specdec.heads.layers import Attention, DecoderLayer, Norm, Rotary
from specdec.heads.tapped import TappedHead
from specdec.ops.attention import Attend
from specdec.target.info import TargetInfo
from specdec.target.model import Target

TAP_COUNT = 5
CPU_MAX_ANCHORS = 64
VARIANTS = (
    *("use_swa", "swa_window_size", "conv_kernel_size", "selector_rank", "projector_type"),
    *("attention_sink_bias", "attention_value_scale", "final_logit_softcapping", "mtp_t1_residual"),
)
"""Config keys of later variants, which compute something else."""


class DFlashConfig(HeadConfig):
    sample_from_anchor: bool = False
    """Whether each slot predicts the token after its own, so that the root's slot drafts too."""
    is_causal: bool | None = None
    """Within a block. None is causal in layers with a window, and two-way in the others."""

    @property
    def first_slot(self) -> int:
        """The slot that gives the first draft."""
        return 0 if self.sample_from_anchor else 1

    @property
    def block_size(self) -> int:
        return self.first_slot + self.specdec.depth

    def pattern(self, layer: int) -> tuple[int | None, bool]:
        """How many positions before the root the layer sees, and whether it is causal within a block."""
        window = self.window(layer)
        return window, window is not None if self.is_causal is None else self.is_causal


class BlockAttend(Attend, Protocol):
    block_size: int
    """Its queries are whole blocks of so many slots, end to end."""


def table_like(rows: Tensor, rank: int) -> Tensor:
    """A random projection of `rows` [V, H] to [V, rank], centred and of unit scale, in which like tokens are alike."""
    table = (rows @ torch.randn(rows.shape[1], rank).to(rows)).float()
    return F.rms_norm(table - table.mean(0), (rank,))


def sees_context(behind: Tensor, window: int | None) -> Tensor:
    """Whether a block sees the positions that lie `behind` its root by so much."""
    return (behind > 0) & (behind <= window) if window else behind > 0


def sees_slots(size: int, causal: bool, device: torch.device) -> Tensor:
    """[size, size]: which slots of its own block each slot sees."""
    every = torch.ones(size, size, dtype=torch.bool, device=device)
    return every.tril() if causal else every


class DFlashHead(TappedHead):
    title = "DFlash"
    drafter = objective = "block"
    config_class: type[HeadConfig] = DFlashConfig
    recipe_keys = (*TappedHead.recipe_keys, "mask_token")
    defaults: Mapping[str, Any] = {"head.layers": 2, "train.depth": 4, "train.max_anchors": 512}

    config: DFlashConfig

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        low, high = (2, info.layers - 2) if info.layers >= TAP_COUNT + 3 else (min(1, info.layers - 1), info.layers - 1)
        taps = sorted({round(low + (high - low) * step / (TAP_COUNT - 1)) for step in range(TAP_COUNT)})
        return super().shape(info) | {"eagle_aux_hidden_state_layer_ids": taps, "qk_norm": True}

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        architecture = "".join(keys.get("architectures", ()))
        return "dflash_config" in keys or "DFlash" in architecture or "DSpark" in architecture

    @classmethod
    def published_fields(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        if variant := next((key for key in VARIANTS if keys.get(key) and keys[key] != "dspark"), None):
            raise NotImplementedError(f"it sets {variant}")
        if keys.get("model_type", "qwen3") != "qwen3" and "speculators_model_type" not in keys:
            raise NotImplementedError(f"its layers are {keys['model_type']}'s, not Qwen3's")
        # `target_layer_ids` counts layer outputs.
        taps = keys.get("aux_hidden_state_layer_ids") or [tap + 1 for tap in keys.get("target_layer_ids", ())]
        if not taps or "block_size" not in keys:
            raise NotImplementedError("its config lacks target_layer_ids or block_size")
        # DeepSpec's DFlash is its DSpark without the Markov head, so there too the root's slot drafts.
        usual = cls.config_class.model_fields["sample_from_anchor"].default or "DSpark" in str(
            keys.get("architectures")
        )
        from_anchor = keys.get("sample_from_anchor", usual)
        causal = keys.get("is_causal", keys.get("causal", False if keys.get("sliding_window_non_causal") else None))
        return {
            "eagle_aux_hidden_state_layer_ids": sorted(taps),
            "qk_norm": True,
            "sample_from_anchor": from_anchor,
            "is_causal": causal,
            "depth": keys["block_size"] - (not from_anchor),
        }

    @classmethod
    def planned_keys(cls, draft_tokens: int, on_cpu: bool) -> dict[str, Any]:
        return {"train.max_anchors": CPU_MAX_ANCHORS} if on_cpu else {}

    def __init__(self, config: DFlashConfig, target: Target) -> None:
        super().__init__(config, target)
        self.fc = nn.Linear(len(config.taps) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm, self.rotary = Norm(config), Rotary(config)
        self.layers = nn.ModuleList(map(self.new_layer, range(config.num_hidden_layers)))

    def new_layer(self, index: int) -> nn.Module:
        return DecoderLayer(self.config, index, False)

    def project(self, features: Tensor) -> Tensor:
        return self.hidden_norm(self.fc(features.to(self.norm.weight.dtype)))

    def context(self, states: Tensor, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's keys and values of a context that no block reads yet, such as a prompt."""
        cos_sin = self.rotary(positions, states.dtype)
        return (module.keys_and_values(states, cos_sin) for module in self.modules() if isinstance(module, Attention))

    def blocks(self, roots: Tensor, size: int) -> Tensor:
        """The tokens of a block of `size` slots for each of `roots` [...], as [..., size]."""
        return F.pad(roots[..., None], (0, size - 1), value=self.config.mask_token_id)

    def forward(
        self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend, keep: Tensor | None = None
    ) -> Tensor:
        """The outputs of the blocks' `tokens` [B, T], given new context `states` [B, S, H].

        `positions` [B, S + T], and the keys and values that `attend` gets, have the context first. It has no queries.
        """
        x, cos_sin = self.embed(tokens).to(states.dtype), self.rotary(positions, states.dtype)
        for block in self.layers:
            x = block(x, cos_sin, attend, None, context=states)
        return self.norm(x if keep is None else x[:, keep])

    def rescored(self, logits: Tensor, output: Tensor, previous: Tensor) -> Tensor:
        """What `output_layer` gives, from a slot's `lm_head` logits and the token before. Drafting runs it stepwise."""
        return self.biased(logits, previous)

    def biased(self, logits: Tensor, previous: Tensor) -> Tensor:
        """`rescored`, for a head that has no further use for the slot's output."""
        return logits

    def engine_keys(self) -> dict[str, Any]:
        config = self.config
        # Engines differ in where they look for these, and count layer outputs in the list.
        shared = {
            "block_size": config.block_size,
            "mask_token_id": config.mask_token_id,
            "target_layer_ids": [tap - 1 for tap in config.taps],
        }
        return shared | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "use_sliding_window": config.sliding_window is not None,
            "num_target_layers": config.specdec.target_layers,
            "dflash_config": shared | ({} if config.is_causal is None else {"causal": config.is_causal}),
        }
