"""A drafter that knows the answers, so that tests decide what is accepted."""

from typing import NamedTuple

import torch

from specdec.verify import Draft


class Script(NamedTuple):
    tokens: torch.Tensor
    next: torch.Tensor


class Oracle:
    """Drafts each prompt's known continuation, but errs at every `wrong_every`-th position.

    As a `tree`, it puts a wrong sibling before each token, so that the accepted nodes are never adjacent.
    """

    taps, depth, host_read = (), 4, None

    def __init__(self, prompts, answers, wrong_every=None, tree=False):
        self.answers = {tuple(prompt): answer for prompt, answer in zip(prompts, answers, strict=True)}
        self.wrong_every, self.tree = wrong_every, tree

    def new_state(self, rows, capacity, size):
        return Script(torch.zeros(rows, capacity + size, dtype=torch.long), torch.zeros(rows, dtype=torch.long))

    def admit(self, state, row, tokens, features):
        answer = torch.tensor(self.answers[tuple(tokens[:-1].tolist())])
        if self.wrong_every:
            answer[:: self.wrong_every] ^= 1
        answer = answer[: state.tokens.shape[1]]
        state.tokens[row, : len(answer)], state.next[row] = answer, 1

    def propose(self, state, slots, size, sampling, noise):
        if not self.tree:
            return Draft(state.tokens.gather(1, state.next[:, None] + torch.arange(size)))
        level = torch.arange(size) // 2
        right = state.tokens.gather(1, state.next[:, None] + level)
        return Draft(right ^ (2 * (1 - torch.arange(size) % 2)), parents=(2 * level).expand_as(right))

    def observe(self, state, tokens, features, count):
        state.next.add_(count)
