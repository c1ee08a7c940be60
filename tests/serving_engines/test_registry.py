"""The registry of serving engines, and their request formats. These tests need no real engine."""

import sys

import pytest
import torch

from specdec.clients.counters import Counters
from specdec.engine.options import make_params
from specdec.errors import SpecdecError
from specdec.heads.io import save_head
from specdec.publish.export import export_head
from specdec.publish.push import preview
from specdec.serving_engines.base import Route, ServingEngine
from specdec.serving_engines.registry import ENGINES, api_for_owner, default_engine, detect_api, get_engine
from tests.tiny import open_target, random_head


@pytest.fixture
def head(target_folder, tmp_path):
    eagle3 = random_head(open_target(target_folder()), fc_norm=False, norm_output=False)
    save_head(eagle3, tmp_path / "head", torch.float32)
    return tmp_path / "head"


@pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)
def test_an_engine_is_found_by_its_key_and_by_its_title(engine):
    assert get_engine(engine.key) == get_engine(engine.title) == engine


def test_the_default_engine_takes_only_its_own_release():
    assert default_engine(["sglang==1.0", "vllm==0.33"]).name == "vLLM 0.33"
    assert default_engine(["sglang==1.0"]) == ENGINES["vllm"]


@pytest.mark.parametrize(
    ("owned_by", "pages", "title"),
    [
        ("vllm", {"api/version": {"version": "1"}}, "vLLM"),
        ("llamacpp", {}, "llama.cpp"),
        ("organization_owner", {}, "LM Studio"),
        ("specdec", {}, "specdec"),
        ("library", {"api/version": {"version": "1"}}, "Ollama"),
        ("library", {}, None),
        (None, {}, None),
    ],
)
def test_a_server_is_known_by_its_owner_or_else_by_a_probe(owned_by, pages, title):
    api = detect_api(owned_by, pages.get)
    assert (api and api.title) == title


def test_each_engine_gets_a_token_request_in_its_own_words():
    params = make_params(repetition_penalty=1.1, stop_tokens=[7], response_format={"type": "json_object"})
    vllm, sglang, llama = (
        api_for_owner(owner).token_request("served", [1, 2], 5, params, 3) for owner in ("vllm", "sglang", "llamacpp")
    )
    assert (vllm.path, sglang.path, llama.path) == ("v1/completions", "generate", "completion")
    assert [vllm.body[key] for key in ("top_k", "repetition_penalty", "stop_token_ids")] == [-1, 1.1, [7]]
    assert sglang.body["sampling_params"]["json_schema"] == params.schema
    assert (llama.body["repeat_penalty"], llama.body["json_schema"]) == (1.1, {"type": "object"})
    assert llama.body.keys().isdisjoint({"repetition_penalty", "stop_token_ids"})


def test_a_new_engine_needs_only_its_class_and_a_registry_entry(head, tmp_path, monkeypatch):
    routes_by_kind = {"eagle3": Route(lambda deployment: ["toy-serve", "--head", deployment.head])}

    class Toy(ServingEngine):
        key, title, routes = "toy", "Toy", routes_by_kind

    monkeypatch.setitem(ENGINES, "toy", Toy())
    assert export_head(head, tmp_path / "out", "toy") == f"toy-serve --head {tmp_path / 'out'}"
    preview(head, "ada/head", out=tmp_path / "published")
    assert "toy-serve --head ada/head" in (tmp_path / "published" / "README.md").read_text()


def test_only_gguf_exports_and_counters_need_their_extras(head, tmp_path, monkeypatch):
    for package in ("gguf", "prometheus_client"):
        monkeypatch.setitem(sys.modules, package, None)
    export_head(head, tmp_path / "out")
    with pytest.raises(SpecdecError, match=r"\[gguf\]"):
        export_head(head, tmp_path / "head.gguf", "gguf")
    assert not (tmp_path / "head.gguf").exists()
    with pytest.raises(SpecdecError, match=r"\[serve\]"):
        Counters.parse("")
