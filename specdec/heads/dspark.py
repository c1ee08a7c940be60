"""DSpark: DFlash, plus a bias that each draft takes from the token before it, and a confidence in that draft."""

from collections.abc import Mapping
from typing import Any

import torch
from pydantic import Field, FiniteFloat, PositiveInt
from torch import Tensor, nn

from specdec.heads.dflash import DFlashConfig, DFlashHead, table_like
from specdec.target.info import TargetInfo
from specdec.target.model import Target

CALIBRATION = "calibration"


class DSparkConfig(DFlashConfig):
    sample_from_anchor: bool = True
    markov_rank: PositiveInt
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    confidence_calibration: tuple[tuple[FiniteFloat, FiniteFloat], ...] = Field((), exclude=True)
    """What `calibration` starts as. The head writes this key, since training changes it."""


class Markov(nn.Module):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = nn.Linear(config.markov_rank, config.draft_vocab_size, bias=False)


class Confidence(nn.Module):
    def __init__(self, config: DSparkConfig) -> None:
        super().__init__()
        self.proj = nn.Linear(config.hidden_size + config.markov_rank * config.confidence_head_with_markov, 1)

    def forward(self, readout: Tensor) -> Tensor:
        return self.proj(readout[..., : self.proj.weight.shape[1]])[..., 0].float()


class DSparkHead(DFlashHead):
    """Its readout is a slot's output beside the previous token's row of the Markov table."""

    title = "DSpark"
    config_class = DSparkConfig
    recipe_keys = (*DFlashHead.recipe_keys, "markov_rank")

    config: DSparkConfig
    calibration: Tensor
    """[depth, 2]: the scale and the shift that make each depth's confidence logit true of held-out answers."""

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        return super().shape(info) | {"markov_rank": min(256, max(64, info.width // 16))}

    @classmethod
    def claims(cls, keys: Mapping[str, Any]) -> bool:
        return bool(keys.get("markov_rank"))

    @classmethod
    def published_fields(cls, keys: Mapping[str, Any]) -> dict[str, Any]:
        if keys.get("markov_head_type", "vanilla") != "vanilla":
            raise NotImplementedError(f"its Markov head is of type {keys['markov_head_type']}")
        switches = {
            "enable_confidence_head": keys.get("enable_confidence_head", keys.get("confidence_head_alpha", 0) > 0),
            "confidence_head_with_markov": keys.get("confidence_head_with_markov", False),
        }
        return super().published_fields(keys) | switches | {"markov_rank": keys.get("markov_rank")}

    def __init__(self, config: DSparkConfig, target: Target) -> None:
        super().__init__(config, target)
        self.markov_head = Markov(config)
        self.confidence_head = Confidence(config) if config.enable_confidence_head else None
        pairs = [*config.confidence_calibration, *[(1.0, 0.0)] * config.specdec.depth]
        self.register_buffer(CALIBRATION, torch.tensor(pairs[: config.specdec.depth]))

    @torch.no_grad()
    def begin(self, ids: Tensor) -> None:
        """No bias at first. The table is a projection of the target's embedding, so like tokens start alike."""
        super().begin(ids)
        self.markov_head.markov_w1.weight.copy_(table_like(self.embedding, self.config.markov_rank))
        self.markov_head.markov_w2.weight.zero_()

    def readout(self, output: Tensor, previous: Tensor | None = None) -> Tensor:
        return torch.cat([output, self.markov_head.markov_w1(previous).to(output.dtype)], -1)

    def output_layer(self, x: Tensor) -> Tensor:
        width = self.config.hidden_size
        return self.lm_head(x[..., :width]) + self.markov_head.markov_w2(x[..., width:])

    def biased(self, logits: Tensor, previous: Tensor) -> Tensor:
        return logits + self.markov_head.markov_w2(self.markov_head.markov_w1(previous))

    def output_weights(self) -> list[Tensor]:
        return [self.lm_head.weight, self.markov_head.markov_w2.weight]

    def confidence(self, readout: Tensor) -> Tensor | None:
        return None if self.confidence_head is None else self.confidence_head(readout)

    def calibrate(self, pairs: Tensor) -> None:
        self.calibration.copy_(pairs)

    def calibrated(self, confidence: Tensor, depth: int) -> Tensor:
        scale, shift = self.calibration[min(depth, len(self.calibration) - 1)]
        return confidence * scale + shift

    def engine_keys(self) -> dict[str, Any]:
        return super().engine_keys() | {
            "architectures": ["Qwen3DSparkModel"],
            "markov_head_type": "vanilla",
            "confidence_calibration": self.calibration.tolist(),
        }

    def to_files(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in super().to_files().items() if name != CALIBRATION}

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        """SpecForge's earlier files keep the Markov and the confidence head under `logit_head`."""
        super().from_files({name.removeprefix("logit_head."): tensor for name, tensor in tensors.items()})

    def _load_state(self, saved: dict[str, Tensor]) -> None:
        super()._load_state(saved | {CALIBRATION: self.calibration})
