"""`specdec serve`: its tokens a second beside `generate_batch` and other servers, then a load of good and bad clients.

Servers are asked in turn, on loopback, with the same token ids and greedily. `--other` is a server's whole command.
"""

import argparse
import json
import random
import shlex
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil

import specdec
from benchmarks.baseline import builtin_ids
from benchmarks.drafters import MIXED, REFERENCE
from specdec.clients.timed import TimedClient
from specdec.engine.options import make_params
from tests.bad_schemas import BAD_SCHEMAS
from tests.serving_engines.servers import VLLM_ENVIRONMENT, serving

BAD = (b"{", b'{"prompt": []}', b'{"prompt": "a", "temperature": -1}', b'{"prompt": "%s"}' % (b"word " * 9000))
KINDS = ("good", "good", "good", "bad", "bad schema", "stalled", "left", "left stream")


def stalled_reader(url: httpx.URL, body: dict[str, Any]) -> socket.socket:
    """Ask for a stream, and return the socket, from which nothing is ever read."""
    peer, data = socket.socket(), json.dumps(body | {"stream": True, "n": 2}).encode()
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    peer.connect((url.host, url.port))
    peer.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return peer


def served_tokens(server: TimedClient, prompts: Sequence[list[int]], length: int, clients: int) -> int:
    settings, salt = make_params(length), str(random.random())
    with ThreadPoolExecutor(clients) as pool:
        return sum(
            reply.tokens for reply in pool.map(lambda ids: server.complete({"prompt": ids}, settings, salt), prompts)
        )


def own_tokens(model: specdec.Model, prompts: Sequence[list[int]], length: int, clients: int) -> int:
    model.engine.clear_prefix_cache()
    return sum(len(each.token_ids) for each in model.engine.generate(prompts, make_params(length, batch_size=clients)))


def client(
    url: str, expected: Sequence[tuple[list[int], list[int]]], length: int, end: float, seed: int
) -> Counter[str]:
    luck, outcomes = random.Random(seed), Counter[str]()
    with httpx.Client(base_url=url, timeout=300) as http, ExitStack() as stalled:
        post = partial(http.post, "/v1/completions")
        while time.monotonic() < end:
            (prompt, answer), kind = luck.choice(expected), luck.choice(KINDS)
            body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "return_token_ids": True}
            if kind == "good":
                outcomes["right" if post(json=body).json()["choices"][0]["token_ids"] == answer else "WRONG"] += 1
            elif kind == "bad":
                response = post(content=luck.choice(BAD))
                outcomes["refused" if response.status_code == 400 and response.json()["error"] else "MISSHAPEN"] += 1
            elif kind == "bad schema":
                response = post(json=body | {"response_format": luck.choice(BAD_SCHEMAS)})
                outcomes["schema refused" if response.status_code == 400 else f"schema {response.status_code}"] += 1
            elif kind == "stalled":
                stalled.enter_context(stalled_reader(http.base_url, body))
                outcomes["stalled"] += 1
            else:
                body |= {"max_tokens": 2000, "ignore_eos": True, "stream": kind == "left stream"}
                with (
                    suppress(httpx.ReadTimeout),
                    http.stream("POST", "/v1/completions", json=body, timeout=0.5) as response,
                ):
                    next(response.iter_bytes())
                outcomes["dropped"] += 1
    return outcomes


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--head", default=REFERENCE)
    parser.add_argument("--other", action="append", default=[], metavar="COMMAND")
    parser.add_argument("--dtype", default="float32", help="only float32 keeps answers equal under the load")
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--load-minutes", type=float, default=10, help="0 leaves the load out")
    arguments = parser.parse_args(argv)
    model, length = specdec.load(drafter=arguments.head, device="cpu", dtype=arguments.dtype), arguments.max_new_tokens
    prompts = builtin_ids(model.chat, MIXED, arguments.limit)
    ours = [sys.executable, "-m", "specdec", "serve", "--drafter", arguments.head, "--device=cpu"]
    ours += ["--dtype", arguments.dtype]
    with ExitStack() as stack:
        folder, urls = Path(stack.enter_context(TemporaryDirectory())), []
        works: dict[str, Callable[[int], int]] = {"generate_batch": partial(own_tokens, model, prompts, length)}
        for number, command in enumerate([ours, *map(shlex.split, arguments.other)]):
            urls.append(stack.enter_context(serving(command, folder / str(number), VLLM_ENVIRONMENT)))
            server = stack.enter_context(closing(TimedClient(urls[-1])))
            works[f"{server.engine} ({number})"] = partial(served_tokens, server, prompts, length)
        # Requests come and go one by one, and `auto` times each size of batch once, when it first meets it.
        for clients, work in product((2, 3, 5, 8), works.values()):
            work(clients)
        for clients in (1, 8):
            tokens, seconds = Counter[str](), dict.fromkeys(works, 0.0)
            for _ in range(2):
                for name, work in works.items():
                    start, count = time.perf_counter(), work(clients)
                    tokens[name] += count
                    seconds[name] += time.perf_counter() - start
            print(f"{clients} clients:", *(f"{name} {tokens[name] / seconds[name]:.1f}" for name in works), flush=True)
        if arguments.load_minutes:
            answers = model.engine.generate(prompts, make_params(length, batch_size=8))
            process = next(each for each in psutil.Process().children() if "specdec" in each.cmdline())
            end = time.monotonic() + 60 * arguments.load_minutes
            work_of = partial(client, urls[0], [(each.prompt_ids, each.token_ids) for each in answers], length, end)
            with ThreadPoolExecutor(8) as pool:
                outcomes, memory = pool.map(work_of, range(8)), []
                for _ in range(5):
                    time.sleep(12 * arguments.load_minutes)
                    memory.append(process.memory_info().rss // 10**6)
            print(f"Under load: {dict(sum(outcomes, Counter[str]()))}; resident MB: {memory}")


if __name__ == "__main__":
    main()
