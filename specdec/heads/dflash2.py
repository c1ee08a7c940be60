"""The DFlash 2 head: DFlash with short convolutions along the block, and a candidate selector.

Shapes: H hidden size, G channel groups, C kernel size, K candidates, V draft vocabulary size.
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
from specdec.heads.dflash import (
    BlockAttend,
    DFlashConfig,
    DFlashHead,
    default_low_rank,
    random_projection,
)
from specdec.heads.layers import DecoderLayer
from specdec.limits import MAX_DRAFT_TOKENS, MAX_MARKOV_RANK
from specdec.ops.rope import Rotation
from specdec.target.info import TargetInfo
from specdec.target.model import Target

DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
"""The config keys that DFlash 2 adds to DFlash's."""
UNSUPPORTED_SCALES = ("input_embedding_scale", "output_multiplier")
CODEBOOKS = ("candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook")
"""Files hold these tables as bare tensors, without the `.weight` of an embedding."""
BEFORE_SUBLAYER = 0
AFTER_SUBLAYER = 1


class DFlash2Config(DFlashConfig):
    """The config of a DFlash 2 head."""

    conv_kernel_size: Annotated[PositiveInt, Field(le=MAX_DRAFT_TOKENS)]
    conv_group_size: PositiveInt
    selector_rank: Annotated[PositiveInt, Field(le=MAX_MARKOV_RANK)]
    selector_top_k: PositiveInt

    @model_validator(mode="after")
    def _require_group_size_divides_hidden_size(self) -> Self:
        """Raise an error unless the convolution's group size divides the hidden size."""
        if self.hidden_size % self.conv_group_size:
            raise ValueError(f"conv_group_size must divide the hidden size, {self.hidden_size}")
        return self

    @property
    def num_candidates(self) -> int:
        """The number of each slot's most likely tokens that the selector rescores."""
        return min(self.selector_top_k, self.draft_vocab_size)


class DynamicConvolutions(nn.Module):
    """The two causal convolutions along a block, one before a sublayer and one after it.

    Each slot's kernels are a learned base plus offsets projected from the sublayer's input there.
    """

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        kernel_size = config.conv_kernel_size
        self.group_size = config.conv_group_size
        # Both kernels start as the identity, so a new head starts as DFlash.
        identity = F.pad(torch.ones(2, 1, hidden_size), (0, 0, 0, kernel_size - 1))
        self.base_kernel = nn.Parameter(identity)
        num_offsets = 2 * kernel_size * hidden_size // self.group_size
        self.kernel_projection = nn.Linear(hidden_size, num_offsets, bias=False)
        nn.init.zeros_(self.kernel_projection.weight)

    def kernel_offsets(self, x: Tensor, block_size: int) -> Tensor:
        """Return each slot's offsets to both base kernels, [blocks, block_size, 2, C, G].

        `x` is the sublayer's input, and holds whole blocks.
        """
        num_groups = x.shape[-1] // self.group_size
        offsets = self.kernel_projection(x)
        return offsets.reshape(-1, block_size, *self.base_kernel.shape[:2], num_groups)

    def forward(self, x: Tensor, offsets: Tensor, side: int) -> Tensor:
        """Convolve `x` within each block, with the kernel of `side` plus its `offsets`.

        `side` is `BEFORE_SUBLAYER` or `AFTER_SUBLAYER`.
        """
        if torch.is_grad_enabled():
            # The per-slot kernels are cheap to recompute, and large to keep for the backward pass.
            return checkpoint(
                self._convolve, x, offsets, side, use_reentrant=False, preserve_rng_state=False
            )
        return self._convolve(x, offsets, side)

    def _convolve(self, x: Tensor, offsets: Tensor, side: int) -> Tensor:
        """Return each slot's weighted sum of itself and the slots just before it in its block."""
        block_size = offsets.shape[1]
        num_groups = offsets.shape[-1]
        blocks = x.reshape(-1, block_size, num_groups, self.group_size)
        base = self.base_kernel[side].unflatten(-1, (num_groups, -1))
        output = blocks * (base[0] + offsets[:, :, side, 0, :, None])
        for lag in range(1, min(len(base), block_size)):
            shifted = F.pad(blocks[:, :-lag], (0, 0, 0, 0, lag, 0))
            output = torch.addcmul(output, shifted, base[lag] + offsets[:, :, side, lag, :, None])
        return output.reshape(x.shape)


