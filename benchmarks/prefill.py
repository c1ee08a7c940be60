"""A long prompt's prefill on a CPU, beside transformers' forward on the same model and tokens, taking turns.

The models are random, since cached small ones have too short a context. One has layers of SmolLM2-135M's shape. The
other has one head and little else, so that its time is the attention's. Both sides compute only the last logits.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.support.hardware import keep_freed_memory
from specdec.target.describe import inspect_target
from specdec.target.load import load_target

VOCAB = 1024
SHAPES = {
    "SmolLM2-135M's layers": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "one head of 64": {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 1},
}


def timed(work: Callable[[], int]) -> tuple[float, int]:
    start = time.perf_counter()
    token = work()
    return time.perf_counter() - start, token


def compare(config: LlamaConfig, dtype: str, length: int, repeats: int) -> str:
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
        engine = Engine(load_target(inspect_target(folder), dtype, "cpu"))
        stock = AutoModelForCausalLM.from_pretrained(folder, dtype=engine.target.dtype, use_kernels=False)

    @torch.inference_mode()
    def theirs() -> int:
        return int(stock(torch.tensor([prompt]), logits_to_keep=1).logits.argmax())

    def ours() -> int:
        engine.clear_prefix_cache()
        return engine.generate([prompt], RequestParams(1, stop_tokens=()))[0].token_ids[0]

    turns = []
    for size in (min(length, 600), *[length] * repeats):  # The short one warms both sides up.
        prompt = torch.randint(VOCAB, (size,)).tolist()
        turns.append((*timed(ours), *timed(theirs)))
    our_times, our_tokens, their_times, their_tokens = zip(*turns[1:], strict=True)
    ratio = median(our / their for our, their in zip(our_times, their_times, strict=True))
    same = "the same" if our_tokens == their_tokens else "other"
    return f"{median(our_times):.2f} s against {median(their_times):.2f} s, or {ratio:.2f} of it, with {same} tokens"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16000)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="auto")
    given = parser.parse_args(argv)
    keep_freed_memory()
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": given.layers, "max_position_embeddings": given.tokens + 1}
    for name, shape in SHAPES.items():
        result = compare(LlamaConfig(**sizes, **shape), given.dtype, given.tokens, given.repeats)
        print(f"{name}, {given.tokens:,} tokens: {result}", flush=True)


if __name__ == "__main__":
    main()
