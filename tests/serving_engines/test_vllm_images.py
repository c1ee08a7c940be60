"""A tiny Qwen3-VL and its head, in a real vLLM. That environment needs torchvision."""

import json
from statistics import harmonic_mean

import pytest

import specdec
from tests.images.test_training import recipe_with_images
from tests.images.tiny import SEEING, asking, png, save_seeing
from tests.serving_engines.servers import VLLM_ENVIRONMENT
from tests.serving_engines.test_vllm import INTERPRETED, PYTHON, engine

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON")]

LENGTH, DRAFTS = 25, 3
TOKENS = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
TOKENS |= {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
MARK = "<|vision_start|><|image_pad|><|vision_end|>"


def test_vllm_gives_our_tokens_and_accept_length_after_an_image(tmp_path, monkeypatch):
    # vLLM knows Qwen's tokens by name, reads the normalisation from the file, and takes no smaller heads on a CPU.
    _, whole, pixels, processor, *_ = SEEING["qwen3_vl"]
    pixels = pixels | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "rescale_factor": 1 / 255}
    pixels |= {"do_normalize": True, "do_rescale": True}
    axes = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = {"head_dim": 32, "rope_parameters": axes}
    monkeypatch.setitem(SEEING, "qwen3_vl", (text, whole, pixels, processor, TOKENS, MARK))
    save_seeing("qwen3_vl", target := tmp_path / "target")
    video = pixels | {"video_processor_type": "Qwen3VLVideoProcessor"}
    (target / "video_preprocessor_config.json").write_text(json.dumps(video))
    asked = [(png(seed), "Why?") for seed in range(6)]
    keys = {"data.temperature": 0, "data.validation": 0, "data.max_new_tokens": LENGTH, "train.max_steps": 60}
    keys |= {"train.batch_tokens": 4096, "train.lr": 2e-2, "train.greedy_weight": 1, "head.draft_vocab": 250}
    for stage in ("sample", "fit"):
        specdec.run_recipe(recipe_with_images(tmp_path, target, asked), keys, stage)

    model = specdec.load(drafter=tmp_path / "run" / "head", dtype="float32", device="cpu")
    ours = model.generate_batch([asking(*parts) for parts in asked], max_new_tokens=LENGTH, draft_tokens=DRAFTS)
    prompts = []
    for number, (image, words) in enumerate(asked):
        (path := tmp_path / f"{number}.png").write_bytes(image)
        prompts.append({"text": f"<turn>user\n{MARK}{words}<end><turn>assistant", "image": str(path)})
    command = specdec.export_head(tmp_path / "run" / "head", tmp_path / "out", draft_tokens=DRAFTS)
    command += """ --limit-mm-per-prompt '{"image": 1, "video": 0}'"""
    # The second model runner is the default on GPUs. The first gives a head the target's three-axis positions.
    with engine(tmp_path, VLLM_ENVIRONMENT | INTERPRETED) as vllm:
        (theirs,) = vllm(command, prompts, {"temperature": 0, "max_tokens": LENGTH, "repeats": 1})
    length = harmonic_mean(each.accept_length for each in ours)
    print(f"\n{theirs['accept_length']:.3f} in vLLM, {length:.3f} ours")
    assert theirs["tokens"] == [each.token_ids for each in ours]
    assert (theirs["accept_length"], length > 1.5) == (pytest.approx(length, rel=0.03), True)
