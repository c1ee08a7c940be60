"""Get answers and states within a time, train a candidate on them, and replay the tests with any head."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from specdec.engine.engine import Engine
from specdec.engine.failures import Failures
from specdec.engine.options import make_params
from specdec.heads.io import HeadSource
from specdec.heads.kinds import saved_kind
from specdec.target.model import Target
from specdec.train.auto.budget import BATCH_TOKENS, STEPS, clamp, learning_rate, minutes
from specdec.train.data.features import StateReader
from specdec.train.data.limits import PromptStats, pack_limits
from specdec.train.data.packing import Packer
from specdec.train.data.shards import Sample, new_sample
from specdec.train.distributed import Distributed
from specdec.train.fit.head_init import HeadPlan
from specdec.train.fit.loop import Trainer
from specdec.train.fit.validation import replay_answers
from specdec.train.objectives import objective_class
from specdec.train.recipe import Recipe
from specdec.train.refresh.folder import LoggedRequest

ROWS = {"cpu": 16, "cuda": 256}
"""The clock is read after each so many prompts."""
MOST_TRIES = 8
"""Past the deadline, so many prompts are tried for each answer that is still needed."""
MOST_EPOCHS = 12
RATE_SHARE = 0.25
"""Of a new head's learning rate."""


class Read(NamedTuple):
    exchange: LoggedRequest
    states: Tensor


class Trial:
    def __init__(self, recipe: Recipe, dist: Distributed, target: Target, taps: tuple[int, ...], seed: int) -> None:
        self.recipe, self.dist, self.target, self._taps, self._seed = recipe, dist, target, taps, seed
        self._room = psutil.virtual_memory().available // 2
        self.failures = Failures()

    def read(self, exchanges: Iterable[LoggedRequest], deadline: float, fewest: int) -> list[Read]:
        """As many as the time and the memory allow, in order. Those without an answer get the target's."""
        engine, found, coming = Engine(self.target, keep_taps=self._taps), list[Read](), iter(exchanges)
        tried = 0
        while (len(found) < fewest and tried < MOST_TRIES * fewest) or (perf_counter() < deadline and self._room > 0):
            if not (some := list(islice(coming, ROWS.get(self.target.device.type, ROWS["cpu"])))):
                break
            tried += len(some)
            logged = [each for each in some if each.sample.loss_mask.any()]
            samples = [each.sample for each in logged]
            states = StateReader(self.target, self._taps, samples)(samples)
            own = [Read(each, its.to("cpu", copy=True)) for each, its in zip(logged, states, strict=True)]
            own += self._answered(engine, [each for each in some if not each.sample.loss_mask.any()])
            self._room -= sum(each.states.nbytes for each in own)
            found += [each for each in own if each.exchange.sample.loss_mask.sum() > 1]
        return found

    def _answered(self, engine: Engine, asked: Sequence[LoggedRequest]) -> list[Read]:
        self._seed, most = self._seed + 1, self.recipe.data.max_new_tokens
        own = [make_params(**{"max_new_tokens": most} | json.loads(each.sample.options)) for each in asked]
        settings = [
            replace(each, max_new_tokens=min(each.max_new_tokens, most), seed=self._seed, batch_size=len(asked))
            for each in own
        ]
        answers = engine.generate([each.sample.prompt() for each in asked], settings, keep_going=True)
        for exchange, answer in zip(asked, answers, strict=True):
            if answer.error:
                self.failures.add(exchange.place, answer.error)
        return [
            Read(
                each._replace(sample=new_sample(answer.prompt_ids, answer.token_ids, each.sample.options)),
                answer.states,
            )
            for each, answer in zip(asked, answers, strict=True)
            if answer.states is not None
        ]

    def train(self, reads: Sequence[Read], seconds: float) -> Path:
        """Returns the candidate's folder. The user's own keys win."""
        tokens = sum(len(each.states) for each in reads)
        chosen = {
            "train.max_minutes": minutes(seconds),
            "train.epochs": MOST_EPOCHS,
            "train.batch_tokens": round(clamp(MOST_EPOCHS * tokens / STEPS, *BATCH_TOKENS)),
            "train.lr": RATE_SHARE * learning_rate(self.target.info.width, STEPS),
            **dict.fromkeys(("train.checkpoint_steps", "train.validation_steps", "train.checkpoint_minutes"), 10**9),
        }
        if self.target.device.type == "cpu":
            chosen |= {"train.muon_steps": 3, "train.keep_ratio": 0.5, "train.max_anchors": 128}
        recipe = self.recipe.choosing(chosen)
        plan = HeadPlan(recipe, self.target.info)
        plan.note_length(max(int((~each.exchange.sample.loss_mask).sum()) for each in reads))
        Trainer(recipe, self.dist, self.target, plan, self._packer(reads, recipe, plan), ["refresh"]).run()
        return recipe.output / "head"

    @torch.no_grad()
    def rounds(self, source: HeadSource, reads: Sequence[Read]) -> dict[str, tuple[int, int]]:
        """For each answer, the rounds and accepted drafts of an engine that drafts the head's likeliest tokens."""
        if not reads:
            return {}
        head, device = source.load(self.target).to(self.target.device), self.target.device
        objective = objective_class(head)(head, head.target_ids(), self.target, self.recipe)
        objective.tokens_are_labels = True
        packer = self._packer(reads, self.recipe, source)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return replay_answers(objective, packer, packer.trained.tolist(), self.target)

    def _packer(self, reads: Sequence[Read], recipe: Recipe, head: HeadPlan | HeadSource) -> Packer:
        samples: list[Sample] = [each.exchange.sample for each in reads]
        stats = PromptStats.of(len(sample.tokens) for sample in samples)
        block = objective_class(saved_kind(head.config.specdec.kind)).block_rows(head.config)
        limits = pack_limits(recipe, stats, self.target.context, block, 1)
        return Packer(samples, False, lambda numbers: [reads[n].states for n in numbers], recipe.train, None, limits)
