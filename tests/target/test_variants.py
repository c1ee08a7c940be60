"""Hybrid, multimodal, fine-tuned and quantised targets."""

import json
import sys
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

import specdec
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.heads.io import find_head
from specdec.target.recurrent import GatedDeltaNet
from tests.oracle import Oracle
from tests.tiny import FAMILIES, SIZES, open_target, random_prompts, stock_greedy, stock_model, tokenizer, write_recipe

CPU = {"dtype": "float32", "device": "cpu"}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": {"vision_config": VISION | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8}, "audio_config": None},
    "mistral3": {
        "vision_config": VISION | {"image_size": 8, "patch_size": 4, "model_type": "pixtral"},
        "tie_word_embeddings": False,
    },
    "llama4": {"vision_config": VISION | {"image_size": 8, "patch_size": 4}},
    "qwen3_5": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    },
}


def test_loading_refuses_a_hybrid_whose_state_would_keep_rejected_drafts(target_folder, monkeypatch):
    scan = GatedDeltaNet.scan
    monkeypatch.setattr(GatedDeltaNet, "scan", lambda self, state, inputs, count: scan(self, state, inputs, None))
    with pytest.raises(specdec.SpecdecError, match="cached calls by"):
        open_target(target_folder("qwen3_5_text"))


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2"])
def test_a_hybrids_refilled_rows_start_afresh_under_a_common_prefix_and_trees_are_refused(target_folder, family):
    target, model = open_target(target_folder(family)), stock_model(target_folder(family))
    prompts = [[7] * 12 + prompt for prompt in random_prompts([3, 70, 5])]
    expected = [stock_greedy(model, prompt, 6) for prompt in prompts]
    answers = Engine(target).generate(prompts, RequestParams(6, batch_size=2, stop_tokens=()))
    assert [answer.token_ids for answer in answers] == expected
    with pytest.raises(specdec.SpecdecError, match="cannot verify a tree"):
        Engine(target, Oracle(prompts, expected, tree=True)).generate(prompts, RequestParams(6, tree_nodes=4))


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_trains_and_decodes_text(tmp_path, family):
    torch.manual_seed(0)
    inner = "mistral" if family == "mistral3" else f"{family}_text"
    text = SIZES | FAMILIES[inner] | {"pad_token_id": 2, "model_type": inner}
    config = AutoConfig.for_model(family, text_config=text, **MULTIMODAL[family])
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(tmp_path / "target")
    tokenizer().save_pretrained(tmp_path / "target")
    packaged, held_out = specdec.run_recipe(write_recipe(tmp_path, tmp_path / "target")).results
    for output in packaged.outputs + held_out.outputs:
        assert output["token_ids"] == stock_greedy(model, output["prompt_ids"], 6, (1,))


@pytest.fixture
def lora(target_folder, tmp_path):
    """The adapter's folder, and the adapted model."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(stock_model(target_folder()), config).eval()
    model.save_pretrained(tmp_path / "lora")
    return tmp_path / "lora", model


def test_the_whole_recipe_runs_on_a_lora_target_and_the_head_remembers_it(recipe, lora, target_folder, caplog):
    (folder, model), head = lora, recipe.parent / "run" / "head"
    specdec.run_recipe(recipe, {"target.adapter": str(folder)})
    assert find_head(head).config.specdec.adapter == str(folder)
    (output,) = specdec.evaluate(drafter=head, limit=1, max_new_tokens=8, **CPU).results[0].outputs
    assert output["token_ids"] == stock_greedy(model, output["prompt_ids"], 8, (1,))
    assert "fewer drafts" not in caplog.text
    (base,) = specdec.evaluate(target_folder(), head, limit=1, max_new_tokens=8, **CPU).results[0].outputs
    assert base["token_ids"] != output["token_ids"]
    assert f"adapter {folder}" in caplog.text
    with pytest.raises(specdec.SpecdecError, match=r"other settings: target\.model"):
        specdec.run_recipe(recipe)


def test_an_adapter_that_is_incomplete_or_for_another_model_is_refused(lora, target_folder):
    with pytest.raises(specdec.SpecdecError, match="does not fit the target"):
        specdec.load(target_folder("qwen3"), adapter=lora[0], **CPU)
    path = lora[0] / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if ".3." not in name}, path)
    with pytest.raises(specdec.SpecdecError, match="missing adapter keys"):
        specdec.load(target_folder(), adapter=lora[0], **CPU)


def test_a_missing_peft_is_named(cli, target_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    status, _, error = cli("check", "--target", target_folder(), "--adapter", "owner/lora")
    assert (status, "`lora` extra" in error) == (2, True)


@pytest.fixture
def portable_four_bit_kernels(monkeypatch):
    """On CPUs with avx512_bf16, bitsandbytes repacks in blocks of 64, which the tiny MLP's width does not fill."""
    if find_spec("bitsandbytes"):
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)


