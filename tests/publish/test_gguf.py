"""A GGUF file is read back with the gguf package, and run by the maths of llama.cpp's `eagle3` graph."""

import shlex

import gguf
import pytest
import torch
import torch.nn.functional as F

from specdec.heads.io import new_head, save_head
from tests.publish.heads import LENGTH, draft_logits, inputs
from tests.tiny import LLAMA3_ROPE, VOCAB, open_target, random_head

ROPES = {
    "default": {"rope_type": "default", "rope_theta": 500.0},
    "llama3": LLAMA3_ROPE,
    "yarn": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 32.0, "original_max_position_embeddings": 32},
}


def read(path):
    reader = gguf.GGUFReader(path)
    keys = {name.removeprefix("eagle3."): field.contents() for name, field in reader.fields.items()}
    tensors = {
        each.name.removesuffix(".weight"): torch.tensor(
            each.data if each.name == "d2t" else gguf.dequantize(each.data, each.tensor_type)
        )
        for each in reader.tensors
    }
    return keys, tensors, {each.name: each.tensor_type.name for each in reader.tensors}


def run_graph(keys, weights, embeddings, features):
    size = keys["attention.key_length"]
    frequencies = keys["rope.freq_base"] ** -(torch.arange(0, size, 2) / size) / weights.get("rope_freqs", 1)
    turn = torch.polar(torch.tensor(1.0), torch.arange(LENGTH)[:, None] * frequencies)

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[name], keys["attention.layer_norm_rms_epsilon"])

    def linear(x, name):
        return x @ weights[name].T

    def turned(x):
        return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * turn).flatten(-2)

    state, logits = linear(features, "fc"), []
    for _ in range(2):
        x = torch.cat([norm(embeddings, "blk.0.attn_norm"), norm(state, "blk.0.attn_norm_2")], -1)
        q, k, v = (linear(x, f"blk.0.attn_{part}").unflatten(-1, (-1, size)).transpose(0, 1) for part in "qkv")
        mixed = F.scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        state = state + linear(mixed.transpose(0, 1).flatten(1), "blk.0.attn_output")
        x = norm(state, "blk.0.ffn_norm")
        state = state + linear(F.silu(linear(x, "blk.0.ffn_gate")) * linear(x, "blk.0.ffn_up"), "blk.0.ffn_down")
        logits.append(linear(norm(state, "output_norm"), "output"))
    return torch.stack(logits)


@pytest.fixture(scope="module")
def target(target_folder):
    return open_target(target_folder(), "eager")


@pytest.mark.parametrize(
    ("rope", "quantization", "tolerance"),
    [("default", "F16", 0.002), ("llama3", "F16", 0.002), ("yarn", "F16", 0.002), ("llama3", "Q8_0", 0.03)],
)
def test_the_file_gives_our_logits(cli, target, tmp_path, rope, quantization, tolerance):
    trained = random_head(target, fc_norm=False, norm_output=False, taps=[1, 3, 6])
    head = new_head(trained.config.model_copy(update={"rope_parameters": ROPES[rope]}), target)
    head.load_state_dict(trained.state_dict())
    save_head(head, tmp_path / "head", torch.float32)
    path = tmp_path / "head.gguf"
    options = ["--format=gguf", "--quantization", quantization, "--target-gguf=my target.gguf"]
    status, output, _ = cli("export", tmp_path / "head", path, *options)
    assert (status, shlex.split(output)[:5]) == (0, ["llama-server", "-m", "my target.gguf", "-md", str(path)])
    keys, weights, types = read(path)
    expected = {"general.architecture": "eagle3", "target_layers": [1, 3, 6], "target_hidden_size": 64}
    expected |= {"context_length": 1024, "vocab_size": VOCAB, "block_count": 1, "norm_before_residual": False}
    assert {key: keys[key] for key in expected} == expected
    assert (types["fc.weight"], types["output_norm.weight"], types["d2t"]) == (quantization, "F32", "I64")
    assert torch.equal(weights["d2t"], head.t2d.nonzero()[:, 0])
    assert "token_embd" not in weights
    (tokens,), (features,) = inputs(head.config)
    ours, theirs = draft_logits(head), run_graph(keys, weights, target.embedding[tokens], features)
    assert (theirs - ours).norm() < tolerance * ours.norm()
    assert "already exists" in cli("export", tmp_path / "head", path, *options)[2]


def test_rows_that_q8_cannot_hold_stay_in_f16_with_a_warning(cli, target, tmp_path):
    head = random_head(target, fc_norm=False, norm_output=False, intermediate_size=40, draft_vocab=None)
    save_head(head, tmp_path / "head", torch.bfloat16)
    status, _, error = cli("export", tmp_path / "head", tmp_path / "out", "--format=gguf", "--quantization=q8_0")
    *_, types = read(tmp_path / "out" / "head-q8_0.gguf")
    assert (status, "ffn_down stays in F16" in error) == (0, True)
    assert (types["blk.0.ffn_down.weight"], types["blk.0.ffn_up.weight"], "d2t" in types) == ("F16", "Q8_0", False)
