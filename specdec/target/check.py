"""Compare our packed, cached, continued and branched calls, and our taps, with transformers' own forward."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.ops.cached_attention import CachedAttention
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.verify import Draft
from specdec.target.model import Target
from specdec.target.reference import BRANCH, TAIL, WINDOW


@dataclass(frozen=True)
class Check:
    subject: str
    error: float
    """Our distance from transformers' values, relative to their spread, averaged over tokens."""
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@torch.inference_mode()
def compare_with_hf(target: Target) -> list[Check]:
    """Run the target's reference sequences in each way that we call a target."""
    assert target.reference is not None, "only a loaded target has a reference"
    tokens, expected = target.reference.tokens.to(target.device), target.reference.logits.to(target.device).float()
    prompt = tokens.shape[1] - TAIL
    with _short_windows(target):
        packed, taps = _packed(target, tokens)
        prefilled = _Prefilled(target, tokens[:, :-TAIL])
        errors = {
            "cached calls": distance(_cached(prefilled.copy(), tokens), expected[:, prompt:]),
            "packed calls": distance(packed, expected.flatten(0, 1)),
            "continued calls": distance(_continued(prefilled.copy(), tokens), expected[:, prompt:].flatten(0, 1)),
        }
        if not target.hybrid:
            both = torch.cat([expected[0, prompt:-1], expected[1, prompt + 1 :]])
            errors["branched calls"] = distance(_branched(prefilled, tokens), both)
    errors["taps"] = _worst_tap(taps, target.reference.layer_inputs)
    return [Check(subject, error, tolerance(target)) for subject, error in errors.items()]


def tolerance(target: Target) -> float:
    """Quantised layers may compute in half precision whatever the target's type."""
    return 2e-4 if target.dtype.itemsize >= 4 and not target.quantized else 0.15


def require_exact(target: Target) -> None:
    if failed := [check for check in compare_with_hf(target) if not check.passed]:
        what = "hidden states" if [check.subject for check in failed] == ["taps"] else "logits"
        details = ", ".join(f"{check.subject} by {check.error:.2g}" for check in failed)
        raise target.info.refusal(f"our {what} differ from the stock model's ({details})")


@contextmanager
def _short_windows(target: Target) -> Iterator[None]:
    saved, target.windows = target.windows, tuple(window and WINDOW for window in target.windows)
    try:
        yield
    finally:
        target.windows = saved


def _logits(target: Target, tokens: Tensor, attend: CachedAttention | PackedAttention) -> Tensor:
    return target.logits(target(tokens, attend.positions, attend).final).float()


def _packed(target: Target, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Both sequences in one call. Returns the logits, and the input of every layer as [layers, tokens, H]."""
    attend, layers = PackedAttention([Segment(tokens.shape[1])] * 2, target.device), target.info.layers
    features, final = target(tokens.view(1, -1), attend.positions, attend, tuple(range(layers)))
    return target.logits(final).float()[0], features[0].unflatten(-1, (layers, -1)).transpose(0, 1)


def _worst_tap(taps: Tensor, layer_inputs: list[Tensor]) -> float:
    """The largest distance of any tap."""
    if [state.numel() for state in layer_inputs] != [tap.numel() for tap in taps]:
        return math.inf
    pairs = zip(taps, layer_inputs, strict=True)
    return float(
        torch.tensor([distance(tap.float(), state.to(tap).float().view_as(tap)) for tap, state in pairs]).max()
    )


class _Prefilled:
    """A cache that holds each row's prompt, for fixed-shape calls to continue."""

    def __init__(self, target: Target, prompts: Tensor) -> None:
        self.target, (rows, length) = target, prompts.shape
        self.slots = torch.arange(length + 2 * TAIL, device=target.device)
        self.cache = target.new_cache(rows, len(self.slots))
        attend = PackedAttention([Segment(length, row) for row in range(rows)], target.device, self.cache)
        target(prompts.reshape(1, -1), attend.positions, attend)
        self.cache.length.fill_(length)

    def copy(self) -> "_Prefilled":
        return copy.deepcopy(self, {id(self.target): self.target})

    def read(self, tokens: Tensor, kept: int, parents: Tensor | None = None, path: Tensor | None = None) -> Tensor:
        attend = CachedAttention(self.cache, self.slots, Draft(tokens[:, 1:], parents=parents).tree_mask())
        logits = _logits(self.target, tokens, attend)
        attend.commit(torch.full_like(self.cache.length, kept), path)
        return logits


def _cached(rows: _Prefilled, tokens: Tensor) -> Tensor:
    """A chain whose last two tokens are rejected, then single steps."""
    chain = rows.read(torch.cat([tokens[:, -TAIL:-2], tokens[:, :2]], 1), BRANCH)[:, :BRANCH]
    return torch.cat([chain, rows.read(tokens[:, -2:-1], 1), rows.read(tokens[:, -1:], 1)], 1)


def _continued(rows: _Prefilled, tokens: Tensor) -> Tensor:
    """One packed call goes on from both cached prompts, as it does from a cached prefix."""
    segments = [Segment(TAIL, row, tokens.shape[1] - TAIL) for row in range(len(tokens))]
    attend = PackedAttention(segments, tokens.device, rows.cache)
    return _logits(rows.target, tokens[:, -TAIL:].reshape(1, -1), attend)[0]


def _branched(row: _Prefilled, tokens: Tensor) -> Tensor:
    """Both branches as one tree; then the second is committed and continued."""
    row.cache = row.cache._replace(length=row.cache.length[:1], table=row.cache.table[:1])
    tree = torch.cat([tokens[0, -TAIL:-1], tokens[1, 1 - TAIL : -1]])[None]
    parents, path = tokens.new_tensor([[0, 1, 0, 3]]), tokens.new_tensor([[0, 3, 4, 1, 2]])
    return torch.cat([row.read(tree, BRANCH + 1, parents, path), row.read(tokens[1:, -1:], 1)], 1)[0]


def distance(ours: Tensor, expected: Tensor) -> float:
    # Adding a constant to a row of logits changes nothing, and in half precision that constant is most of the error.
    return ((ours - expected).std(-1) / expected.std(-1).clamp(min=1e-12)).mean().item()
