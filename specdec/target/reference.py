"""What transformers and peft compute for a target, recorded before we merge, fuse or pack any of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specdec.ops.kv_cache import BLOCK_SIZE
from specdec.target.info import TargetInfo

BRANCH = 2
TAIL = BRANCH + 2
"""The tokens after the prompt: the root, a branch, and one more."""
CPU_PROMPT, GPU_PROMPT = 7, BLOCK_SIZE - 2
"""On a GPU the drafts cross from one block of the cache into the next. A CPU would take seconds over so long a text."""
WINDOW = 4
"""Real windows are far longer than the check, so both sides run with this one."""


class Reference(NamedTuple):
    """Two sequences that share a prompt and a root, and then part ways. All is on the CPU."""

    tokens: Tensor
    logits: Tensor
    layer_inputs: list[Tensor]


@torch.no_grad()
def record_reference(model: Any, info: TargetInfo) -> Reference:
    device = model.get_input_embeddings().weight.device
    prompt = min(GPU_PROMPT if device.type == "cuda" else CPU_PROMPT, info.context - TAIL)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(min(info.vocab_size, 2000), (2, prompt + TAIL), generator=generator)
    # An adapter may have changed only the rows of the tokens that it added, which come last.
    tokens[:, 0], tokens[1, 1 : prompt + 1] = info.vocab_size - 1, tokens[0, 1 : prompt + 1]
    with _short_window(model.get_decoder().config, info):
        output = model.eval()(input_ids=tokens.to(device), use_cache=False, output_hidden_states=True)
    return Reference(tokens, output.logits.cpu(), [state.cpu() for state in (output.hidden_states or ())[:-1]])


@contextmanager
def _short_window(config: Any, info: TargetInfo) -> Iterator[None]:
    if not any(info.windows):
        yield
        return
    key = "attention_chunk_size" if info.chunked else "sliding_window"
    saved = getattr(config, key)
    setattr(config, key, WINDOW)
    try:
        yield
    finally:
        setattr(config, key, saved)
