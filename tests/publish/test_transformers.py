"""Heads that transformers runs with classes of its own, and those that it cannot run."""

import shlex

import pytest
import torch
from transformers import AutoModel, DeepseekV3PreTrainedModel

from specdec.heads.io import find_head, find_native_head
from specdec.ops.sampling import Sampling
from specdec.publish.for_transformers import add_custom_generate, save_for_transformers
from specdec.serving_engines.deployment import make_deployment
from specdec.serving_engines.transformers import Transformers
from specdec.train.checks.parity import decode
from specdec.train.fit.head_init import HeadPlan
from tests.heads.test_assistant import save_assistant
from tests.heads.test_mtp import ship_mtp
from tests.tiny import open_target, random_head, random_prompts, recipe_for, stock_model

ENGINE = Transformers()
(PROMPT,) = random_prompts([40])


def run_example(config, info, head, draft_tokens=3):
    """Run the program that users are given, on fewer tokens, and return its variables."""
    deployment = make_deployment(info, str(head), draft_tokens, {"enable_thinking": False})
    program = ENGINE.python_example(config, deployment)
    assert shlex.split(ENGINE.command_after_export(config, deployment)) == ["python", "-c", program.replace("\n", "; ")]
    variables = {}
    exec(program.replace("max_new_tokens=128", "max_new_tokens=8"), variables)
    assert torch.equal(variables["output"], variables["model"].generate(**variables["inputs"], max_new_tokens=8))
    assert "[brief]" in variables["tokenizer"].decode(variables["output"][0])
    return variables


def assert_same_drafts(head, target, model, depth, **keywords):
    _, drafts = decode(head, target, PROMPT, depth, Sampling(0.0))
    passes = []
    with model.register_forward_pre_hook(lambda _, args, kwargs: passes.append(kwargs["input_ids"]), with_kwargs=True):
        model.generate(torch.tensor([PROMPT]), max_new_tokens=16, eos_token_id=None, **keywords)
    assert [tokens[0, 1:].tolist() for tokens in passes[1:9]] == [draft.tokens[0].tolist() for draft in drafts[:8]]


def test_dflash_drafts_the_same_tokens_as_the_stock_class(target_folder, tmp_path):
    target = open_target(target_folder())
    head = random_head(target, kind="dflash", draft_vocab=None)
    assert not ENGINE.incompatibilities(head.config, target.info)
    save_for_transformers(head, tmp_path, torch.float32)
    draft, problems = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    model = run_example(head.config, target.info, tmp_path)["model"]
    assert_same_drafts(head, target, model, 3, assistant_model=draft, speculation_type="dflash")


def test_gemmas_assistant_loads_as_the_stock_class(target_folder, tmp_path):
    target = open_target(target_folder("gemma4_text"))
    original = save_assistant(tmp_path / "original", clustered=False)
    head = find_head(original).fitted(target.info).load(target)
    save_for_transformers(head, tmp_path / "out", torch.float32)
    draft = run_example(head.config, target.info, tmp_path / "out", head.config.specdec.depth)["draft"]
    torch.testing.assert_close(draft.state_dict(), stock_model(original).state_dict())


def test_native_mtp_runs_only_where_the_class_names_its_layer(tmp_path, monkeypatch):
    ship_mtp("deepseek_v3", tmp_path / "target")
    target = open_target(tmp_path / "target")
    head = find_native_head(target.info).load(target)
    assert "no MTP module for deepseek_v3 targets of 4 layers" in ENGINE.unsupported_reason(head.config, target.info)
    # The real model has 61 layers.
    monkeypatch.setattr(DeepseekV3PreTrainedModel, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.4.*"])
    assert ENGINE.unsupported_reason(head.config, target.info) is None
    assert "one token" in ENGINE.unsupported_reason(head.config, target.info, 2)
    model = run_example(head.config, target.info, tmp_path / "target")["model"]
    assert_same_drafts(head, target, model, 1, use_mtp=True)


@pytest.mark.parametrize(
    ("family", "keys", "reason"),
    [
        ("llama", {"kind": "dspark"}, "no export of dspark"),
        ("llama", {"kind": "mtp"}, "no export of mtp"),
        ("llama", {"kind": "dflash", "draft_vocab": 100}, "whole output layer"),
        ("gemma2", {"kind": "dflash", "draft_vocab": None}, "scaled embeddings"),
    ],
)
def test_other_heads_are_refused_and_get_no_code(target_folder, tmp_path, family, keys, reason):
    target = open_target(target_folder(family))
    config = HeadPlan(recipe_for(target, init="random", **keys), target.info).config
    assert reason in ENGINE.unsupported_reason(config, target.info)
    add_custom_generate(config, target.info, tmp_path)
    assert not (tmp_path / "custom_generate").exists()
