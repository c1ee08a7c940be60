import json

import pytest
import torch

from specdec import SpecdecError
from specdec.ops import attention
from specdec.ops.attention import Scoring
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.target import hf_body
from specdec.target.check import compare_with_hf
from specdec.target.describe import inspect_target
from specdec.target.fused_body import FusedBody
from tests.tiny import FAMILIES, open_target, random_prompts, save_target, stock_model


@pytest.mark.parametrize("mode", ["tuned", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_each_tap_and_the_logits_are_the_stock_models(target_folder, family, mode, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    target, model = open_target(target_folder(family), mode), stock_model(target_folder(family))
    prompts, taps = random_prompts([21, 1, 9]), (0, 1, 3)
    attend = PackedAttention([Segment(len(prompt)) for prompt in prompts], target.device)
    tokens = torch.tensor([[token for prompt in prompts for token in prompt]])
    features, final = target(tokens, attend.positions, attend, taps)
    outputs = [model(torch.tensor([prompt]), output_hidden_states=True, use_cache=False) for prompt in prompts]
    expected = torch.cat([torch.cat([output.hidden_states[tap] for tap in taps], -1) for output in outputs], 1)
    torch.testing.assert_close(features, expected, atol=2e-4, rtol=1e-4)
    logits = torch.cat([output.logits for output in outputs], 1)
    torch.testing.assert_close(target.logits(final), logits, atol=2e-4, rtol=1e-4)
    ids = torch.tensor([3, 17, 200])
    torch.testing.assert_close(target.output.restricted(ids)(final), logits[..., ids], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes_the_check_in_bfloat16(target_folder, family):
    assert all(each.passed for each in compare_with_hf(open_target(target_folder(family), dtype="bfloat16")))


def test_llama_like_targets_are_fused_unless_eager_is_asked_for(target_folder):
    assert isinstance(open_target(target_folder()).body, FusedBody)
    assert not isinstance(open_target(target_folder(), "eager").body, FusedBody)


@pytest.mark.parametrize(("family", "feature"), [("phi3", "window"), ("gemma2", "softcap"), ("gpt_oss", "sinks")])
def test_loading_refuses_a_target_whose_attention_we_get_wrong(target_folder, family, feature, monkeypatch):
    monkeypatch.setattr("specdec.target.model.can_fuse", lambda info: False)
    monkeypatch.setattr(hf_body, "Scoring", lambda *values: Scoring(*values)._replace(**{feature: None}))
    with pytest.raises(SpecdecError, match=rf"\({family}\) is not supported: our logits differ"):
        open_target(target_folder(family))


def test_loading_refuses_a_target_whose_taps_are_not_its_hidden_states(target_folder, monkeypatch):
    forward = hf_body.HFBody.forward

    def one_layer_early(body, tokens, positions, attend, taps, *rest):
        return forward(body, tokens, positions, attend, tuple(tap - (tap == 2) for tap in taps), *rest)

    monkeypatch.setattr(hf_body.HFBody, "forward", one_layer_early)
    for dtype in ("float32", "bfloat16"):
        with pytest.raises(SpecdecError, match=r"our hidden states differ .*\(auxiliary hidden states by"):
            open_target(target_folder("phi3"), dtype=dtype)


def test_the_check_exercises_a_window_far_longer_than_itself(tmp_path, monkeypatch):
    folder = save_target("phi3", tmp_path, sliding_window=500)
    assert open_target(folder).windows == (500,) * 4
    monkeypatch.setattr(hf_body, "Scoring", lambda *values: Scoring(*values)._replace(window=None))
    with pytest.raises(SpecdecError, match="our logits differ"):
        open_target(folder)


def test_the_check_exercises_chunks_far_longer_than_itself(tmp_path, monkeypatch):
    folder = save_target("llama4_text", tmp_path, attention_chunk_size=500)
    assert open_target(folder).windows == (500, None) * 2
    monkeypatch.setattr(hf_body, "Scoring", lambda *values: Scoring(*values)._replace(chunked=False))
    with pytest.raises(SpecdecError, match="our logits differ"):
        open_target(folder)


def test_a_window_that_the_family_ignores_is_ignored(tmp_path):
    assert not any(open_target(save_target("llama", tmp_path, sliding_window=3)).windows)


@pytest.mark.parametrize("family", ["jamba", "mamba", "t5", "vit"])
def test_other_architectures_are_refused_by_name_from_their_config(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(SpecdecError, match=rf"\({family}\) is not supported: .* Choose a target"):
        inspect_target(tmp_path)


@pytest.mark.parametrize(("family", "changes"), [("bloom", {}), ("bert", {})])
def test_models_that_would_ignore_our_masks_are_refused_by_name(tmp_path, family, changes):
    with pytest.raises(SpecdecError, match=rf"\({family}\) is not supported"):
        open_target(save_target(family, tmp_path, **changes))


def test_longrope_is_decoded_only_as_far_as_its_frequencies_hold(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    target = open_target(save_target("phi3", tmp_path, rope_parameters=rope, original_max_position_embeddings=64))
    assert target.max_model_len == 64
    assert "RoPE" in target.host_read


def test_other_weights_in_the_same_folder_are_another_revision(tmp_path):
    first = inspect_target(save_target("qwen2", tmp_path)).revision
    assert inspect_target(save_target("qwen2", tmp_path)).revision == first
    assert inspect_target(save_target("qwen2", tmp_path, seed=1)).revision != first
