"""The command that `export` prints, in a real llama-server. LLAMA_CPP is a checkout with build/bin/llama-server."""

import json
import os
import shlex
from pathlib import Path

import gguf
import pytest

import specdec
from specdec import export_head
from specdec.support.hub import fetch
from tests.serving_engines.conftest import evaluate_server
from tests.serving_engines.servers import serving
from tests.serving_engines.subjects import DRAFTS, GIVEN, Subject, save_learnable_hybrid, tiny_heads_only, train
from tests.tiny import run_python

CHECKOUT = os.environ.get("LLAMA_CPP")
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not CHECKOUT, reason="needs LLAMA_CPP")]

# Built with gcc 12, llama.cpp's AMX kernel for repacked Q8_0 weights stops at an illegal instruction.
ON_A_CPU = shlex.split("--ctx-size 1024 --parallel 1 --threads 1 --offline --no-repack")
# llama.cpp's converter knows tokenizers by their hashes, so it is told how to treat the tiny target's.
CONVERT_TINY = """
import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion.llama import LlamaModel
from conversion.qwen import Qwen3NextModel
for model in (LlamaModel, Qwen3NextModel):
    model.get_vocab_base_pre = lambda *_: "gpt-2"
    model.set_vocab = lambda self: (self._set_vocab_gpt2(), self.gguf_writer.add_token_merges(["< s"]))
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def plain(subject, tmp_path_factory):
    """The head, its target as llama.cpp's own converter writes it, and a server of that target alone."""
    head, folder = subject("given" if GIVEN else "plain"), tmp_path_factory.mktemp("llama")
    converter = [Path(CHECKOUT, "convert_hf_to_gguf.py")] if GIVEN else ["-c", CONVERT_TINY, CHECKOUT]
    source = fetch(head.target, ["*.json", "*.txt", "*.safetensors"], "target")
    run_python(*converter, source, "--outtype", "f32", "--outfile", folder / "target.gguf")
    command = [Path(CHECKOUT, "build/bin/llama-server"), "-m", folder / "target.gguf", "--metrics", *ON_A_CPU]
    with serving(command, folder / "log") as url:
        yield head, folder / "target.gguf", url


@pytest.mark.parametrize("quantization", ["f16", "q8_0"])
def test_llama_server_accepts_as_much_as_we_do(cli, plain, tmp_path, quantization):
    head, target, baseline = plain
    options = {"draft_tokens": DRAFTS, "quantization": quantization, "target_gguf": str(target)}
    program, *words = shlex.split(export_head(head.head, tmp_path / "head.gguf", "gguf", **options))
    with serving([Path(CHECKOUT, "build/bin", program), *words, *ON_A_CPU], tmp_path / "log") as url:
        served, ours = evaluate_server(cli, head, tmp_path, "--server", url, "--baseline-server", baseline)
    assert ours["accept_length"] > 1.5
    assert served["server"]["accept_length"] == pytest.approx(ours["accept_length"], rel=0.03)
    assert served["identical_outputs"] > 0.7


@tiny_heads_only
def test_a_converted_head_keeps_its_accept_length(cli, subject, plain, tmp_path):
    head, (_, target, _) = subject("eagle3"), plain
    options = {"draft_tokens": DRAFTS, "target_gguf": str(target), "convert_minutes": 0.25}
    program, *words = shlex.split(export_head(head.head, tmp_path / "head.gguf", "gguf", **options))
    with serving([Path(CHECKOUT, "build/bin", program), *words, *ON_A_CPU], tmp_path / "log") as url:
        served, ours = evaluate_server(cli, head, tmp_path, "--server", url)
    assert served["server"]["accept_length"] > 0.95 * ours["accept_length"] > 1.4


def as_ollama_starts_it(folder):
    """The drafting flags that Ollama builds from a Modelfile."""
    lines = dict(line.split(" ", 1) for line in (folder / "Modelfile").read_text().splitlines())
    head = folder / lines["DRAFT"]
    block = gguf.GGUFReader(head).fields["general.architecture"].contents() == "dflash"
    drafter = ["draft-dflash"] if block else ["draft-mtp", "--spec-draft-backend-sampling"]
    flags = ["--spec-type", *drafter, "--spec-draft-n-max", lines["PARAMETER"].split()[1], "--spec-draft-model", head]
    return [Path(CHECKOUT, "build/bin/llama-server"), "--model", lines["FROM"], *flags, "--metrics", *ON_A_CPU]


@tiny_heads_only
@pytest.mark.parametrize("name", ["dflash", "dspark", "narrow dflash2"])
def test_a_block_head_runs_under_ollamas_flags(cli, subject, plain, tmp_path, name):
    head, (_, target, baseline) = subject(name), plain
    export_head(head.head, tmp_path / "out", "ollama", target_gguf=str(target))
    with serving(as_ollama_starts_it(tmp_path / "out"), tmp_path / "log") as url:
        served, ours = evaluate_server(cli, head, tmp_path, "--server", url, "--baseline-server", baseline)
    assert ours["accept_length"] > 1.5
    assert served["server"]["accept_length"] == pytest.approx(ours["accept_length"], rel=0.03)


@tiny_heads_only
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_a_fine_tuned_mtp_module_runs_under_ollamas_flags(cli, tmp_path, family):
    target = tmp_path / "target"
    save_learnable_hybrid(target, family)
    train(target, {"head.kind": "mtp", "train.max_steps": 100}, tmp_path)
    run_python("-c", CONVERT_TINY, CHECKOUT, target, "--outtype", "f32", "--outfile", tmp_path / "target.gguf")
    head = Subject(tmp_path / "run" / "head")
    export_head(head.head, tmp_path / "out", "ollama", target_gguf=str(tmp_path / "target.gguf"))
    with serving(as_ollama_starts_it(tmp_path / "out"), tmp_path / "log") as url:
        served, ours = evaluate_server(cli, head, tmp_path, "--server", url)
    assert ours["accept_length"] > 1.3
    assert served["server"]["accept_length"] == pytest.approx(ours["accept_length"], rel=0.03)


@pytest.mark.parametrize("drafter", ["ngram", "ngram:mod,n=2", "ngram:cache", "model:{}", "model:{}+ngram:map-k,n=2"])
def test_the_reports_command_for_a_training_free_drafter_drafts(cli, plain, tmp_path, drafter):
    head, target, _ = plain
    setting = {"limit": 2, "max_new_tokens": 4, "acceptance_only": True}
    command = specdec.evaluate(head.target, drafter.format(head.target), **setting).acceptance[-1].commands["llama.cpp"]
    program, *words = (target if word.endswith(".gguf") else word for word in shlex.split(command))
    with serving([Path(CHECKOUT, "build/bin", program), *words, *ON_A_CPU], tmp_path / "log") as url:
        options = ["--limit=6", "--max-new-tokens=96", "--presence-penalty=-1", "--rate=20", "--json", tmp_path / "r"]
        status, _, error = cli("eval", "--target", head.target, "--server", url, *options)
    assert status == 0, error
    assert json.loads((tmp_path / "r").read_text())["served"][0]["server"]["accept_length"] > 1
