"""Where a run's completions come from.

That is specdec's own engine, servers that return only completions, or servers that return hidden
states too.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from specdec.clients.completions import CompletionClient, complete_all
from specdec.clients.pool import ServerPool
from specdec.engine.engine import Engine
from specdec.errors import SpecdecError
from specdec.prompts.chat import Chat
from specdec.prompts.self_prompts import RemoteGenerator
from specdec.support.hardware import dtype_name
from specdec.target.describe import describe_target, inspect_target
from specdec.target.info import TargetInfo
from specdec.target.layerless import LayerlessTarget
from specdec.target.load import load_target
from specdec.target.model import Target
from specdec.train.data.closed_thoughts import GenerateFn, ThoughtLimit
from specdec.train.data.generate import engine_generate_fn
from specdec.train.data.image_requests import ImageRequests
from specdec.train.data.server_states import ServerStates, require_extractable, server_command
from specdec.train.data.shards import Shard
from specdec.train.distributed import Distributed
from specdec.train.guards import LOADING_OOM_REMEDY, explain_oom
from specdec.train.recipe import (
    DEFAULT_MAX_PROMPT_TOKENS,
    MIN_COMPLETION_TOKENS,
    Recipe,
    TargetKeys,
)

log = logging.getLogger(__name__)


def load_for_run(keys: TargetKeys, info: TargetInfo, dtype: torch.dtype, devices: str) -> Target:
    """Load the target model for a training run, with advice if it runs out of memory.

    `dtype` is what the recipe's `keys.dtype` resolved to. If the recipe asks for float32, drafters
    keep their full precision too.
    """
    with explain_oom("loading the target", LOADING_OOM_REMEDY):
        target = load_target(info, dtype_name(dtype), devices)
    target.exact_drafters = keys.dtype == "float32"
    return target


@dataclass
class CompletionSource:
    """Generates a run's completions with specdec's own engine. Its subclasses use servers.

    `target` and `shards` are functions, so that neither is loaded before it is needed.
    """

    recipe: Recipe
    info: TargetInfo
    taps: tuple[int, ...]
    """The layers whose auxiliary hidden states the head reads."""
    target: Callable[[], Target]
    shards: Callable[[], list[Shard]]
    closing: ExitStack = field(default_factory=ExitStack)
    """Closes any connections when the run ends."""

    gives_states = True
    """Whether completions can come with their hidden states."""
    has_layers = True
    """Whether this process loads the target's layers. If not, it can neither decode nor time."""

    @staticmethod
    def find_target(keys: TargetKeys) -> TargetInfo:
        """Describe the recipe's target without loading it, and check that the engine can run it."""
        return inspect_target(keys.model, keys.revision, keys.adapter)

    def load_target(self, dtype: torch.dtype, dist: Distributed, tokenizer: Any) -> Target:
        """Load the whole target model on this process's devices."""
        devices = dist.target_devices(self.recipe.target.gpus)
        target = load_for_run(self.recipe.target, self.info, dtype, devices)
        log.info("Loaded %s on %s in %s.", self.info.name, devices, dtype_name(dtype))
        return target

    def server_state_client(self) -> ServerStates | None:
        """Return the client that gets hidden states from servers, or None to compute them here."""
        return None

    def require_supported(self, has_images: bool) -> None:
        """Raise `SpecdecError` if this source cannot serve the recipe.

        `has_images` says whether any stored sample has an image.
        """
        if self.recipe.data.stream:
            raise SpecdecError(
                "data.stream is for data.features: server. To store no states here, set that to "
                "online."
            )

    def connect(self, dry: bool = False) -> None:
        """Check any servers now, so that the run fails early. The local engine has none."""

    def longest_prompt(self) -> int:
        """Return the most tokens that a prompt may have and still leave room for a completion."""
        return self.info.max_model_len - MIN_COMPLETION_TOKENS

    def instructions(self, longest_prompt: int) -> list[str]:
        """Return lines that tell the user what to start before the run, if anything."""
        return []

    def prompt_generator(self) -> Engine | RemoteGenerator:
        """Return the engine that generates `self` prompts."""
        return Engine(self.target())

    def generate_fn(self, with_states: bool) -> GenerateFn:
        """Return the function that generates completions, with their hidden states if asked."""
        taps = self.taps if with_states else None
        return engine_generate_fn(
            self.target(), self.recipe, self.shards(), taps, self.thought_limit()
        )

    def thought_limit(self) -> ThoughtLimit | None:
        """Return what closes long thoughts, or None if `data.max_thought_tokens` closes none."""
        data = self.recipe.data
        if data.max_thought_tokens is None:
            return None
        chat = Chat(self.info, data.chat_options)
        if chat.output_format.thinking is None:
            return None
        return ThoughtLimit(chat, data.max_thought_tokens, self.longest_prompt())

    def _closing_thoughts(self, generate_fn: GenerateFn) -> GenerateFn:
        """Return a server's `generate_fn`, under the `thought_limit` if there is one."""
        limit = self.thought_limit()
        return partial(limit.generate, generate_fn) if limit else generate_fn


