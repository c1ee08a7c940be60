"""The formats that came after the first release's open whole."""

import json
import shutil
from pathlib import Path

import pytest

import specdec
from specdec.publish.merged_target import with_merged_target
from specdec.publish.source import ExportSource
from specdec.support.images import digest_of
from specdec.target.describe import describe_target
from specdec.train.data.corpus import Corpus
from specdec.train.data.shards import Samples
from specdec.train.refresh.folder import RefreshFolder

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(
        shutil.copytree(STORED / "later", shutil.copytree(STORED / "1", tmp_path / "copy"), dirs_exist_ok=True)
    )


def test_samples_keep_their_images():
    first, second = Samples(Corpus(Path("images")).wanted())
    ((image, options, start, end),) = first.images
    assert (digest_of(image.data()), image.decoded().size) == (image.digest, (32, 16))
    assert (options, end - start, second.images, int(first.loss_mask.sum())) == ("{}", 8, (), 3)


def test_a_lookup_cache_drafts_the_answer_that_it_holds():
    model = specdec.load("target", "suffix:cache=lookup.safetensors", dtype="float32", device="cpu")
    assert model.generate("Why tea?", max_new_tokens=16, draft_tokens=4, stop_tokens=[]).accept_length > 3


def test_a_refresh_goes_on_where_it_was(cli):
    folder = RefreshFolder(Path("fresh"))
    assert [len(part) for part in folder.kept(folder.state())] == [8, 8, 8]
    assert cli("refresh", "run/head", "--prompts=log.jsonl", "--output=fresh")[0] == 0
    assert json.loads(Path("fresh/refresh.json").read_text())["new_requests"] == 0


def test_a_merged_target_is_known_again_and_reused():
    source = ExportSource(None, describe_target("lora"))
    assert with_merged_target(source, "merged").info.name == str(Path("merged").resolve())
    Path("merged/specdec_merge.json").unlink()
    with pytest.raises(specdec.SpecdecError, match="already exists"):
        with_merged_target(source, "merged")