def save_four_bit(source, folder):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, device_map="cpu", use_kernels=False
    ).save_pretrained(folder)
    return stock_model(folder)


def save_fp8(source, folder):
    """One scale for each block of 32 by 32, as in the FP8 releases of Qwen and DeepSeek."""
    model, tensors = stock_model(source), {}
    for name, weight in model.state_dict().items():
        tensors[name] = weight.clone()
        if name.endswith("_proj.weight"):
            blocks = weight.view(-1, 32, weight.shape[1] // 32, 32)
            scale = blocks.abs().amax((1, 3), keepdim=True) / 448
            small = (blocks / scale).to(torch.float8_e4m3fn)
            tensors |= {name: small.view(weight.shape), f"{name}_scale_inv": scale[:, 0, :, 0].contiguous()}
            blocks.copy_(small.float() * scale)
    save_quantized(
        source, folder, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}, tensors
    )
    return model


def save_quantized(source, folder, settings, tensors):
    folder.mkdir()
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(("method", "save"), [("bitsandbytes", save_four_bit), ("fp8", save_fp8)])
@pytest.mark.usefixtures("portable_four_bit_kernels")
def test_the_whole_recipe_runs_on_a_quantised_target(tmp_path, target_folder, trained, caplog, method, save):
    model = save(target_folder(), tmp_path / "target")
    tokenizer().save_pretrained(tmp_path / "target")
    packaged, held_out = specdec.run_recipe(write_recipe(tmp_path, tmp_path / "target")).results
    for output in packaged.outputs + held_out.outputs:
        assert output["token_ids"] == stock_greedy(model, output["prompt_ids"], 6, (1,))
    assert find_head(tmp_path / "run" / "head").config.specdec.quantization == method
    assert "fewer drafts" not in caplog.text
    specdec.load(tmp_path / "target", trained / "head", **CPU)
    assert f"quantised with {method}), so fewer drafts" in caplog.text


@pytest.mark.usefixtures("portable_four_bit_kernels")
def test_an_adapter_applies_on_top_of_four_bit_weights(tmp_path, target_folder, lora):
    from peft import PeftModel

    model = PeftModel.from_pretrained(save_four_bit(target_folder(), tmp_path / "target"), lora[0])
    tokenizer().save_pretrained(tmp_path / "target")
    decoder, prompts = specdec.load(tmp_path / "target", adapter=lora[0], **CPU).engine, random_prompts([9])
    assert decoder.generate(prompts, RequestParams(6, stop_tokens=()))[0].token_ids == stock_greedy(
        model, prompts[0], 6
    )


@pytest.mark.parametrize(("method", "package"), [("awq", "gptqmodel"), ("gptq", "optimum")])
def test_a_missing_quantisation_package_is_named(cli, tmp_path, target_folder, method, package):
    save_quantized(target_folder(), tmp_path / "target", {"quant_method": method, "bits": 4}, {"x": torch.ones(1)})
    status, _, error = cli("check", "--target", tmp_path / "target", "--device=cpu")
    assert (status, f"pip install {package}" in error) == (2, True)
