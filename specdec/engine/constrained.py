"""Between drafting and verifying: the tokens that each request's grammar allows at every node of its draft."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specdec.engine.requests import Request
from specdec.ops.verify import Draft
from specdec.support.hardware import send
from specdec.target.grammar import Matcher, forced_token, is_allowed


@dataclass
class _Row:
    """One request's draft on the host. Node 0 is the root, and node j + 1 is token j."""

    tokens: list[int]
    valid: list[bool]
    parents: Sequence[int]

    def follow(self, matcher: Matcher, fills: bool) -> tuple[dict[int, np.ndarray], set[int]]:
        """The mask of each node that the grammar reaches, and the tokens that it allows.

        With `fills`, a token that the grammar forces takes the place of one that could not pass. The target must
        choose it there, so this changes nothing but the number of tokens accepted.
        """
        children, masks, legal = defaultdict[int, list[int]](list), dict[int, np.ndarray](), set[int]()
        for child, parent in enumerate(self.parents):
            children[parent].append(child)

        def visit(node: int) -> None:
            bits = masks[node] = matcher.allowed()
            passing = [each for each in children[node] if self.valid[each] and is_allowed(bits, self.tokens[each])]
            if fills and children[node] and not passing and (token := forced_token(bits)) is not None:
                passing = children[node][:1]
                self.tokens[passing[0]], self.valid[passing[0]] = token, True
            legal.update(passing)
            for child in (each for each in passing if self.tokens[each] not in matcher.stops):
                matcher.advance(self.tokens[child])
                visit(child + 1)
                matcher.step_back()

        visit(0)
        return masks, legal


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
        _Row(tokens + [0] * extra, flags + [False] * extra, own)
        for tokens, flags, own in zip(draft.tokens.tolist(), valid, parents, strict=True)
    ]
    followed = {
        row: rows[row].follow(request.matcher, _fills(draft, request))
        for row, request in enumerate(requests)
        if request.matcher is not None
    }
    width = max(size, *(sum(row.valid) for row in rows))
    allowed = np.full((count, width + 1, len(next(iter(followed.values()))[0][0])), 255, np.uint8)
    for row, (masks, _) in followed.items():
        allowed[row, list(masks)] = list(masks.values())

    def tensor(values: Sequence[Sequence[int]], dtype: torch.dtype) -> Tensor:
        return send(torch.tensor([each[:width] for each in values], dtype=dtype), device)

    draft = draft._replace(
        tokens=tensor([row.tokens for row in rows], torch.long),
        valid=None if draft.valid is None and width == size else tensor([row.valid for row in rows], torch.bool),
        allowed=send(torch.from_numpy(allowed), device),
    )
    if draft.forced is None:
        return draft
    legal = [[row not in followed or each in followed[row][1] for each in range(width)] for row in range(count)]
    return draft._replace(forced=draft.forced & tensor(legal, torch.bool))
