"""Training beside `speculators`, on one run's answers: tokens a second, and the time to reach its accept length.

Run it with the Python of an environment that has both packages. Their trainer needs CUDA, so on a CPU its step is
rebuilt here from their model, collation, loss and optimisers: SDPA attention and the eager loss, uncompiled.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import specdec
from specdec.support.hardware import keep_freed_memory
from specdec.train.data.sampler import bin_by_tokens
from specdec.train.fit.loop import Trainer
from specdec.train.pipeline import Run
from specdec.train.recipe_io import load_recipe, parse_overrides

RECIPE = "smollm2-135m/eagle3"
BATCH_TOKENS, DEPTH = 8192, 3
PACKS = (512, 1024, 2048)
"""Their dense mask grows with the square of a pack, so a batch is accumulated from packs of the fastest length."""
OPTIMIZER = SimpleNamespace(
    **{"optimizer": "muon", "lr": 1e-3, "weight_decay": 0.01, "muon_lr": 1e-3, "muon_momentum": 0.95},
    **{"muon_weight_decay": 0.1, "muon_ns_steps": 5, "muon_adjust_lr_fn": "match_rms_adamw"},
)


class Peer:
    """Their EAGLE-3 with their defaults, on the samples, states, taps and vocabulary of `ours`."""

    def __init__(self, ours: Trainer) -> None:
        from speculators.models.eagle3 import Eagle3DraftModel
        from speculators.train.cli import create_transformer_layer_config
        from speculators.train.optimizers import build_optimizers

        self.packer, self.mixed, head = ours.packer, ours.train_step.mixed, ours.train_step.head
        self.info, self.taps, self.pack = ours.train_step.target.info, head.config.taps, PACKS[0]
        torch.manual_seed(0)
        self.model = Eagle3DraftModel.from_training_args(
            create_transformer_layer_config(self.info.name, 1, "llama", "silu", 2048, []),
            **{"d2t": head.d2t, "t2d": head.t2d, "draft_vocab_size": len(head.target_ids())},
            **{"norm_before_residual": True, "norm_before_fc": True, "norm_output": True, "ttt_steps": DEPTH},
            **{"verifier_name_or_path": self.info.name, "target_layer_ids": list(self.taps), "draft_attn_impl": "sdpa"},
        ).float()
        self.model.verifier_norm = torch.nn.Identity()  # Our stored final state has been through it.
        self.optimizers = build_optimizers(self.model, OPTIMIZER)

    def _packs(self, batch: list[int]) -> Iterator[dict[str, Any]]:
        from speculators.models.eagle3 import shift_batch
        from speculators.train.data import CollateFn

        width, dtype = self.info.hidden_size, torch.bfloat16 if self.mixed else torch.float32
        for numbers in bin_by_tokens(batch, self.packer.lengths.tolist(), self.pack):
            rows, samples = [], {number: self.packer.samples[number] for number in numbers}
            for number, states in self.packer.fetch(samples, torch.device("cpu")).items():
                tokens, mask = (part[:-1] for part in samples[number][:2])
                row = {"hidden_states": states[:, :-width], "verifier_last_hidden_states": states[:, -width:]}
                row |= {"input_ids": tokens.long(), "loss_mask": mask, "lengths": torch.tensor([len(tokens)])}
                rows.append(row | {"position_ids": torch.arange(len(tokens))})
            unpadded = sum(len(row["input_ids"]) - 1 for row in rows)
            pack = CollateFn(unpadded, width, len(self.taps), dtype=dtype, preprocess=shift_batch)(rows)
            yield {name: value for name, value in pack.items() if name != "error_records"}

    def step(self, batch: list[int], rate: float) -> None:
        from speculators.losses import resolve_loss_config

        packs = list(self._packs(batch))
        supervised = sum(pack["loss_mask"].sum() for pack in packs)
        for pack in packs:
            with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
                _, loss, _ = self.model(**pack, ttt_steps=DEPTH, loss_config=resolve_loss_config("kl_div", "eager"))
            (loss * pack["loss_mask"].sum() / supervised).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = OPTIMIZER.lr * rate
            optimizer.step()
            optimizer.zero_grad()


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def compare_speed(ours: Trainer, steps: int) -> int:
    """Returns their fastest pack length."""
    peer, batches, by_pack = Peer(ours), ours.sampler.batches(0), {}
    first = next(batches)
    ours.train_step.step(first, 0, 0.0)
    peer.step(first[:2], 0.0)
    for peer.pack in PACKS:
        by_pack[peer.pack] = seconds(peer.step, first, 0.0)
    peer.pack = min(by_pack, key=by_pack.__getitem__)
    tokens, own, theirs = 0, 0.0, 0.0
    for step, batch in zip(range(steps), batches, strict=False):
        tokens += ours.packer.anchors_in(batch)
        own, theirs = own + seconds(ours.train_step.step, batch, step, 1e-3), theirs + seconds(peer.step, batch, 1.0)
    print(
        f"Answer tokens a second: specdec {tokens / own:.0f}, speculators {tokens / theirs:.0f} in packs of {peer.pack}"
    )
    print(f"Ratio {theirs / own:.2f}x; the goal is 1.5x", flush=True)
    return peer.pack


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags override the recipe.", allow_abbrev=False)
    parser.add_argument("samples", help="a run folder with answers of SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/peer"))
    parser.add_argument("--timed-steps", type=int, default=4)
    parser.add_argument("--steps", type=int, default=50, help="of their training run, which sets the time")
    parser.add_argument("--limit", type=int, help="of the builtin prompts that both heads are measured on")
    arguments, overrides = parser.parse_known_args(argv)
    keep_freed_memory()
    keys = {"data.samples": arguments.samples, "data.limit": None, "target.device": "cpu"} | parse_overrides(overrides)
    alike = {"train.batch_tokens": BATCH_TOKENS, "train.depth": DEPTH, "train.keep_ratio": 1, "train.muon_steps": 5}
    run = Run(load_recipe(RECIPE, keys | alike | {"output": arguments.output / "speed"}), ("collect",))
    run.execute()
    ours = run.trainer()
    pack = compare_speed(ours, arguments.timed_steps)

    peer, spent = Peer(ours), 0.0
    peer.pack = pack
    for step, batch in zip(range(arguments.steps), ours.sampler.batches(0), strict=False):
        spent += seconds(peer.step, batch, 1 - step / arguments.steps)
    peer.model.save_pretrained(arguments.output / "speculators")
    keys |= {"output": arguments.output / "specdec", "train.max_minutes": spent / 2 / 60}
    specdec.run_recipe(RECIPE, keys, "fit")
    heads = [arguments.output / "speculators", arguments.output / "specdec" / "head"]
    report = specdec.evaluate(None, heads, "builtin:chat+math+code", limit=arguments.limit, batch_size=30, device="cpu")
    for name, time_, result in zip(("speculators", "specdec"), (spent, spent / 2), report.results, strict=True):
        print(f"{name:<12} accept length {result.accept_length:.2f} after {time_ / 60:.1f} minutes")


if __name__ == "__main__":
    main()
