"""Run by the Python of an environment that has speculators: save a random head, and that package's logits for a text.

Arguments: the target's folder, the output folder, the kind, and the options as JSON.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from speculators.losses import resolve_loss_config
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dflash2 import DFlash2DraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel, shift_batch
from speculators.models.peagle import PEagleDraftModel
from speculators.train.cli import create_transformer_layer_config
from speculators.train.data import CollateFn
from transformers import AutoModelForCausalLM

DEPTH, LENGTH, TAPS = 4, 25, [1, 3, 6]
MODELS = {
    "eagle3": Eagle3DraftModel,
    "peagle": PEagleDraftModel,
    "dflash": DFlashDraftModel,
    "dspark": DSparkDraftModel,
    "dflash2": DFlash2DraftModel,
}


def build(target, out, kind, options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(target)
    vocab, width = model.config.vocab_size, model.config.hidden_size
    block = create_transformer_layer_config(target, hidden_act="silu", **options.pop("block"))
    size = vocab if kind == "dflash2" else 100
    ids = torch.randperm(vocab)[:size].sort().values
    maps = {} if size == vocab else {"d2t": ids - torch.arange(size), "t2d": torch.isin(torch.arange(vocab), ids)}
    head = MODELS[kind].from_training_args(
        block, **maps, **options, verifier_name_or_path=target, draft_vocab_size=size, target_layer_ids=TAPS,
        ttt_steps=DEPTH, num_depths=DEPTH, draft_attn_impl="sdpa",
    )  # fmt: skip
    for name, parameter in head.named_parameters():
        # A block head's files leave the embedding to the target, and a whole output layer too.
        shared = "embed_tokens" in name or ("lm_head" in name and size == vocab)
        if not (isinstance(head, DFlashDraftModel) and shared):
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
    tables = (block_logits if isinstance(head, DFlashDraftModel) else unrolled_logits)(head, kind, sample, width)
    save_file({"tokens": tokens, **tables}, Path(out) / "expected.safetensors")


def block_logits(head, kind, sample, width):
    """By depth and anchor. Its anchor is the root's position, which is one more than ours."""
    batch = CollateFn(LENGTH, width, len(TAPS), dtype=torch.float32)([sample])
    del batch["error_records"]
    core, backbone, seen = sys.modules[type(head).__module__], head._backbone_forward, {}
    head._backbone_forward = lambda *arguments, **keys: seen.setdefault("backbone", backbone(*arguments, **keys))
    core.compute_metrics = lambda *arguments, **keys: seen.update(scored=arguments) or (None, None)
    head(**batch, max_anchors=LENGTH)
    size, first = head.block_size, int(not head.config.sample_from_anchor)
    trained, slots = (each.view(-1, size) for each in seen["backbone"][3:])
    real = trained.any(1) & (slots[:, 0] > 0)
    if kind == "dflash2":
        hidden, unary = seen["backbone"][:2]
        previous = head._predecessor_ids(batch["input_ids"], seen["backbone"][4]).view(1, -1)
        candidates, scores = head.candidate_selector.select(unary, hidden, previous)
        outputs = {"logits": torch.full_like(unary, -torch.inf).scatter(-1, candidates, scores)}
    else:
        outputs = {"logits": seen["scored"][0]} | ({"confidence": seen["scored"][2]} if kind == "dspark" else {})
    tables = {}
    for name, output in outputs.items():
        blocks = output.view(len(slots), size, -1)[real, first:]
        tables[name] = torch.full((DEPTH, LENGTH - 1, blocks.shape[2]), torch.nan)
        tables[name][:, slots[real, 0] - 1] = blocks.transpose(0, 1)
    return tables


def unrolled_logits(head, kind, sample, width):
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
    return {"logits": table}


if __name__ == "__main__":
    with torch.no_grad():
        build(*sys.argv[1:4], json.loads(sys.argv[4]))
