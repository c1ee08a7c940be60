import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specdec import SpecdecError
from specdec.heads.config import choose_aux_layers
from specdec.heads.io import find_head
from specdec.target.describe import inspect_target
from tests.tiny import EOS, LLAMA3_ROPE, VOCAB, open_target, save_target


@pytest.fixture
def head(trained, tmp_path):
    return shutil.copytree(trained / "head", tmp_path / "head")


def test_the_folder_has_the_plain_layout(head):
    config, tensors = json.loads((head / "config.json").read_text()), load_file(head / "model.safetensors")
    expected = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "eagle_aux_hidden_state_layer_ids": [2, 4, 5],
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]},
        "draft_vocab_size": 250,
        "vocab_size": VOCAB,
        "fc_norm": True,
        "norm_output": True,
        "norm_before_residual": False,
        "tie_word_embeddings": False,
        "max_position_embeddings": 1024,
        "rope_parameters": LLAMA3_ROPE,
    }
    assert {key: config[key] for key in expected} == expected
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == LLAMA3_ROPE
    block = ["input_layernorm", "hidden_norm", "post_attention_layernorm", *(f"self_attn.{x}_proj" for x in "qkvo")]
    block += ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
    names = ["fc", "fc_norm.0", "fc_norm.1", "fc_norm.2", "norm", "lm_head", *(f"layers.0.{name}" for name in block)]
    assert tensors.keys() == {f"{name}.weight" for name in names} | {"d2t", "t2d"}
    ids = torch.arange(250) + tensors["d2t"]
    assert tensors["d2t"].any()
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype) == (torch.int64, torch.bool)
    assert ids.tolist() == tensors["t2d"].nonzero()[:, 0].tolist()
    assert EOS in ids


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("fc.weight"), r"missing tensors fc\.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unknown tensors extra"),
        (lambda tensors: tensors.update({"norm.weight": torch.ones(3)}), r"misshapen tensors norm\.weight"),
        (lambda tensors: tensors["d2t"].zero_(), "d2t and t2d name different tokens"),
    ],
)
def test_a_damaged_head_is_refused_by_tensor_name(head, target_folder, change, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(head / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, head / "model.safetensors")
    with pytest.raises(SpecdecError, match=message):
        find_head(head).load(open_target(target_folder()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*Upgrade"),
        ({"format": None}, "not in the specdec-head"),
        ({"head_dim": 0}, "head_dim"),
    ],
)
def test_a_config_that_cannot_be_trusted_is_refused(head, change, message):
    (head / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | change))
    with pytest.raises(SpecdecError, match=message):
        find_head(head)


def test_a_sibling_target_gives_a_warning_and_its_own_target_none(head, target_folder, tmp_path, caplog):
    caplog.set_level(logging.WARNING, "specdec")
    find_head(head).fitted(inspect_target(target_folder()))
    sibling = inspect_target(save_target("llama", tmp_path / "sibling", seed=1))
    find_head(head).fitted(sibling, to_train=True)
    assert not caplog.records
    find_head(head).fitted(sibling)
    assert "fewer drafts may be accepted" in caplog.text


@pytest.mark.parametrize(("layers", "taps"), [(32, (2, 16, 29)), (7, (2, 3, 4)), (4, (1, 2, 3)), (2, (0, 1))])
def test_default_taps_are_distinct_and_inside_the_target(tmp_path, layers, taps):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers}))
    assert choose_aux_layers(inspect_target(tmp_path)) == taps
