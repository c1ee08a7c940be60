"""MTP heads, new and native, against references built from the stock classes."""

import copy
import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import specdec
from specdec.heads.io import find_native_head, save_head
from specdec.target.describe import inspect_target
from specdec.target.snapshot import CARD_TEXT
from specdec.train.data.shards import new_sample
from tests.heads.parity import DEPTH, assert_parity, stock_states, training_logits
from tests.tiny import FAMILIES, open_target, random_head, random_prompts, save_target, stock_model, write_recipe

QWEN = ("mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK = tuple(f"model.layers.4.{name}" for name in ("", "enorm", "hnorm", "eh_proj", "shared_head.norm"))
MIMO = tuple(
    f"model.mtp_layers.0.{name}"
    for name in ("", "token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
)
NATIVE = {"qwen3_5_text": QWEN, "qwen3_next": QWEN, "deepseek_v3": DEEPSEEK, "glm4_moe_lite": DEEPSEEK, "qwen2": MIMO}
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "first_k_dense_replace": 0}


def ship_mtp(family, folder):
    """A target whose second shard holds an MTP module. Returns the one-layer stock model that was its block."""
    block, embedding_norm, state_norm, projection, final_norm = NATIVE[family]
    changes = {"use_sliding_window": False} if family == "qwen2" else {}
    changes, own = (FAMILIES["deepseek_v3"], {"mlp_layer_types": ["sparse"]}) if "glm" in family else (changes, {})
    save_target(family, folder, **changes | ({"num_nextn_predict_layers": 1} if own else {}))
    donor = save_target(family, folder.parent / "donor", seed=1, **changes | ONE_LAYER | own)
    weights = {name: tensor.clone() for name, tensor in load_file(donor / "model.safetensors").items()}
    extra = {name.replace("model.layers.0.", block): t for name, t in weights.items() if "layers.0." in name}
    final = weights["model.norm.weight"]
    extra |= {f"{final_norm}.weight": final, f"{projection}.weight": torch.randn(64, 128) / 8}
    extra |= {f"{name}.weight": final + torch.randn(64) / 4 for name in (embedding_norm, state_norm)}
    if family == "deepseek_v3":
        extra[f"{block}shared_head.head.weight"] = weights["lm_head.weight"]
    main = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    extra["lm_head.weight"] = main.pop("lm_head.weight")
    shards = {"model-00001-of-00002.safetensors": main, "model-00002-of-00002.safetensors": extra}
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    index = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    model = stock_model(folder)
    if family == "qwen2":
        own = {"model_type": "mimo", "num_nextn_predict_layers": 1, "auto_map": {"AutoConfig": "absent.MiMoConfig"}}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return model, stock_model(donor).model, extra


@torch.no_grad()
def reference_logits(names, weights, block, model, final, tokens, drafts):
    """The module's definition, with no cache: each draft appends a row, and the block reads all rows again."""

    def norm(x, name):
        module = copy.deepcopy(block.norm)
        module.weight.copy_(weights[f"{name}.weight"])
        return module(x)

    logits = []
    for draft in drafts:
        embeddings = model.get_input_embeddings().weight[tokens]
        if names is MIMO:
            embeddings[0] = 0
        parts = [norm(embeddings, names[1]), norm(final, names[2])]
        joined = torch.cat(parts[::-1] if names is MIMO else parts, -1) @ weights[f"{names[3]}.weight"].T
        output = block(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
        logits.append(model.lm_head(output))
        final, tokens = torch.cat([final, output]), [*tokens, draft]
    return torch.cat(logits)


def check_against_reference(head, target, model, names, weights, block):
    prompt, answer = random_prompts([20, DEPTH + 1])
    sample = new_sample(prompt, answer)
    final = stock_states(model, sample, ())[: len(prompt)]
    expected = reference_logits(names, weights, block, model, final, prompt[1:] + answer[:1], answer[1:])
    torch.testing.assert_close(training_logits(head, target, model, [sample])[0][:, 0], expected, atol=5e-4, rtol=1e-4)


def test_a_new_head_is_saved_as_the_qwen2_block_that_engines_build(target_folder, tmp_path):
    target = open_target(target_folder("qwen3"))
    head = random_head(target, kind="mtp")
    save_head(head, tmp_path, torch.float32)
    config, weights = AutoConfig.from_pretrained(tmp_path), load_file(tmp_path / "model.safetensors")
    assert (config.architectures, config.model_type, config.head_dim) == (["MiMoForCausalLM"], "qwen2", 32)
    assert all(name.startswith(MIMO[0]) for name in weights), "the embedding and output layer are the target's"
    block = AutoModelForCausalLM.from_config(config).model.eval()
    block.layers[0].load_state_dict({name: weights[MIMO[0] + name] for name in block.layers[0].state_dict()})
    block.norm.weight.data = weights[f"{MIMO[4]}.weight"]
    check_against_reference(head, target, stock_model(target_folder("qwen3")), MIMO, weights, block)


@pytest.mark.parametrize("family", NATIVE)
def test_native_weights_draft_as_their_family_defines_and_as_they_train(tmp_path, family):
    model, block, weights = ship_mtp(family, tmp_path / "target")
    target = open_target(tmp_path / "target")
    source = find_native_head(target.info)
    check_against_reference(source.load(target), target, model, NATIVE[family], weights, block)
    assert_parity(source.load(target), target, random_prompts([7])[0])


@pytest.mark.parametrize("family", [family for family in NATIVE if "glm" not in family])
def test_fine_tuned_weights_go_back_under_their_own_names(cli, tmp_path, family):
    ship_mtp(family, tmp_path / "target")
    keys = [
        "--head.kind=mtp",
        "--data.validation=0",
        "--data.temperature=0",
        "--train.max_steps=30",
        "--head.draft_vocab=null",
        "--train.lr=0.02",
    ]
    assert cli("train", write_recipe(tmp_path, tmp_path / "target"), *keys)[0] == 0
    assert cli("export", tmp_path / "run" / "head", tmp_path / "out", "--format", "native")[0] == 0
    trained, shard = load_file(tmp_path / "run" / "head" / "model.safetensors"), "model-00002-of-00002.safetensors"
    before, after = (load_file(tmp_path / name / shard) for name in ("target", "out"))
    assert before.keys() == after.keys() > trained.keys()
    assert all(torch.equal(after[name], trained.get(name, before[name])) for name in before)
    assert {name for name in trained if torch.equal(trained[name], before[name])} <= {
        "model.layers.4.mlp.gate.e_score_correction_bias"
    }
    for path in (tmp_path / "target").iterdir():
        assert path.name == shard or path.read_bytes() == (tmp_path / "out" / path.name).read_bytes()
    options = {
        "prompts": tmp_path / "prompts.jsonl",
        "limit": 6,
        "max_new_tokens": 12,
        "dtype": "float32",
        "device": "cpu",
    }
    shipped, tuned = (specdec.evaluate(tmp_path / name, "mtp", **options).results[0] for name in ("target", "out"))
    assert tuned.accept_length > shipped.accept_length + 0.2
    assert tuned.identical_outputs == 1
    assert "already exists" in cli("export", tmp_path / "run" / "head", tmp_path / "out", "--format", "native")[2]


def test_promised_weights_that_are_absent_are_an_error_unless_a_random_start_is_asked_for(cli, tmp_path):
    recipe = write_recipe(tmp_path, save_target("qwen3_5_text", tmp_path / "target", mtp_num_hidden_layers=1))
    status, _, error = cli("train", recipe, "--head.kind=mtp")
    assert (status, "promises MTP weights, but its files have none" in error) == (2, True)
    assert cli("train", recipe, "--head.kind=mtp", "--head.init=random")[0] == 0
    assert "no place in a checkpoint" in cli("export", tmp_path / "run" / "head", tmp_path / "o", "--format=native")[2]


def test_a_native_module_that_lacks_a_tensor_is_refused_by_its_name(tmp_path):
    *_, weights = ship_mtp("qwen3_5_text", tmp_path / "target")
    del weights["mtp.fc.weight"]
    save_file(weights, tmp_path / "shard", {"format": "pt"})
    shutil.move(tmp_path / "shard", tmp_path / "target" / "model-00002-of-00002.safetensors")
    with pytest.raises(specdec.SpecdecError, match=r"missing tensors mtp\.fc\.weight"):
        specdec.load(tmp_path / "target", "mtp", device="cpu")


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_a_fine_tune_that_lost_its_mtp_weights_gets_them_back(tmp_path, family):
    model, _, _ = ship_mtp(family, tmp_path / "base")
    model.save_pretrained(tuned := tmp_path / "tuned", max_shard_size="300KB")
    (tuned / "optimizer.pt").write_bytes(b"large")
    (tuned / "README.md").write_text(f"---\nbase_model: {tmp_path}/base\n---\n{CARD_TEXT}")
    base = open_target(tmp_path / "base")
    save_head(find_native_head(base.info).load(base), tmp_path / "head", torch.float32)
    specdec.export_head(tmp_path / "head", out := tmp_path / "out", target=tuned)
    before, after = (find_native_head(each).read() for each in (base.info, inspect_target(out)))
    torch.testing.assert_close(
        {name: after[name] for name in before if "shared_head.head" not in name},
        load_file(tmp_path / "head" / "model.safetensors"),
    )
    assert (inspect_target(out).declares_mtp, (out / "optimizer.pt").exists()) == (True, False)
    assert not (out / "README.md").exists(), "a snapshot's card names a local path"
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_a_loras_mtp_head_is_not_exported_into_a_checkpoint_without_the_lora(tmp_path):
    model, _, _ = ship_mtp("qwen3_5_text", tmp_path / "base")
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    target = open_target(tmp_path / "lora")
    save_head(find_native_head(target.info).load(target), tmp_path / "head", torch.float32)
    with pytest.raises(specdec.SpecdecError, match="name the merged model as --target"):
        specdec.export_head(tmp_path / "head", tmp_path / "out")
    command = specdec.export_head(tmp_path / "head", out := tmp_path / "out", merged_target=tmp_path / "merged")
    assert f"vllm serve {out} " in command
    merged = load_file(tmp_path / "merged" / "model.safetensors") | load_file(tmp_path / "head" / "model.safetensors")
    torch.testing.assert_close(load_file(out / "model.safetensors"), merged)
