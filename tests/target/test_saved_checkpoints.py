"""Checkpoints as fine-tuning tools leave them run as the model that vLLM or peft would run."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

import specdec
from specdec.engine.requests import RequestParams
from specdec.target.describe import describe_target
from specdec.target.weights import read_saved
from specdec.train.recipe import TargetKeys
from specdec.train.run_folder import default_folder
from tests.tiny import random_prompts, save_target, stock_greedy, stock_model, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def with_lora(model, **settings):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["v_proj"]} | settings)).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.3)
    return adapted


def assert_answers_as(expected, target, **options):
    (prompt,) = random_prompts([9], vocab=200)
    engine = specdec.load(target, dtype="float32", device="cpu", **options).engine
    (answer,) = engine.generate([prompt], RequestParams(8, stop_tokens=()))
    assert answer.token_ids == stock_greedy(expected, prompt, 8)


def adapter_beside_merged_weights(model, folder):
    (adapted := with_lora(model)).save_pretrained(folder)
    adapted.merge_and_unload().save_pretrained(folder)


def shards_over_one_file(model, folder):
    stale = (folder / "model.safetensors").read_bytes()
    model.save_pretrained(folder, max_shard_size="300KB")
    (folder / "model.safetensors").write_bytes(stale)


def one_file_over_shards(model, folder):
    model.save_pretrained(folder)
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def shards_without_an_index(model, folder):
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    model.save_pretrained(folder, max_shard_size="300KB")
    (folder / "model.safetensors.index.json").unlink()


@pytest.mark.parametrize(
    "save", [adapter_beside_merged_weights, shards_over_one_file, one_file_over_shards, shards_without_an_index]
)
def test_every_reader_takes_the_latest_weights_and_no_leftover(target_folder, tmp_path, save):
    model, folder = stock_model(target_folder()), save_target("llama", tmp_path, seed=1)
    save(model, folder)
    assert_answers_as(model, folder)
    info = describe_target(folder)
    assert torch.equal(read_saved(info, ["lm_head.weight"])["lm_head.weight"], model.lm_head.weight)
    (folder / "optimizer.safetensors").write_bytes(b"later")
    assert describe_target(folder).identity == info.identity


@pytest.mark.parametrize("with_config", [False, True])
def test_a_loras_folder_is_a_target(target_folder, tmp_path, with_config):
    (adapted := with_lora(stock_model(target_folder()))).save_pretrained(folder := tmp_path / "checkpoint-2")
    if with_config:
        shutil.copy(target_folder() / "config.json", folder)
    assert_answers_as(adapted, folder)
    assert describe_target(folder).identity == describe_target(target_folder(), adapter=folder).identity
    with pytest.raises(specdec.SpecdecError, match=f"checkpoints inside it.*{folder}"):
        describe_target(tmp_path)


@pytest.mark.parametrize(("base", "fault"), [(None, "names no base model"), ("/gone/model", "is not on this machine")])
def test_a_lora_whose_base_is_unknown_says_how_to_name_it(tmp_path, base, fault):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    with pytest.raises(specdec.SpecdecError, match=f"{fault}. Name the base as the target"):
        describe_target(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r"model\.language_model\..*\.(v|down)_proj", "alpha_pattern": {r"^model\.language.*": 40}},
    ],
    ids=["with the tower", "by patterns"],
)
@pytest.mark.parametrize("family", ["qwen3_5", "mistral3"])
def test_a_lora_of_a_whole_multimodal_model_applies_to_its_text(seeing, tmp_path, family, settings):
    adapted = with_lora(AutoModelForImageTextToText.from_pretrained(seeing(family)), **settings)
    adapted.save_pretrained(tmp_path)
    assert_answers_as(adapted, seeing(family), adapter=tmp_path)


def test_a_loras_own_biases_are_merged(target_folder, tmp_path):
    modules = ["v_proj", "up_proj", "down_proj"]
    (adapted := with_lora(stock_model(target_folder()), target_modules=modules, lora_bias=True)).save_pretrained(
        tmp_path
    )
    tokenizer().save_pretrained(tmp_path)
    assert_answers_as(adapted, tmp_path)


def test_each_fine_tune_gets_a_run_folder_of_its_own_and_finds_it_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saves = ["a/checkpoint-500", "b/checkpoint-500", "x/b/checkpoint-500"]
    targets = [*({"model": save} for save in saves), *({"model": "o/base", "adapter": save} for save in [None, *saves])]
    for save in saves:
        (tmp_path / save).mkdir(parents=True)
    folders = []
    for target in targets:
        folders.append(folder := default_folder(TargetKeys(**target)))
        folder.mkdir(parents=True)
        (folder / "recipe.yaml").write_text(json.dumps({"output": str(folder), "target": target}))
    assert [folder.name for folder in (folders[0], *folders[3:5])] == [
        "a-checkpoint-500",
        "base",
        "base-a-checkpoint-500",
    ]
    assert [default_folder(TargetKeys(**target)) for target in targets] == folders
    assert default_folder(TargetKeys(**targets[0])).rename("checkpoints/checkpoint-500") == default_folder(
        TargetKeys(**targets[0])
    )
