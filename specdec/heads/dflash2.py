"""DFlash 2: DFlash, plus short convolutions along the block, and a selector that rescores each slot's best tokens.

Shapes: H width, G groups of channels, C taps of a convolution, K candidates, V draft vocabulary.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from specdec.heads.config import HeadConfig
from specdec.heads.dflash import BlockAttend, DFlashConfig, DFlashHead, table_like
from specdec.heads.layers import DecoderLayer
from specdec.limits import HIGHEST_MARKOV_RANK, MOST_DRAFT_TOKENS
from specdec.ops.rope import Rotation
from specdec.target.info import TargetInfo
from specdec.target.model import Target

OWN_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
SCALES = ("input_embedding_scale", "output_multiplier")
CODEBOOKS = {f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")}
"""Files hold these tables as bare tensors, without the `.weight` of an embedding."""


class DFlash2Config(DFlashConfig):
    conv_kernel_size: Annotated[PositiveInt, Field(le=MOST_DRAFT_TOKENS)]
    conv_group_size: PositiveInt
    selector_rank: Annotated[PositiveInt, Field(le=HIGHEST_MARKOV_RANK)]
    selector_top_k: PositiveInt

    @model_validator(mode="after")
    def _require_whole_groups(self) -> Self:
        if self.hidden_size % self.conv_group_size:
            raise ValueError(f"conv_group_size must divide the width, {self.hidden_size}")
        return self

    @property
    def candidates(self) -> int:
        return min(self.selector_top_k, self.draft_vocab_size)


class Convolutions(nn.Module):
    """The two causal convolutions around a sublayer. The sublayer's input adjusts both kernels, slot by slot."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        width, taps, self.group_size = config.hidden_size, config.conv_kernel_size, config.conv_group_size
        # Both start as the identity, so a new head starts as DFlash.
        self.base_kernel = nn.Parameter(F.pad(torch.ones(2, 1, width), (0, 0, 0, taps - 1)))
        self.kernel_projection = nn.Linear(width, 2 * taps * width // self.group_size, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def adjustments(self, x: Tensor, size: int) -> Tensor:
        """[blocks, size, 2, C, G], for `x` that holds whole blocks of `size` slots."""
        return self.kernel_projection(x).reshape(-1, size, *self.base_kernel.shape[:2], x.shape[-1] // self.group_size)

    def forward(self, x: Tensor, adjustments: Tensor, side: int) -> Tensor:
        """Side 0 is before the sublayer, and side 1 after it. No slot reads across the start of its block."""
        if torch.is_grad_enabled():
            # Every slot has kernels of its own, which are cheap to make again and large to keep.
            return checkpoint(self._convolve, x, adjustments, side, use_reentrant=False, preserve_rng_state=False)
        return self._convolve(x, adjustments, side)

    def _convolve(self, x: Tensor, adjustments: Tensor, side: int) -> Tensor:
        size, groups = adjustments.shape[1], adjustments.shape[-1]
        blocks, bases = x.reshape(-1, size, groups, self.group_size), self.base_kernel[side].unflatten(-1, (groups, -1))
        mixed = blocks * (bases[0] + adjustments[:, :, side, 0, :, None])
        for tap in range(1, min(len(bases), size)):
            earlier = F.pad(blocks[:, :-tap], (0, 0, 0, 0, tap, 0))
            mixed = torch.addcmul(mixed, earlier, bases[tap] + adjustments[:, :, side, tap, :, None])
        return mixed.reshape(x.shape)


class ConvolvedBlock(DecoderLayer):
    def __init__(self, config: DFlash2Config, index: int) -> None:
        super().__init__(config, index, False)
        self.attention_conv, self.mlp_conv = Convolutions(config), Convolutions(config)

    def forward(  # type: ignore[override]
        self, x: Tensor, cos_sin: Rotation, attend: BlockAttend, keep: None, context: Tensor
    ) -> Tensor:
        """The context gives its keys and values as in DFlash, with no convolution."""
        inputs = self.input_layernorm(x)
        adjustments = self.attention_conv.adjustments(inputs, attend.block_size)
        inputs = torch.cat([context, self.attention_conv(inputs, adjustments, 0)], 1)
        attended = self.self_attn(inputs, cos_sin, attend, slice(context.shape[1], None))
        x = x + self.attention_conv(attended, adjustments, 1)

        inputs = self.post_attention_layernorm(x)
        adjustments = self.mlp_conv.adjustments(inputs, attend.block_size)
        return x + self.mlp_conv(self.mlp(self.mlp_conv(inputs, adjustments, 0)), adjustments, 1)


class Selector(nn.Module):
    """Scores how well a candidate follows the token before it, in the light of the slot's output."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)
        self.successor_codebook = nn.Embedding(config.draft_vocab_size, config.selector_rank)
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def query(self, output: Tensor, previous: Tensor | None) -> Tensor:
        return (self.predecessor_codebook(previous) * self.hidden_projection(output)).to(output.dtype)

    def forward(self, query: Tensor, candidates: Tensor) -> Tensor:
        """What is added to the logits of `candidates` [..., K]."""
        return (self.successor_codebook(candidates) * query[..., None, :]).sum(-1)


class DFlash2Head(DFlashHead):
    """Its readout is a slot's output beside the selector's query."""

    title = "DFlash 2"
    objective = "selector"
    config_class = DFlash2Config
    defaults: Mapping[str, Any] = {**DFlashHead.defaults, "head.draft_vocab": None}

    config: DFlash2Config

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        return super().shape(info) | {
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(16, info.width),
            "selector_rank": min(256, max(64, info.width // 16)),
            "selector_top_k": 16,
        }

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        return bool(keys.get("selector_rank"))

    @classmethod
    def published_fields(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        if missing := next((key for key in OWN_KEYS if not keys.get(key)), None):
            raise NotImplementedError(f"its config lacks {missing}")
        if scale := next((key for key in SCALES if keys.get(key, 1) != 1), None):
            raise NotImplementedError(f"it sets {scale}")
        backbone = super().published_fields({key: value for key, value in keys.items() if key not in OWN_KEYS})
        return backbone | {key: keys[key] for key in OWN_KEYS}

    @classmethod
    def extra_activation_bytes(cls, config: HeadConfig, dtype_size: int) -> int:
        return (8 + 2 * dtype_size) * config.hidden_size

    def __init__(self, config: DFlash2Config, target: Target) -> None:
        super().__init__(config, target)
        self.candidate_selector = Selector(config)

    def new_layer(self, index: int) -> nn.Module:
        return ConvolvedBlock(self.config, index)

    @torch.no_grad()
    def begin(self, ids: Tensor) -> None:
        """The selector adds nothing at first. In both of its tables, like tokens start alike."""
        super().begin(ids)
        selector, rank = self.candidate_selector, self.config.selector_rank
        selector.predecessor_codebook.weight.copy_(table_like(self.embedding, rank))
        selector.successor_codebook.weight.copy_(table_like(self.lm_head.weight, rank) * rank**-0.5)
        selector.hidden_projection.weight.zero_()

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        return torch.cat([output, self.candidate_selector.query(output, previous)], -1)

    def split(self, readout: Tensor) -> tuple[Tensor, Tensor]:
        """The slot's output, and the selector's query."""
        return readout[..., : self.config.hidden_size], readout[..., self.config.hidden_size :]

    def output_layer(self, x: Tensor) -> Tensor:
        output, query = self.split(x)
        return self._selected(self.lm_head(output), query)

    def rescored(self, logits: Tensor, output: Tensor, previous: Tensor) -> Tensor:
        return self._selected(logits, self.candidate_selector.query(output, previous))

    def _selected(self, logits: Tensor, query: Tensor) -> Tensor:
        """[..., V]: the rescored logits of the K best tokens. No other token can be drafted."""
        scores, candidates = logits.topk(self.config.candidates)
        scores = scores + self.candidate_selector(query, candidates)
        return scores.new_full(logits.shape, -math.inf).scatter(-1, candidates, scores)

    def engine_keys(self) -> dict[str, Any]:
        keys, own = super().engine_keys(), {key: getattr(self.config, key) for key in OWN_KEYS}
        return keys | {"architectures": ["DFlash2DraftModel"], "dflash_config": keys["dflash_config"] | own}

    def to_files(self) -> dict[str, Tensor]:
        tensors = super().to_files()
        for name in CODEBOOKS:
            tensors[name] = tensors.pop(f"{name}.weight")
        return tensors

    def _load_state(self, saved: dict[str, Tensor]) -> None:
        super()._load_state({f"{name}.weight" if name in CODEBOOKS else name: each for name, each in saved.items()})
