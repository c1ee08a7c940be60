"""Draft one request's next chain for several outcomes of a verification at once.

Shapes: G outcomes, K draft tokens, V draft vocabulary.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.ngram_index import common_prefix_length
from specdec.drafters.token_map import TokenMap
from specdec.ops.attention import chain_mask
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.sampling import BatchSampling, sample_from_weights
from specdec.target.model import Target

VerifyOutcome = tuple[int, int]
"""The number of accepted draft tokens, and the bonus token."""
MISS_EXPONENT = 1.0
"""The probability of a miss is assumed to fall as this power of the number of guesses."""


def split_guesses(total: int, draft_length: int, acceptance: float) -> list[int]:
    """Divide `total` bonus-token guesses among the accepted counts from 0 to `draft_length`.

    `acceptance` is the per-token acceptance rate. The split is optimal under `MISS_EXPONENT`.
    """
    reach_probs = acceptance ** np.arange(draft_length + 1)
    end_probs = np.append(np.full(draft_length, 1 - acceptance), 1)
    cumulative = np.cumsum((reach_probs * end_probs) ** (1 / (1 + MISS_EXPONENT)))
    return np.diff(np.round(total * cumulative / cumulative[-1]), prepend=0).astype(int).tolist()


class ChainSampling(NamedTuple):
    """How the draft tokens of one request are chosen in one round."""

    params: BatchSampling
    noise: Tensor | None
    """[K] uniform numbers, shared by all outcomes since only one is used. None drafts greedily."""
    guesses: list[int]
    """The number of bonus tokens to guess for each count of accepted tokens."""
    saguaro: float
    """The factor on the draft probabilities of the tokens that will be guessed."""


class DraftChain(NamedTuple):
    """One request's chain of draft tokens."""

    tokens: list[int]
    """Ids in the target's vocabulary."""
    probs: Tensor | None
    """[K, V]: the distributions that they were sampled from, or None if they are greedy."""


