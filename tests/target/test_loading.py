import json

import httpx
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError
from safetensors.torch import load_file, save_file

from specdec import SpecdecError
from specdec.heads.io import find_head
from specdec.prompts.sources import read_prompts
from specdec.support import hub
from specdec.target import describe, model_files
from tests.tiny import open_target, save_target


def test_a_gated_model_names_the_remedy(cli, monkeypatch):
    def refuse(*args, **kwargs):
        # As transformers reports it: an OSError, caused by the Hub client's own error.
        raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(describe.PreTrainedConfig, "get_config_dict", refuse)
    status, _, error = cli("check", "--target", "owner/closed")
    assert status == 2
    assert "owner/closed is gated" in error
    assert "hf auth login" in error


def test_missing_weights_are_named_and_never_left_random(tmp_path):
    path = save_target("qwen2", tmp_path) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "model.norm.weight"}, path)
    with pytest.raises(SpecdecError, match=r"lacks the weights model\.norm\.weight"):
        open_target(tmp_path)


def test_cut_off_weights_are_reported(tmp_path):
    path = save_target("qwen2", tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SpecdecError, match="damaged"):
        open_target(tmp_path)


def test_pickled_weights_are_not_loaded(tmp_path):
    path = save_target("qwen2", tmp_path) / "model.safetensors"
    torch.save(load_file(path), tmp_path / "pytorch_model.bin")
    path.unlink()
    with pytest.raises(SpecdecError, match="safetensors"):
        open_target(tmp_path)


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SpecdecError, match="needs code from its repository"):
        open_target(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (httpx.ReadError("reset"), "connection to the Hub failed"),
        (httpx.HTTPStatusError("busy", request=None, response=httpx.Response(503)), r"busy or down \(status 503\)"),
    ],
)
def test_a_failing_hub_is_not_reported_as_a_wrong_name(monkeypatch, error, message):
    def fail(*args, **kwargs):
        raise OSError("Cannot load.") from error

    monkeypatch.setattr(describe.PreTrainedConfig, "get_config_dict", fail)
    monkeypatch.setattr(hub, "snapshot_download", fail)
    monkeypatch.setattr("datasets.load_dataset", fail)
    for use in (describe.inspect_target, find_head, read_prompts):
        with pytest.raises(SpecdecError, match=message):
            use("owner/name")


def test_a_sharded_model_is_found_through_a_mirror_that_replies_with_a_bare_404(monkeypatch):
    def absent(url):
        raise HfHubHTTPError("Not found", response=httpx.Response(404, request=httpx.Request("HEAD", url)))

    monkeypatch.setattr(model_files, "get_hf_file_metadata", absent)
    monkeypatch.setattr(model_files, "_read_index", lambda *_: {"a": "1.safetensors", "b": "2.safetensors"})
    assert model_files.model_files("owner/name") == ["1.safetensors", "2.safetensors"]
