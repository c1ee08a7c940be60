"""The benchmarks keep running. Their figures are never asserted here."""

import pytest

from benchmarks import acceptance, answers, baseline, defaults, drafters, gpu, kinds
from specdec.heads.io import find_head
from tests.tiny import KINDS
from tests.train.runs import run


@pytest.mark.parametrize("drafter", [[], ["--drafter=ngram"], ["--drafter=model:{}"]])
def test_the_baseline_and_generate_are_timed_on_the_same_tokens(target_folder, capsys, drafter):
    setting = ["--target={}", "--dtype=float32", "--device=cpu", "--limit=2", "--max-new-tokens=5", *drafter]
    baseline.main([word.format(target_folder()) for word in setting])
    assert "the same tokens in 2 of 2 answers" in capsys.readouterr().out


def test_answering_is_compared_with_generate(target_folder, capsys):
    answers.main([f"--target={target_folder()}", "--count=3", "--batch-size=2", "--max-new-tokens=4"])
    assert "Ratio" in capsys.readouterr().out


def test_every_drafter_is_timed(trained, capsys):
    drafters.main([f"--head={trained / 'head'}", "--cases", "editing", "creative", "--limit=1", "--max-new-tokens=4"])
    assert capsys.readouterr().out.count("accept length") == len(drafters.BEST + drafters.EVERY)


def test_acceptance_is_given_with_and_without_loops(trained, capsys):
    acceptance.main([f"--head={trained / 'head'}", "--limit=2", "--max-new-tokens=4"])
    assert capsys.readouterr().out.count("2 answers") == 4
    assert acceptance.loops([*range(40), *[7, 8, 9] * 12])
    assert not acceptance.loops([*range(40), *range(12)])


def test_variants_of_the_defaults_train_and_are_judged(recipe, target_folder, tmp_path, capsys):
    keys = [f"--target.model={target_folder()}", "--head.taps=[1,3,5]", "--train.max_steps=1"]
    variants = ["--variants", "hybrid LK loss", defaults.FROM_TARGET]
    defaults.main([str(run(recipe, stage="sample")), f"--output={tmp_path / 'out'}", *keys, *variants])
    assert capsys.readouterr().out.count("accept length") == 2


def test_the_gpu_command_runs_every_part_offline(capsys):
    assert gpu.main(["--rehearse"]) == 0
    output = capsys.readouterr().out
    assert all(
        part in output
        for part in ("GPU tests: done", "accept length", "plain steps", "peagle drafting", "training step")
    )


def test_the_kinds_are_compared_on_the_same_samples(target_folder, tmp_path, capsys):
    keys = [f"--target.model={target_folder()}", "--data.limit=4", "--data.max_new_tokens=6", "--train.max_steps=1"]
    kinds.main(
        [
            f"--output={tmp_path}",
            "--limit=1",
            "--max-new-tokens=4",
            "--draft-tokens",
            "1",
            "3",
            "--dflash.head.layers=1",
            *keys,
        ]
    )
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-10:]]
    assert rows == [[kind, size] for kind in KINDS for size in "13"]
    assert [find_head(tmp_path / kind / "head").config.num_hidden_layers for kind in KINDS[3:]] == [1, 2]
    assert [path.parts[-3] for path in tmp_path.glob("*/features/*.bin")] == ["answers"]
    assert [path.parts[-3] for path in tmp_path.glob("*/samples/00000.safetensors")] == ["answers"]
