"""Speculative speculative decoding: while the target verifies, another device drafts for likely outcomes."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from specdec.drafters.branches import Branches, Chain, Outcome, Style, split_guesses
from specdec.drafters.interface import DraftContext, DraftParams, History
from specdec.drafters.ngram_index import agreement
from specdec.drafters.token_map import TokenMap
from specdec.errors import SpecdecError
from specdec.ops.packed_attention import Segment
from specdec.ops.sampling import BatchSampling
from specdec.ops.verify import Draft
from specdec.support.hardware import pick_device
from specdec.support.threads import side_threads
from specdec.target.model import Target

T = TypeVar("T")


class Place(NamedTuple):
    device: torch.device
    threads: int

    @classmethod
    def of(cls, name: str) -> "Place":
        """`cpu:N` is N cores."""
        kind, _, number = name.partition(":")
        if kind != "cpu":
            return cls(pick_device(name), 1)
        if number and not (number.isdecimal() and 1 <= int(number) <= _cores()):
            raise SpecdecError(f"The draft device is '{name}'. Use cpu, or cpu:N for up to {_cores()} cores.")
        return cls(torch.device("cpu"), int(number or 1))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class _Row:
    branches: Branches
    luck: np.random.Generator | None = None
    text: list[int] = field(default_factory=list)
    """That which the chain under verification follows."""
    drafted: list[int] = field(default_factory=list)
    style: Style | None = None
    outcomes: Future[list[Outcome]] | None = None
    chains: Future[list[Chain]] | None = None
    wanted: bool = True


class AheadDrafter:
    """Its state is only a ticket for each row, on the host, by which its worker finds the rest."""

    taps: tuple[int, ...] = ()
    host_read: str | None = None
    longest = 4
    """Guesses are made for one length, so `auto` always gets this one."""

    def __init__(self, model: Target, tokens: TokenMap, threads: int, guesses: int, saguaro: float) -> None:
        """With 0 `guesses`, their number follows the draft's length."""
        self.network: nn.Module = model
        self._model, self._tokens, self.threads, self._guesses, self._saguaro = model, tokens, threads, guesses, saguaro
        self._rows: dict[int, _Row] = {}
        self._numbers, self._worker = count(1), side_threads("drafter", cores=threads)
        self.forget()

    def forget(self) -> None:
        self.hits = self.guessed = 0
        self._passed, self._judged = 7, 10

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> Tensor:
        if params.nodes or params.rated:
            raise SpecdecError("--draft-device drafts plain chains. Leave out the tree, the mix and --draft-p-min.")
        self._size, self._total = (
            params.size,
            self._guesses or (2 if self._model.device.type == "cpu" else 3) * (params.size + 1),
        )
        self._tickets = torch.zeros(rows, dtype=torch.long)
        return self._tickets

    def read(self, state: Tensor, history: History, segments: Sequence[Segment]) -> None:
        for length, row, past in segments:
            if not state[row]:
                state[row] = ticket = next(self._numbers)
                self._rows[ticket] = _Row(Branches(self._model, self._tokens, self._size, self._total))
            self._later(
                self._rows[int(state[row])].branches.settle, history.tokens[row, : past + length + 2].tolist()
            ).result()

    def propose(self, state: Tensor, context: DraftContext, params: DraftParams) -> Draft:
        for gone in self._rows.keys() - set(self._tickets.tolist()):
            self._rows.pop(gone).wanted = False
        lengths, device = context.cache.length.tolist(), context.slots.device
        live = {number: self._rows[ticket] for number, ticket in enumerate(state.tolist()) if ticket}
        texts = {number: context.history.tokens[number, : lengths[number] + 1].tolist() for number in live}
        chains = {number: self._chain(row, texts[number], number, context, params) for number, row in live.items()}
        tokens = torch.zeros(len(state), self._size, dtype=torch.long)
        probs = context.noise.new_zeros(*tokens.shape, len(self._tokens.read_as)) if params.draw else None
        for number, row in live.items():
            tokens[number] = torch.tensor(chains[number].tokens)
            if probs is not None and (drawn_from := chains[number].probs) is not None:
                probs[number, :, self._tokens.target_ids] = drawn_from.to(device)
            self._start(row, texts[number], chains[number], self._style(row, number, context, params))
        return Draft(tokens.to(device), probs)

    def _chain(self, row: _Row, text: list[int], number: int, context: DraftContext, params: DraftParams) -> Chain:
        """The one that was drafted ahead, or else an ordinary one, which is drawn by the same numbers."""
        style = row.style
        # A batch draws its drafts only while some row samples, so that can change between two rounds.
        if style is None or (style.noise is not None) != params.draw:
            row.wanted, style = False, self._style(row, number, context, params)
        elif row.outcomes and row.chains:
            accepted, self.guessed = len(text) - len(row.text) - 1, self.guessed + 1
            if 0 <= accepted <= self._size:  # After rounds that it sat out, the text has grown by more.
                self._passed, self._judged = self._passed + accepted, self._judged + min(accepted + 1, self._size)
            # A schema may have put other tokens into the draft.
            same = agreement(row.drafted, text[len(row.text) : -1]) == accepted
            if same and (outcome := (accepted, text[-1])) in (outcomes := row.outcomes.result()):
                self.hits += 1
                return row.chains.result()[outcomes.index(outcome)]
            row.wanted = False
            row.chains.result()
        return self._later(row.branches.after, text, style).result()

    def _start(self, row: _Row, text: list[int], chain: Chain, style: Style) -> None:
        guesses = (row.style or style).guesses
        row.text, row.drafted, row.style, row.wanted = text, chain.tokens, style, True
        row.outcomes = outcomes = self._later(row.branches.guess, text, chain, guesses)
        row.chains = self._later(lambda: row.branches.for_each(outcomes.result(), style, lambda: row.wanted))

    def _style(self, row: _Row, number: int, context: DraftContext, params: DraftParams) -> Style:
        """Its numbers are drawn before the outcome is known, from a generator that the request's own has seeded."""
        device = self._model.device
        row.luck = row.luck or np.random.default_rng(context.noise[number].cpu().numpy().view(np.uint32))
        noise = torch.from_numpy(row.luck.random(self._size, np.float32)).to(device) if params.draw else None
        own: list[Any] = [each[number, None].to(device, copy=True) for each in params.sampling[:-1]]
        sampling = BatchSampling._make([*own, params.sampling.work._replace(backend=self._model.backend)])
        return Style(
            sampling, noise, split_guesses(self._total, self._size, self._passed / self._judged), self._saguaro
        )

    def _later(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """Whatever the worker raises comes out of `result`, so its failure ends the step."""
        return self._worker.submit(torch.inference_mode()(work), *arguments)


@contextmanager
def threads_beside(parts: Sequence[object]) -> Iterator[None]:
    """While the target verifies, it leaves a drafter on the CPU its cores."""
    taken = sum(part.threads for part in parts if isinstance(part, AheadDrafter))
    own = torch.get_num_threads()
    if not taken or own <= (left := max(1, _cores() - taken)):
        yield
        return
    torch.set_num_threads(left)
    try:
        yield
    finally:
        torch.set_num_threads(own)


def hit_rate(parts: Sequence[object]) -> float | None:
    """The share of rounds whose draft was ready, of those that followed another, since the engine last forgot."""
    return next((part.hits / part.guessed for part in parts if isinstance(part, AheadDrafter) and part.guessed), None)
