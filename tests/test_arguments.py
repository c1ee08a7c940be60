"""A mistyped argument is refused at once, with a suggestion, and the help shows real keys."""

import pytest

from specdec.cli import main, parse_arguments
from specdec.commands import COMMANDS
from specdec.commands.options import ENGINE_NAMES
from specdec.commands.train_help import COMMON_KEYS
from specdec.drafters.names import KNOWN_NAMES, require_plausible_drafter
from specdec.drafters.parse import TRAINING_FREE
from specdec.heads.io import NATIVE
from specdec.serving_engines.registry import ENGINES
from specdec.support.hub import REFERENCE
from specdec.train.recipe import recipe_keys
from specdec.train.recipe_io import override_problem
from tests.tiny import run_python

TYPOS = {
    "trian a/b": "Did you mean `train`?",
    "train a/b --minuets 5": "Did you mean `--minutes`?",
    "train --dryrun a/b": "Did you mean `--dry-run`?",
    "train a/b --stage fitt": "Did you mean `fit`?",
    "train a/b --prompts p.jsonl": "Did you mean `data.prompts` or `eval.prompts`?",
    "train a/b --data.promts p.jsonl": "Did you mean `data.prompts`?",
    "train a/b --trian.lr=1": "Did you mean `train.lr`?",
    "train a/b --train.max-steps 1": "Did you mean `train.max_steps`?",
    "train a/b --ouput run": "Did you mean `output`?",
    "train a/b --chat-options a=b": "Did you mean `--chat-option`?",
    "train a/b --train.lr fast": "`train.lr` cannot be 'fast'",
    "train qwen3-8b/mtp --train.lr fast": "`train.lr` cannot be 'fast'",
    "train a/b --head.kind eagel3": "Did you mean `eagle3`?",
    "train a/b --head.engines [vllm,sglagn]": "Did you mean `sglang`?",
    "train a/b --target x": "such as `target.model`",
    "refresh head --output o --prompts p --train.lr fast": "`train.lr` cannot be 'fast'",
    "train quickstrat": "Did you mean `quickstart`?",
    "refresh head --output o --train.lrr 1": "Did you mean `train.lr`?",
    "eval --drafter ngram --batch_size 4": "Did you mean `--batch-size`?",
    "eval --drafter ngram -limit 4": "Did you mean `--limit`?",
    "eval --drafter ngram --engine vlm": "Did you mean `vllm`?",
    "eval --drafter ngrams:map-k": "Did you mean `ngram`?",
    "serve --drafter reference+sufix": "Did you mean `suffix`?",
    "generate --drafter checkpoints/absent/head Hi": "There is no folder checkpoints/absent/head",
    "export head out --fromat vllm": "Did you mean `--format`?",
    "export head out --format sglagn": "Did you mean `sglang`?",
    "generate --dtype bf16 Hi": "Did you mean `bfloat16`?",
    "generate Why not": "'not' is one too many",
    **{f"{command} --verbos": "Did you mean `--verbose`?" for command in COMMANDS},
}
REFUSE_ALL = """
import sys
from specdec.cli import main
for line in sys.argv[1:]:
    main(line.split())
    if {"torch", "transformers"} & sys.modules.keys():
        sys.exit(f"{line} was slow")
"""


@pytest.mark.parametrize("line", TYPOS)
def test_a_typo_is_refused_in_one_line_with_a_suggestion(cli, line):
    status, output, error = cli(*line.split())
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert TYPOS[line] in error


def test_no_typo_waits_for_torch():
    finished = run_python("-c", REFUSE_ALL, *TYPOS)
    assert (finished.returncode, finished.stderr.count("error: ")) == (0, len(TYPOS)), finished.stderr[-300:]


def test_what_only_looks_like_a_typo_is_taken():
    assert parse_arguments(["generate", "--this is a prompt"]).command == "generate"
    assert parse_arguments(["generate", "--", "--prompt"]).command == "generate"
    assert parse_arguments(["-v", "train", "--output", "train", "a/b"]).overrides == ["--output", "train"]
    engines = ["TensorRT-LLM", "LM Studio", "llama.cpp", "vLLM==0.33", *ENGINES]
    assert parse_arguments(["eval", "--engine", *engines]).engine == engines
    assert tuple(ENGINES) == ENGINE_NAMES


def test_a_drafter_that_only_looks_mistyped_is_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("ngrams", "runs/c++/head", "runs/a:b/model"):
        (tmp_path / folder).mkdir(parents=True)
    names = ["ngrams", "runs/c++/head+suffix", "runs/a:b/model:mtp", "a/ngrams", "a/b:c/d", "suffix:cache=/a/b/c"]
    for name in names:
        require_plausible_drafter(name)
    assert {*KNOWN_NAMES} == {*TRAINING_FREE, NATIVE, REFERENCE}


def test_the_help_shows_the_common_keys_and_leads_to_the_others(capsys):
    assert [override_problem(flag.split()[0]) for flag in COMMON_KEYS] == [None] * len(COMMON_KEYS)
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    shown = capsys.readouterr().out
    assert all(flag in shown for flag in ("--data.prompts", "--head.init", "--target.adapter", "--list-keys"))
    with pytest.raises(SystemExit):
        main(["train", "--list-keys"])
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("--")]
    assert listed == [f"--{key}" for key in recipe_keys()]
