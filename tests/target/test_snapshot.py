"""Targets in memory: they compute what the caller's model does, and the caller's model stays as it is."""

import gc
import random
import tempfile

import numpy as np
import peft
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

import specdec
from specdec.target.describe import describe_target
from specdec.target.load import load_target
from specdec.target.snapshot import InMemoryTarget
from tests.images.tiny import asking, png
from tests.tiny import PROMPTS, save_target, stock_greedy, stock_model, tokenizer

CPU = {"dtype": "float32", "device": "cpu"}


def model_state(model, text=None):
    """Everything about a model and a tokenizer that specdec could have changed."""
    return {
        "tensors": {
            name: (id(tensor), tensor.dtype, tensor.device, tensor.requires_grad, tensor.flatten().tolist())
            for name, tensor in [*model.named_parameters(), *model.named_buffers()]
        },
        "modules": {
            name: (id(module), module.training, sorted(vars(module)), len(module._forward_hooks))
            for name, module in model.named_modules()
        },
        "merged": [list(getattr(module, "merged_adapters", ())) for module in model.modules()],
        "configs": (model.config.to_dict(), model.config._attn_implementation, model.generation_config.to_dict()),
        "adapters": repr(getattr(model, "peft_config", None)),
        "tokenizer": text and (repr(vars(text)), text.backend_tokenizer.to_str()),
    }


def random_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


def perturbed(model):
    """As if it had been trained: every trainable tensor has moved."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def lora(model, **keys):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | keys)
    return perturbed(peft.get_peft_model(model, config))


def then(model, change):
    change(model)
    return model


def two_adapters(model):
    model = lora(model)
    model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    return then(model, lambda model: model.base_model.set_adapter(["default", "second"]))


VARIANTS = {
    "trained in place": perturbed,
    "lora": lora,
    "dora": lambda model: lora(model, use_dora=True),
    "lora with bias": lambda model: lora(model, lora_bias=True),
    "on a tied embedding": lambda model: lora(model, target_modules=["embed_tokens"]),
    "saved modules": lambda model: lora(model, modules_to_save=["lm_head"]),
    "trainable tokens": lambda model: lora(model, trainable_token_indices=[0, 5, 258]),
    "merged": lambda model: then(lora(model), lambda model: model.merge_adapter()),
    "disabled": lambda model: then(lora(model, modules_to_save=["norm"]), lambda model: model.disable_adapter_layers()),
    "two adapters": two_adapters,
    "inside peft": lambda model: lora(model).get_base_model(),
    "added by transformers": lambda model: perturbed(then(model, lambda model: model.add_adapter(peft.LoraConfig()))),
    "ia3": lambda model: perturbed(peft.get_peft_model(model, peft.IA3Config())),
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_target("llama", tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The folder of all temporary files."""
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def assert_snapshot_computes_the_same(model, folder):
    before = model_state(model)
    InMemoryTarget(model, tokenizer()).save(folder)
    assert model_state(model) == before
    reference = load_target(describe_target(folder), "float32", "cpu", "eager").reference
    with torch.no_grad():
        torch.testing.assert_close(reference.logits, model.eval()(reference.tokens).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_snapshot_has_the_logits_of_the_model_in_memory(tied, tmp_path, variant):
    assert_snapshot_computes_the_same(VARIANTS[variant](stock_model(tied)), tmp_path)
    assert ModelCard.load(tmp_path / "README.md").data.base_model == str(tied)
    assert describe_target(tmp_path).identity != describe_target(tied).identity or variant == "disabled"


@pytest.mark.parametrize("adapt", [lambda model: model, lora], ids=["plain", "qlora"])
def test_a_quantised_model_stays_quantised_with_its_lora_beside_it(tmp_path_factory, tmp_path, adapt):
    # On a CPU with native bfloat16, bitsandbytes needs each row to hold whole blocks of 64.
    tied = save_target("llama", tmp_path_factory.mktemp("base"), tie_word_embeddings=True, intermediate_size=128)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = AutoModelForCausalLM.from_pretrained(tied, quantization_config=config, device_map="cpu", use_kernels=False)
    assert_snapshot_computes_the_same(adapt(base), tmp_path)
    info = describe_target(tmp_path)
    assert (info.quantization, info.adapter is not None) == ("bitsandbytes", adapt is lora)


def test_load_and_evaluate_use_the_weights_in_memory_and_leave_no_trace(target_folder, trained, scratch):
    model, text = perturbed(AutoModelForCausalLM.from_pretrained(target_folder())).train(), tokenizer()
    model.config.architectures = None
    model.generation_config.top_p = 0.5  # Without do_sample, transformers refuses to save this.
    text(["a", "bcd"], truncation=True, max_length=2)
    compiled = torch.compile(model)
    before = model_state(model, text), random_state()
    loaded = specdec.load(compiled, trained / "head", tokenizer=text, **CPU)
    completion = loaded.generate(PROMPTS[0], max_new_tokens=12, temperature=0, stop_tokens=[])
    report = specdec.evaluate(model, trained / "head", tokenizer=text, limit=1, max_new_tokens=4, **CPU)
    assert (model_state(model, text), random_state()) == before
    assert list(scratch.glob("specdec-*")) == []
    assert (report.target, str(scratch) in repr(report.fields())) == ("SAVED_MODEL", False)
    ids = loaded._encode(PROMPTS[0], None)
    assert completion.token_ids == stock_greedy(model.eval(), ids, 12)
    assert completion.token_ids != stock_greedy(stock_model(target_folder()), ids, 12)


def test_an_unchanged_model_is_still_its_heads_target(target_folder, trained, caplog):
    model = specdec.load(stock_model(target_folder()), trained / "head", tokenizer=tokenizer(), **CPU)
    assert model.generate(PROMPTS[0], max_new_tokens=20, draft_tokens=3).accept_length > 3
    assert "was trained for" not in caplog.text


def test_a_vision_model_keeps_its_snapshot_for_as_long_as_it_lives(seeing, scratch):
    folder, prompt = seeing("idefics3"), asking(png(0), "What?")
    saved = specdec.load(folder, **CPU)
    processor = saved.engine.target.vision.processor.hf_processor
    model = specdec.load(AutoModelForImageTextToText.from_pretrained(folder), tokenizer=processor, **CPU)
    assert model.generate(prompt, max_new_tokens=4) == saved.generate(prompt, max_new_tokens=4)
    del model
    gc.collect()
    assert list(scratch.glob("specdec-*")) == []


def sharded(model):
    model.lm_head.weight.ds_id = 0
    return model


@pytest.mark.parametrize(
    ("change", "text", "message"),
    [
        (lambda model: model, None, "needs its tokenizer, and got none"),
        (lambda model: model, "gpt2", "needs its tokenizer, and got a str"),
        (lambda model: model.name_or_path, tokenizer(), "`tokenizer` is for a model in memory"),
        (lambda model: model.lm_head, tokenizer(), "The target is a Linear"),
        (lambda model: AutoModel.from_config(model.config), tokenizer(), "does not generate text"),
        (lambda model: model.to("meta"), tokenizer(), "offloaded or empty"),
        (sharded, tokenizer(), "sharded over processes"),
        (
            lambda model: peft.get_peft_model(
                model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            tokenizer(),
            "cannot be merged",
        ),
    ],
    ids=["none", "name", "named", "module", "no output", "meta", "sharded", "prompt tuning"],
)
def test_what_cannot_be_copied_is_refused(tied, change, text, message):
    with pytest.raises(specdec.SpecdecError, match=message):
        specdec.load(change(stock_model(tied)), tokenizer=text)
