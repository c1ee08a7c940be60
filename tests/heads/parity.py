"""Compare what a head computes in training with what it computes when drafting."""

import torch

from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.load import drafter_for
from specdec.train.objectives import OBJECTIVES
from specdec.train.packs import make_pack, whole_piece
from specdec.train.shards import new_sample
from tests.tiny import recipe_for

DEPTH = 4


@torch.no_grad()
def stock_states(model, sample, taps):
    hidden = model(sample.tokens[None, :-1].long(), output_hidden_states=True, use_cache=False).hidden_states
    return torch.cat([hidden[layer][0] for layer in (*taps, -1)], -1)


def objective_for(head, target, depth=DEPTH):
    kind = head.config.specdec.kind
    return OBJECTIVES[kind](head, head.target_ids(), target, recipe_for(target, depth, kind=kind))


@torch.no_grad()
def training_logits(head, target, model, samples, depth=DEPTH):
    """[depth, anchors, V] for each sample, all packed together. Rows past the sample's end are NaN."""
    pieces = [whole_piece(number, sample, depth) for number, sample in enumerate(samples)]
    states = [stock_states(model, sample, head.config.taps) for sample in samples]
    pack = make_pack(pieces, samples, states, target.info.width, target.device)
    readout, rows = objective_for(head, target, depth).unroll(pack)
    table = torch.full((depth, len(pack.anchors), len(head.target_ids())), torch.nan)
    table[rows.depth, rows.anchor] = head.output_layer(readout)
    return table.split(pack.anchor_counts, 1)


def drafting_logits(head, target, prompt, settings):
    """The answer, and [rounds, depth, V]."""
    drafter, logits, own = drafter_for(head, target), [], head.logits

    def recording(output):
        logits.append(own(output))
        return logits[-1]

    head.logits = recording
    (answer,) = Decoder(target, drafter).generate([prompt], settings)
    return answer, torch.cat(logits, 1).view(len(answer.rounds), settings.draft_tokens, -1)


def check_parity(make_head, target, model, prompt):
    """Each round of a real decode, against a training sample that holds the text so far and that round's draft."""
    head = make_head()
    answer, drafting = drafting_logits(make_head(), target, prompt, Settings(14, DEPTH, stop_tokens=()))
    samples, roots, emitted = [], [], 1
    for round_, own in zip(answer.rounds, drafting, strict=True):
        samples.append(new_sample(prompt, answer.token_ids[:emitted] + head.target_ids()[own.argmax(-1)].tolist()))
        roots.append(emitted - 1)
        emitted += round_.accepted + 1
    for own, training, root in zip(drafting, training_logits(head, target, model, samples), roots, strict=True):
        torch.testing.assert_close(training[:, root], own, atol=5e-4, rtol=1e-4)
    return answer
