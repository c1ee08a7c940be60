"""Real processes for the command line. They fork from a server that has done the imports, so each starts at once."""

import multiprocessing
import os
import signal
import socket
import sys
from importlib import import_module

import torch

from specdec.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [__name__, "specdec.train.pipeline", "torch._dynamo", "transformers.models.llama.modeling_llama"]
)


def _run(arguments, environment, log, hooks):
    os.environ |= environment
    torch.set_num_threads(1)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    for hook in hooks:
        hook()
    sys.exit(main([str(argument) for argument in arguments]))


def signal_at(module, path, call, number=signal.SIGKILL, rank="0"):
    """A hook: the process signals itself as the function `path` of `module` is called for the `call`-th time."""
    owner, *inner, name = import_module(module), *path.split(".")
    for part in inner:
        owner = getattr(owner, part)
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        calls.append(name)
        if len(calls) == call and os.environ.get("RANK", "0") == rank:
            os.kill(os.getpid(), number)
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(folder, arguments, count=1, hooks=(), **environment):
    """Run `count` processes with no launcher to tidy up after them. Returns each one's exit status and output."""
    if count > 1:
        environment |= {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        environment |= {"GLOO_SOCKET_IFNAME": "lo"}
    logs, processes = [folder / f"process-{rank}.log" for rank in range(count)], []
    for rank, log in enumerate(logs):
        own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
        processes.append(CONTEXT.Process(target=_run, args=(arguments, environment | own, log, hooks)))
        processes[-1].start()
    for process in processes:
        process.join(120)
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses, [log.read_text() for log in logs]
