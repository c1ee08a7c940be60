import socket
from threading import Thread

import pytest
from huggingface_hub import constants, hf_api

from specdec import SpecdecError
from tests.publish.hub import WRITER, Hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the real client at a stand-in, with a token that may write, and lets it connect to nothing else."""
    server, connect = Hub(), socket.create_connection
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        **{"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True},
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It remembers its first endpoint.
    monkeypatch.setenv("HF_TOKEN", WRITER)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def only_to_the_stand_in(address, *arguments, **keywords):
        assert address == server.server_address
        return connect(address, *arguments, **keywords)

    monkeypatch.setattr(socket, "create_connection", only_to_the_stand_in)
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def unconvertible(monkeypatch):
    """Makes the conversion for llama.cpp, which takes long, refuse at once. Returns the minutes of each attempt."""
    attempts = []

    def refuse(source, minutes):
        attempts.append(minutes)
        raise SpecdecError("This head would lose too much.")

    monkeypatch.setattr("specdec.train.convert.publishing.convert_for_llama_cpp", refuse)
    return attempts
