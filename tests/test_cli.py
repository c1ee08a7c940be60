import json
import re
import sys
import threading

import pytest

import specdec
from specdec.support import terminal
from specdec.support.terminal import printable
from specdec.target import load
from tests.tiny import PROMPTS, run_python, write_jsonl


def test_help_imports_nothing_heavy():
    finished = run_python("-X", "importtime", "-m", "specdec", "train", "--help")
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "specdec.cli" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic", "rich"}
    assert "--section.key" in finished.stdout


def test_reading_prompts_imports_no_model_code(tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", [{"prompt": "Why?", "temperature": 0.7}])
    finished = run_python("-X", "importtime", "-m", "specdec", "prompts", log, "--json", tmp_path / "out.json")
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "specdec.prompts.sources" in imported
    assert not imported & {"torch", "transformers", "datasets"}


@pytest.mark.slow
def test_a_log_file_gets_no_library_progress_bar(target_folder, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    finished = run_python("-m", "specdec", "generate", "--target", target_folder(), "--max-new-tokens=2", "Why?")
    assert ("2 tokens" in finished.stderr, "%|" in finished.stderr) == (True, False)


MISTAKES = [
    ("train {recipe} --train.max_step 5", "Unknown recipe key `train.max_step`. Did you mean `train.max_steps`"),
    ("train --bogus.key 1 {recipe}", "Unknown recipe key `bogus`"),
    ("train quickstrat", "llama-3.3-70b/eagle3, quickstart"),
    ("train {recipe} --target.model owner/absent", "owner/absent could not be loaded"),
    ("train {recipe} --target.model {tmp}", "has no config.json"),
    ("train {recipe} --data.prompts {tmp}/blank.jsonl", "has no usable prompt"),
    ("train {recipe} --data.max_length 3", "Raise data.max_length"),
    ("train {recipe} --eval.prompts {tmp}/absent.jsonl", "absent.jsonl does not exist"),
    ("train {recipe} --head.taps [1,8]", "from 0 to 7"),
    ("train {recipe} --output {tmp}/blank.jsonl/run", "Check the path"),
    ("generate --target {llama} " + "x" * 1024, "no room for a completion in the target's context of 1024. Shorten"),
    ("generate --target {llama} --top-p 2 Hi", "top-p is 2.0"),
    ("generate --target {llama} --device tpu Hi", "no device 'tpu'"),
    ("generate --target {head} Hi", "is a draft head"),
    ("generate --target {llama} --drafter mtp Hi", "ships no MTP weights"),
    ("train {recipe} --head.kind peagle --train.depth 11", "at most 10"),
    ("train {recipe} --head.kind mtp --head.layers 2", "head.layers does not apply"),
    ("generate Hi", "Name one with --target"),
    ("generate --target {qwen2} --drafter {head} Hi", "does not fit the target"),
    ("check --target {qwen2} --drafter {head}", "needs layer count 8, not 4"),
    ("eval --drafter {head}/..", "is not a head"),
    ("eval --drafter owner/absent", "neither a folder nor a Hub repository"),
    ("eval --drafter {head} --draft-tokens 0", "draft-tokens is 0"),
    ("eval --drafter {head} --json {tmp}", "is a folder"),
    ("eval --drafter {head} --prompts {tmp}/blank.jsonl", "has no usable prompt"),
]


@pytest.mark.parametrize(("command", "message"), MISTAKES, ids=[command[:50] for command, _ in MISTAKES])
def test_a_mistake_exits_with_status_2_before_any_weights_load(
    cli, recipe, trained, target_folder, tmp_path, monkeypatch, command, message
):
    write_jsonl(tmp_path / "blank.jsonl", [{"prompt": " "}])
    paths = {"llama": target_folder(), "qwen2": target_folder("qwen2"), "head": trained / "head"}
    monkeypatch.setattr(load, "load_hf_model", lambda *_: pytest.fail("weights were loaded"))
    status, output, error = cli(*(word.format(recipe=recipe, tmp=tmp_path, **paths) for word in command.split()))
    assert (status, output) == (2, "")
    assert message in error
    assert not (tmp_path / "run").exists()


def test_generate_prints_only_the_answer_and_colours_drafts_on_a_terminal(cli, trained, monkeypatch):
    arguments = ["generate", "--drafter", trained / "head", "--dtype=float32", "--device=cpu", "--max-new-tokens=30"]
    model = specdec.load(drafter=trained / "head", dtype="float32", device="cpu")
    status, output, error = cli(*arguments, PROMPTS[0])
    assert (status, output) == (0, printable(model.generate(PROMPTS[0], max_new_tokens=30).text) + "\n")
    assert "accept length" in error
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32m" in cli(*arguments, "--draft-tokens=3", PROMPTS[0])[1]


def test_an_interrupt_that_breaks_a_librarys_cleanup_is_still_an_interrupt(cli, monkeypatch):
    def run(arguments):
        try:
            raise KeyboardInterrupt
        finally:
            threading.Lock().release()

    monkeypatch.setattr("specdec.commands.prompts.run", run)
    assert cli("prompts", "builtin")[0] == 130


def test_check_reports_each_kind_of_call_and_the_head(cli, trained):
    status, output, _ = cli("check", "--drafter", trained / "head", "--device=cpu")
    assert status == 0
    assert all(f"{call} calls match" in output for call in ("cached", "branched", "packed"))
    assert "fits this target" in output


def test_prompts_shows_text_as_text_and_writes_the_conversations(cli, tmp_path):
    text = "[bold]\x1b[2J{x}"
    source = write_jsonl(tmp_path / "p.jsonl", [{"question": text}, {"other": 1}])
    status, output, _ = cli("prompts", source, "--json", tmp_path / "p.json")
    assert status == 0
    assert r"[bold]\x1b[2J{x}" in output
    assert json.loads((tmp_path / "p.json").read_text()) == {
        "format": "specdec-prompts",
        "version": 1,
        "conversations": [[{"role": "user", "content": text}]],
        "options": [{}],
        "skipped": {"no prompt column": 1},
    }


def test_text_that_the_locale_lacks_is_spelt_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    path = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "Écris"}])
    assert "\\xc9cris" in run_python("-m", "specdec", "prompts", path).stdout


def test_a_log_file_gets_a_few_whole_lines_of_progress_and_none_for_short_work(capsys, monkeypatch):
    list(terminal.progress_bar(range(3), desc="Short"))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(terminal, "LOGGED_SECONDS", 0)
    with terminal.progress_bar(total=100, desc="Long", miniters=1) as bar:
        for _ in range(4):
            bar.update(12)
            bar.update(13)
    error = capsys.readouterr().err
    assert re.fullmatch(r"(Long: \d+% \[[^\r\n]*\]\n)+", error)
    assert re.findall(r"(\d+)%", error) == ["0", "25", "50", "75", "100"]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_no_remaining_time_is_guessed_for_work_that_finishes_in_bursts(monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    for uneven in (False, True):
        with terminal.progress_bar(total=100, desc="Work", uneven=uneven) as bar:
            bar.update(5)
            assert "5%" in str(bar)
            assert ("<" in str(bar)) != uneven