class BranchDrafter:
    """Runs the draft model for one request, in a private KV cache that persists between calls."""

    def __init__(
        self, model: Target, token_map: TokenMap, draft_length: int, num_guesses: int
    ) -> None:
        self._model = model
        self._draft_length = draft_length
        self._scratch_slots = 1 + draft_length + num_guesses * draft_length
        self._token_map = TokenMap._make(ids.to(model.device) for ids in token_map)
        self._cache = model.new_cache(1, 0)
        self._capacity = 0
        self._cached_ids: list[int] = []

    def prefill(self, token_ids: list[int]) -> None:
        """Make the KV cache hold all of `token_ids` but the last, reusing any cached prefix."""
        if len(token_ids) + self._scratch_slots > self._capacity:
            self._capacity = 2 * len(token_ids) + self._scratch_slots
            self._cache = self._model.new_cache(1, self._capacity)
            self._cached_ids = []
        context_ids = token_ids[:-1]
        num_cached = common_prefix_length(self._cached_ids, context_ids)
        if num_cached < len(context_ids):
            segment = Segment(len(context_ids) - num_cached, 0, num_cached)
            attend = PackedAttention([segment], self._model.device, self._cache)
            input_ids = self._token_map.target_to_draft[self._to_tensor(context_ids[num_cached:])]
            self._model(input_ids[None], attend.positions, attend)
        self._cache.length.fill_(len(context_ids))
        self._cached_ids = context_ids

    def draft(self, token_ids: list[int], sampling: ChainSampling) -> DraftChain:
        """Draft a single chain after `token_ids`, as ordinary speculative decoding does."""
        self.prefill(token_ids)
        return self._draft_chains(0, [(0, token_ids[-1])], sampling, lambda: True)[0]

    def guess_outcomes(
        self, token_ids: list[int], chain: DraftChain, guesses: Sequence[int]
    ) -> list[VerifyOutcome]:
        """Return the likeliest outcomes of verifying `chain`, with `guesses[d]` at each depth d.

        A rejected token cannot be the bonus token, so the drafted ones are left out.
        """
        self.prefill(token_ids)
        nodes = self._to_tensor([token_ids[-1], *chain.tokens])
        logits = self._compute_logits(nodes, chain_mask(len(nodes), nodes.device)[0])
        self._cache.length.add_(1)
        self._cached_ids = token_ids + chain.tokens
        top_indices = logits.topk(min(max(guesses) + 1, logits.shape[-1])).indices
        drafted = [*chain.tokens, None]
        outcomes = []
        for depth, top_tokens in enumerate(self._token_map.target_ids[top_indices].tolist()):
            candidates = [token for token in top_tokens if token != drafted[depth]]
            outcomes += [(depth, token) for token in candidates[: guesses[depth]]]
        return outcomes

    def draft_for_outcomes(
        self,
        outcomes: Sequence[VerifyOutcome],
        sampling: ChainSampling,
        still_wanted: Callable[[], bool],
    ) -> list[DraftChain]:
        """Draft the next chain for each outcome that `guess_outcomes` has just returned.

        Returns an empty list as soon as `still_wanted` returns False.
        """
        if not outcomes:
            return []
        return self._draft_chains(self._draft_length, outcomes, sampling, still_wanted)

    def _draft_chains(
        self,
        num_pending: int,
        outcomes: Sequence[VerifyOutcome],
        sampling: ChainSampling,
        still_wanted: Callable[[], bool],
    ) -> list[DraftChain]:
        """Draft one chain per outcome, in K forward passes of G tokens, or none if cancelled.

        `num_pending` unverified draft tokens lie past the cache's length. Each chain attends only
        to those that its outcome accepts.
        """
        accepted, tokens = self._to_tensor(outcomes).T
        num_chains = len(outcomes)
        length = self._draft_length
        device = tokens.device
        mask = chain_mask(num_pending + num_chains * length, device)[0]
        sees_pending = torch.arange(num_pending, device=device) < accepted[:, None]
        same_chain = torch.eye(num_chains, dtype=torch.bool, device=device)
        mask[num_pending:, :num_pending] = sees_pending.repeat(length, 1)
        mask[num_pending:, num_pending:] &= same_chain.repeat(length, length)
        tokens_by_depth = []
        probs_by_depth = []
        for depth in range(length):
            if not still_wanted():
                return []
            num_nodes = num_pending + num_chains * (depth + 1)
            logits = self._compute_logits(tokens, mask[:num_nodes, :num_nodes])
            if sampling.noise is None:
                indices = logits.argmax(-1)
            else:
                probs = sampling.params.probs(logits[None])[0]
                probs = _apply_saguaro(probs, sampling.guesses[depth], sampling.saguaro)
                probs_by_depth.append(probs)
                indices = sample_from_weights(probs, sampling.noise[depth].expand(num_chains))
            tokens = self._token_map.target_ids[indices]
            tokens_by_depth.append(tokens)
        chain_probs = torch.stack(probs_by_depth, 1) if probs_by_depth else [None] * num_chains
        return list(map(DraftChain, torch.stack(tokens_by_depth, 1).tolist(), chain_probs))

    def _compute_logits(self, tokens: Tensor, tree_mask: Tensor) -> Tensor:
        """Run the model on `tokens`, the last nodes of `tree_mask`; return logits [nodes, V]."""
        slots = torch.arange(len(self._cached_ids) + len(tree_mask), device=tokens.device)
        attend = CachedAttention(self._cache, slots, tree_mask[None], len(tokens))
        input_ids = self._token_map.target_to_draft[tokens][None]
        final = self._model(input_ids, attend.positions, attend).final
        return self._model.logits(final)[0].index_select(1, self._token_map.draft_ids)

    def _to_tensor(self, integers: Sequence[object]) -> Tensor:
        """Return the integers as an int64 tensor on the draft model's device."""
        return torch.tensor(integers, dtype=torch.long, device=self._model.device)


def _apply_saguaro(probs: Tensor, num_guesses: int, factor: float) -> Tensor:
    """Multiply the `num_guesses + 1` largest probabilities by `factor`, and renormalise.

    Drafting the likeliest tokens less often leaves more of the residual distribution on them, and
    they are the ones that are guessed as bonus tokens.
    """
    if factor == 1:
        return probs
    top = probs.topk(min(num_guesses + 1, probs.shape[-1]))
    lowered = probs.scatter(-1, top.indices, top.values * factor)
    return lowered / lowered.sum(-1, keepdim=True)
