"""The DSpark head: DFlash with a logit bias from the previous token, and a confidence estimate."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field, FiniteFloat, PositiveInt
from torch import Tensor, nn

from specdec.heads.dflash import DFlashConfig, DFlashHead, default_low_rank, random_projection
from specdec.target.info import TargetInfo
from specdec.target.model import Target

CALIBRATION = "calibration"


class DSparkConfig(DFlashConfig):
    """The config of a DSpark head."""

    sample_from_anchor: bool = True
    markov_rank: PositiveInt
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    confidence_calibration: tuple[tuple[FiniteFloat, FiniteFloat], ...] = Field((), exclude=True)
    """The initial value of `DSparkHead.calibration`. Training changes that buffer, so the head
    writes this key of config.json itself."""


class MarkovHead(nn.Module):
    """The two factors of a low-rank table that maps the previous token to a logit bias."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.draft_vocab_size, bias=False)


class ConfidenceHead(nn.Module):
    """A linear layer that predicts whether a draft token will be accepted."""

    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        markov_size = config.markov_rank if config.confidence_head_with_markov else 0
        self.proj = nn.Linear(config.hidden_size + markov_size, 1)

    def forward(self, readout: Tensor) -> Tensor:
        """Return one float32 acceptance logit for each row of the head's `readout`."""
        inputs = readout[..., : self.proj.weight.shape[1]]
        return self.proj(inputs)[..., 0].float()


class DSparkHead(DFlashHead):
    """A DFlash head that biases each draft token by the one before, and estimates acceptance."""

    title = "DSpark"
    config_class = DSparkConfig
    recipe_keys = (*DFlashHead.recipe_keys, "markov_rank")
    input_tables = ("markov_head.markov_w1.weight",)
    output_tables = (*DFlashHead.output_tables, "markov_head.markov_w2.weight")

    config: DSparkConfig
    calibration: Tensor
    """[depth, 2]: the scale and shift of each depth's confidence logit, fitted on held-out data."""

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        """Return DFlash's default config fields, with the rank of the Markov head."""
        return super().shape(info) | {"markov_rank": default_low_rank(info.hidden_size)}

    @classmethod
    def matches_published(cls, published: Mapping[str, Any]) -> bool:
        """Return whether another trainer's config has a Markov head."""
        return bool(published.get("markov_rank"))

    @classmethod
    def published_fields(cls, published: Mapping[str, Any]) -> dict[str, Any]:
        """Translate another trainer's config to DFlash's fields and those that DSpark adds.

        Raises `NotImplementedError` for a Markov head of any type but the vanilla one.
        """
        markov_type = published.get("markov_head_type", "vanilla")
        if markov_type != "vanilla":
            raise NotImplementedError(f"its Markov head is of type {markov_type}")
        trains_confidence = published.get("confidence_head_alpha", 0) > 0
        return super().published_fields(published) | {
            "enable_confidence_head": published.get("enable_confidence_head", trains_confidence),
            "confidence_head_with_markov": published.get("confidence_head_with_markov", False),
            "markov_rank": published.get("markov_rank"),
        }

    def __init__(self, config: DSparkConfig, target: Target) -> None:
        super().__init__(config, target)
        self.markov_head = MarkovHead(config)
        self.confidence_head = ConfidenceHead(config) if config.enable_confidence_head else None
        depth = config.specdec.depth
        # Depths that the config has no calibration for keep their logits as they are.
        calibration = list(config.confidence_calibration) + [(1.0, 0.0)] * depth
        self.register_buffer(CALIBRATION, torch.tensor(calibration[:depth]))

    @torch.no_grad()
    def begin(self, ids: Tensor) -> None:
        """Set the draft vocabulary to `ids`, and initialise the Markov head to add no bias.

        Its token table starts as a projection of the target's embedding.
        """
        super().begin(ids)
        table = random_projection(self.embedding, self.config.markov_rank)
        self.markov_head.markov_w1.weight.copy_(table)
        self.markov_head.markov_w2.weight.zero_()

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        """Concatenate each slot's output with the Markov embedding of its `previous` token."""
        return torch.cat([output, self.markov_head.markov_w1(previous).to(output.dtype)], -1)

    def output_layer(self, x: Tensor) -> Tensor:
        """Return the logits of the readout `x`, including the Markov bias."""
        hidden_size = self.config.hidden_size
        logits = self.lm_head(x[..., :hidden_size])
        return logits + self.markov_head.markov_w2(x[..., hidden_size:])

    def biased(self, logits: Tensor, previous: Tensor) -> Tensor:
        """Return `logits` plus the Markov bias of the `previous` token."""
        return logits + self.markov_head.markov_w2(self.markov_head.markov_w1(previous))

    def output_weights(self) -> list[Tensor]:
        """Return the two matrices that multiply the readout: `lm_head`'s and the Markov head's."""
        return [self.lm_head.weight, self.markov_head.markov_w2.weight]

    def confidence(self, readout: Tensor) -> Tensor | None:
        """Return each draft token's acceptance logit, or None without a confidence head."""
        return None if self.confidence_head is None else self.confidence_head(readout)

    def calibrate(self, pairs: Tensor) -> None:
        """Store the scale and shift of the confidence logit for each depth, [depth, 2]."""
        self.calibration.copy_(pairs)

    def calibrated(self, confidence: Tensor, depth: int) -> Tensor:
        """Scale and shift confidence logits as calibrated for `depth`, or for the deepest known."""
        scale, shift = self.calibration[min(depth, len(self.calibration) - 1)]
        return confidence * scale + shift

    def engine_keys(self) -> dict[str, Any]:
        """Return DFlash's config.json keys, with DSpark's architecture and the calibration."""
        return super().engine_keys() | {
            "architectures": ["Qwen3DSparkModel"],
            "markov_head_type": "vanilla",
            "confidence_calibration": self.calibration.tolist(),
        }

    def to_files(self) -> dict[str, Tensor]:
        """Return the tensors to save, without the calibration, which goes in config.json."""
        tensors = super().to_files()
        del tensors[CALIBRATION]
        return tensors

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        """Load saved tensors, dropping the `logit_head.` prefix of SpecForge's earlier files."""
        renamed = {name.removeprefix("logit_head."): tensor for name, tensor in tensors.items()}
        super().from_files(renamed)

    def _load_state(self, saved: dict[str, Tensor]) -> None:
        """Load checked tensors, keeping the calibration that came from the config."""
        super()._load_state(saved | {CALIBRATION: self.calibration})
