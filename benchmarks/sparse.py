"""Sparse attention after a long context: one layer's time beside dense attention's, and each mode's decoding speed.

The context is Python's language reference. It is read once, and every mode and row then finds it in the prefix cache.
"""

import argparse
import statistics
import time
from contextlib import nullcontext
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch

from specdec.api import Setup
from specdec.drafters.draft_model import SparseDrafter
from specdec.engine.adaptive.policy import PLAIN, DraftPolicy
from specdec.engine.core import Timing
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.sparse_attention import SparseAttention
from specdec.report.metrics import Acceptance
from specdec.target.load import load_target


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--context", type=int, default=8000)
    parser.add_argument("--budget", type=int, default=1024)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--max-new-tokens", type=int, default=21)
    arguments = parser.parse_args(argv)
    setup, budget = Setup.of(arguments.target, []), arguments.budget
    target, chat = load_target(setup.info, device="cpu"), setup.chat(None)
    text = chat.tokenize(" ".join("\n".join(topics.values()).split())[: 10 * arguments.context])
    engine = Engine(target, SparseDrafter(target, budget), cache_tokens=2 * arguments.context + 4096)
    engine.reserve(
        [arguments.context] * max(arguments.batch_sizes), RequestParams(64, 4, batch_size=max(arguments.batch_sizes))
    )
    engine.generate([text[: arguments.context]], RequestParams(2, 4))
    assert engine._core is not None
    runner, shares = engine._core.runner, dict[int, list[float]]()
    stock = SparseAttention.attend_to_cache

    def timed_beside_dense(self: SparseAttention, layer: int, q: torch.Tensor, scoring: Any) -> torch.Tensor:
        start, output, middle = time.perf_counter(), stock(self, layer, q, scoring), time.perf_counter()
        CachedAttention.attend_to_cache(self, layer, q, scoring)
        shares.setdefault(q.shape[2], []).append((middle - start) / (time.perf_counter() - middle))
        return output

    selector = runner.block_selector
    assert selector is not None
    selector.budget = budget
    with mock.patch.object(SparseAttention, "attend_to_cache", timed_beside_dense):
        engine.generate([text[: arguments.context - 1]], RequestParams(7, 4, stop_tokens=()))
    for queries, own in shares.items():
        print(f"Attention for {queries} tokens, with the choice of blocks: {statistics.median(own):.2f} of dense.")

    modes = {
        "plain": (False, 0),
        f"sparse:{budget}": (True, 0),
        f"--sparse-verify {budget}, with no drafter": (False, budget),
    }
    for rows in arguments.batch_sizes:
        # Each row ends elsewhere in the text, so each has an answer of its own.
        prompts, speeds = [text[: arguments.context - 2 - 5 * row] for row in range(rows)], []
        for name, (drafts, selector.budget) in modes.items():
            timing = engine.timing = Timing()
            with nullcontext() if drafts else mock.patch.object(DraftPolicy, "choose", lambda *_: PLAIN):
                answers = engine.generate(
                    prompts, RequestParams(arguments.max_new_tokens, 4, batch_size=rows, stop_tokens=())
                )
            speeds.append(rows * (arguments.max_new_tokens - 1) / timing.decode_seconds)
            length = Acceptance.of([each for answer in answers for each in answer.rounds], 4).length
            speed = f"{speeds[-1]:.2f} tokens/s, {speeds[-1] / speeds[0]:.2f}x"
            print(f"Batch {rows}, {name}: {speed}; accept length {length:.2f}", flush=True)


if __name__ == "__main__":
    main()
