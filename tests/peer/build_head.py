"""Run by the Python of an environment that has speculators: save a random head, and that package's logits for a text.

Arguments: the target's folder, the output folder, the kind, and the options as JSON.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel, shift_batch
from speculators.models.peagle import PEagleDraftModel
from speculators.train.cli import create_transformer_layer_config
from speculators.train.data import CollateFn
from transformers import AutoModelForCausalLM

DEPTH, LENGTH, TAPS = 4, 25, [1, 3, 6]


def build(target, out, kind, options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(target)
    vocab, width = model.config.vocab_size, model.config.hidden_size
    block = create_transformer_layer_config(target, hidden_act="silu", **options.pop("block"))
    ids = torch.randperm(vocab)[:100].sort().values
    maps = {"d2t": ids - torch.arange(100), "t2d": torch.isin(torch.arange(vocab), ids)}
    head = {"eagle3": Eagle3DraftModel, "peagle": PEagleDraftModel}[kind].from_training_args(
        block, **maps, **options, verifier_name_or_path=target, draft_vocab_size=100, target_layer_ids=TAPS,
        ttt_steps=DEPTH, num_depths=DEPTH, draft_attn_impl="sdpa",
    )  # fmt: skip
    for parameter in head.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    head.save_pretrained(out)

    tokens = torch.randint(vocab, (LENGTH,))
    hidden = model(tokens[None], output_hidden_states=True).hidden_states
    sample = {
        "hidden_states": torch.cat([hidden[tap][0] for tap in TAPS], -1),
        "input_ids": tokens,
        "verifier_last_hidden_states": hidden[-1][0],
        "loss_mask": torch.ones(LENGTH, dtype=torch.bool),
        "lengths": torch.tensor([LENGTH]),
        "position_ids": torch.arange(LENGTH),
    }
    batch = CollateFn(LENGTH - 1, width, len(TAPS), dtype=torch.float32, preprocess=shift_batch)([sample])
    del batch["error_records"]
    logits, rows = [], []
    head.lm_head.register_forward_hook(lambda module, args, output: logits.append(output[0]))
    if kind == "peagle":
        core = sys.modules[PEagleDraftModel.__module__]
        choose = core.generate_cod_sample_indices
        core.generate_cod_sample_indices = lambda **keys: rows.append(choose(**keys)) or rows[0]
    every_row = {"num_depths": DEPTH, "down_sample_ratio": 1.0} if kind == "peagle" else {"ttt_steps": DEPTH}
    head(**batch, **every_row, loss_config=resolve_loss_config("kl_div", "eager"))
    table = torch.full((DEPTH, LENGTH - 1, 100), torch.nan)
    if kind == "peagle":
        table[rows[0][1], rows[0][0]] = logits[0]
    else:
        table[:] = torch.stack(logits)
    save_file({"tokens": tokens, "logits": table}, Path(out) / "expected.safetensors")


if __name__ == "__main__":
    with torch.no_grad():
        build(*sys.argv[1:4], json.loads(sys.argv[4]))
