"""Stop tokens, templates, adapters and tensors come out as transformers, peft and vLLM would have them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

import specdec
from specdec.engine.requests import RequestParams
from specdec.target import load as loading
from tests.tiny import (
    EOS,
    TEMPLATE,
    VOCAB,
    open_target,
    random_prompts,
    save_target,
    stock_greedy,
    stock_model,
    tokenizer,
)

CPU = {"dtype": "float32", "device": "cpu"}


def test_answers_stop_at_the_tokenizers_end_and_at_the_generation_configs(tmp_path):
    GenerationConfig(eos_token_id=[5, 6]).save_pretrained(save_target("llama", tmp_path))
    assert set(open_target(tmp_path).stop_tokens) == {EOS, 5, 6}


def test_generate_applies_the_generation_config_as_transformers_does(tmp_path, caplog):
    folder, messages = save_target("llama", tmp_path, initializer_range=0.02), [{"role": "user", "content": "Hi"}]
    GenerationConfig(repetition_penalty=1.5, max_new_tokens=20, eos_token_id=EOS).save_pretrained(folder)
    inputs = tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = stock_model(folder).generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
    model, without = specdec.load(folder, **CPU), specdec.load(folder, as_served=False, **CPU)
    unpenalised = without.generate(messages, max_new_tokens=20).token_ids
    assert model.generate(messages).token_ids == expected != unpenalised
    assert model.generate(messages, repetition_penalty=1).token_ids == unpenalised
    assert "leaves that out" not in caplog.text


def test_only_the_settings_that_are_left_out_are_named(tmp_path, caplog):
    GenerationConfig(repetition_penalty=1.1, no_repeat_ngram_size=3).save_pretrained(save_target("llama", tmp_path))
    specdec.load(tmp_path)
    assert "sets no_repeat_ngram_size 3. specdec leaves" in caplog.text


def test_a_template_is_found_in_the_processors_file(tmp_path):
    (save_target("llama", tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert (
        specdec.api.Setup.of(tmp_path, []).chat(None).render([{"role": "user", "content": "Hi"}]).count("<turn>") == 2
    )


@pytest.mark.parametrize(
    ("name", "used"),
    [
        ("model.layers.0.mlp.up_proj.weight_scale", False),
        ("model.layers.8.mlp.up_proj.weight", False),
        ("model.layers.0.self_attn.rotary_emb.inv_freq", True),
        ("mtp.fc.weight", True),
        ("vision_tower.patch.weight", True),
    ],
)
def test_a_tensor_that_nothing_uses_is_an_error_unless_it_is_spare(tmp_path, name, used):
    path = save_target("llama", tmp_path) / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()} | {name: torch.ones(2)}, path)
    if used:
        assert open_target(tmp_path).info.layers == 8
    else:
        with pytest.raises(specdec.SpecdecError, match=f"leaves unused, such as {name}"):
            open_target(tmp_path)


def test_a_quantisation_that_transformers_does_not_know_is_refused(tmp_path):
    path = save_target("llama", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"quant_method": "unheard"}}))
    with pytest.raises(specdec.SpecdecError, match="quantised with unheard"):
        open_target(tmp_path)


def save_adapter(tmp_path, rows=VOCAB, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base = stock_model(save_target("llama", tmp_path / "base", tie_word_embeddings=True))
    base.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj"]} | settings)).eval()
    with torch.no_grad():
        for weight in filter(lambda each: each.requires_grad, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "lora")
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "rows": VOCAB + 8},
        {"use_dora": True, "use_rslora": True},
        {"trainable_token_indices": list(range(100))},
    ],
    ids=str,
)
def test_an_adapter_on_tied_embeddings_gives_pefts_answers(tmp_path, settings):
    model, prompts = save_adapter(tmp_path, **settings), random_prompts([9, 5])
    engine = specdec.load(tmp_path / "base", adapter=tmp_path / "lora", **CPU).engine
    answers = engine.generate(prompts, RequestParams(8, stop_tokens=()))
    assert [each.token_ids for each in answers] == [stock_greedy(model, prompt, 8) for prompt in prompts]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_check_notices_a_merge_that_went_wrong(tmp_path, monkeypatch):
    save_adapter(tmp_path, target_modules=["lm_head"])
    monkeypatch.setattr(loading, "merge_adapter", lambda adapted: adapted.unload())
    with pytest.raises(specdec.SpecdecError, match="not supported"):
        specdec.load(tmp_path / "base", adapter=tmp_path / "lora", **CPU)


def test_an_adapters_own_tokenizer_template_and_stops_are_served(tmp_path):
    save_adapter(tmp_path)
    own = tokenizer("Q: {{ messages[0].content }}")
    own.eos_token = "<turn>"
    own.save_pretrained(tmp_path / "lora")
    model = specdec.load(tmp_path / "base", adapter=tmp_path / "lora", **CPU)
    assert model.chat.render([{"role": "user", "content": "Hi"}]) == "Q: Hi"
    assert set(model.engine.target.stop_tokens) == {EOS, own.eos_token_id}
