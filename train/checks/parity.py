"""Check that a head computes in training what it computes when drafting.

Verification hides a shift, a leak or a wrong mask: the text stays right, and the head merely drafts badly.
"""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.drafters.interface import DraftContext, Drafter, DraftParams, History
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestOutput, RequestParams
from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.sampling import Sampling
from specdec.ops.verify import Draft
from specdec.target.info import inspect_target
from specdec.target.load import load_target
from specdec.target.model import Target
from specdec.train.data.packing import make_pack, whole_chunk
from specdec.train.data.shards import Sample, new_sample
from specdec.train.fit.head_init import HeadPlan
from specdec.train.objectives import objective_class
from specdec.train.recipe import Recipe
from specdec.train.recipe_io import load_recipe

TOLERANCE = 2e-3
PROMPT_TOKENS, ANSWER_TOKENS = 7, 14
SMALLEST = 1e-30


def check_parity(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> float:
    """The largest gap between the log-probabilities that a recipe's head gives in training and in a real decode.

    Raises `SpecdecError` if it is more than rounding. Runs in float32 on the CPU, and writes nothing.
    """
    keys = load_recipe(recipe, overrides)
    info = inspect_target(keys.target.model, keys.target.revision, keys.target.adapter)
    plan, generator = HeadPlan(keys, info), torch.Generator().manual_seed(keys.train.seed)
    target = load_target(info, "float32", "cpu", "eager")
    head, _ = plan.build(target, torch.rand(info.vocab_size, generator=generator))
    if plan.start is None:
        # A new head's norms are 1 and some of its weights 0, which would hide a part that one side leaves out.
        for parameter in (parameter.data for parameter in head.parameters() if parameter.requires_grad):
            spread = 0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=spread)
    prompt = torch.randint(info.vocab_size, (PROMPT_TOKENS,), generator=generator).tolist()
    gaps, _ = parity_gaps(head, target, keys, prompt)
    if faulty := (~(gaps <= TOLERANCE)).nonzero().tolist():
        round_, depth = faulty[0]
        raise SpecdecError(
            f"{head.title} does not draft as it trains: log-probabilities differ by {gaps[round_, depth]:.2g}, "
            f"first at draft {depth + 1} of round {round_ + 1}. "
            "Compare the inputs, positions and masks of its objective and its drafter."
        )
    return float(gaps.max())


@torch.no_grad()
def parity_gaps(
    head: Head, target: Target, recipe: Recipe, prompt: list[int], temperature: float = 1.0
) -> tuple[Tensor, RequestOutput]:
    """[rounds, depth]: each round of a sampled answer, against a training sample of the text so far and that draft."""
    sampling = Sampling(temperature)
    # A drafter takes its head over. The copy shares what the head borrows from the target.
    shared = {id(part): part for part in (target.embedding, target.output)}
    answer, drafts = decode(copy.deepcopy(head, shared), target, prompt, recipe.train.depth, sampling)
    samples, anchors, emitted = [], [], 1
    for round_, draft in zip(answer.rounds, drafts, strict=True):
        samples.append(new_sample(prompt, answer.token_ids[:emitted] + draft.tokens[0].tolist()))
        anchors.append(emitted - 1)
        emitted += round_.accepted + 1
    tables = training_logits(head, target, recipe, samples, [_states(target, s, head.config.taps) for s in samples])
    logits = torch.stack([table[:, anchor] for table, anchor in zip(tables, anchors, strict=True)])
    training = (logits.float() / temperature).softmax(-1)
    drafting = torch.cat([draft.probs for draft in drafts if draft.probs is not None])[..., head.target_ids()]
    gaps = training.clamp(min=SMALLEST).log() - drafting.clamp(min=SMALLEST).log()
    return gaps.abs().amax(-1) * temperature, answer


@torch.no_grad()
def training_logits(
    head: Head, target: Target, recipe: Recipe, samples: Sequence[Sample], states: Sequence[Tensor]
) -> Sequence[Tensor]:
    """[depth, anchors, V] for each sample, all packed together. Rows past the sample's end are NaN."""
    chunks = [whole_chunk(number, sample, recipe.train.depth) for number, sample in enumerate(samples)]
    pack = make_pack(chunks, samples, states, target.info.width, target.device)
    readout, rows = objective_class(head)(head, head.target_ids(), target, recipe).unroll(pack)
    table = torch.full((recipe.train.depth, len(pack.anchors), len(head.target_ids())), torch.nan)
    table[rows.depth, rows.anchor] = head.output_layer(readout)
    return table.split(pack.anchor_counts, 1)


class _Recorder:
    """A drafter that passes every call on to another, and keeps its drafts."""

    def __init__(self, drafter: Drafter[Any]) -> None:
        self._drafter, self.drafts = drafter, list[Draft]()
        self.taps, self.network = drafter.taps, drafter.network
        self.longest, self.host_read = drafter.longest, drafter.host_read

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> Any:
        return self._drafter.new_state(rows, capacity, params)

    def read(self, state: Any, history: History, segments: Sequence[Segment]) -> None:
        self._drafter.read(state, history, segments)

    def propose(self, state: Any, context: DraftContext, params: DraftParams) -> Draft:
        self.drafts.append(self._drafter.propose(state, context, params))
        return self.drafts[-1]


def decode(
    head: Head, target: Target, prompt: list[int], depth: int, sampling: Sampling
) -> tuple[RequestOutput, list[Draft]]:
    """Sample an answer, and return each round's draft too, with the distribution that verification used."""
    recorder = _Recorder(drafter_for(head, target))
    settings = RequestParams(ANSWER_TOKENS, depth, sampling, stop_tokens=())
    return Engine(target, recorder).generate([prompt], settings)[0], recorder.drafts


def _states(target: Target, sample: Sample, taps: tuple[int, ...]) -> Tensor:
    """Unlike a run's, these are not rounded to half precision."""
    attend = PackedAttention([Segment(len(sample.tokens) - 1)], target.device)
    return torch.cat(target(sample.tokens[None, :-1].long(), attend.positions, attend, taps), -1)[0]
