"""What a head computes in training, and what it computes when drafting."""

import torch

from specdec.ops.sampling import Sampling
from specdec.train.checks import parity
from specdec.train.objectives import objective_class
from tests.tiny import recipe_for

DEPTH = 4


@torch.no_grad()
def stock_states(model, sample, taps):
    hidden = model(sample.tokens[None, :-1].long(), output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([hidden[layer][0] for layer in (*taps, -1)], -1)


def objective_for(head, target, depth=DEPTH):
    recipe = recipe_for(target, depth, kind=head.config.specdec.kind)
    return objective_class(head)(head, head.target_ids(), target, recipe)


def training_logits(head, target, model, samples, depth=DEPTH):
    states = [stock_states(model, sample, head.config.taps) for sample in samples]
    return parity.training_logits(head, target, recipe_for(target, depth), samples, states)


def drafted_probs(head, target, prompt):
    """[rounds, depth, V]."""
    return torch.cat([draft.probs for draft in parity.decode(head, target, prompt, 3, Sampling(1.0))[1]])


def assert_parity(head, target, prompt, depth=DEPTH, temperature=1.0):
    gaps, answer = parity.parity_gaps(head, target, recipe_for(target, depth), prompt, temperature)
    assert gaps.max() < 5e-4
    return answer
