"""Rules that hold for some releases of an engine, or for some families. Each was read from that engine's source."""

import json
import shlex

import pytest
import torch

import specdec
from specdec.heads.io import find_head, new_head, save_head
from specdec.publish.push import preview
from specdec.serving_engines.registry import get_engine
from specdec.target.describe import describe_target
from specdec.train.fit.head_init import HeadPlan
from specdec.train.recipe_io import load_recipe
from tests.publish.heads import engine_support
from tests.tiny import open_target, random_head, save_target, tokenizer, write_recipe
from tests.train.runs import command, run


def planned(folder, config, **keys):
    (folder / "config.json").write_text(json.dumps(config))
    info = describe_target(folder)
    keys = {f"head.{key}": value for key, value in {"init": "random", "draft_vocab": None, **keys}.items()}
    return HeadPlan(load_recipe("quickstart", keys), info).config, info


def test_peagle_needs_an_older_vllm_and_every_stage_says_so(cli, recipe, tmp_path):
    head, needs = tmp_path / "run" / "head", "vLLM up to 0.33"
    status, output, error = cli(*command(recipe, head__kind="peagle", train__max_steps=1), "--verbose")
    assert (status, needs in output) == (0, True)
    assert error.index(needs) < error.index("Loaded ")
    status, output, error = cli("export", head, tmp_path / "out", "--format=vllm")
    assert (status, "parallel_drafting" in output, needs in error) == (0, True, True)
    status, _, error = cli("export", head, tmp_path / "new", "--format=vllm==0.36.0")
    assert (status, needs in error, (tmp_path / "new").exists()) == (2, True, False)
    preview(head, "ada/head", out=tmp_path / "published")
    assert f"{needs}:" in (tmp_path / "published" / "README.md").read_text()
    words = command(recipe, head__kind="peagle", train__max_steps=1, head__engines="vllm==0.33")
    status, output, error = cli(*words, "--verbose")
    assert (status, "will not run" in error, f"{needs} can run this setting" in output) == (0, False, True)


@pytest.mark.parametrize(
    ("name", "release"), [("vllm", "0.36"), ("vLLM == 0.33.1", "0.33"), ("vllm==0.9", "0.32"), ("vllm==1.2", "0.36")]
)
def test_a_head_is_checked_against_the_nearest_release(name, release):
    assert get_engine(name).release == release


@pytest.mark.parametrize("name", ["vllm>=0.33", "vllm==new", "tgi", "trtllm==1.2"])
def test_an_engine_that_cannot_be_understood_is_refused(name):
    with pytest.raises(specdec.SpecdecError, match=r"Use one of|Name it as"):
        load_recipe("quickstart", {"head.engines": name})


@pytest.mark.parametrize(("engine", "size", "needed"), [("vllm", 128, "from 0.35"), ("vllm==0.34", 64, "up to 0.34")])
def test_an_mtp_head_has_the_head_size_that_its_vllm_builds(tmp_path, engine, size, needed):
    small = {"model_type": "qwen3", "hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128}
    config, info = planned(tmp_path, small, kind="mtp", engines=engine)
    assert (config.head_dim, get_engine(engine).incompatibilities(config, info)) == (size, [])
    assert get_engine("vllm").release_requirement(config, info) == f"vLLM {needed}"


def test_a_begun_mtp_run_keeps_its_head_size(target_folder, tmp_path):
    recipe = write_recipe(tmp_path, target_folder("qwen3"))
    run(recipe, stage="sample")
    run(recipe, stage="fit", head__kind="mtp", head__engines="vllm==0.33", train__max_steps=1)
    assert find_head(run(recipe, stage="fit", head__kind="mtp", train__max_steps=2) / "head").config.head_dim == 16


@pytest.mark.parametrize(
    ("family", "keys", "engine", "fault"),
    [
        *((family, {}, "vLLM", None) for family in ("minimax_m2", "ministral3", "smollm3", "olmo3", "llama4_text")),
        ("gemma3_text", {}, "SGLang", "lack the residual"),
        ("gemma4_text", {"kind": "dspark"}, "SGLang", "scale DSpark's embeddings"),
        ("gemma4_text", {"kind": "dflash"}, "SGLang", None),
        ("deepseek_v3", {"taps": [3, 30, 58]}, "SGLang", "Start head.taps at 2"),
        ("deepseek_v3", {}, "SGLang", None),
        ("qwen2_moe", {}, "vLLM", None),
    ],
)
def test_each_family_has_the_engines_that_tap_it_rightly(tmp_path, family, keys, engine, fault):
    found = engine_support(*planned(tmp_path, {"model_type": family}, **keys))[engine]
    assert fault in found if fault else found is None


def test_a_family_that_vllm_tapped_late_names_the_first_release(tmp_path):
    assert get_engine("vllm").release_requirement(*planned(tmp_path, {"model_type": "llama"})) is None
    assert "vLLM from 0.35" in get_engine("vllm==0.33").unsupported_reason(
        *planned(tmp_path, {"model_type": "qwen2_moe"})
    )


@pytest.mark.parametrize(
    ("template", "parser"),
    [
        ("{{ tools }}<tool_call>{}", "hermes"),
        ("{{ tools }}<tool_call><function=", "qwen3_coder"),
        ("{{ messages }}", None),
    ],
)
def test_a_target_that_calls_tools_is_served_with_their_parser_and_a_short_head_with_its_context(
    tmp_path, template, parser
):
    target = open_target(save_target("qwen2", tmp_path / "target"), "eager")
    tokenizer(template).save_pretrained(tmp_path / "target")
    short = random_head(target).config.model_copy(update={"max_position_embeddings": 64})
    save_head(new_head(short, target), tmp_path / "head", torch.float32)
    vllm, sglang = (specdec.export_head(tmp_path / "head", tmp_path / name, name) for name in ("vllm", "sglang"))
    assert shlex.split(vllm)[3:-2] == (["--enable-auto-tool-choice", "--tool-call-parser", parser] if parser else [])
    assert ("--tool-call-parser auto" in sglang) == bool(parser)
    assert find_head(tmp_path / "sglang").config.max_position_embeddings == 1024


@pytest.mark.parametrize("kind", ["eagle3", "eagle1", "mtp"])
def test_a_llama_inside_another_model_is_not_taken_for_a_llama(tmp_path, kind):
    """Only llama.cpp, whose converter takes the language model out, and transformers run SmolVLM's head."""
    keys = {"fc_norm": False, "norm_output": False} if kind == "eagle3" else {}
    config = {"model_type": "idefics3", "architectures": ["Idefics3ForConditionalGeneration"]}
    support = engine_support(*planned(tmp_path, config | {"text_config": {"model_type": "llama"}}, kind=kind, **keys))
    assert [title for title, fault in support.items() if fault is None] == ["llama.cpp", "transformers"] * (
        kind == "eagle3"
    )
    assert "for idefics3 targets" in support["vLLM"]


def test_a_target_that_thinks_is_served_with_a_reasoning_parser(tmp_path):
    target = open_target(save_target("qwen2", tmp_path / "target"), "eager")
    template = "{{ messages }}{% if enable_thinking is false %}<think></think>{% endif %}"
    tokenizer(template).save_pretrained(tmp_path / "target")
    save_head(random_head(target), tmp_path / "head", torch.float32)
    vllm, sglang = (specdec.export_head(tmp_path / "head", tmp_path / name, name) for name in ("vllm", "sglang"))
    assert ("--reasoning-parser qwen3" in vllm, "--reasoning-parser auto" in sglang) == (True, True)
