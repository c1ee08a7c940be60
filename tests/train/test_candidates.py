"""Where `train MODEL` looks for a head to start from, and what a new head records of its start."""

import json
import shutil
import time
from threading import Event
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import specdec
from specdec.heads.io import find_head, find_native_head, save_head
from specdec.support import hub_lookups
from specdec.support.hub import REFERENCE_FOLDER
from specdec.target.ancestors import Relative, with_ancestors
from specdec.target.describe import describe_target
from specdec.train.auto import candidates, published_heads
from specdec.train.recipe_io import build_recipe
from specdec.train.start.lineage import lineage_fields
from tests.heads.test_mtp import ship_mtp
from tests.publish.conftest import hub  # noqa: F401
from tests.publish.hub import Handler, Repo
from tests.tiny import ROOT, open_target, random_head, save_target, stock_model, write_recipe
from tests.train.test_auto import QUICK


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tiny_head(target_folder):
    return random_head(open_target(target_folder(), "eager"))


@pytest.fixture
def make_head(tiny_head):
    """Saves a head with weights of its own, and with this provenance."""

    def make(folder, **provenance):
        folder.mkdir(parents=True)
        tiny_head.fc.weight.data.add_(0.01)
        tiny_head.config = tiny_head.config.with_provenance(**{"revision": None, "user_prompts": False} | provenance)
        save_head(tiny_head, folder, torch.float32)
        return folder

    return make


def recipe_of(target, **keys):
    return build_recipe({"output": "runs/new", "target": {"model": str(target)}}, keys)


def search(target, **keys):
    return candidates.find_candidates(recipe_of(target, **keys), describe_target(target))


def inits(found):
    return [candidate.init for candidate in found.usable]


def write_card(folder, **metadata):
    (folder / "README.md").write_text(f"---\n{json.dumps(metadata)}\n---\nA model.\n")


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_reference_head_has_a_short_name_unless_a_folder_has_it(tmp_path, make_head, target_folder):
    shipped = find_head(ROOT / "checkpoints" / "smollm2-135m-eagle3").digest
    assert (find_head("reference").name, find_head("reference").digest) == ("reference", shipped)
    assert inits(search(target_folder())) == ["reference"]
    make_head(tmp_path / "reference")
    assert find_head("reference").digest != shipped
    assert find_head(*inits(search(target_folder()))).digest == shipped


def test_heads_of_the_target_come_before_its_ancestors_and_damage_is_a_note(tmp_path, make_head, target_folder):
    base, middle = (shutil.copytree(target_folder(), tmp_path / name) for name in ("base", "middle"))
    tuned = save_target("llama", tmp_path / "trainer" / "checkpoint-8", seed=1)
    write_card(tuned.parent, base_model="middle")
    write_card(middle, base_model=[str(base), str(tuned)])  # A cycle.
    expected = [
        make_head(tuned / "eagle3"),
        make_head(tmp_path / "runs" / "moved" / "head", target="/gone", revision=describe_target(tuned).revision),
        make_head(tmp_path / "checkpoints" / "old" / "head", target=str(base)),
    ]
    shutil.copytree(expected[-1], tmp_path / "checkpoints" / "old" / "current")
    make_head(tmp_path / "runs" / "new" / "head", target=str(tuned))
    make_head(tmp_path / "runs" / "unrelated" / "head", target="/elsewhere")
    cut = make_head(tmp_path / "runs" / "cut" / "head", target=str(tuned)) / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-9])
    pickled = make_head(middle / "dflash")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    (make_head(tmp_path / "runs" / "blank" / "head") / "config.json").write_text("")
    (tmp_path / "runs" / "blank" / "run.json").touch()

    found = search(tuned)
    assert [each.head.digest for each in found.usable] == [find_head(n).digest for n in (*expected, "reference")]
    assert all(find_head(each.init).digest == each.head.digest for each in found.usable)
    damage, pickle, blank = found.notes
    assert "config.json is damaged" in blank
    assert f"{cut} is damaged" in damage
    assert "--head.allow_pickle" in pickle
    assert f"--head.init {pickled}" in pickle


