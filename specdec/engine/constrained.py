"""Between drafting and verifying: the tokens that each request's grammar allows at every node of its draft."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from specdec.engine.requests import Request
from specdec.ops.verify import Draft
from specdec.support.hardware import send
from specdec.target.grammar import Matcher, SchemaError, forced_token, is_allowed


@dataclass
class _HostDraft:
    """One request's draft on the host. Node 0 is the root, and node j + 1 is token j."""

    tokens: list[int]
    valid: list[bool]
    parents: Sequence[int]
    masks: dict[int, np.ndarray] = field(default_factory=dict)
    """The tokens that the grammar allows at each node that it reaches."""
    legal: set[int] = field(default_factory=set)
    """The draft tokens that it allows."""

    def follow(self, matcher: Matcher, written: Sequence[int], fills: bool) -> None:
        """Walk the draft through a grammar that has taken the `written` tokens, and note each node's mask.

        With `fills`, a token that the grammar forces takes the place of one that could not pass. The target must
        choose it there, so this changes nothing but the number of tokens accepted.
        """
        children = defaultdict[int, list[int]](list)
        for child, parent in enumerate(self.parents):
            children[parent].append(child)

        def enter(node: int) -> list[int]:
            """Note the mask at the matcher's position, and return the children to walk into."""
            bits = self.masks[node] = matcher.allowed()
            passing = [child for child in children[node] if self.valid[child] and is_allowed(bits, self.tokens[child])]
            if fills and children[node] and not passing and (token := forced_token(bits)) is not None:
                passing = children[node][:1]
                self.tokens[passing[0]], self.valid[passing[0]] = token, True
            self.legal.update(passing)
            return [child for child in passing if self.tokens[child] not in matcher.stops]

        path, unvisited = list[int](), [enter(0)]  # The tokens from the root on, and each node's children to go.
        while unvisited:
            if not unvisited[-1]:
                unvisited.pop()
                if path:
                    path.pop()
                    matcher.step_back()
                continue
            child = unvisited[-1].pop()
            try:
                matcher.advance(self.tokens[child])
                unvisited.append(enter(child + 1))
                path.append(self.tokens[child])
            except SchemaError:
                # The answer may never go where this draft went. If it does, each token is checked as it is added.
                matcher.restart([*written, *path])


def _fills(draft: Draft, request: Request) -> bool:
    """Block verification weighs later tokens by the chance of earlier ones, so each must be the one that was drawn."""
    return request.settings.drafts_forced and (draft.probs is None or request.settings.draft_rule != "block")


def constrained(draft: Draft, requests: Sequence[Request], longest: int) -> Draft:
    """The draft with its `allowed` masks. Forced tokens may lengthen a chain that was not drawn to `longest` tokens."""
    (count, size), device = draft.tokens.shape, draft.tokens.device
    grows = draft.parents is None and draft.probs is None and draft.forced is None
    extra = max(0, longest - size) if grows else 0
    valid = [[True] * size] * count if draft.valid is None else draft.valid.tolist()
    parents = [range(size + extra)] * count if draft.parents is None else draft.parents.tolist()
    rows = [
        _HostDraft(tokens + [0] * extra, flags + [False] * extra, own)
        for tokens, flags, own in zip(draft.tokens.tolist(), valid, parents, strict=True)
    ]
    matchers = {number: request.matcher for number, request in enumerate(requests) if request.matcher is not None}
    for number, matcher in matchers.items():
        request = requests[number]
        try:
            rows[number].follow(matcher, request.answer.token_ids, _fills(draft, request))
        except SchemaError as error:
            request.fail(error)
    width = max(size, *(sum(row.valid) for row in rows))
    allowed = np.full((count, width + 1, len(next(iter(matchers.values())).unchecked)), 255, np.uint8)
    for number, matcher in matchers.items():
        allowed[number] = matcher.unchecked
        for node, bits in rows[number].masks.items():
            allowed[number, node] = bits

    def tensor(values: Sequence[Sequence[int]], dtype: torch.dtype) -> Tensor:
        return send(torch.tensor([each[:width] for each in values], dtype=dtype), device)

    draft = draft._replace(
        tokens=tensor([row.tokens for row in rows], torch.long),
        valid=None if draft.valid is None and width == size else tensor([row.valid for row in rows], torch.bool),
        allowed=send(torch.from_numpy(allowed), device),
    )
    if draft.forced is None:
        return draft
    legal = [[n not in matchers or token in row.legal for token in range(width)] for n, row in enumerate(rows)]
    return draft._replace(forced=draft.forced & tensor(legal, torch.bool))
