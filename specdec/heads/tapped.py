"""Heads that read several of the target's layers, and draft from a vocabulary and an output layer of their own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from specdec.heads.base import Head, TensorMismatch, require_match
from specdec.heads.config import HeadConfig, block_like, choose_taps
from specdec.heads.layers import Norm
from specdec.target.info import TargetInfo
from specdec.target.model import Target

EMBEDDING, OUTPUT = "embed_tokens.weight", "lm_head.weight"


class TappedHead(Head):
    recipe_keys: tuple[str, ...] = ("layers", "taps", "intermediate_size", "draft_vocab", "train_output")

    d2t: Tensor
    """Offsets, as engines expect them: draft token i is target token i + d2t[i]."""
    t2d: Tensor
    """Whether each target token is in the draft vocabulary."""

    @classmethod
    def shape(cls, info: TargetInfo) -> dict[str, Any]:
        return block_like(info) | {"eagle_aux_hidden_state_layer_ids": choose_taps(info)}

    def __init__(self, config: HeadConfig, target: Target) -> None:
        super().__init__(config, target)
        self._target_rows, self._own_embedding = target.output.linear.weight.detach(), False
        self.norm = Norm(config)
        self.lm_head = nn.Linear(config.hidden_size, config.draft_vocab_size, bias=False, device="meta")
        rows = torch.empty(self.lm_head.weight.shape).copy_(self._target_rows[: config.draft_vocab_size])
        self.lm_head.weight = nn.Parameter(rows)
        self.register_buffer("d2t", torch.zeros(config.draft_vocab_size, dtype=torch.long))
        self.register_buffer("t2d", torch.arange(config.vocab_size) < config.draft_vocab_size)

    def output_layer(self, x: Tensor) -> Tensor:
        return self.lm_head(x)

    def final_norm(self) -> Norm:
        return self.norm

    def output_weights(self) -> list[Tensor]:
        return [self.lm_head.weight]

    def target_ids(self) -> Tensor:
        return torch.arange(len(self.d2t), device=self.d2t.device) + self.d2t

    @torch.no_grad()
    def begin(self, ids: Tensor) -> None:
        """Draft the tokens `ids`, starting from the target's output rows for them."""
        self.d2t.copy_(ids - torch.arange(len(ids), device=ids.device))
        self.t2d.zero_().index_fill_(0, ids.to(self.t2d.device), True)
        self.lm_head.weight.copy_(self._target_rows[ids.to(self._target_rows.device)])

    def to_files(self) -> dict[str, Tensor]:
        tensors = dict(self.state_dict()) | ({EMBEDDING: self.embedding} if self._own_embedding else {})
        if self.config.draft_vocab_size == self.config.vocab_size:
            # With the whole vocabulary vLLM builds no map, and refuses a tensor that it has no place for.
            return {name: tensor for name, tensor in tensors.items() if name not in ("d2t", "t2d")}
        # The mask follows from the offsets as they are saved, so that a file's two maps always agree.
        offsets = self.d2t.cpu()
        mask = torch.zeros(len(self.t2d), dtype=torch.bool).index_fill_(0, torch.arange(len(offsets)) + offsets, True)
        return tensors | {"d2t": offsets, "t2d": mask}

    def from_files(self, tensors: Mapping[str, Tensor]) -> None:
        saved = {name.removeprefix("model.").replace("midlayer.", "layers.0.", 1): t for name, t in tensors.items()}
        own = {"d2t": self.d2t, "t2d": self.t2d}
        if self.config.draft_vocab_size == self.config.vocab_size:
            saved = own | {OUTPUT: self._target_rows} | saved
        # Engines never read t2d, so some heads leave it out.
        stored_mask = saved.setdefault("t2d", self.t2d) is not self.t2d
        self._load(saved, self.to_files() | own | ({EMBEDDING: self.embedding} if EMBEDDING in saved else {}))
        ids = self.target_ids()
        if ids.min() < 0 or ids.max() >= len(self.t2d) or (ids.diff() <= 0).any():
            raise TensorMismatch("d2t does not hold offsets to ascending target tokens")
        if stored_mask and not torch.equal(ids, self.t2d.nonzero()[:, 0]):
            raise TensorMismatch("d2t and t2d name different tokens")
        self.t2d.zero_().index_fill_(0, ids, True)
        if self.config.specdec.own_output is None:
            rows = self._target_rows[ids.to(self._target_rows.device)].to(saved[OUTPUT])
            self.config = self.config.noting(own_output=not torch.equal(saved[OUTPUT], rows))

    def _load(self, saved: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        require_match(saved, expected)
        self._load_state(saved)

    def _load_state(self, saved: dict[str, Tensor]) -> None:
        table = saved.pop(EMBEDDING, None)
        # Most saved tables are the target's own, which need not be held twice.
        if table is not None and not torch.equal(table, self.embedding.to(table)):
            self.embedding, self._own_embedding = table.to(self.embedding, copy=True), True
        self.config = self.config.noting(own_embedding=self._own_embedding)
        self.load_state_dict(saved)
