"""What each engine's loader would find. The names and keys here were read from those loaders."""

import json
import logging
import re
import shlex

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from specdec import SpecdecError
from specdec.heads.io import find_head, find_native_head, new_head, save_head
from specdec.publish.export import export_head
from specdec.publish.push import preview
from specdec.serving_engines.support import warn_about_engines
from specdec.target.describe import inspect_target
from specdec.train.fit.head_init import HeadPlan
from specdec.train.recipe_io import load_recipe, packaged_recipes
from tests.heads.test_mtp import ship_mtp
from tests.publish.heads import draft_logits, engine_support
from tests.tiny import LLAMA3_ROPE, VOCAB, open_target, random_head, recipe_for, save_target

BLOCK = {
    **{"input_layernorm": (64,), "post_attention_layernorm": (64,), "self_attn.o_proj": (64, 64)},
    **{"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)},
}
PROJECTIONS = {"self_attn.q_proj": 64, "self_attn.k_proj": 32, "self_attn.v_proj": 32}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Tied, with a RoPE base and scaling of its own."""
    return open_target(save_target("llama", tmp_path_factory.mktemp("tied"), tie_word_embeddings=True), "eager")


@pytest.fixture
def export(target, tmp_path_factory):
    """Exports a head, or a random one with these recipe keys. Returns the folder, its config, tensors and command."""

    def run(format, head=None, **keys):
        folder = tmp_path_factory.mktemp("export")
        save_head(head or random_head(target, **keys), folder / "head", torch.float32)
        command = shlex.split(export_head(folder / "head", folder / "out", format))
        out = folder / "out"
        return out, json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors"), command

    return run


def shapes(tensors):
    return {name.removesuffix(".weight"): tuple(tensor.shape) for name, tensor in tensors.items()}


def block(prefix, inputs):
    parts = BLOCK | {name: (size, inputs) for name, size in PROJECTIONS.items()}
    return {prefix + name: shape for name, shape in parts.items()}


def speculation(command):
    return json.loads(command[command.index("--speculative-config") + 1])


def variant(target, **fields):
    """A head with options that only other trainers set."""
    return new_head(random_head(target).config.model_copy(update=fields), target)


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("eagle3", "vllm"),
        ("eagle3", "sglang"),
        ("eagle3", "trtllm"),
        ("peagle", "vllm"),
        ("mtp", "vllm"),
        ("mtp", "sglang"),
    ],
)
def test_logits_rope_and_the_position_limit_survive_export(export, target, kind, format):
    head = random_head(target, kind=kind).cast(torch.bfloat16).cast(torch.float32)
    out, config, _, _ = export(format, head)
    assert torch.equal(draft_logits(find_head(out).load(target)), draft_logits(head))
    assert config["max_position_embeddings"] == target.info.config.max_position_embeddings
    assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == LLAMA3_ROPE
    assert config["tie_word_embeddings"] is False


@pytest.mark.parametrize("format", ["vllm", "sglang", "trtllm"])
def test_eagle3_has_every_tensor_and_key_that_the_loaders_read(export, format):
    _, config, tensors, _ = export(format, layers=2, taps=[1, 3, 6])
    norms = ["norm", "fc_norm.0", "fc_norm.1", "fc_norm.2", "layers.0.hidden_norm", "layers.1.hidden_norm"]
    expected = {"fc": (64, 192), "lm_head": (100, 64), "d2t": (100,), "t2d": (VOCAB,)} | dict.fromkeys(norms, (64,))
    assert shapes(tensors) == expected | block("layers.0.", 128) | block("layers.1.", 64)
    assert torch.equal(tensors["layers.1.hidden_norm.weight"], tensors["layers.1.input_layernorm.weight"])
    assert tensors["d2t"].any()
    assert torch.equal(torch.arange(100) + tensors["d2t"], tensors["t2d"].nonzero()[:, 0])
    keys = {
        **{"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "draft_vocab_size": 100},
        **{"fc_norm": True, "norm_output": True, "norm_before_residual": False, "attention_bias": False},
        "eagle_aux_hidden_state_layer_ids": [1, 3, 6],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]},
        "torch_dtype": "bfloat16" if format == "trtllm" else "float32",
    }
    assert {key: config[key] for key in keys} == keys


def test_sglang_is_told_to_draft_a_chain_in_the_targets_type(export, target):
    out, _, _, command = export("sglang")
    assert dict(zip(command[3::2], command[4::2], strict=True)) == {
        **{"--model-path": target.info.name, "--speculative-draft-model-path": str(out), "--dtype": "bfloat16"},
        **{"--speculative-algorithm": "EAGLE3", "--speculative-num-steps": "3", "--speculative-eagle-topk": "1"},
        "--speculative-num-draft-tokens": "4",
    }


def test_trtllm_gets_its_taps_as_layer_outputs_and_its_own_place_for_the_input_norm(export, target):
    head = variant(target, fc_norm=False, norm_before_fc=True, eagle_aux_hidden_state_layer_ids=(1, 3, 6))
    out, config, _, command = export("trtllm", head)
    assert command == ["trtllm-serve", target.info.name, "--config", str(out / "trtllm.yaml")]
    assert yaml.safe_load((out / "trtllm.yaml").read_text())["speculative_config"] == {
        **{"decoding_type": "Eagle3", "max_draft_len": 3, "speculative_model": str(out)},
        "eagle3_layers_to_capture": [0, 2, 5],
    }
    assert config["eagle_config"]["norm_before_fc"] is True


def test_peagle_goes_out_with_its_flag_and_its_trained_mask_row(export, target):
    head = random_head(target, kind="peagle")
    out, config, tensors, command = export("vllm", head)
    table, mask = tensors["embed_tokens.weight"], config["mask_token_id"]
    assert speculation(command) == {
        "method": "eagle3",
        "model": str(out),
        "num_speculative_tokens": 3,
        "parallel_drafting": True,
    }
    assert torch.equal(table[mask], head.mask_embedding)
    assert (table != target.embedding).any(-1).nonzero().tolist() == [[mask]]
    assert torch.equal(tensors["mask_hidden"], head.mask_hidden)


@pytest.mark.parametrize("format", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("kind", "architecture", "size"),
    [("dflash", "DFlashDraftModel", 4), ("dspark", "Qwen3DSparkModel", 3), ("dflash2", "DFlash2DraftModel", 4)],
)
def test_a_block_head_has_every_tensor_and_key_that_the_loaders_read(export, target, format, kind, architecture, size):
    head = random_head(target, kind=kind, layers=1, taps=[1, 3, 6], draft_vocab=None, mask_token=9)
    out, config, tensors, command = export(format, head)
    expected = {"fc": (64, 192), "hidden_norm": (64,), "norm": (64,), "lm_head": (VOCAB, 64)} | block("layers.0.", 64)
    expected |= {"layers.0.self_attn.q_norm": (16,), "layers.0.self_attn.k_norm": (16,)}
    if kind == "dspark":
        expected |= {"markov_head.markov_w1": (VOCAB, 64), "markov_head.markov_w2": (VOCAB, 64)}
        expected |= {"confidence_head.proj": (1, 128), "confidence_head.proj.bias": (1,)}
        assert (config["markov_rank"], config["markov_head_type"], config["sample_from_anchor"]) == (
            64,
            "vanilla",
            True,
        )
    keys = {"block_size": size, "mask_token_id": 9, "target_layer_ids": [0, 2, 5]}
    if kind == "dflash2":
        for conv in ("layers.0.attention_conv", "layers.0.mlp_conv"):
            expected |= {f"{conv}.base_kernel": (2, 2, 64), f"{conv}.kernel_projection": (16, 64)}
        expected |= {f"candidate_selector.{side}_codebook": (VOCAB, 64) for side in ("predecessor", "successor")}
        expected |= {"candidate_selector.hidden_projection": (64, 64)}
        assert "candidate_selector.successor_codebook" in tensors
        keys |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 64, "selector_top_k": 16}
    assert shapes(tensors) == expected
    assert all(torch.equal(tensors[name], tensor) for name, tensor in head.to_files().items())
    kind = kind.removesuffix("2")
    assert {key: config[key] for key in keys} == config["dflash_config"] == keys
    assert (config["architectures"], config["model_type"]) == ([architecture], "qwen3")
    if format == "vllm":
        assert speculation(command) == {"method": kind, "model": str(out), "num_speculative_tokens": 3}
    else:
        assert f"--speculative-algorithm {kind.upper()} --speculative-num-draft-tokens 4" in " ".join(command)
    with pytest.raises(SpecdecError, match=r"set train\.depth to 2"):
        export_head(out, out.parent / "shorter", format, draft_tokens=2)


def test_mtp_goes_out_as_mimo_with_biases_and_the_layer_count_override(export):
    _, config, tensors, command = export("vllm", kind="mtp")
    parts = dict.fromkeys(["token_layernorm", "hidden_layernorm", "final_layernorm"], (64,)) | {"input_proj": (64, 128)}
    parts |= {f"{name}.bias": (size,) for name, size in PROJECTIONS.items()} | block("", 64)
    assert shapes(tensors) == {f"model.mtp_layers.0.{name}": shape for name, shape in parts.items()}
    assert (config["architectures"], speculation(command)["method"]) == (["MiMoForCausalLM"], "mtp")
    assert command[-2:] == ["--hf-overrides", '{"num_nextn_predict_layers": 1}']


@pytest.mark.parametrize("word", ["my-EAGLE-run", "eagle3", "dflash", "dspark"])
def test_mtp_is_refused_a_name_that_an_older_vllm_takes_for_another_method(cli, target, tmp_path, word):
    save_head(random_head(target, kind="mtp"), tmp_path / "head", torch.float32)
    status, _, error = cli("export", tmp_path / "head", tmp_path / word / "out", "--format=vllm==0.35")
    assert (status, "Choose a folder or repository without it" in error) == (2, True)
    assert not (tmp_path / word).exists()
    assert cli("export", tmp_path / "head", tmp_path / word / "out", "--format=vllm==0.36")[0] == 0


@pytest.mark.parametrize(
    ("kind", "name"),
    [("eagle3", "d2t"), ("eagle3", "norm.weight"), ("mtp", "model.mtp_layers.0.self_attn.q_proj.bias")],
)
def test_a_missing_tensor_which_engines_would_not_notice_stops_the_export(target, tmp_path, kind, name):
    save_head(random_head(target, kind=kind), tmp_path / "head", torch.float32)
    path = tmp_path / "head" / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != name}, path)
    with pytest.raises(SpecdecError, match=f"missing tensors {re.escape(name)}"):
        export_head(tmp_path / "head", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["head"]


@pytest.mark.parametrize(
    ("format", "keys", "remedy"),
    [
        ("sglang", {"kind": "peagle"}, "Set head.kind to eagle3"),
        ("trtllm", {"kind": "peagle"}, "Set head.kind to eagle3"),
        ("trtllm", {"kind": "mtp"}, "Set head.kind to eagle3"),
        ("gguf", {"kind": "mtp"}, "Set head.kind to eagle3"),
        ("sglang", {"kind": "dflash", "draft_vocab": 100}, "Set head.draft_vocab to null"),
        ("sglang", {"kind": "dspark", "draft_vocab": None, "train_output": True}, "Set head.train_output to false"),
        ("trtllm", {"kind": "dflash"}, "Set head.kind to eagle3"),
        ("gguf", {"kind": "eagle1"}, "Set head.kind to eagle3"),
        ("sglang", {"taps": [3]}, "Give head.taps two layers"),
        ("trtllm", {"taps": [0, 3, 5]}, "Start head.taps at 1"),
        ("gguf", {"layers": 2}, "Set head.layers to 1"),
        ("gguf", {"taps": [1, 2]}, "Give head.taps three layers"),
    ],
)
def test_an_engine_that_would_draft_differently_is_refused_and_warned_of(export, target, caplog, format, keys, remedy):
    with pytest.raises(SpecdecError, match=remedy):
        export(format, **keys)
    caplog.set_level(logging.WARNING, "specdec")
    warn_about_engines(HeadPlan(recipe_for(target, **keys), target.info).config, target.info, ["vllm==0.33", format])
    (warning,) = caplog.messages
    assert re.search(remedy, warning)


@pytest.mark.parametrize("format", ["sglang", "trtllm"])
@pytest.mark.parametrize("field", ["norm_before_residual", "qk_norm", "embedding"])
def test_what_only_vllm_honours_is_refused_elsewhere(export, target, format, field):
    head = variant(target, **({} if field == "embedding" else {field: True}))
    if field == "embedding":
        head.from_files(head.to_files() | {"embed_tokens.weight": torch.randn_like(target.embedding)})
    with pytest.raises(SpecdecError, match=r"Set head\.init to random"):
        export(format, head)
    assert torch.equal(draft_logits(find_head(export("vllm", head)[0]).load(target)), draft_logits(head))


def test_another_trainers_head_is_exported_with_what_it_left_to_its_target(export, target, tmp_path):
    out, config, tensors, _ = export("vllm", draft_vocab=None)
    kept = {name.replace("layers.0.", "midlayer."): t.clone() for name, t in tensors.items() if "lm_head" not in name}
    save_file(kept | {"embed_tokens.weight": target.embedding.clone()}, out / "model.safetensors")
    theirs = {key: value for key, value in config.items() if key not in ("format", "version", "specdec")}
    (out / "config.json").write_text(json.dumps(theirs))
    with pytest.raises(SpecdecError, match="--target"):
        export_head(out, tmp_path / "out", "sglang")
    export_head(out, tmp_path / "out", "sglang", target=target.info.name)
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("eagle3", {"model_type": "gpt2"}, "no such drafter for gpt2"),
        ("mtp", {"model_type": "gemma2"}, "activation"),
        ("mtp", {"model_type": "phi3", "partial_rotary_factor": 0.5}, "RoPE"),
        ("mtp", {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}, "quantisation"),
    ],
)
def test_a_target_that_vllm_would_treat_differently_is_named(tmp_path, kind, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    info, recipe = inspect_target(tmp_path), load_recipe("quickstart", {"head.kind": kind, "head.init": "random"})
    assert reason in engine_support(HeadPlan(recipe, info).config, info)["vLLM"]


@pytest.mark.parametrize("name", [name for name in packaged_recipes() if re.search("eagle3|quickstart", name)])
def test_the_packaged_eagle3_recipes_suit_their_engines(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3" if "qwen3" in name else "llama"}))
    info = inspect_target(tmp_path)
    support = engine_support(HeadPlan(load_recipe(name), info).config, info)
    expected = {"vLLM", "SGLang", "TensorRT-LLM", "llama.cpp", "transformers"}
    assert {title for title, fault in support.items() if fault is None} == expected


def test_the_command_is_all_that_is_printed_and_survives_a_shell(cli, target, tmp_path):
    save_head(random_head(target), tmp_path / "head", torch.float32)
    arguments = ["export", tmp_path / "head", tmp_path / 'it\'s $(a) "head"', "--format=vllm", "--draft-tokens=5"]
    status, output, _ = cli(*arguments)
    assert (status, shlex.split(output)[:3]) == (0, ["vllm", "serve", target.info.name])
    assert speculation(shlex.split(output)) == {
        "method": "eagle3",
        "model": str(arguments[2]),
        "num_speculative_tokens": 5,
    }
    assert "already exists" in cli(*arguments)[2]


def test_a_native_module_is_served_from_a_copy_of_its_target(tmp_path):
    ship_mtp("qwen3_5_text", tmp_path / "target")
    target = open_target(tmp_path / "target", "eager")
    head = find_native_head(target.info).load(target)
    head.join.weight.data.fill_(0.5)
    save_head(head, tmp_path / "head", torch.float32)
    for format, method in {"vllm": '"method": "mtp"', "sglang": "EAGLE ", "trtllm": "trtllm.yaml"}.items():
        command = export_head(tmp_path / "head", tmp_path / format, format)
        assert (str(tmp_path / format) in shlex.split(command), method in command) == (True, True)
        assert find_native_head(inspect_target(tmp_path / format)).read()["mtp.fc.weight"].eq(0.5).all()
    preview(tmp_path / "head", "ada/head", out=tmp_path / "published")
    assert "specdec export ada/head head --format vllm" in (tmp_path / "published" / "README.md").read_text()


def test_a_head_for_an_adapted_target_is_not_served_on_the_bare_one(cli, target, tmp_path):
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    save_file({"weight": torch.ones(1)}, tmp_path / "lora" / "adapter_model.safetensors")
    info = inspect_target(target.info.name, adapter=tmp_path / "lora")
    save_head(new_head(HeadPlan(recipe_for(target), info).config, target), tmp_path / "head", torch.float32)
    _, command, error = cli("export", tmp_path / "head", tmp_path / "out", "--format=vllm")
    explained = f"stands for the target with the adapter {tmp_path / 'lora'} merged in" in error
    assert (command.split()[2], explained) == ("TARGET_WITH_ADAPTER_MERGED", True)
    preview(tmp_path / "head", "ada/head", out=tmp_path / "published")
    published = b"".join(path.read_bytes() for path in (tmp_path / "published").rglob("*.*"))
    assert (b"vllm serve TARGET_WITH_ADAPTER_MERGED" in published, str(tmp_path).encode() in published) == (True, False)


@pytest.mark.parametrize("kind", ["eagle3", "peagle", "dflash", "dspark"])
def test_a_head_with_the_whole_vocabulary_goes_out_without_a_token_map(target, tmp_path, kind):
    """vLLM does not start if it has one, as the first release's EAGLE-3 and P-EAGLE heads do."""
    head, path = random_head(target, kind=kind, draft_vocab=None), tmp_path / "head" / "model.safetensors"
    save_head(head, path.parent, torch.float32)
    own = load_file(path)
    save_file(own | {"d2t": head.d2t, "t2d": head.t2d}, path)
    export_head(path.parent, tmp_path / "out")
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == own.keys() == own.keys() - {"d2t", "t2d"}