class ServerCompletionSource(CompletionSource):
    """Gets completions from the servers in `data.server`. Hidden states are computed locally."""

    gives_states = False

    @cached_property
    def _pool(self) -> ServerPool[CompletionClient]:
        """The pool of servers, each of which is checked on first use."""
        data = self.recipe.data
        servers = [CompletionClient(url, self.info, data.server_model) for url in data.servers]
        for server in servers:
            server.check()
            log.info("%s answers as %s.", server.url, server.model)
        return ServerPool(servers, data.server_concurrency)

    def connect(self, dry: bool = False) -> None:
        """Check every server now, even in a dry run."""
        _ = self._pool

    def longest_prompt(self) -> int:
        """Return the most tokens of a prompt that leave room for a completion on every server."""
        return min(server.context for server in self._pool.servers) - MIN_COMPLETION_TOKENS

    def generate_fn(self, with_states: bool) -> GenerateFn:
        """Return the function that gets completions from the servers, never with hidden states."""
        chat_for = ImageRequests(self.recipe, self.info)
        return self._closing_thoughts(partial(complete_all, self._pool, chat_for=chat_for))


class ServerStateSource(CompletionSource):
    """Gets completions and hidden states from vLLM servers. The target's layers are not loaded."""

    has_layers = False

    @staticmethod
    def find_target(keys: TargetKeys) -> TargetInfo:
        """Describe the recipe's target, which need not be one that specdec's engine can run."""
        return describe_target(keys.model, keys.revision, keys.adapter)

    def load_target(self, dtype: torch.dtype, dist: Distributed, tokenizer: Any) -> Target:
        """Load only the target's embedding, final norm and LM head."""
        log.info("Loading the embedding, final norm and output layer of %s.", self.info.name)
        return LayerlessTarget(self.info, dtype, dist.device, tokenizer)

    def server_state_client(self) -> ServerStates:
        """Return the client that gets hidden states from the servers."""
        return self.states

    def require_supported(self, has_images: bool) -> None:
        """Raise `SpecdecError` if vLLM cannot return the states needed, or samples have images."""
        require_extractable(self.info, self.taps)
        if has_images:
            raise SpecdecError(
                "A server hands over no states for images. Set data.features to store."
            )

    @cached_property
    def states(self) -> ServerStates:
        """The client for the servers, which connects on first use and closes with `closing`."""
        longest_prompt = max((shard.longest for shard in self.shards()), default=0)
        if not self.recipe.data.server:
            advice = "\n".join(self.instructions(longest_prompt))
            raise SpecdecError(f"data.features is server, so give its URL as data.server. {advice}")
        target = self.target()
        assert isinstance(target, LayerlessTarget)
        states = ServerStates(self.recipe, target, self.taps, self._max_model_len(longest_prompt))
        self.closing.callback(states.pool.close)
        return states

    def connect(self, dry: bool = False) -> None:
        """Check every server now, except in a dry run, which prints the command to start one."""
        if not dry:
            _ = self.states

    def instructions(self, longest_prompt: int) -> list[str]:
        """Return lines that give the `vllm serve` command for prompts of up to this many tokens."""
        max_model_len = self._max_model_len(longest_prompt)
        return [
            "This starts the server, with your own flags for its parallelism added:",
            server_command(self.recipe, self.info, self.taps, max_model_len),
        ]

    def prompt_generator(self) -> Engine | RemoteGenerator:
        """Return a stand-in for an engine, which generates `self` prompts on the servers."""
        return RemoteGenerator(self.states.generate_fn(False), self.target().stop_tokens)

    def generate_fn(self, with_states: bool) -> GenerateFn:
        """Return the function that gets completions from the servers, with states if asked."""
        return self._closing_thoughts(self.states.generate_fn(with_states))

    def _max_model_len(self, longest_prompt: int) -> int:
        """Return the max model length that a server needs for this run's longest request.

        It leaves room for `self` prompts too, which are not known before the server runs.
        """
        data = self.recipe.data
        if not data.samples:
            longest_prompt = data.max_length or max(longest_prompt, DEFAULT_MAX_PROMPT_TOKENS)
        return min(self.info.max_model_len, longest_prompt + data.max_new_tokens)


def source_class(recipe: Recipe) -> type[CompletionSource]:
    """Return the kind of completion source that `data.features` and `data.server` select."""
    if recipe.data.features == "server":
        return ServerStateSource
    return ServerCompletionSource if recipe.data.server else CompletionSource
