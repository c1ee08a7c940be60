"""Record what transformers and peft compute for a target, before we merge, fuse or pack it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.target.info import TargetInfo

BRANCH_LENGTH = 2
"""The number of tokens in each branch of the check's tree draft."""
TAIL_LENGTH = BRANCH_LENGTH + 2
"""The number of tokens after the prompt: the root, a branch, and one more."""
GPU_PROMPT_LENGTH = BLOCK_SIZE - 2
"""With this length, the drafts cross from one block of the KV cache into the next."""
CPU_PROMPT_LENGTH = 7
"""The prompt is shorter on a CPU, which would take seconds over a whole block."""
CHECK_WINDOW = 4
"""The sliding window of both sides of the check. Real ones are far longer than its sequences."""


class Reference(NamedTuple):
    """Two token sequences with the Hugging Face model's outputs for them, all on the CPU.

    The sequences share a prompt and a root token, and then diverge.
    """

    tokens: Tensor
    """[2, T]"""
    logits: Tensor
    """[2, T, V]"""
    layer_inputs: list[Tensor]
    """[2, T, H] for each layer."""


@torch.no_grad()
def record_reference(model: Any, info: TargetInfo) -> Reference:
    """Run a Hugging Face or peft model on two fixed random sequences, for the check at load."""
    device = model.get_input_embeddings().weight.device
    prompt_length = GPU_PROMPT_LENGTH if device.type == "cuda" else CPU_PROMPT_LENGTH
    prompt_length = min(prompt_length, info.max_model_len - TAIL_LENGTH)
    generator = torch.Generator().manual_seed(0)
    shape = (2, prompt_length + TAIL_LENGTH)
    tokens = torch.randint(min(info.vocab_size, 2000), shape, generator=generator)
    # An adapter may have changed only the embeddings of the tokens that it added, which come last.
    tokens[:, 0] = info.vocab_size - 1
    tokens[1, 1 : prompt_length + 1] = tokens[0, 1 : prompt_length + 1]
    model.eval()
    with _short_window(model.get_decoder().config, info):
        output = model(input_ids=tokens.to(device), use_cache=False, output_hidden_states=True)
    layer_inputs = [state.cpu() for state in (output.hidden_states or ())[:-1]]
    return Reference(tokens, output.logits.cpu(), layer_inputs)


@contextmanager
def _short_window(config: Any, info: TargetInfo) -> Iterator[None]:
    """Temporarily set the config's sliding window or attention chunk, if any, to `CHECK_WINDOW`."""
    if not any(info.windows):
        yield
        return
    key = "attention_chunk_size" if info.chunked else "sliding_window"
    window = getattr(config, key)
    setattr(config, key, CHECK_WINDOW)
    try:
        yield
    finally:
        setattr(config, key, window)
