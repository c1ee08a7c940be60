"""A GGUF file as the target."""

import sys

import gguf
import pytest
import torch

import specdec
from specdec.heads.io import find_head
from specdec.train.recipe_io import names_a_recipe
from tests.tiny import TEMPLATE, VOCAB, save_target, stock_greedy, stock_model, tokenizer, write_recipe


@torch.no_grad()
def quantize(folder, path):
    """Writes the model in Q4_0, and returns it with its weights so rounded."""
    model, writer = stock_model(folder), gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 4, "context_length": 1024, "embedding_length": 64, "feed_forward_length": 96}
    sizes |= {"head_count": 4, "head_count_kv": 2, "rope_dimension_count": 16, "vocab_size": VOCAB}
    named = sorted(tokenizer().get_vocab(), key=tokenizer().get_vocab().get)
    text = {"tokenizer_model": "gpt2", "tokenizer_pre": "gpt-2", "token_list": [*named, "ab", "b1", "b2", "b3", "b4"]}
    text |= {"token_types": [3] * 3 + [1] * (VOCAB - 3), "token_merges": ["a b", "b 1"], "chat_template": TEMPLATE}
    settings = {"name": "tiny", "layer_norm_rms_eps": 1e-6, "rope_freq_base": 1e4, "bos_token_id": 0, "eos_token_id": 1}
    for key, value in (sizes | text | settings).items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4)
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType["Q4_0" if weight.ndim == 2 else "F32"]
        paired = (
            weight.unflatten(0, (-1, 2, 8)).transpose(1, 2).flatten(0, 2) if ".q_" in name or ".k_" in name else weight
        )
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(paired.numpy().copy(), kind), raw_dtype=kind)
        weight.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def test_a_head_is_trained_on_the_rounded_weights_and_exported_for_that_file(tmp_path):
    folder = save_target("llama", tmp_path / "t", num_hidden_layers=4, rope_parameters={"rope_theta": 1e4})
    rounded, path = quantize(folder, tmp_path / "tiny-Q4_0.gguf"), tmp_path / "tiny-Q4_0.gguf"
    assert not names_a_recipe(str(path))
    specdec.run_recipe(write_recipe(tmp_path, path), {"head.engines": ["ollama"]})
    assert find_head(tmp_path / "run" / "head").config.specdec.target == str(path)
    model = specdec.load(drafter=tmp_path / "run" / "head", dtype="float32")
    (answer,) = model.engine.generate([[5, 6, 7]], specdec.api.make_params(24, draft_tokens=4, stop_tokens=[]))
    assert answer.token_ids == stock_greedy(rounded, [5, 6, 7], 24) != stock_greedy(stock_model(folder), [5, 6, 7], 24)
    assert model.engine.target.stop_tokens == (1,)
    specdec.export_head(tmp_path / "run" / "head", tmp_path / "out", "ollama")
    assert (tmp_path / "out" / "Modelfile").read_text().startswith(f"FROM {path}\n")


@pytest.mark.parametrize(("content", "message"), [(None, "There is no file"), (b"GGUF?", "cannot read")])
def test_a_missing_or_damaged_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(specdec.SpecdecError, match=message):
        specdec.load(tmp_path / "model.gguf")


def test_a_missing_gguf_package_names_the_extra(cli, tmp_path, monkeypatch):
    (tmp_path / "model.gguf").touch()
    monkeypatch.setitem(sys.modules, "gguf", None)
    status, _, error = cli("check", "--target", tmp_path / "model.gguf")
    assert (status, "`gguf` extra" in error) == (2, True)
