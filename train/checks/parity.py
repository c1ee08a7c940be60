"""Check that a head computes in training what it computes when drafting.

Verification hides a shift, a leak or a wrong mask: the text stays right, and the head merely
drafts badly.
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
from specdec.target.describe import inspect_target
from specdec.target.load import load_target
from specdec.target.model import Target
from specdec.train.data.packing import make_pack, whole_chunk
from specdec.train.data.shards import Sample, new_sample
from specdec.train.fit.head_init import HeadPlan
from specdec.train.objectives import objective_class
from specdec.train.recipe import Recipe
from specdec.train.recipe_io import load_recipe

TOLERANCE = 2e-3
"""The largest difference of log-probabilities that counts as rounding."""
PROMPT_TOKENS = 7
COMPLETION_TOKENS = 14
MIN_PROBABILITY = 1e-30
"""Probabilities are clamped to this, so that their logarithms stay finite."""


def check_parity(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> float:
    """Return the largest gap between a recipe's head's log-probabilities in training and drafting.

    Raises `SpecdecError` if the gap is more than rounding. The check decodes a random prompt in
    float32 on the CPU, and writes nothing.
    """
    resolved = load_recipe(recipe, overrides)
    info = inspect_target(resolved.target.model, resolved.target.revision, resolved.target.adapter)
    plan = HeadPlan(resolved, info)
    generator = torch.Generator().manual_seed(resolved.train.seed)
    target = load_target(info, "float32", "cpu", "eager")
    head, _ = plan.build(target, torch.rand(info.vocab_size, generator=generator))
    if plan.start is None:
        _add_noise(head, generator)
    prompt = torch.randint(info.vocab_size, (PROMPT_TOKENS,), generator=generator).tolist()
    gaps, _ = parity_gaps(head, target, resolved, prompt)
    mismatches = (~(gaps <= TOLERANCE)).nonzero().tolist()  # A NaN is a mismatch too.
    if mismatches:
        round_index, depth = mismatches[0]
        raise SpecdecError(
            f"{head.title} does not draft as it trains: "
            f"log-probabilities differ by {gaps[round_index, depth]:.2g}, "
            f"first at draft {depth + 1} of round {round_index + 1}. "
            "Compare the inputs, positions and masks of its objective and its drafter."
        )
    return float(gaps.max())


def _add_noise(head: Head, generator: torch.Generator) -> None:
    """Add Gaussian noise to the head's trainable parameters, in place.

    A new head's norms are 1 and some of its weights are 0, which would hide a module that only one
    of training and drafting applies.
    """
    for parameter in head.parameters():
        if parameter.requires_grad:
            std = 0.2 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
            parameter.data.add_(torch.randn(parameter.shape, generator=generator), alpha=std)


@torch.no_grad()
def parity_gaps(
    head: Head, target: Target, recipe: Recipe, prompt: list[int], temperature: float = 1.0
) -> tuple[Tensor, RequestOutput]:
    """Sample a completion with the head, and compare each round's draft with its training forward.

    Each round is replayed as a training sample of the text so far, followed by that round's draft.
    Returns the largest difference in log-probability at each draft position, [rounds, depth],
    scaled to a temperature of 1, and the completion.
    """
    # A drafter modifies its head, so it gets a copy, which still shares the target's modules.
    shared = {id(module): module for module in (target.embedding, target.output)}
    head_copy = copy.deepcopy(head, shared)
    output, drafts = decode(head_copy, target, prompt, recipe.train.depth, Sampling(temperature))
    samples = []
    anchors = []
    emitted = 1
    for round_result, draft in zip(output.rounds, drafts, strict=True):
        samples.append(new_sample(prompt, output.token_ids[:emitted] + draft.tokens[0].tolist()))
        anchors.append(emitted - 1)
        emitted += round_result.accepted + 1
    states = [_hidden_states(target, sample, head.config.taps) for sample in samples]
    sample_logits = training_logits(head, target, recipe, samples, states)
    anchor_logits = torch.stack(
        [logits[:, anchor] for logits, anchor in zip(sample_logits, anchors, strict=True)]
    )
    training_probs = (anchor_logits.float() / temperature).softmax(-1)
    draft_probs = torch.cat([draft.probs for draft in drafts if draft.probs is not None])
    training_logprobs = training_probs.clamp(min=MIN_PROBABILITY).log()
    draft_logprobs = draft_probs[..., head.target_ids()].clamp(min=MIN_PROBABILITY).log()
    return (training_logprobs - draft_logprobs).abs().amax(-1) * temperature, output


@torch.no_grad()
def training_logits(
    head: Head, target: Target, recipe: Recipe, samples: Sequence[Sample], states: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Run the head's training forward on the samples, packed together, and return their logits.

    `states` are the target's hidden states of each sample. Each result is [depth, anchors, V] over
    the draft vocabulary, with NaN where a position lies past the sample's end.
    """
    depth = recipe.train.depth
    chunks = [whole_chunk(index, sample, depth) for index, sample in enumerate(samples)]
    pack = make_pack(chunks, samples, states, target.info.hidden_size, target.device)
    objective = objective_class(head)(head, head.target_ids(), target, recipe)
    readout, rows = objective.unroll(pack)
    logits = torch.full((depth, len(pack.anchors), len(head.target_ids())), torch.nan)
    logits[rows.depth, rows.anchor] = head.output_layer(readout)
    return logits.split(pack.anchor_counts, 1)


class _Recorder:
    """A drafter that forwards every call to another, and keeps its drafts in `drafts`."""

    def __init__(self, drafter: Drafter[Any]) -> None:
        self._drafter = drafter
        self.drafts: list[Draft] = []
        self.taps = drafter.taps
        self.network = drafter.network
        self.longest = drafter.longest
        self.host_read = drafter.host_read

    def new_state(self, rows: int, capacity: int, params: DraftParams) -> Any:
        """Return the wrapped drafter's initial state."""
        return self._drafter.new_state(rows, capacity, params)

    def read(self, state: Any, history: History, segments: Sequence[Segment]) -> None:
        """Let the wrapped drafter prefill the segments."""
        self._drafter.read(state, history, segments)

    def propose(self, state: Any, context: DraftContext, params: DraftParams) -> Draft:
        """Return the wrapped drafter's draft, and record it."""
        self.drafts.append(self._drafter.propose(state, context, params))
        return self.drafts[-1]


def decode(
    head: Head, target: Target, prompt: list[int], depth: int, sampling: Sampling
) -> tuple[RequestOutput, list[Draft]]:
    """Sample a short completion with the head drafting `depth` tokens; return it and every draft.

    Each draft holds the distribution that verification used.
    """
    recorder = _Recorder(drafter_for(head, target))
    params = RequestParams(COMPLETION_TOKENS, depth, sampling, stop_tokens=())
    (output,) = Engine(target, recorder).generate([prompt], params)
    return output, recorder.drafts


def _hidden_states(target: Target, sample: Sample, taps: tuple[int, ...]) -> Tensor:
    """Return a sample's auxiliary and final hidden states, [T - 1, (len(taps) + 1) * hidden size].

    Unlike those of a training run, they are not rounded to half precision.
    """
    attend = PackedAttention([Segment(len(sample.tokens) - 1)], target.device)
    input_ids = sample.tokens[None, :-1].long()
    return torch.cat(target(input_ids, attend.positions, attend, taps), -1)[0]
