import pytest
import torch

from specdec import SpecdecError
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.target import device_map, load, model
from specdec.target.describe import inspect_target
from tests.tiny import open_target, random_head, random_prompts, stock_greedy, stock_model

GPUS = [torch.device("cuda", index) for index in (1, 3, 5)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_next"])
def test_further_gpus_fill_with_whole_layers_and_the_rest_stays_on_the_first(target_folder, monkeypatch, family):
    info = inspect_target(target_folder(family))
    stock = device_map.empty_model(info)
    layers = next(child for child in stock.get_decoder().children() if isinstance(child, torch.nn.ModuleList))
    largest = max(sum(parameter.nbytes for parameter in layer.parameters()) for layer in layers)
    monkeypatch.setattr(device_map, "_free_memory", lambda device: 1.1 * largest / device_map.MAX_MEMORY_FRACTION)
    places = device_map.device_map(info, torch.float32, GPUS)
    for name in stock.state_dict():
        assert sum(f"{name}.".startswith(f"{key}.") for key in places) == 1
    away = [(key.rpartition(".")[2], device) for key, device in places.items() if device != GPUS[0]]
    assert away == [(str(info.layers - 2), GPUS[1]), (str(info.layers - 1), GPUS[2])]


def assert_stock_tokens(target, folder):
    prompts = random_prompts([9, 4])
    answers = Engine(target, drafter_for(random_head(target), target)).generate(
        prompts, RequestParams(8, 3, stop_tokens=())
    )
    assert target.multi_device
    assert [answer.token_ids for answer in answers] == [stock_greedy(stock_model(folder), p, 8) for p in prompts]


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next"])
def test_layers_behind_accelerates_hooks_give_the_stock_tokens(target_folder, monkeypatch, family):
    """A CPU is one device, so this shows the route through the hooks, and not that tensors move."""
    from accelerate import dispatch_model

    monkeypatch.setattr(device_map, "_free_memory", lambda device: 3e5)
    monkeypatch.setattr(model, "is_multi_device", lambda hf_model: True)
    stock, places = (
        load.load_hf_model,
        device_map.device_map(inspect_target(target_folder(family)), torch.float32, GPUS),
    )
    hooked = lambda *given: dispatch_model(stock(*given), dict.fromkeys(places, "cpu"), force_hooks=True)  # noqa: E731
    monkeypatch.setattr(load, "load_hf_model", hooked)
    assert_stock_tokens(open_target(target_folder(family)), target_folder(family))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_next"])
def test_two_gpus_give_the_stock_tokens(target_folder, monkeypatch, family):
    monkeypatch.setattr(device_map, "_free_memory", lambda device: 6e5)
    assert_stock_tokens(open_target(target_folder(family), device="cuda:0,cuda:1"), target_folder(family))


def test_only_distinct_gpus_can_share_a_target(target_folder):
    with pytest.raises(SpecdecError, match="List distinct GPUs"):
        open_target(target_folder(), device="cpu,cpu")
