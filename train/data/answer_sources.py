"""Who writes a run's answers: our own decoder, servers that write only answers, or servers that give states too."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from specdec.clients.answers import AnswerServer, answer_all
from specdec.clients.pool import ServerPool
from specdec.engine.engine import Engine
from specdec.errors import SpecdecError
from specdec.prompts.self_prompts import RemoteGenerator
from specdec.support.hardware import dtype_name
from specdec.target.info import TargetInfo, describe_target, inspect_target
from specdec.target.layerless import LayerlessTarget
from specdec.target.load import load_target
from specdec.target.model import Target
from specdec.train.data.generate import Answerer, engine_answerer
from specdec.train.data.image_requests import ImageRequests
from specdec.train.data.server_states import ServerStates, require_extractable, server_command
from specdec.train.data.shards import Shard
from specdec.train.distributed import Distributed
from specdec.train.guards import TO_LOAD, explaining_memory
from specdec.train.recipe import SHORTEST_ANSWER, USUAL_LONGEST_PROMPT, Recipe, TargetKeys

log = logging.getLogger(__name__)

SERVER_COMMAND = "This starts the server, with your own flags for its parallelism added"


def load_for_run(keys: TargetKeys, info: TargetInfo, dtype: torch.dtype, devices: str) -> Target:
    """`dtype` is what `keys.dtype` has been settled as."""
    with explaining_memory("loading the target", TO_LOAD):
        target = load_target(info, dtype_name(dtype), devices)
    target.exact_drafters = keys.dtype == "float32"
    return target


@dataclass
class AnswerSource:
    """Our own decoder. The `target` is loaded, and the `shards` are listed, only when they are first needed."""

    recipe: Recipe
    info: TargetInfo
    taps: tuple[int, ...]
    target: Callable[[], Target]
    shards: Callable[[], list[Shard]]
    closing: ExitStack = field(default_factory=ExitStack)

    gives_states = True
    """Whether its answers can carry their hidden states."""
    has_layers = True
    """Whether the target's layers are loaded in this process. Without them, nothing can be decoded or timed here."""

    @staticmethod
    def find_target(keys: TargetKeys) -> TargetInfo:
        return inspect_target(keys.model, keys.revision, keys.adapter)

    def load_target(self, dtype: torch.dtype, dist: Distributed, tokenizer: Any) -> Target:
        devices = dist.target_devices(self.recipe.target.gpus)
        target = load_for_run(self.recipe.target, self.info, dtype, devices)
        log.info("Loaded %s on %s in %s.", self.info.name, devices, dtype_name(dtype))
        return target

    def handed_states(self) -> ServerStates | None:
        """Where the states of known samples come from, if they are not computed here."""
        return None

    def require_able(self, has_images: bool) -> None:
        """Refuse a run that it could not serve. `has_images` says whether any stored sample has one."""
        if self.recipe.data.stream:
            raise SpecdecError("data.stream is for data.features: server. To store no states here, set that to online.")

    def connect(self, dry: bool = False) -> None:
        """Fail now if it will not be able to answer."""

    def longest_prompt(self) -> int:
        """Return the most tokens of a prompt that it can answer."""
        return self.info.context - SHORTEST_ANSWER

    def instructions(self, longest_prompt: int) -> list[str]:
        """What the user must do before the run."""
        return []

    def prompt_writer(self) -> Engine | RemoteGenerator:
        return Engine(self.target())

    def answerer(self, with_states: bool) -> Answerer:
        return engine_answerer(self.target(), self.recipe, self.shards(), self.taps if with_states else None)


class AnswerServers(AnswerSource):
    gives_states = False

    @cached_property
    def _pool(self) -> ServerPool[AnswerServer]:
        data = self.recipe.data
        servers = [AnswerServer(url, self.info, data.server_model) for url in data.servers]
        for server in servers:
            server.check()
            log.info("%s answers as %s.", server.url, server.model)
        return ServerPool(servers, data.server_concurrency)

    def connect(self, dry: bool = False) -> None:
        _ = self._pool

    def longest_prompt(self) -> int:
        return min(server.context for server in self._pool.servers) - SHORTEST_ANSWER

    def answerer(self, with_states: bool) -> Answerer:
        return partial(answer_all, self._pool, chat_for=ImageRequests(self.recipe, self.info))


class StateServers(AnswerSource):
    """They run all of the target's layers, which are never loaded here."""

    has_layers = False

    @staticmethod
    def find_target(keys: TargetKeys) -> TargetInfo:
        """It need not be one that our decoder supports."""
        return describe_target(keys.model, keys.revision, keys.adapter)

    def load_target(self, dtype: torch.dtype, dist: Distributed, tokenizer: Any) -> Target:
        log.info("Loading the embedding, final norm and output layer of %s.", self.info.name)
        return LayerlessTarget(self.info, dtype, dist.device, tokenizer)

    def handed_states(self) -> ServerStates:
        return self.states

    def require_able(self, has_images: bool) -> None:
        require_extractable(self.info, self.taps)
        if has_images:
            raise SpecdecError("A server hands over no states for images. Set data.features to store.")

    @cached_property
    def states(self) -> ServerStates:
        longest_prompt = max((shard.longest for shard in self.shards()), default=0)
        if not self.recipe.data.server:
            advice = "\n".join(self.instructions(longest_prompt))
            raise SpecdecError(f"data.features is server, so give its URL as data.server. {advice}")
        target = self.target()
        assert isinstance(target, LayerlessTarget)
        states = ServerStates(self.recipe, target, self.taps, self._longest_request(longest_prompt))
        self.closing.callback(states.pool.close)
        return states

    def connect(self, dry: bool = False) -> None:
        """A dry run is how the user learns the server's command, so it needs no server yet."""
        if not dry:
            _ = self.states

    def instructions(self, longest_prompt: int) -> list[str]:
        longest = self._longest_request(longest_prompt)
        return [f"{SERVER_COMMAND}:", server_command(self.recipe, self.info, self.taps, longest)]

    def prompt_writer(self) -> Engine | RemoteGenerator:
        return RemoteGenerator(self.answerer(with_states=False), self.target().stop_tokens)

    def answerer(self, with_states: bool) -> Answerer:
        return self.states.answerer(with_states)

    def _longest_request(self, longest_prompt: int) -> int:
        """Leave room for `self` prompts too, which are not known before the server runs."""
        data = self.recipe.data
        prompt = longest_prompt if data.samples else data.max_length or max(longest_prompt, USUAL_LONGEST_PROMPT)
        return min(self.info.context, prompt + data.max_new_tokens)


def source_class(recipe: Recipe) -> type[AnswerSource]:
    if recipe.data.features == "server":
        return StateServers
    return AnswerServers if recipe.data.server else AnswerSource
