"""`data.features: server`: vLLM runs the target, and hands over its answers and hidden states."""

import json
import logging
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from urllib.parse import urlsplit

from torch import Tensor

from specdec.clients.answers import answer_all
from specdec.clients.connection import ServerDown
from specdec.clients.pool import ServerPool
from specdec.clients.states import Extraction, StateServer, layer_ids
from specdec.errors import SpecdecError
from specdec.support.urls import without_secrets
from specdec.target.engine_taps import first_release
from specdec.target.info import TargetInfo
from specdec.target.layerless import LayerlessTarget
from specdec.target.model import FINAL
from specdec.train.data.generate import Answerer
from specdec.train.data.packing import StateSource
from specdec.train.data.shards import Sample
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)

RESTART_SECONDS = 3600
"""A large target can take most of this to load."""
LOOPBACK = ("127.0.0.1", "localhost", "::1")


def require_extractable(info: TargetInfo, taps: tuple[int, ...]) -> None:
    if info.adapter:
        raise SpecdecError("data.features: server takes no target.adapter. Merge it, and name that as target.model.")
    if info.layers in taps or (FINAL in taps and len(taps) > 1):
        raise SpecdecError("A server does not hand over all that this head reads. Set data.features to auto.")
    if FINAL in taps and info.mixes_streams:
        raise SpecdecError(f"vLLM does not hand over the final state of {info.name}. Set head.kind to eagle3.")
    if not first_release("vllm", info.architecture):
        log.warning("No release of vLLM that specdec knows has taps for %s, so it may not start.", info.architecture)


def server_command(recipe: Recipe, info: TargetInfo, taps: tuple[int, ...], longest: int) -> str:
    """For a shell, and for the first of the servers. `longest` is the most tokens of a request."""
    ids, address = layer_ids(taps, info.layers), urlsplit(without_secrets(next(iter(recipe.data.servers), "")))
    layers = {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}}
    speculation = {"method": "extract_hidden_states", "num_speculative_tokens": 1, "draft_model_config": layers}
    folder = recipe.output.resolve() / "handover" / "-".join(map(str, ["layers", *ids]))
    connector = {"kv_connector": "ExampleHiddenStatesConnector", "kv_role": "kv_producer"}
    transfer = connector | {"kv_connector_extra_config": {"shared_storage_path": str(folder)}}
    local = (address.hostname or LOOPBACK[0]) in LOOPBACK
    words = [
        *("vllm", "serve", info.name),
        *(["--revision", info.hub_revision] if info.hub_revision else []),
        *("--speculative-config", json.dumps(speculation)),
        *("--kv-transfer-config", json.dumps(transfer, ensure_ascii=False)),
        *("--no-enable-prefix-caching", "--no-enable-chunked-prefill", "--max-model-len", str(longest)),
        *(["--host", address.hostname or LOOPBACK[0]] if local else []),
        *(["--port", port] if (port := address.netloc.rpartition(":")[2]).isdecimal() else []),
    ]
    return shlex.join(words)


class ServerStates:
    """The twin of `StateReader`. The constructor checks every server."""

    def __init__(self, recipe: Recipe, target: LayerlessTarget, taps: tuple[int, ...], longest: int) -> None:
        data, command = recipe.data, server_command(recipe, target.info, taps, longest)
        extraction = Extraction(target, target.final_norm(), taps, longest, command)
        servers = [StateServer(url, data.server_model, extraction) for url in data.servers]
        try:
            for server in servers:
                server.check()
        except ServerDown as error:
            raise SpecdecError(f"{error} Start it with:\n{command}") from None
        self.pool = ServerPool(servers, data.server_concurrency, RESTART_SECONDS)

    def answerer(self, with_states: bool) -> Answerer:
        return partial(answer_all, self.pool, with_states=with_states)

    def stream(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Tensor]]:
        """Each sample's index and states, as they come. The last token is never read."""
        return self.pool.each(lambda server, index: server.read(samples[index].tokens[:-1].tolist()), len(samples))

    def source(self, samples: Sequence[Sample]) -> StateSource:
        """Training asks one step ahead and no further, so the servers never outrun it."""

        def read(numbers: Sequence[int]) -> list[Tensor]:
            found = dict(self.stream([samples[number] for number in numbers]))
            return [found[index] for index in range(len(numbers))]

        return read
