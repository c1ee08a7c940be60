"""EAGLE-1 in its authors' layout, against a stock decoder layer. tests/serving_engines compares it with vLLM."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel

import specdec
from specdec.api import Setup
from specdec.train.data.packing import make_pack, whole_chunk
from specdec.train.data.shards import new_sample
from tests.heads.parity import objective_for, stock_states, training_logits
from tests.tiny import SIZES, open_target, random_prompts, stock_model

SAMPLE = new_sample([5], random_prompts([12])[0])


@torch.no_grad()
def publish(folder, model, biased):
    """Returns the head's first depth, as a function of tokens and states."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen2" if biased else "llama", **SIZES | {"num_hidden_layers": 1})
    stack, fc = AutoModel.from_config(config), torch.nn.Linear(128, 64, bias=biased)
    stack.layers[0].input_layernorm = stack.norm = torch.nn.Identity()
    for parameter in stack.layers.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    tensors = stack.state_dict() | {f"fc.{name}": each for name, each in fc.state_dict().items()}
    tensors["embed_tokens.weight"] = model.model.embed_tokens.weight.half()
    config.architectures = ["Qwen2ForCausalLM" if biased else "LlamaForCausalLM"]
    config.save_pretrained(folder)
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return lambda tokens, states: stack(
        inputs_embeds=fc(torch.cat([model.model.embed_tokens(tokens.long()), states], -1))[None]
    ).last_hidden_state[0]


@pytest.mark.parametrize("biased", [False, True])
@torch.no_grad()
def test_a_published_head_gives_the_stock_layers_logits_and_its_papers_loss(target_folder, tmp_path, biased):
    model, target = stock_model(target_folder()), open_target(target_folder())
    reference = publish(tmp_path, model, biased)
    head = Setup.of(target_folder(), [tmp_path]).drafters[0].heads[0].load(target)
    states = stock_states(model, SAMPLE, (-1,))
    final = states[:, 64:]
    predicted = reference(SAMPLE.tokens[1:-1], final[:-1])
    (ours,) = training_logits(head, target, model, [SAMPLE], 1)
    torch.testing.assert_close(ours[0], model.lm_head(predicted), atol=1e-3, rtol=1e-4)
    assert (head.config.specdec.kind, head.config.specdec.own_embedding) == ("eagle1", False)

    terms = objective_for(head, target, 1)(
        make_pack([whole_chunk(0, SAMPLE, 1)], [SAMPLE], [states], 64, target.device)
    )
    log_q, log_p = (model.lm_head(each).log_softmax(-1) for each in (predicted, final[1:]))
    distance = torch.nn.functional.smooth_l1_loss(predicted, final[1:], reduction="sum") / 64
    expected = {"features": distance, "divergence": 0.1 * (log_p.exp() * (log_p - log_q)).sum()}
    torch.testing.assert_close(terms, expected, atol=1e-3, rtol=1e-4)


def test_each_engine_gets_its_own_class_and_bias(target_folder, tmp_path):
    publish(tmp_path / "head", stock_model(target_folder()), biased=False)
    for engine, architecture in {"vllm": "LlamaForCausalLM", "sglang": "LlamaForCausalLMEagle"}.items():
        specdec.export_head(tmp_path / "head", tmp_path / engine, engine, target=target_folder())
        assert json.loads((tmp_path / engine / "config.json").read_text())["architectures"] == [architecture]
        bias = load_file(tmp_path / engine / "model.safetensors").get("fc.bias")
        assert bias is None if engine == "vllm" else not bias.any()
    publish(tmp_path / "biased", stock_model(target_folder()), biased=True)
    with pytest.raises(specdec.SpecdecError, match="no bias on EAGLE-1's fc"):
        specdec.export_head(tmp_path / "biased", tmp_path / "out", target=target_folder())


def test_a_shallow_language_model_is_not_taken_for_one(target_folder, tmp_path):
    publish(tmp_path, stock_model(target_folder()), biased=False)
    save_file({"model.norm.weight": torch.ones(64)}, tmp_path / "model.safetensors")
    with pytest.raises(specdec.SpecdecError, match=r"is not a draft head.*write model:"):
        Setup.of(target_folder(), [tmp_path])
