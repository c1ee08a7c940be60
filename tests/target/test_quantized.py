"""FP8 as ModelOpt, compressed-tensors and DeepSeek save it, and NVFP4."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import specdec
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.heads.io import find_native_head
from specdec.heads.mtp_checkpoint import write_mtp_checkpoint
from specdec.target.describe import describe_target
from specdec.target.quantized import expanded
from tests.heads.test_mtp import ship_mtp
from tests.tiny import open_target, random_prompts, stock_greedy, stock_model

FP8 = torch.float8_e4m3fn
BY_CHANNEL = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}, "targets": ["Linear"]}


def declare(folder, settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


@pytest.mark.parametrize(("method", "family"), [("modelopt", "llama"), ("compressed-tensors", "qwen3_moe")])
def test_fp8_with_other_names_answers_as_its_expanded_weights_do(target_folder, tmp_path, method, family):
    folder, plain = (shutil.copytree(target_folder(family), tmp_path / name) for name in ("fp8", "plain"))
    saved, wide = {}, {}
    for name, weight in load_file(target_folder(family) / "model.safetensors").items():
        saved[name] = wide[name] = weight
        if name.endswith("_proj.weight"):
            scale = weight.abs().amax() / 448 if method == "modelopt" else weight.abs().amax(1, keepdim=True) / 448
            saved |= {name: (weight / scale).to(FP8), f"{name}_scale": scale}
            saved[name.replace("weight", "input_scale")], wide[name] = torch.tensor(0.1), saved[name].float() * scale
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    save_file(wide, plain / "model.safetensors", {"format": "pt"})
    if method == "modelopt":
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    else:
        declare(folder, {"quant_method": method, "config_groups": {"group_0": BY_CHANNEL}, "ignore": ["lm_head"]})
    target, prompts = open_target(folder), random_prompts([9])
    (answer,) = Engine(target).generate(prompts, RequestParams(12, stop_tokens=()))
    assert answer.token_ids == stock_greedy(stock_model(plain), prompts[0], 12)
    assert (target.info.quantization, target.fused) == (method, True)


def test_nvfp4_is_told_the_server_route_and_its_output_layer_is_expanded(target_folder, tmp_path):
    folder = shutil.copytree(target_folder(), tmp_path / "target")
    declare(folder, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    with pytest.raises(specdec.SpecdecError, match=r"quantised with modelopt NVFP4.*data\.features to server"):
        open_target(folder)
    packed = torch.tensor([[0x21, 0x43, 0x65, 0x07, 0xA9, 0xCB, 0xED, 0x0F] * 2], dtype=torch.uint8)
    scales = {"w.weight_scale": torch.tensor([[1.0, 4.0]]).to(FP8), "w.weight_scale_2": torch.tensor(0.5)}
    values = torch.tensor([0.5, 1, 1.5, 2, 3, 4, 6, 0])
    (row,) = expanded({"w.weight": packed, **scales}, describe_target(folder))["w.weight"]
    assert row.tolist() == torch.cat([values / 2, -values / 2, values * 2, -values * 2]).tolist()


def test_a_native_module_is_read_from_fp8_blocks_and_goes_back_in_them(tmp_path):
    *_, weights = ship_mtp("deepseek_v3", folder := tmp_path / "target")
    saved, shard, index = dict(weights), "model-00002-of-00002.safetensors", folder / "model.safetensors.index.json"
    for name, weight in weights.items():
        if "proj" in name:
            # Blocks of 20 leave a short one at each edge, as 128 does of DeepSeek's 576 rows.
            scale = 2 ** torch.randint(-10, -6, [-(-size // 20) for size in weight.shape]).float()
            each = scale.repeat_interleave(20, 0).repeat_interleave(20, 1)[: weight.shape[0], : weight.shape[1]]
            saved |= {name: (weight / each).clamp(-448, 448).to(FP8), f"{name}_scale_inv": scale}
            weights[name] = saved[name].float() * each
    save_file(saved, folder / shard)
    index.write_text(
        json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | dict.fromkeys(saved, shard)})
    )
    declare(folder, {"quant_method": "fp8", "weight_block_size": [20, 20]})
    read = find_native_head(describe_target(folder)).read()
    assert all(torch.equal(tensor.float(), weights[name]) for name, tensor in read.items())
    tuned = {name: 5 * tensor.float() for name, tensor in read.items() if not name.endswith("head.head.weight")}
    (out := tmp_path / "out").mkdir()
    write_mtp_checkpoint(describe_target(folder), "deepseek", tuned, out)
    assert {name: (t.dtype, t.shape) for name, t in load_file(out / shard).items()} == {
        name: (t.dtype, t.shape) for name, t in saved.items()
    }
    again = find_native_head(describe_target(out)).read()
    torch.testing.assert_close({name: again[name].float() for name in tuned}, tuned, rtol=0.07, atol=1e-4)
