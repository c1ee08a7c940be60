import torch

from specdec.ops.packed_attention import PackedAttention, Segment

LENGTH = 48
"""Past the 32 positions after which the tiny Llama's RoPE scaling matters."""


def inputs(config):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (1, LENGTH), generator=generator)
    tokens[0, -1] = config.mask_token_id or 0
    return tokens, torch.randn(1, LENGTH, len(config.taps) * config.hidden_size, generator=generator)


@torch.no_grad()
def draft_logits(head):
    """Of two steps, as the second shows what the first passes on."""
    tokens, features = inputs(head.config)
    states, logits = head.project(features), []
    for _ in range(2):
        attend = PackedAttention([Segment(LENGTH, 0)], tokens.device)
        states = head(tokens, states, attend.positions, attend)
        logits.append(head.logits(states)[0])
    return torch.stack(logits)
