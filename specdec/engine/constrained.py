"""Structured output: find the tokens that each request's grammar allows at every draft node."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from specdec.engine.requests import Request
from specdec.ops.verify import Draft
from specdec.support.hardware import copy_to_device
from specdec.target.grammar import Matcher, SchemaError, forced_token, is_allowed


@dataclass
class _HostDraft:
    """One request's draft on the host. Node 0 is the root, and node j + 1 is token j."""

    tokens: list[int]
    valid: list[bool]
    parents: Sequence[int]
    bitmasks: dict[int, np.ndarray] = field(default_factory=dict)
    """The grammar's token bitmask at each node that the grammar can reach."""
    legal: set[int] = field(default_factory=set)
    """The indices of the draft tokens that the grammar allows."""

    def walk(self, matcher: Matcher, output_ids: Sequence[int], insert_forced: bool) -> None:
        """Fill `bitmasks` and `legal` by a depth-first walk of the draft through the grammar.

        `matcher` has consumed `output_ids`, and is left in that state. With `insert_forced`, a
        token that the grammar forces replaces a draft token that could not be accepted. The target
        must choose it there, so this changes nothing but the number of tokens accepted.
        """
        children = defaultdict[int, list[int]](list)
        for child, parent in enumerate(self.parents):
            children[parent].append(child)

        def visit(node: int) -> list[int]:
            """Record the bitmask at the matcher's position, and return the children to visit."""
            bitmask = matcher.allowed()
            self.bitmasks[node] = bitmask
            allowed = [
                child
                for child in children[node]
                if self.valid[child] and is_allowed(bitmask, self.tokens[child])
            ]
            if insert_forced and children[node] and not allowed:
                token = forced_token(bitmask)
                if token is not None:
                    child = children[node][0]
                    self.tokens[child] = token
                    self.valid[child] = True
                    allowed = [child]
            self.legal.update(allowed)
            return [child for child in allowed if self.tokens[child] not in matcher.stops]

        path: list[int] = []  # The draft tokens from the root to the current node.
        unvisited = [visit(0)]  # For each node on that path, its children that remain.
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
                unvisited.append(visit(child + 1))
                path.append(self.tokens[child])
            except SchemaError:
                # The output may never take this branch. If it does, each token is checked when it
                # is appended.
                matcher.restart([*output_ids, *path])


def _may_insert_forced(draft: Draft, request: Request) -> bool:
    """Return whether tokens that the grammar forces may replace this request's draft tokens.

    Block verification weighs later tokens by the probability of earlier ones, so there each token
    must be the one that was sampled.
    """
    params = request.params
    return params.drafts_forced and (draft.probs is None or params.draft_rule != "block")


def _copy_to_host(draft: Draft, padding: int) -> list[_HostDraft]:
    """Copy each row of a draft to the host, followed by `padding` invalid tokens."""
    num_rows, length = draft.tokens.shape
    valid = [[True] * length] * num_rows if draft.valid is None else draft.valid.tolist()
    chain = range(length + padding)
    parents = [chain] * num_rows if draft.parents is None else draft.parents.tolist()
    rows = zip(draft.tokens.tolist(), valid, parents, strict=True)
    return [
        _HostDraft(tokens + [0] * padding, row_valid + [False] * padding, row_parents)
        for tokens, row_valid, row_parents in rows
    ]


def apply_grammars(draft: Draft, requests: Sequence[Request], max_length: int) -> Draft:
    """Return the draft with `allowed`, the bitmask of the requests' grammars at each of its nodes.

    Tokens that a grammar forces replace disallowed ones, and may lengthen a greedy chain up to
    `max_length`. A request whose grammar raises is failed. At least one request must have one.
    """
    num_rows, length = draft.tokens.shape
    device = draft.tokens.device
    can_grow = draft.parents is None and draft.probs is None and draft.forced is None
    host_drafts = _copy_to_host(draft, max(0, max_length - length) if can_grow else 0)
    matchers = {
        row: request.matcher for row, request in enumerate(requests) if request.matcher is not None
    }
    for row, matcher in matchers.items():
        request = requests[row]
        insert_forced = _may_insert_forced(draft, request)
        try:
            host_drafts[row].walk(matcher, request.output.token_ids, insert_forced)
        except SchemaError as error:
            request.fail(error)
    new_length = max(length, *(sum(host.valid) for host in host_drafts))
    bitmask_bytes = len(next(iter(matchers.values())).unchecked)
    allowed = np.full((num_rows, new_length + 1, bitmask_bytes), 255, np.uint8)
    for row, matcher in matchers.items():
        allowed[row] = matcher.unchecked
        for node, bitmask in host_drafts[row].bitmasks.items():
            allowed[row, node] = bitmask

    def to_device(rows: Sequence[Sequence[int]], dtype: torch.dtype) -> Tensor:
        return copy_to_device(
            torch.tensor([values[:new_length] for values in rows], dtype=dtype), device
        )

    tokens = to_device([host.tokens for host in host_drafts], torch.long)
    valid = None
    if draft.valid is not None or new_length != length:
        valid = to_device([host.valid for host in host_drafts], torch.bool)
    draft = draft._replace(
        tokens=tokens, valid=valid, allowed=copy_to_device(torch.from_numpy(allowed), device)
    )
    if draft.forced is None:
        return draft
    # A synthetic drafter must not force the acceptance of a token that the grammar forbids.
    legal = [
        [row not in matchers or index in host.legal for index in range(new_length)]
        for row, host in enumerate(host_drafts)
    ]
    return draft._replace(forced=draft.forced & to_device(legal, torch.bool))