@pytest.mark.parametrize(
    ("recorded", "recipe", "is_taken"),
    [
        (False, {}, True),
        (True, {}, False),
        (None, {}, False),
        (None, {"data": {"prompts": ["self", "builtin:chat"]}}, True),
        (None, {"data": {"prompts": "log.jsonl"}}, False),
        (None, {"data": {"prompts": "self"}, "head": {"init": "another"}}, False),
    ],
)
def test_a_run_that_pushes_only_names_a_private_head(tmp_path, make_head, target_folder, recorded, recipe, is_taken):
    head = make_head(tmp_path / "runs" / "old" / "head", target=str(target_folder()), user_prompts=recorded)
    (head.parent / "recipe.yaml").write_text(json.dumps(recipe))
    assert str(head) in inits(search(target_folder()))
    found = search(target_folder(), **{"hub.repo": "ada/head"})
    assert (str(head) in inits(found), f"--head.init {head}" not in "".join(found.notes)) == (is_taken, is_taken)


def test_a_fine_tune_borrows_its_bases_mtp_weights_and_exports_them(cli, tmp_path):
    model, _, weights = ship_mtp("qwen3_5_text", base := tmp_path / "base")
    tuned = save_target("qwen3_5_text", tmp_path / "tuned", seed=2, mtp_num_hidden_layers=1)
    write_card(tuned, base_model=str(base))
    assert inits(search(base)) == [None, "reference"]
    assert inits(search(tuned)) == [f"{base}:mtp", "reference"]
    borrowed = find_native_head(describe_target(tuned))
    assert torch.equal(borrowed.read()["mtp.fc.weight"], weights["mtp.fc.weight"])
    assert not borrowed.is_in_target, "an engine would look for them in the fine-tune"
    assert str(tmp_path) not in repr(lineage_fields(recipe_of(tuned), borrowed, False))
    assert cli("train", write_recipe(tmp_path, tuned), "--head.kind=mtp", "--train.max_steps=1")[0] == 0
    specdec.export_head(tmp_path / "run" / "head", tmp_path / "out", "native")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    torch.testing.assert_close(exported["mtp.fc.weight"], weights["mtp.fc.weight"], atol=0.02, rtol=0)
    assert not torch.equal(exported["lm_head.weight"], model.lm_head.weight)


@pytest.fixture
def published(hub, tmp_path, make_head, target_folder, monkeypatch):  # noqa: F811
    """A local fine-tune of acme/base, for which the stand-in Hub has heads. Returns it, and all that is sent."""
    sent, serve = [], Handler.serve
    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Handler, method, lambda self: (sent.append(self.path), serve(self)))
    tuned = shutil.copytree(target_folder(), tmp_path / "secret-project")
    write_card(tuned, base_model=["outputs/secret-bot", "/mnt/secret", "./secret", "acme/base"])
    in_subfolder = files_of(make_head(tmp_path / "sub", target="acme/base"), "eagle3/")
    hub.repos["acme/base"] = Repo(False, files_of(target_folder()) | in_subfolder)
    tagged = ["base_model:acme/base", "speculative-decoding"]
    tags = {"z-lab/base-DFlash": [], "eve/base_eagle3": tagged, "z-lab/base-v2-DFlash": [], "acme/fast": tagged}
    tags |= {"RedHatAI/base-speculator.eagle3": []}
    for name in tags:
        head = make_head(tmp_path / "published" / name, target="acme/base")
        write_card(head, license="other", license_name="acme-1", datasets=["acme/chats"])
        hub.repos[name] = Repo(False, files_of(head))

    def list_models(author="", search="", filter=(), **_):
        sent.append(repr((author, search, filter)))
        for rank, (name, own_tags) in enumerate(tags.items()):
            if name.startswith(author) and search in name and set(filter) <= set(own_tags):
                yield SimpleNamespace(id=name, tags=own_tags, private=False, downloads=100 - rank)

    monkeypatch.setattr(published_heads, "list_models", list_models)
    return tuned, sent


def test_a_few_heads_of_known_publishers_are_downloaded_and_found_again_offline(published, monkeypatch):
    tuned, sent = published
    found = search(tuned)
    assert inits(found) == ["acme/base:eagle3", "z-lab/base-DFlash", "acme/fast", "reference"]
    assert found.usable[0].origin == "a published head for its base model, acme/base"
    stranger, surplus = found.notes
    assert "--head.init eve/base_eagle3" in stranger
    assert "--head.init RedHatAI/base-speculator.eagle3" in surplus
    assert not [text for text in sent if "secret" in text or text.startswith(("/eve", "/RedHatAI"))]
    assert all(find_head(each.init).digest == each.head.digest for each in found.usable)
    (credit,) = lineage_fields(recipe_of(tuned), found.usable[1].head, False)["started_from"]
    assert (credit.name, credit.license, credit.data_credit) == ("z-lab/base-DFlash", "acme-1", "Data from acme/chats.")

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    sent.clear()
    assert {"acme/base:eagle3", "z-lab/base-DFlash"} < set(inits(search(tuned)))
    assert find_head("acme/base:eagle3").digest == found.usable[0].head.digest
    assert not sent