class DFlash2Layer(DecoderLayer):
    """A decoder layer with convolutions before and after both its attention and its MLP."""

    def __init__(self, config: DFlash2Config, index: int) -> None:
        super().__init__(config, index, reads_tokens=False)
        self.attention_conv = DynamicConvolutions(config)
        self.mlp_conv = DynamicConvolutions(config)

    def forward(  # type: ignore[override]
        self, x: Tensor, cos_sin: Rotation, attend: BlockAttend, keep: None, context: Tensor
    ) -> Tensor:
        """Run the layer on the blocks `x`. The `context` gives keys and values, unconvolved."""
        inputs = self.input_layernorm(x)
        offsets = self.attention_conv.kernel_offsets(inputs, attend.block_size)
        inputs = torch.cat([context, self.attention_conv(inputs, offsets, BEFORE_SUBLAYER)], 1)
        attended = self.self_attn(inputs, cos_sin, attend, slice(context.shape[1], None))
        x = x + self.attention_conv(attended, offsets, AFTER_SUBLAYER)

        inputs = self.post_attention_layernorm(x)
        offsets = self.mlp_conv.kernel_offsets(inputs, attend.block_size)
        mlp_output = self.mlp(self.mlp_conv(inputs, offsets, BEFORE_SUBLAYER))
        return x + self.mlp_conv(mlp_output, offsets, AFTER_SUBLAYER)


class CandidateSelector(nn.Module):
    """Scores how well a candidate token follows the previous token, given the slot's output."""

    def __init__(self, config: DFlash2Config) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Embedding(config.vocab_size, config.selector_rank)
        self.successor_codebook = nn.Embedding(config.draft_vocab_size, config.selector_rank)
        self.hidden_projection = nn.Linear(config.hidden_size, config.selector_rank, bias=False)

    def query(self, output: Tensor, previous: Tensor | None) -> Tensor:
        """Return the query [..., rank] for a slot's `output` state and the `previous` token."""
        query = self.predecessor_codebook(previous) * self.hidden_projection(output)
        return query.to(output.dtype)

    def forward(self, query: Tensor, candidates: Tensor) -> Tensor:
        """Return the score to add to the logit of each of the tokens `candidates` [..., K]."""
        return (self.successor_codebook(candidates) * query[..., None, :]).sum(-1)


