"""The merged target that a LoRA's head is served with. peft's unmerged model is the reference."""

import shlex
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoTokenizer

from specdec import SpecdecError, evaluate
from specdec.heads.io import save_head
from specdec.publish.merged_target import with_merged_target
from specdec.publish.source import ExportSource
from specdec.target.describe import describe_target
from tests.tiny import open_target, random_head, random_prompts, stock_model, tokenizer


def save_lora(model, folder, **options):
    torch.manual_seed(0)
    tuned = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **options)).eval()
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def assert_same_logits(first, second):
    tokens = torch.tensor(random_prompts([9], vocab=200))
    with torch.no_grad():
        torch.testing.assert_close(first(input_ids=tokens).logits, second(input_ids=tokens).logits, atol=1e-4, rtol=0)


def test_the_merge_is_the_loras_model_and_the_command_names_it(cli, tmp_path, target_folder):
    # Qwen3 ties its embedding to the output layer, and this LoRA unties them.
    tuned = save_lora(stock_model(target_folder("qwen3")), tmp_path / "lora", target_modules=["q_proj", "lm_head"])
    tokenizer("{{ messages[0].content }}!").save_pretrained(tmp_path / "lora")
    (tmp_path / "head").mkdir()
    save_head(random_head(open_target(tmp_path / "lora", "eager")), tmp_path / "head", torch.float32)
    source, merged = ExportSource.find(tmp_path / "head"), tmp_path / "merged"
    status, output, error = cli(
        "export", tmp_path / "head", tmp_path / "out", "--format=vllm", "--merged-target", merged
    )
    assert (status, f"vllm serve {merged} " in output) == (0, True), error
    assert_same_logits(stock_model(merged), tuned)
    assert AutoTokenizer.from_pretrained(merged).chat_template == "{{ messages[0].content }}!"
    assert len({path.stat().st_mode for path in merged.iterdir()}) == 1

    with_merged_target(source, merged)  # For a second engine.
    shutil.copyfile(target_folder("qwen3") / "model.safetensors", merged / "model.safetensors")
    with pytest.raises(SpecdecError, match="already exists"):
        with_merged_target(source, merged)


def test_a_loras_report_names_it_and_its_command_writes_the_target_that_it_serves(
    cli, tmp_path, target_folder, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save_lora(stock_model(target_folder()), tmp_path / "lora", target_modules=["q_proj"])
    (tmp_path / "head").mkdir()
    save_head(random_head(open_target(tmp_path / "lora", "eager")), tmp_path / "head", torch.float32)
    report = evaluate(None, "head", limit=1, max_new_tokens=3, acceptance_only=True, device="cpu", mode="eager")
    export, serve = map(shlex.split, report.acceptance[0].commands["vLLM"].split(" && "))
    assert (report.adapter, cli(*export[1:])[0]) == (str(tmp_path / "lora"), 0)
    assert (tmp_path / serve[2] / "config.json").is_file()


def test_a_multimodal_model_keeps_its_vision_tower(tmp_path, seeing):
    base = seeing("gemma3")
    load = AutoModelForImageTextToText.from_pretrained
    tuned = save_lora(load(base), tmp_path / "lora", target_modules=r".*language_model.*q_proj")
    with_merged_target(ExportSource(None, describe_target(tmp_path / "lora")), tmp_path / "merged")
    merged = load(tmp_path / "merged")
    assert_same_logits(merged, tuned)
    torch.testing.assert_close(merged.model.vision_tower.state_dict(), load(base).model.vision_tower.state_dict())
    assert {path.name for path in base.glob("*processor*")} <= {path.name for path in (tmp_path / "merged").iterdir()}

    save_lora(load(base), tmp_path / "both", target_modules=["q_proj"])
    with pytest.raises(SpecdecError, match="changes the vision tower"):
        with_merged_target(ExportSource(None, describe_target(tmp_path / "both")), tmp_path / "refused")


@pytest.mark.parametrize(("name", "words"), [("lora", "has no place for"), ("base", "has no LoRA")])
def test_a_merge_that_no_engine_could_load_writes_nothing(tmp_path, target_folder, name, words):
    base = shutil.copytree(target_folder(), tmp_path / "base")
    save_lora(stock_model(base), tmp_path / "lora", target_modules=["q_proj"], lora_bias=True)
    with pytest.raises(SpecdecError, match=words):
        with_merged_target(ExportSource(None, describe_target(tmp_path / name)), tmp_path / "merged")
    assert not (tmp_path / "merged").exists()
