"""The weights that are counted from a config are those that the loaded model has."""

import json

import pytest
import torch
from transformers import AutoConfig

from benchmarks.shapes import config_of
from specdec.target import device_map
from specdec.target.describe import inspect_target
from specdec.target.info import TargetInfo
from specdec.target.sizes import checkpoint_bytes, list_weights, loaded_bytes
from tests.target.test_variants import portable_four_bit_kernels, save_four_bit  # noqa: F401


def described(shape, **quantization):
    config = config_of(shape)
    if quantization:
        config.quantization_config = quantization
    return TargetInfo(shape, None, config)


@pytest.mark.usefixtures("portable_four_bit_kernels")
def test_a_four_bit_target_is_counted_as_it_is_stored(target_folder, tmp_path):
    save_four_bit(target_folder(), tmp_path)
    data = (tmp_path / "model.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    # A tiny layer's table of codes and its JSON are large beside its weights.
    spans = [entry["data_offsets"] for name, entry in header.items() if name.endswith(("weight", "absmax"))]
    assert loaded_bytes(inspect_target(tmp_path), torch.float32) == sum(end - start for start, end in spans)


def test_only_weights_that_stay_quantised_take_less_memory():
    plain = loaded_bytes(described("llama-3.1-8b"), torch.bfloat16)
    assert plain == 2 * 8_030_261_248
    awq = described("llama-3.1-8b", quant_method="awq", bits=4, group_size=128)
    assert loaded_bytes(awq, torch.float16) == checkpoint_bytes(awq) == pytest.approx(5.73e9, rel=0.01)
    fp8 = described("llama-3.1-8b", quant_method="fp8")
    assert (loaded_bytes(fp8, torch.bfloat16), checkpoint_bytes(fp8)) == (plain, pytest.approx(9.08e9, rel=0.01))


def test_a_token_uses_only_its_own_experts():
    """OpenAI gives gpt-oss-20b 3.6 billion active parameters, which leave out the embedding."""
    info = described("gpt-oss-20b")
    active = sum(weight.elements * weight.routed_fraction for weight in list_weights(info))
    assert active - info.vocab_size * info.hidden_size == pytest.approx(3.6e9, rel=0.01)


def test_a_gpu_that_another_job_holds_takes_fewer_layers(monkeypatch):
    info = TargetInfo("llama", None, AutoConfig.for_model("llama", num_hidden_layers=6))
    gpus = [torch.device("cuda", index) for index in range(3)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (10**9 if gpu.index == 2 else 10**10, 10**10))
    places = [*device_map.device_map(info, torch.bfloat16, gpus).values()]
    assert [places.count(gpu) for gpu in gpus[1:]] == [3, 2]
