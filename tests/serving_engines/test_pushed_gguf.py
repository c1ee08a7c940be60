"""A real llama-server finds a pushed head's file by the repository's id. A folder laid out as its cache is the Hub."""

import re
import shlex
import shutil
from pathlib import Path

import httpx
import pytest
import torch

from specdec.heads.io import save_head
from specdec.publish.push import preview
from tests.publish.heads import mapped_head
from tests.serving_engines.servers import serving
from tests.serving_engines.subjects import save_learnable_target
from tests.serving_engines.test_llama_cpp import CHECKOUT, CONVERT_TINY, ON_A_CPU
from tests.tiny import open_target, random_head, run_python

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not CHECKOUT, reason="needs LLAMA_CPP")]
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def target(made_once, tmp_path_factory):
    """The tiny target, and its GGUF file."""
    folder, path = made_once("learnable", save_learnable_target), tmp_path_factory.mktemp("gguf") / "target.gguf"
    run_python("-c", CONVERT_TINY, CHECKOUT, folder, "--outtype", "f32", "--outfile", path)
    return open_target(folder), path


def snapshot(cache, repo):
    """Creates the empty folder in which the cache keeps a repository's files."""
    folder = cache / f"models--{repo.replace('/', '--')}"
    for name in ("refs", f"snapshots/{COMMIT}"):
        (folder / name).mkdir(parents=True)
    (folder / "refs" / "main").write_text(COMMIT)
    return folder / "snapshots" / COMMIT


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_it_drafts_by_the_cards_command_and_by_the_id_alone(target, tmp_path, kind):
    if kind == "eagle3":
        head = mapped_head(target[0], 64, fc_norm=False, norm_output=False)
    else:
        head = random_head(target[0], kind=kind)
    save_head(head, tmp_path / "head", torch.float32)
    published = snapshot(tmp_path / "cache", "owner/head.1")
    preview(tmp_path / "head", "owner/head.1", out=published, base_model="owner/target", license="mit")
    shutil.copy(target[1], snapshot(tmp_path / "cache", "owner/target-GGUF"))
    command = re.search("(?m)^llama-server .*", (published / "README.md").read_text())[0]
    program, *words = shlex.split(command.replace("TARGET_GGUF_REPO", "owner/target-GGUF"))
    for arguments in (words, words[: words.index("-hfd") + 2]):
        server = [Path(CHECKOUT, "build/bin", program), *arguments, *ON_A_CPU]
        with serving(server, tmp_path / "log", {"LLAMA_CACHE": str(tmp_path / "cache")}) as url:
            request = {"prompt": [5, 6, 7], "n_predict": 8, "temperature": 0}
            reply = httpx.post(f"{url}/completion", json=request, trust_env=False, timeout=60).json()
        assert reply["timings"]["draft_n"] > 0
