"""Heads that are not as wide as their target. Which engine runs them was read from each engine's loader."""

import json

import pytest
import torch
from safetensors.torch import load_file

from specdec import SpecdecError
from specdec.heads.foreign_config import translate_config
from specdec.heads.io import find_head, save_head
from specdec.publish.export import export_head
from specdec.serving_engines.registry import ENGINES
from specdec.target.describe import inspect_target
from tests.publish.heads import draft_logits, mapped_head
from tests.tiny import VOCAB, open_target, random_head


@pytest.fixture(scope="module")
def target(target_folder):
    return open_target(target_folder(), "eager")


@pytest.mark.parametrize(
    ("kind", "format"), [("eagle3", "vllm"), ("eagle3", "sglang"), ("eagle3", "trtllm"), ("peagle", "vllm")]
)
def test_an_export_has_both_widths_and_reads_back_also_as_another_trainers(target, tmp_path, kind, format):
    head, out = mapped_head(target, kind=kind).cast(torch.bfloat16).cast(torch.float32), tmp_path / "out"
    save_head(head, tmp_path / "head", torch.float32)
    export_head(tmp_path / "head", out, format)
    config, tensors = json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")
    assert (config["hidden_size"], config["target_hidden_size"]) == (32, 64)
    shapes = {"fc": (32, 192), "fc_norm.0": (64,), "embed_tokens": (VOCAB, 32), "lm_head": (100, 32)}
    assert {name: tensors[f"{name}.weight"].shape for name in shapes} == shapes
    assert torch.equal(draft_logits(find_head(out).load(target)), draft_logits(head))

    foreign = {key: value for key, value in config.items() if key not in ("format", "version", "specdec")}
    (out / "config.json").write_text(json.dumps(foreign))
    assert torch.equal(draft_logits(find_head(out).fitted(target.info).load(target)), draft_logits(head))


def test_a_published_width_is_kept_only_if_it_differs_and_the_kind_can_change_it():
    published = {"architectures": ["LlamaForCausalLMEagle3"], "hidden_size": 64, "target_hidden_size": 64}
    assert "target_hidden_size" not in translate_config(published, "head")
    with pytest.raises(SpecdecError, match="not as wide as its target"):
        translate_config(published | {"speculators_model_type": "eagle1", "hidden_size": 32}, "head")


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_vllm_runs_a_mapped_block_head_and_the_others_say_why_not(target, kind):
    config = mapped_head(target, kind=kind, draft_vocab=None).config
    assert ENGINES["vllm"].unsupported_reason(config, target.info) is None
    for key in ("sglang", "gguf"):
        assert "as wide as its target" in ENGINES[key].unsupported_reason(config, target.info)


@pytest.mark.parametrize("key", ["sglang", "trtllm"])
def test_engines_that_go_by_widths_refuse_the_heads_that_they_would_misread(target, key):
    equally_wide = random_head(target).config.with_provenance(own_embedding=True)
    assert "own embedding" in ENGINES[key].unsupported_reason(equally_wide, target.info)
    as_wide_as_its_inputs = mapped_head(target, hidden_size=192).config
    assert "skips the fusion layer" in ENGINES[key].unsupported_reason(as_wide_as_its_inputs, target.info)


def test_sglang_refuses_a_mapped_head_for_a_target_that_takes_images(target, seeing):
    info = inspect_target(seeing("qwen3_vl"))
    assert "prompt with images" in ENGINES["sglang"].unsupported_reason(mapped_head(target).config, info)
    assert ENGINES["sglang"].unsupported_reason(random_head(target).config, info) is None
