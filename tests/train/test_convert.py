"""Converting a head with the norms of EAGLE 3.1 for llama.cpp, which lacks them."""

import logging
import re
import shutil

import pytest
import torch
import torch.nn.functional as F

import specdec
from specdec.errors import SpecdecError
from specdec.heads.io import new_head, save_head
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.publish.gguf_heads import write_gguf
from specdec.publish.source import ExportSource
from specdec.train.convert import completions, distill, fold, run
from specdec.train.convert.fold import fold_norms, rms
from specdec.train.data.corpus import Corpus
from specdec.train.data.features import compute_states
from specdec.train.data.shards import Samples
from tests.publish.test_gguf import read
from tests.tiny import VOCAB, open_target, random_head
from tests.train import runs

NO_TIME = 1e-6
"""Minutes that leave the fewest completions, and no training."""


@pytest.fixture(scope="module")
def target(target_folder):
    return open_target(target_folder(), "eager")


def reshaped(target, **fields):
    """A random head with these config fields, and no norm that is the identity."""
    head = new_head(random_head(target).config.model_copy(update=fields), target)
    for parameter in head.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(1, 3)
    if head.config.target_hidden_size:
        head.lm_head.weight.data.normal_()
        head.set_embedding(torch.randn(VOCAB, head.config.hidden_size))
    return head


@torch.no_grad()
def logits_by_depth(head, features):
    tokens, states, logits = torch.arange(len(features))[None], head.project(features[None]), []
    for _ in range(3):
        attend = PackedAttention([Segment(len(features), 0)], tokens.device)
        states = head(tokens, states, attend.positions, attend)
        logits.append(head.logits(states))
    return torch.cat(logits).flatten(1)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"fc_norm": False},
        {"norm_output": False},
        {"norm_before_fc": True},
        {"norm_before_residual": True},
        {"hidden_size": 32, "target_hidden_size": 64},
    ],
    ids=str,
)
def test_folding_keeps_the_logits_of_every_depth(target, fields):
    head = reshaped(target, **fields)
    features = (F.normalize(torch.randn(400, 3, 64), dim=-1) * torch.tensor([[1], [10], [100]])).flatten(1)
    if head.input_norm:  # Folding is exact for states of a steady size, which this weight keeps.
        head.input_norm.weight.data = 2 * torch.randn(192).sign()
    with torch.no_grad():  # Training leaves the fused state about as large as the one that is fed back.
        head.fc.weight /= rms(head.project(features) / head.norm.weight).mean()
    converted = fold_norms(head, target, features[50:])
    assert not (converted.config.fc_norm or converted.config.norm_output)
    ours, theirs = logits_by_depth(head, features[:50]), logits_by_depth(converted, features[:50])
    assert ((theirs - ours).norm(dim=1) < 0.1 * ours.norm(dim=1)).all()


def test_refitting_corrects_a_layer_whose_size_depends_on_the_token(target, monkeypatch):
    head = reshaped(target, norm_output=False)
    features = torch.randn(20, 3, 64) * torch.rand(20, 3, 1).add(0.2)
    features = features.flatten(1).repeat(10, 1) + 0.01 * torch.randn(200, 192)

    def error():
        return (fold_norms(head, target, features[20:]).project(features[:20]) - head.project(features[:20])).norm()

    refitted = error()
    monkeypatch.setattr(fold, "RIDGE", 1e9)
    assert refitted < error() / 4


def test_a_converted_head_decodes_with_nearly_its_accept_length(trained, tmp_path, caplog):
    caplog.set_level(logging.INFO, "specdec")
    source = ExportSource.find(trained / "head")
    save_head(run.convert_for_llama_cpp(source, 1), tmp_path, torch.float32)
    setting = {"prompts": str(trained.parent / "prompts.jsonl"), "max_new_tokens": 33, "draft_tokens": 3}
    setting["dtype"] = "float32"  # That of the text which the head has learnt.
    before, after = (
        specdec.evaluate(source.info.name, str(head), acceptance_only=True, **setting).acceptance[-1].accept_length
        for head in (trained / "head", tmp_path)
    )
    assert after > 0.95 * before > 2
    logged = re.search(r"Accept length: (\S+) before and (\S+) after .* 2 held-out", caplog.text)
    assert [float(figure) for figure in logged.groups()] == pytest.approx([before, after], rel=0.15)


