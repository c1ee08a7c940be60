"""The benchmarks keep running. Their figures are never asserted here."""

from benchmarks import baseline, gpu


def test_the_baseline_and_generate_are_timed_on_the_same_tokens(target_folder, capsys):
    baseline.main([f"--target={target_folder()}", "--dtype=float32", "--device=cpu", "--limit=2", "--max-new-tokens=5"])
    assert "the same tokens in 2 of 2 answers" in capsys.readouterr().out


def test_the_gpu_command_runs_every_part_offline(capsys):
    assert gpu.main(["--rehearse"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("GPU tests: done", "accept length", "plain steps", "training step"))
