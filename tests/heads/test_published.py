"""Heads in other trainers' layouts. tests/peer/ compares with a real speculators."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import specdec
from specdec.heads.io import find_head, new_head, save_head
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.support import hub
from tests.heads.parity import assert_parity, drafted_probs
from tests.tiny import LLAMA3_ROPE, PROMPTS, VOCAB, open_target, random_head, stock_model, write_jsonl

BLOCK = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": LLAMA3_ROPE["rope_theta"],
    "rope_scaling": {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"},
}
PLAIN = BLOCK | {"draft_vocab_size": 100}
LAYOUTS = {
    "EAGLE": (PLAIN | {"architectures": ["LlamaForCausalLM"]}, (2, 4, 5), "midlayer."),
    "SpecForge": (
        PLAIN
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]},
        },
        (1, 3, 7),
        "midlayer.",
    ),
    "AngelSlim": (PLAIN | {"architectures": ["Eagle3LlamaForCausalLM"], "sliding_window": 4}, (2, 4, 5), "midlayer."),
    "speculators": (
        {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": BLOCK,
            "draft_vocab_size": 100,
            "norm_before_residual": False,
            "eagle_aux_hidden_state_layer_ids": [6, 1, 3],
        },
        (1, 3, 6),
        "layers.0.",
    ),
    "plain P-EAGLE": (PLAIN | {"ptd_token_id": 9, "num_hidden_layers": 2}, (2, 4, 5), "layers.0."),
}


@pytest.fixture(scope="module")
def target(target_folder):
    return open_target(target_folder())


def publish(folder, target, layout):
    """Returns the head that the folder should load as."""
    config, taps, prefix = LAYOUTS[layout]
    parallel = {"kind": "peagle", "layers": 2, "mask_token": 9} if "ptd_token_id" in config else {}
    head = random_head(target, taps=taps, fc_norm=False, norm_output=False, **parallel)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name.replace("layers.0.", prefix): tensor for name, tensor in head.to_files().items()}
    save_file(tensors, folder / "model.safetensors")
    return head


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_drafts_as_the_head_that_it_holds(tmp_path, target, layout):
    head = publish(tmp_path / "head", target, layout)
    loaded = find_head(tmp_path / "head").fitted(target.info).load(target)
    assert torch.equal(*(drafted_probs(each, target, [4] * 30) for each in (head, loaded)))
    assert torch.equal(head.target_ids(), loaded.target_ids())


def test_every_published_option_trains_as_it_drafts_and_survives_saving(tmp_path, target):
    options = {"norm_before_fc": True, "norm_before_residual": True, "qk_norm": True, "attention_bias": True}
    options |= {"num_hidden_layers": 2, "sliding_window": 3, "layer_types": ("sliding_attention",) * 2}
    head = new_head(random_head(target).config.model_copy(update=options), target)
    head.begin(torch.arange(100))
    head.from_files(head.to_files() | {"embed_tokens.weight": torch.randn_like(target.embedding)})
    save_head(head, tmp_path, torch.float32)
    source = find_head(tmp_path)
    assert_parity(source.load(target), target, [3, 4, 5, 6])
    assert torch.equal(source.load(target).embedding, head.embedding)
    assert not torch.equal(head.embedding, target.embedding)


def test_a_pickled_head_loads_only_when_the_user_opts_in(cli, tmp_path, target):
    publish(tmp_path / "head", target, "EAGLE")
    weights = tmp_path / "head" / "model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    arguments = ["check", "--target", target.info.name, "--drafter", tmp_path / "head", "--device=cpu"]
    status, _, error = cli(*arguments)
    assert (status, "--allow-pickle" in error) == (2, True)
    assert cli(*arguments, "--allow-pickle")[0] == 0


def test_a_head_comes_from_the_hub_without_its_pickles(tmp_path, target, monkeypatch):
    publish(tmp_path / "head", target, "EAGLE")
    asked = []

    def download(repo, revision, allow_patterns):
        asked.extend((repo, pattern) for pattern in allow_patterns)
        return str(tmp_path / "head")

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert specdec.load(target.info.name, "owner/head", device="cpu").engine.proposers[0].taps == (2, 4, 5)
    assert ("owner/head", "model.safetensors") in asked
    assert not any(pattern.endswith(".bin") for _, pattern in asked)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speculators_model_type": "xpress"}, "it is of kind xpress"),
        ({"draft_vocab_size": None}, "is not a draft head"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "the input of layer 9"),
        ({"fc_norm": True}, r"missing tensors fc_norm\.0\.weight"),
    ],
)
def test_a_head_that_we_would_misread_is_refused(tmp_path, target, change, message):
    publish(tmp_path / "head", target, "EAGLE")
    (tmp_path / "head" / "config.json").write_text(json.dumps(LAYOUTS["EAGLE"][0] | change))
    with pytest.raises(specdec.SpecdecError, match=message):
        specdec.load(target.info.name, tmp_path / "head", device="cpu")


@pytest.mark.parametrize("layout", ["SpecForge", "plain P-EAGLE"])
def test_training_continues_from_a_published_head_and_keeps_its_vocabulary(cli, recipe, tmp_path, target, layout):
    start = publish(tmp_path / "start", target, layout)
    keys = [f"--head.init={tmp_path / 'start'}", "--head.draft_vocab=50", "--train.lr=null", "--data.validation=0"]
    if start.config.specdec.kind == "peagle":
        assert "Set head.kind to peagle" in cli("train", recipe, *keys, "--head.kind=eagle3")[2]
    assert cli("train", recipe, *keys)[0] == 0
    head = find_head(tmp_path / "run" / "head").load(target)
    assert torch.equal(head.target_ids(), start.target_ids())
    assert (head.config.taps, head.config.specdec.target) == (start.config.taps, target.info.name)
    assert 0 < (head.fc.weight - start.fc.weight).abs().max() < 1e-3


def test_a_continued_head_is_validated_first_and_kept_if_training_harms_it(cli, recipe, trained, tmp_path):
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:8]])
    assert cli("train", recipe, f"--head.init={trained / 'head'}", "--data.temperature=0", "--train.lr=1")[0] == 0
    validation = json.loads((tmp_path / "run" / "report.json").read_text())["training"]["validation"]
    assert (validation["step"], validation["accept_length"] > 3) == (0, True)


QWEN_BLOCKS = BLOCK | {"model_type": "qwen3", "block_size": 7, "mask_token_id": 9, "target_layer_ids": [1, 7]}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (
            QWEN_BLOCKS | {"dflash_config": {"projector_type": "dspark", "markov_rank": 8, "confidence_head_alpha": 1}},
            {"kind": "dspark", "depth": 7, "enable_confidence_head": True, "taps": (2, 8)},
        ),
        (
            QWEN_BLOCKS | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0},
            {"kind": "dflash", "depth": 7, "sample_from_anchor": True},
        ),
        (
            BLOCK | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [1, 3], "ttt_length": 7},
            {"kind": "eagle3", "depth": 7, "qk_norm": True, "taps": (2, 4)},
        ),
        (PLAIN | {"architectures": ["PEagleDraftModel"]}, {"kind": "peagle", "mask_token_id": 259}),
        (
            PLAIN | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
            {"rope_parameters": {"rope_type": "default", "rope_theta": 500}},
        ),
        (
            PLAIN | {"rope_scaling": {"type": "dynamic", "alpha": 128, "factor": 1}},
            {"rope_parameters": {"rope_type": "default", "rope_theta": pytest.approx(500 * 256)}},
        ),
    ],
)
def test_what_each_trainers_config_means(target, tmp_path, document, expected):
    """tests/peer compares the logits with those trainers' own."""
    (tmp_path / "config.json").write_text(json.dumps(document))
    save_file({"fc.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    config = find_head(tmp_path).fitted(target.info).config
    assert {key: getattr(config, key, getattr(config.specdec, key, None)) for key in expected} == expected


@pytest.mark.parametrize("mode", ["tuned", "eager"])
def test_the_tap_after_the_last_layer_is_its_output_before_the_norm(target_folder, mode):
    model, target, tokens = stock_model(target_folder()), open_target(target_folder(), mode), torch.arange(9)[None]
    model.model.norm, attend = torch.nn.Identity(), PackedAttention([Segment(9)], target.device)
    with torch.no_grad():
        torch.testing.assert_close(
            target(tokens, attend.positions, attend, (8,)).features, model.model(tokens)[0], atol=1e-3, rtol=1e-4
        )
