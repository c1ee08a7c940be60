"""Our engine beside llama.cpp and vLLM on this CPU, in one type: each plain, and with each speculation that it has.

Servers run one at a time, on loopback. Ours answers every prompt right after each server does, so each ratio is paired.
"""

import argparse
import json
import shlex
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import specdec
from benchmarks.baseline import TARGET, builtin_ids, clock_ours
from benchmarks.drafters import MIXED, REFERENCE
from specdec.clients.timed import TimedClient
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.report.metrics import CallTiming, decode_speed
from specdec.support.hardware import DTYPES, dtype_name, keep_freed_memory, pick_dtype
from tests.serving_engines.servers import VLLM_ENVIRONMENT, serving

VLLM = "--enforce-eager --max-model-len 1024 --max-num-seqs 1 --distributed-executor-backend uni"
LLAMA = "--metrics --ctx-size 1024 --parallel 1 --offline --poll 0"
LOOKUPS = {
    "ngram-mod": "--spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 --spec-ngram-mod-n-max 4",
    "ngram-simple": "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 6",
    "ngram-cache": "",
}
"""llama.cpp's own settings wait for repeats of 12 or 24 tokens, which short answers seldom have."""


def contenders(arguments: argparse.Namespace) -> Iterator[tuple[str, list[str]]]:
    if arguments.llama_server:
        plain = [arguments.llama_server, "-m", arguments.gguf, "-t", str(torch.get_num_threads()), *shlex.split(LLAMA)]
        yield "llama.cpp", plain
        for kind, flags in LOOKUPS.items():
            yield f"llama.cpp {kind}", [*plain, "--spec-type", kind, *shlex.split(flags)]
        if arguments.draft_gguf:
            drafting = ["-md", arguments.draft_gguf, "--spec-draft-n-max", "5", "--spec-draft-p-min", "0.4"]
            yield "llama.cpp draft model", [*plain, "--spec-type", "draft-simple", *drafting]
    if arguments.vllm:
        plain = [arguments.vllm, "serve", arguments.target, "--dtype", arguments.dtype, *shlex.split(VLLM)]
        yield "vLLM", plain
        first = arguments.drafter.partition("+")[0]
        method = "draft_model" if first.startswith("model:") else "eagle3"
        methods = {
            "ngram": {"prompt_lookup_max": 4, "prompt_lookup_min": 2},
            method: {"model": first.removeprefix("model:")},
        }
        for name, keys in methods.items():
            speculation = json.dumps({"method": name, "num_speculative_tokens": 4, **keys})
            yield f"vLLM {name}", [*plain, "--speculative-config", speculation]


def timer(
    server: TimedClient, engine: Engine, prompts: list[list[int]], settings: RequestParams
) -> tuple[float, float]:
    theirs, ours = [], []
    server.complete({"prompt": prompts[0][-8:]}, RequestParams(8), "warm-up")
    engine.forget()
    for ids in prompts:
        reply = server.complete({"prompt": ids}, settings, "timed")
        theirs.append(CallTiming(1, reply.tokens - 1, reply.first_seconds, reply.seconds - reply.first_seconds))
        ours.append(clock_ours(engine, settings, ids)[1])
    return decode_speed(theirs), decode_speed(ours)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--drafter", default=f"{REFERENCE}+suffix", help="ours; vLLM gets its first part")
    parser.add_argument("--dtype", choices=DTYPES, default=dtype_name(pick_dtype("auto", torch.device("cpu"))))
    parser.add_argument("--tree-nodes", type=int)
    parser.add_argument("--vllm", help="the path of the vllm program")
    parser.add_argument("--llama-server", help="the path of llama-server")
    parser.add_argument("--gguf", help="the target for llama.cpp, with 16-bit weights, as we read them")
    parser.add_argument("--draft-gguf", help="a draft model for llama.cpp")
    parser.add_argument("--limit", type=int, default=6)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    arguments = parser.parse_args(argv)
    if bool(arguments.llama_server) != bool(arguments.gguf) or not (arguments.vllm or arguments.gguf):
        parser.error("give --vllm, or --llama-server with --gguf, or both")
    keep_freed_memory()
    model = specdec.load(arguments.target, arguments.drafter, dtype=arguments.dtype, device="cpu")
    prompts, plain = builtin_ids(model.chat, MIXED, arguments.limit), Engine(model.engine.target)
    settings = RequestParams(arguments.max_new_tokens, tree_nodes=arguments.tree_nodes)
    environment = VLLM_ENVIRONMENT | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    for each in (plain, model.engine):
        each.reserve(list(map(len, prompts)), settings)
    print(f"{arguments.target}, in tokens/s. A plain server meets our plain decoding, the others {arguments.drafter}.")
    for name, command in contenders(arguments):
        with (
            TemporaryDirectory() as folder,
            serving(command, Path(folder, "log"), environment) as url,
            closing(TimedClient(url)) as server,
        ):
            theirs, ours = timer(server, model.engine if " " in name else plain, prompts, settings)
        print(f"{name:<24} {theirs:6.1f}   specdec {ours:6.1f}   {ours / theirs:.2f}x", flush=True)


if __name__ == "__main__":
    main()
