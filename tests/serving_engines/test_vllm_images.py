"""A tiny Qwen3-VL and its head, in a real vLLM. That environment needs torchvision."""

import json
import shlex
import sys
import time
from pathlib import Path
from statistics import harmonic_mean

import httpx
import pytest

import specdec
from specdec.clients.counters import Counters
from specdec.server.worker import WATCH_SECONDS
from tests.images.test_training import recipe_with_images
from tests.images.tiny import SEEING, asking, png, save_seeing
from tests.prompts.samples import TOOLS
from tests.serving_engines.servers import VLLM_ENVIRONMENT, serving
from tests.serving_engines.test_vllm import INTERPRETED, ON_A_CPU, PYTHON, engine
from tests.tiny import write_jsonl

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON")]

LENGTH, DRAFTS = 25, 3
TOKENS = {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
TOKENS |= {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
MARK = "<|vision_start|><|image_pad|><|vision_end|>"
WITH_TOOLS = (
    "{% if tools %}<turn>system\n{{ tools | tojson }}<end>{% endif %}{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>"
    "{% endfor %}<turn>assistant"
)
FUNCTION = {"name": "tide", "arguments": '{"port": "Brest"}'}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "high"}
WITHOUT_IMAGES = range(400, 424, 2)
"""After an image, a stock vLLM on a CPU gives the head other positions, so only its tokens are ours there."""


@pytest.fixture
def target(tmp_path, monkeypatch):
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
    return target


def test_vllm_gives_our_tokens_and_accept_length_after_an_image(target, tmp_path):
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


def request(number):
    """Half have an image, a third have tools, and a sixth hold a call and its result."""
    words = f"Why {number}?"
    body = {"messages": asking(png(number // 4), words) if number % 2 else asking(words)}
    body |= {"tools": TOOLS} if number % 3 == 0 else {}
    body["messages"] += [CALL, RESULT] if number % 6 == 0 else []
    return body | {"temperature": 0, "max_tokens": LENGTH, "return_token_ids": True}


def answers(url, numbers):
    """Each answer's tokens, and the server's accept length over them."""
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
        before = Counters.parse(client.get("/metrics").text)
        replies = [client.post("/v1/chat/completions", json=request(number)) for number in numbers]
        totals = Counters.parse(client.get("/metrics").text).since(before).totals
    assert [each.text for each in replies if each.is_error] == []
    return [each.json()["choices"][0]["token_ids"] for each in replies], 1 + totals["accepted"] / totals["rounds"]


def test_the_whole_job_from_a_log_with_tools_and_images_to_vllm(cli, target, tmp_path):
    (target / "chat_template.jinja").write_text(WITH_TOOLS.replace("MARK", MARK))
    log, run, fresh = (
        write_jsonl(tmp_path / "traffic.jsonl", map(request, range(60))),
        tmp_path / "run",
        tmp_path / "fresh",
    )

    def succeeds(*words):
        status, output, error = cli(*words)
        assert status == 0, error
        return output

    keys = ["--data.limit=60", "--train.max_steps=8", "--target.dtype=float32"]
    assert "Verdict for held-out" in succeeds(
        "train", target, "--minutes=2", "--data.prompts", log, "--output", run, *keys
    )
    (logs := tmp_path / "logs").mkdir()
    refresh = ["refresh", run / "head", "--prompts", logs, "--output", fresh, "--target.dtype=float32"]
    succeeds(*refresh)
    serve = [sys.executable, "-m", "specdec", "serve", "--drafter", fresh / "current", "--dtype=float32"]
    with serving([*serve, f"--draft-tokens={DRAFTS}", "--log", logs / "log.jsonl"], tmp_path / "ours.log") as url:
        answers(url, range(100, 400))
        tokens, before = answers(url, range(400, 412))
        assert "Promoted" in succeeds(*refresh, "--minutes=1", "--train.lr=1e-2")
        time.sleep(2 * WATCH_SECONDS)
        again, after = answers(url, range(400, 412))
        _, on_text = answers(url, WITHOUT_IMAGES)
    assert (again, after > before) == (tokens, True)

    command = succeeds("export", fresh / "current", tmp_path / "out", "--format=vllm", f"--draft-tokens={DRAFTS}")
    words = [Path(PYTHON).with_name("vllm"), *shlex.split(command)[1:], *ON_A_CPU]
    words += ["--limit-mm-per-prompt", '{"image": 1, "video": 0}']
    with serving(words, tmp_path / "vllm.log", VLLM_ENVIRONMENT) as url:
        (theirs, _), (_, length) = answers(url, range(400, 412)), answers(url, WITHOUT_IMAGES)
    assert (theirs, length) == (tokens, pytest.approx(on_text, rel=0.03))
    assert "model.safetensors" in succeeds("push", fresh / "current", "owner/head", "--dry-run")
