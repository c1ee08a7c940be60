"""Fine-tune a target, see what its base's head loses on it, and what a few minutes of training win back.

SOLVED is a JSONL file with a `question` and an `answer` in each row, as GSM8K has. Its first rows fine-tune every
weight of the target, and its last are the unseen prompts. The head trains on the fine-tune's completions of PROMPTS.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import specdec
from tests.tiny import write_jsonl

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_STEP = 4
IGNORED_LABEL = -100


def fine_tune(rows: list[dict[str, str]], learning_rate: float, folder: Path) -> None:
    """Train the base model for one epoch on the rows' answers, and save it."""
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    for number, row in enumerate(rows, 1):
        messages = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answer = [*tokenizer.encode(row["answer"]), tokenizer.eos_token_id]
        labels = [IGNORED_LABEL] * len(prompt) + answer
        model(torch.tensor([prompt + answer]), labels=torch.tensor([labels])).loss.backward()
        if number % ROWS_PER_STEP == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def accept_lengths(target: str | Path, heads: list[str], prompts: Path) -> list[float]:
    """Return each head's greedy accept length at 4 drafts."""
    report = specdec.evaluate(target, heads, prompts=prompts, draft_tokens=4, batch_size=32, acceptance_only=True)
    return [result.accept_length for result in report.acceptance if result.draft_tokens == 4]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solved", type=Path)
    parser.add_argument("prompts")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/fine-tune"))
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--unseen", type=int, default=40)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--minutes", type=float, default=3)
    arguments = parser.parse_args(argv)
    rows = [json.loads(line) for line in arguments.solved.read_text("utf-8").splitlines()]
    target = arguments.output / "target"
    if not target.exists():
        fine_tune(rows[: arguments.rows], arguments.lr, target)
    unseen_rows = [{"prompt": row["question"]} for row in rows[-arguments.unseen :]]
    unseen = write_jsonl(arguments.output / "unseen.jsonl", unseen_rows)
    run = arguments.output / "run"
    specdec.train_head(target, minutes=arguments.minutes, prompts=arguments.prompts, output=run)
    (on_base,) = accept_lengths(BASE, ["reference"], unseen)
    before, after = accept_lengths(target, ["reference", str(run / "head")], unseen)
    print(
        f"The base's head: {on_base:.2f} on the base, and {before:.2f} on the fine-tune. After training: {after:.2f}."
    )
    print(f"That wins back {(after - before) / (on_base - before):.0%} of the loss.")


if __name__ == "__main__":
    main()