def test_a_conversion_that_loses_much_is_refused_and_leaves_no_file(trained, tmp_path, monkeypatch):
    def fold_badly(*arguments):
        converted = fold_norms(*arguments)
        converted.fc.weight.data.neg_()
        return converted

    monkeypatch.setattr(run, "fold_norms", fold_badly)
    monkeypatch.setattr(run, "DEFAULT_MINUTES", NO_TIME)
    source = ExportSource.find(trained / "head")
    with pytest.raises(SpecdecError, match=r"lose too much.*before and.*--convert-minutes"):
        write_gguf(source, tmp_path / "head.gguf", "f16", None, run.convert_for_llama_cpp)
    assert not list(tmp_path.glob("*gguf*"))
    for minutes in (0, float("nan"), float("inf")):
        with pytest.raises(SpecdecError, match="Use a number above 0"):
            run.convert_for_llama_cpp(source, minutes)


@pytest.mark.parametrize(("rate", "helps"), [(distill.LEARNING_RATE, True), (10, False)])
def test_training_is_kept_only_if_it_helps(trained, target, monkeypatch, rate, helps):
    monkeypatch.setattr(distill, "LEARNING_RATE", rate)
    source = ExportSource.find(trained / "head")
    _, calibration, held_out, _ = completions.collect_completions(source, 0)
    original = source.files.load(target)
    converted = fold_norms(original, target, run._completion_features(calibration, target))
    folded = converted.fc.weight.clone()
    packs = ([run._pack(each, target, 3) for each in part] for part in (calibration, held_out))
    distill.distill(run._objective(converted, target), run._objective(original, target), *packs, float("inf"))
    assert torch.equal(converted.fc.weight, folded) != helps
    assert torch.equal(converted.lm_head.weight, original.lm_head.weight)


def test_a_moved_runs_stored_states_spare_the_target_and_its_held_out_samples(recipe, target, monkeypatch):
    folder = shutil.move(runs.run(recipe, data__features="store"), recipe.parent / "moved")
    monkeypatch.setattr(completions, "load_target", None)
    source = ExportSource.find(folder / "head")
    _, calibration, held_out, _ = completions.collect_completions(source, 0)
    corpus = Corpus(folder)
    unseen = [each.prompt() for each, held in zip(Samples(corpus.shards), corpus.held_out(), strict=True) if held]
    assert held_out[0].sample.prompt() in unseen
    assert not any(each.sample.prompt() in unseen for each in calibration)
    sample, states = calibration[0]
    torch.testing.assert_close(states, compute_states(target, [sample], source.config.taps)[0], atol=0.05, rtol=0.02)


def test_a_run_on_evaluation_prompts_is_passed_over(trained, tmp_path, caplog):
    folder = shutil.copytree(trained, tmp_path / "run")
    saved = folder / "recipe.yaml"
    saved.write_text(saved.read_text().replace(str(trained.parent / "prompts.jsonl"), "builtin"))
    assert completions._find_run_samples(ExportSource.find(folder / "head")) is None
    assert "evaluation prompts" in caplog.text


def test_a_mapped_head_with_no_run_is_converted_on_self_prompts(target, tmp_path, monkeypatch):
    head = reshaped(target, hidden_size=32, target_hidden_size=64)
    save_head(head, tmp_path / "head", torch.float32)
    monkeypatch.setattr(run, "DEFAULT_MINUTES", NO_TIME)
    monkeypatch.setattr(completions, "MIN_COMPLETIONS", 4)
    calls = runs.count_calls(monkeypatch, completions, "sample_self_prompts")
    write_gguf(ExportSource.find(tmp_path / "head"), tmp_path / "head.gguf", "f16", None, run.convert_for_llama_cpp)
    keys, weights, _ = read(tmp_path / "head.gguf")
    expected = {"embedding_length": 32, "target_hidden_size": 64, "norm_before_fc": True, "norm_before_residual": True}
    assert ({key: keys[key] for key in expected}, len(calls)) == (expected, 1)
    assert (weights["fc"].shape, weights["enc.output_norm"].shape) == ((32, 192), (192,))
    torch.testing.assert_close(weights["token_embd"].float(), head.embedding, atol=0.02, rtol=0.01)