class DFlash2Head(DFlashHead):
    """A DFlash head with convolutions, whose selector rescores each slot's most likely tokens."""

    title = "DFlash 2"
    objective = "selector"
    config_class = DFlash2Config
    defaults: Mapping[str, Any] = {**DFlashHead.defaults, "head.draft_vocab": None}
    input_tables = ("candidate_selector.predecessor_codebook.weight",)
    output_tables = (*DFlashHead.output_tables, "candidate_selector.successor_codebook.weight")

    config: DFlash2Config

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        """Return DFlash's default config fields, with the convolutions' and selector's sizes."""
        return super().shape(info) | {
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(16, info.hidden_size),
            "selector_rank": default_low_rank(info.hidden_size),
            "selector_top_k": 16,
        }

    @classmethod
    def matches_published(cls, published: Mapping[str, Any]) -> bool:
        """Return whether another trainer's config has a selector."""
        return bool(published.get("selector_rank"))

    @classmethod
    def published_fields(cls, published: Mapping[str, Any]) -> dict[str, Any]:
        """Translate another trainer's config to DFlash's fields and those that DFlash 2 adds.

        Raises `NotImplementedError` if it lacks one of those, or scales embeddings or logits.
        """
        for key in DFLASH2_KEYS:
            if not published.get(key):
                raise NotImplementedError(f"its config lacks {key}")
        for key in UNSUPPORTED_SCALES:
            if published.get(key, 1) != 1:
                raise NotImplementedError(f"it sets {key}")
        dflash_keys = {key: value for key, value in published.items() if key not in DFLASH2_KEYS}
        return super().published_fields(dflash_keys) | {key: published[key] for key in DFLASH2_KEYS}

    @classmethod
    def extra_activation_bytes(cls, config: HeadConfig, dtype_size: int) -> int:
        """Return the bytes per row and layer that the inputs of the four convolutions take.

        Two inputs are float32, and the other two have `dtype_size` bytes per element.
        """
        return (2 * 4 + 2 * dtype_size) * config.hidden_size

    def __init__(self, config: DFlash2Config, target: Target) -> None:
        super().__init__(config, target)
        self.candidate_selector = CandidateSelector(config)

    def new_layer(self, index: int) -> nn.Module:
        """Build the decoder layer with this index, with its convolutions."""
        return DFlash2Layer(self.config, index)

    @torch.no_grad()
    def begin(self, ids: Tensor) -> None:
        """Set the draft vocabulary to `ids`, and initialise the selector to add nothing.

        Its tables start as projections of the embedding and of the output layer.
        """
        super().begin(ids)
        selector = self.candidate_selector
        rank = self.config.selector_rank
        selector.predecessor_codebook.weight.copy_(random_projection(self.embedding, rank))
        successors = random_projection(self.lm_head.weight, rank) * rank**-0.5
        selector.successor_codebook.weight.copy_(successors)
        selector.hidden_projection.weight.zero_()

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        """Concatenate each slot's output with the selector's query for its `previous` token."""
        return torch.cat([output, self.candidate_selector.query(output, previous)], -1)

    def split(self, readout: Tensor) -> tuple[Tensor, Tensor]:
        """Split the result of `readout` into the slots' outputs and the selector's queries."""
        hidden_size = self.config.hidden_size
        return readout[..., :hidden_size], readout[..., hidden_size:]

    def output_layer(self, x: Tensor) -> Tensor:
        """Return the logits of the readout `x`: rescored for the top K tokens, otherwise -inf."""
        output, query = self.split(x)
        return self._rescore_top_k(self.lm_head(output), query)

    def rescored(self, logits: Tensor, output: Tensor, previous: Tensor) -> Tensor:
        """Rescore a slot's top K `logits` by its `output` and `previous` token; mask the rest."""
        return self._rescore_top_k(logits, self.candidate_selector.query(output, previous))

    def _rescore_top_k(self, logits: Tensor, query: Tensor) -> Tensor:
        """Add the selector's scores to the top K of `logits` [..., V], and set the rest to -inf."""
        scores, candidates = logits.topk(self.config.num_candidates)
        scores = scores + self.candidate_selector(query, candidates)
        return scores.new_full(logits.shape, -math.inf).scatter(-1, candidates, scores)

    def engine_keys(self) -> dict[str, Any]:
        """Return DFlash's config.json keys for engines, with DFlash 2's architecture and sizes."""
        keys = super().engine_keys()
        sizes = {key: getattr(self.config, key) for key in DFLASH2_KEYS}
        return keys | {
            "architectures": ["DFlash2DraftModel"],
            "dflash_config": keys["dflash_config"] | sizes,
        }

    def to_files(self) -> dict[str, Tensor]:
        """Return the tensors to save, with the selector's tables named without `.weight`."""
        tensors = super().to_files()
        for name in CODEBOOKS:
            tensors[name] = tensors.pop(f"{name}.weight")
        return tensors

    def _load_state(self, saved: dict[str, Tensor]) -> None:
        """Load checked tensors, restoring `.weight` to the names of the selector's tables."""
        renamed = dict(saved)
        for name in CODEBOOKS:
            renamed[f"{name}.weight"] = renamed.pop(name)
        super()._load_state(renamed)
