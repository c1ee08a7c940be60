"""The main job on a target that needs no download: a small Llama, first trained here on Python's standard library.

The head is measured on files that neither it nor the target has seen. Answers are sampled, since a small model's greedy
ones loop, which flatters a head.
"""

import argparse
import random
import sysconfig
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import specdec
from benchmarks.figures import record
from specdec.ops.attention import varying_shapes
from specdec.report.text import environment_line
from specdec.support.hardware import pick_device
from specdec.support.terminal import progress_messages
from tests.tiny import tokenizer, write_jsonl

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
"""The target just continues its prompt."""
TEMPERATURE, PROMPT_CHARACTERS, PEAK_LR = 0.7, 400, 1.5e-3


class Size(NamedTuple):
    files: int | None
    vocabulary: int
    width: int
    layers: int
    context: int
    minutes: float
    """For training the target, and again for the head."""
    answers: int
    new_tokens: int


FULL, TINY = Size(None, 4096, 768, 8, 512, 0.75, 4096, 256), Size(20, 300, 64, 2, 384, 0.01, 16, 8)


def library_texts() -> list[str]:
    """Some Pythons leave out the library's own tests, so all do here."""
    root = Path(sysconfig.get_path("stdlib"))
    files = [p for p in sorted(root.rglob("*.py")) if not {"site-packages", "test"} & set(p.relative_to(root).parts)]
    random.Random(0).shuffle(files)
    texts = (path.read_text("utf-8", errors="replace") for path in files)
    return [text for text in texts if len(text) > 4 * PROMPT_CHARACTERS]


def train_target(texts: list[str], size: Size, device: torch.device, folder: Path) -> None:
    words = tokenizer(TEMPLATE).train_new_from_iterator(texts, size.vocabulary, show_progress=False)
    tokens = torch.tensor([token for ids in words(texts)["input_ids"] for token in (*ids, words.eos_token_id)])
    windows, heads = tokens.to(device).unfold(0, size.context, 1), size.width // 32
    config = LlamaConfig(
        **{"vocab_size": len(words), "hidden_size": size.width, "intermediate_size": 3 * size.width},
        **{"num_hidden_layers": size.layers, "num_attention_heads": heads, "num_key_value_heads": heads // 2},
        **{"max_position_embeddings": size.context, "eos_token_id": words.eos_token_id, "use_cache": False},
    )
    model, on_gpu = LlamaForCausalLM(config).to(device), device.type == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=on_gpu)
    start, spent = time.perf_counter(), 0.0
    while spent < 1:
        optimizer.param_groups[0]["lr"] = PEAK_LR * min(0.01 + spent / 0.1, 1 - spent)
        batch = windows[torch.randint(len(windows), (64 if on_gpu else 2,), device=device)]
        with varying_shapes(device), torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        spent = (time.perf_counter() - start) / (60 * size.minutes)
    record("the target's last training loss", loss.item(), "nats a token")
    model.save_pretrained(folder)
    words.save_pretrained(folder)


def write_prompts(path: Path, texts: list[str], count: int) -> Path:
    """Stretches from anywhere in the texts."""
    luck = random.Random(0)
    places = [(text, luck.randrange(len(text) // 2)) for text in luck.choices(texts, list(map(len, texts)), k=count)]
    return write_jsonl(path, [{"prompt": text[start : start + PROMPT_CHARACTERS]} for text, start in places])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try this command on a CPU")
    tiny = parser.parse_args(argv).tiny
    size, device = (TINY, pick_device("cpu")) if tiny else (FULL, pick_device("cuda"))
    texts = library_texts()[: size.files]
    unseen, seen = texts[: len(texts) // 10], texts[len(texts) // 10 :]
    torch.manual_seed(0)
    with TemporaryDirectory() as name, progress_messages():
        folder = Path(name)
        train_target(seen, size, device, folder / "target")
        keys = {
            "output": folder / "run",
            "target.model": folder / "target",
            "target.device": "cpu" if tiny else "auto",
            "data.prompts": write_prompts(folder / "train.jsonl", seen, size.answers),
            "data.max_new_tokens": size.new_tokens,
            "data.temperature": TEMPERATURE,
            "data.features": "online",
            "train.epochs": None,
            "train.max_minutes": size.minutes,
            "train.batch_tokens": 512 if tiny else 8192,
            "train.lr": 3e-3,
            "eval.prompts": write_prompts(folder / "eval.jsonl", unseen, 2 if tiny else 32),
            "eval.max_new_tokens": size.new_tokens,
            "eval.temperature": TEMPERATURE,
        }
        report = specdec.run_recipe("llama-3.1-8b/eagle3", keys)
    assert report is not None and report.training is not None
    result = report.results[0]
    record("hardware", environment_line(report.environment))
    record("the head's training", report.training["steps"], "steps")
    record("accept length at 5 drafts", result.accept_length)
    record("speedup at batch 1", result.speedup, "times")


if __name__ == "__main__":
    main()