@pytest.mark.parametrize("hangs", [True, False])
def test_a_hub_that_hangs_or_fails_costs_little(published, monkeypatch, hangs):
    released = Event()

    def request(*_, **__):
        released.wait(30 * hangs)
        raise RuntimeError("down")

    for module, name in ((published_heads, "list_models"), (published_heads, "model_info")):
        monkeypatch.setattr(module, name, request)
    monkeypatch.setattr(hub_lookups, "hf_hub_download", request)
    monkeypatch.setattr(hub_lookups, "LOOKUP_SECONDS", 0.2 if hangs else 8)
    started = time.perf_counter()
    found = search(published[0])
    released.set()
    assert time.perf_counter() - started < 5
    assert (inits(found), "did not answer in time" in "".join(found.notes)) == (["reference"], hangs)


def test_ancestors_follow_an_adapter_and_end(tmp_path, target_folder):
    get_peft_model(stock_model(target_folder()), LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained("0")
    found = with_ancestors([Relative(str(tmp_path / "0"), 0)], hub_lookups.HubLookups())
    assert [each.name for each in found] == [str(tmp_path / "0"), str(target_folder())]
    for number in range(1, 9):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "config.json").write_text(json.dumps({"_name_or_path": str(number - 1)}))
        (folder / "README.md").write_text("---\n[: damaged\n---\n")
    found = with_ancestors([Relative(str(tmp_path / "8"), 0)], hub_lookups.HubLookups())
    assert [each[:2] for each in found] == [(str(tmp_path / str(8 - n)), n) for n in range(5)]


@pytest.mark.parametrize("is_lora", [True, False])
def test_a_trainers_checkpoint_without_a_tokenizer_is_planned_with_its_bases(cli, tmp_path, target_folder, is_lora):
    model, checkpoint = stock_model(target_folder()), tmp_path / "out" / "checkpoint-2"
    (get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"])) if is_lora else model).save_pretrained(
        checkpoint
    )
    command = ["train", checkpoint, *QUICK, "--head.init=random", "--train.batch_tokens=256", "--dry-run"]
    if not is_lora:
        status, _, error = cli(*command)
        assert (status, "Save its tokenizer beside it, or name its base model" in error) == (2, True), error
        write_card(checkpoint.parent, base_model=str(target_folder()))
    status, output, error = cli(*command)
    assert (status, "The target will write" in output) == (0, True), error
    assert (f"chat template of {target_folder()}" in error) == (not is_lora)


def test_credit_survives_refreshes_without_growing_or_naming_a_path(tmp_path, make_head):
    copy = shutil.copytree(REFERENCE_FOLDER, tmp_path / "copy", ignore=shutil.ignore_patterns("*.md", "*.yaml"))
    fields = lineage_fields(recipe_of("target"), find_head(copy), True)
    (reference,) = fields["started_from"]
    assert (reference.license, reference.mapped, fields["user_prompts"]) == ("apache-2.0", True, False)
    assert "databricks-dolly-15k" in reference.data_credit
    lengths = []
    for number in range(5):
        start = find_head(make_head(tmp_path / str(number), **fields))
        if number == 4:
            shutil.rmtree(start.name)
        fields = lineage_fields(recipe_of("target", **{"data.prompts": "self" if number else "log"}), start, False)
        lengths.append(len(fields["started_from"]))
    assert (lengths, fields["started_from"][-1], fields["user_prompts"]) == ([2, 3, 3, 3, 3], reference, True)
    assert str(tmp_path) not in repr(fields)


def test_reused_answers_to_a_users_prompts_count_as_theirs(trained):
    assert not lineage_fields(recipe_of("target"), None, False)["user_prompts"]
    assert lineage_fields(recipe_of("target", **{"data.samples": str(trained)}), None, False)["user_prompts"]
