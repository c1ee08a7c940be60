"""Compare our cached, branched, packed and continued calls with the stock forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.ops.attention import CachedAttention, PackedAttention, Segment
from specdec.ops.verify import Draft
from specdec.target.hf_body import hf_attention
from specdec.target.model import Target

PROMPT, BRANCH = 7, 2
WINDOW = 4
"""Real windows are far longer than the check, so both sides run with this one."""


@dataclass(frozen=True)
class Check:
    call: str
    error: float
    """The logits' distance from the stock model's, relative to their spread, averaged over tokens."""
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@torch.inference_mode()
def compare_with_hf(target: Target) -> list[Check]:
    """Two sequences share a prompt and a root, then part ways, and end with one token more."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(min(target.info.vocab_size, 2000), (2, PROMPT + BRANCH + 2), generator=generator)
    tokens[1, : PROMPT + 1] = tokens[0, : PROMPT + 1]
    tokens = tokens.to(target.device)
    with _short_windows(target):
        with hf_attention(target.hf_model):
            expected = target.hf_model(input_ids=tokens, use_cache=False).logits.float()
        pairs = {
            "cached": (_cached(target, tokens), expected[:, PROMPT:]),
            "packed": (_packed(target, tokens), expected.flatten(0, 1)),
            "continued": (_continued(target, tokens), expected[:, PROMPT:].flatten(0, 1)),
        }
        if not target.hybrid:
            pairs["branched"] = (
                _branched(target, tokens),
                torch.cat([expected[0, PROMPT:-1], expected[1, PROMPT + 1 :]]),
            )
    # Quantised layers may compute in half precision whatever the target's type.
    tolerance = 2e-4 if target.dtype.itemsize >= 4 and not target.quantized else 0.15
    return [Check(call, _distance(ours, theirs), tolerance) for call, (ours, theirs) in pairs.items()]


def require_exact(target: Target) -> None:
    failed = [check for check in compare_with_hf(target) if not check.passed]
    if failed:
        details = ", ".join(f"{check.call} calls by {check.error:.2g}" for check in failed)
        raise target.info.refusal(f"our logits differ from the stock model's ({details})")


@contextmanager
def _short_windows(target: Target) -> Iterator[None]:
    if not any(target.windows):
        yield
        return
    config = target.hf_model.get_decoder().config
    saved = target.windows, config.sliding_window
    target.windows, config.sliding_window = tuple(window and WINDOW for window in target.windows), WINDOW
    try:
        yield
    finally:
        target.windows, config.sliding_window = saved


def _logits(target: Target, tokens: Tensor, attend: CachedAttention | PackedAttention) -> Tensor:
    return target.logits(target(tokens, attend.positions, attend).final).float()


def _packed(target: Target, tokens: Tensor) -> Tensor:
    return _logits(target, tokens.view(1, -1), PackedAttention([Segment(tokens.shape[1])] * 2, target.device))[0]


class _Prefilled:
    """A cache that holds each row's prompt, for fixed-shape calls to continue."""

    def __init__(self, target: Target, prompts: Tensor) -> None:
        self.target = target
        self.slots = torch.arange(4 * PROMPT, device=target.device)
        self.cache = target.new_cache(len(prompts), len(self.slots))
        attend = PackedAttention([Segment(PROMPT, row) for row in range(len(prompts))], target.device, self.cache)
        target(prompts.reshape(1, -1), attend.positions, attend)
        self.cache.length.fill_(PROMPT)

    def read(self, tokens: Tensor, kept: int, parents: Tensor | None = None, path: Tensor | None = None) -> Tensor:
        attend = CachedAttention(self.cache, self.slots, Draft(tokens[:, 1:], parents=parents).tree_mask())
        logits = _logits(self.target, tokens, attend)
        attend.commit(torch.full_like(self.cache.length, kept), path)
        return logits


def _cached(target: Target, tokens: Tensor) -> Tensor:
    """A chain whose last two tokens are rejected, then single steps."""
    rows = _Prefilled(target, tokens[:, :PROMPT])
    chain = rows.read(torch.cat([tokens[:, PROMPT:-2], tokens[:, :2]], 1), BRANCH)[:, :BRANCH]
    return torch.cat([chain, rows.read(tokens[:, -2:-1], 1), rows.read(tokens[:, -1:], 1)], 1)


def _continued(target: Target, tokens: Tensor) -> Tensor:
    """One packed call goes on from both cached prompts, as it does from a shared prefix."""
    segments = [Segment(tokens.shape[1] - PROMPT, row, PROMPT) for row in range(len(tokens))]
    attend = PackedAttention(segments, target.device, _Prefilled(target, tokens[:, :PROMPT]).cache)
    return _logits(target, tokens[:, PROMPT:].reshape(1, -1), attend)[0]


def _branched(target: Target, tokens: Tensor) -> Tensor:
    """Both branches as one tree; then the second is committed and continued."""
    row = _Prefilled(target, tokens[:1, :PROMPT])
    tree = torch.cat([tokens[0, PROMPT:-1], tokens[1, PROMPT + 1 : -1]])[None]
    parents, path = tokens.new_tensor([[0, 1, 0, 3]]), tokens.new_tensor([[0, 3, 4, 1, 2]])
    return torch.cat([row.read(tree, BRANCH + 1, parents, path), row.read(tokens[1:, -1:], 1)], 1)[0]


def _distance(ours: Tensor, expected: Tensor) -> float:
    # Adding a constant to a row of logits changes nothing, and in half precision that constant is most of the error.
    return ((ours - expected).std(-1) / expected.std(-1).clamp(min=1e-12)).mean().item()
