"""Mapping a head to another target, and choosing the head to start from."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import specdec
from specdec.errors import SpecdecError
from specdec.heads.io import find_head, save_head
from specdec.train.auto.budget import TimeSplit
from specdec.train.auto.outlook import new_head_accept_length
from specdec.train.auto.rates import Throughput
from specdec.train.auto.sample_cost import MappingCost, SampleCost
from specdec.train.auto.start_choice import expected_end
from specdec.train.auto.start_trials import Trial
from specdec.train.auto.survey import PromptSurvey
from specdec.train.data.corpus import Corpus
from specdec.train.data.shards import read_samples
from specdec.train.start.ridge import Ridge
from specdec.train.start.token_bridge import MISSING, TokenBridge
from tests.processes import free_port
from tests.tiny import (
    PROMPTS,
    TEMPLATE,
    VOCAB,
    open_target,
    random_head,
    run_python,
    stock_model,
    tokenizer,
    write_jsonl,
    write_recipe,
)
from tests.train.runs import command, metrics, report, run, weights

CPU = torch.device("cpu")
KEYS = {"data__temperature": 0, "data__validation": 0, "data__max_new_tokens": 33, "eval__max_new_tokens": 33}
UNTRAINED = {"train__max_steps": 1, "train__lr": 1e-9, "eval__draft_tokens": 3, "eval__limit": 8}
PADDING = [("~", character) for character in "~^|{}"]
"""A random model writes its padding rows too, so they need a text."""


def byte_tokenizer(order=None, merges=()):
    """The tiny tokenizer, with its bytes in another order and with more tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    names = ["<s>", "<end>", "<turn>", *(alphabet[i] for i in order or range(256)), *map("".join, merges)]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "<end>", "extra_special_tokens": ["<turn>"]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)


@torch.no_grad()
def disguise(source, folder, width=96, shuffle_tokens=False):
    """Save a model that writes what `source` does, with its hidden states in other places.

    If it is wider, it is deeper too. So a perfect map exists, and the old head is useless without it.
    """
    old = stock_model(source)
    hidden, layers = old.config.hidden_size, list(range(old.config.num_hidden_layers))
    if width > hidden:
        layers.insert(5, None)
    sizes = {"hidden_size": width, "num_hidden_layers": len(layers), "head_dim": old.config.head_dim}
    config = AutoConfig.from_pretrained(source, **sizes, rms_norm_eps=old.config.rms_norm_eps * hidden / width)
    new = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    places = torch.randperm(width, generator=generator)[:hidden]
    order = torch.randperm(256, generator=generator).tolist() if shuffle_tokens else list(range(256))
    tokens = [0, 1, 2, *(3 + index for index in order), *range(259, VOCAB)]
    for name, tensor in new.state_dict().items():
        tensor.zero_()
        parts = name.split(".")
        if "layers" in parts:
            parts[2] = str(layers[int(parts[2])])
        if (value := old.state_dict().get(".".join(parts))) is None:
            continue
        if value.ndim == 1:
            tensor[places] = value * (hidden / width) ** 0.5
        elif "o_proj" in name or "down_proj" in name:
            tensor[places] = value
        else:
            tensor[:, places] = value if "layers" in parts else value[tokens]
    new.save_pretrained(folder)
    byte_tokenizer(order, PADDING).save_pretrained(folder)
    return folder


def recipe_for_disguise(tmp_path, source, **changes):
    recipe = write_recipe(tmp_path, disguise(source, tmp_path / "target", **changes))
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:8]])
    return recipe


def accept_length(target, head, prompts):
    # The heads have learnt a random model's float32 text, from which its bfloat16 text soon departs.
    options = {"draft_tokens": 3, "max_new_tokens": 33, "device": "cpu", "dtype": "float32"}
    result = specdec.evaluate(target, head, prompts=prompts, **options)
    return result.results[0].accept_length


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("eagle3", {}),
        ("eagle3", {"shuffle_tokens": True}),
        ("eagle3", {"width": 64}),
        ("peagle", {"shuffle_tokens": True}),
        ("dspark", {"shuffle_tokens": True}),
        ("dflash2", {}),
    ],
)
def test_a_mapped_head_is_accepted_untrained_and_needs_nothing_of_its_old_target(
    trained_kind, target_folder, tmp_path, monkeypatch, kind, changes
):
    # With nothing held out, no penalty is chosen. This map is exact, and needs hardly any.
    monkeypatch.setattr("specdec.train.start.fusion.FIRST_PENALTY", 0.001)
    recipe = recipe_for_disguise(tmp_path, target_folder(), **changes)
    old_target = shutil.copytree(target_folder(), tmp_path / "old")
    byte_tokenizer(merges=PADDING).save_pretrained(old_target)
    head = trained_kind(kind) / "head"
    keys = KEYS | UNTRAINED | {"head__init": head, "head__init_target": old_target}
    run(recipe, stage="sample", **keys)
    folder = run(recipe, stage="fit", **keys)
    shutil.rmtree(old_target)
    before = accept_length(target_folder(), head, tmp_path / "prompts.jsonl")
    after = accept_length(tmp_path / "target", folder / "head", tmp_path / "prompts.jsonl")
    assert after - 1 > 0.9 * (before - 1) > 1, (before, after)
    config = find_head(folder / "head").config
    assert (config.hidden_size, config.aux_hidden_size) == (64, changes.get("width", 96))
    assert [parent.mapped for parent in config.specdec.started_from] == [True]


def test_training_that_harms_a_mapped_head_leaves_it_and_a_resumed_run_maps_the_same(trained, target_folder, tmp_path):
    recipe = recipe_for_disguise(tmp_path, target_folder())
    keys = KEYS | {"head__init": trained / "head", "data__validation": 0.25, "train__lr": 1.0}
    keys["target__dtype"] = "bfloat16"
    folder = run(recipe, train__max_steps=2, **keys)
    lengths = [row["validation/accept_length"] for row in metrics(folder) if "validation/accept_length" in row]
    training = report(folder)["training"]
    assert (training["validation"]["step"], lengths[0] > lengths[-1]) == (0, True)
    assert training["start"] == "It started from an earlier local head, mapped to this target."
    mapped, saved = (folder / "state" / "start" / "model.safetensors").read_bytes(), weights(folder)
    shutil.rmtree(folder / "state" / "start")
    run(recipe, stage="fit", train__max_steps=3, **keys)
    assert (folder / "state" / "start" / "model.safetensors").read_bytes() == mapped
    assert all(tensor.equal(weights(folder)[name]) for name, tensor in saved.items())


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_a_fine_tunes_new_tokens_enter_its_bases_head_and_stay_when_resumed(target_folder, recipe, tmp_path, kind):
    base = open_target(target_folder())
    head = random_head(base, kind=kind)
    head.config = head.config.with_provenance(revision="0" * 40, target="/gone")
    save_head(head, tmp_path / "base-head", torch.float32)
    keys = {"head__init": tmp_path / "base-head", "data__validation": 0, "train__lr": 1e-9, "data__max_new_tokens": 4}
    folder = run(recipe, train__max_steps=1, **keys)
    trained = find_head(folder / "head").load(base)
    samples = [sample for path in folder.glob("samples/0*") for sample in read_samples(path)]
    written = torch.cat([sample.tokens[sample.loss_mask] for sample in samples]).long()
    assert trained.t2d[written].all() and not head.t2d[written].all()
    both = head.t2d & trained.t2d
    for name in head.output_tables:
        rows = [model.state_dict()[name][both[model.target_ids()]] for model in (head, trained)]
        torch.testing.assert_close(*rows)
    torch.testing.assert_close(trained.lm_head.weight, base.output.linear.weight[trained.target_ids()])
    run(recipe, stage="fit", train__max_steps=2, **keys)
    assert find_head(folder / "head").load(base).t2d.equal(trained.t2d)


@pytest.mark.slow
def test_two_processes_fit_the_map_that_one_does(trained, target_folder, tmp_path):
    recipe = recipe_for_disguise(tmp_path, target_folder())
    keys = KEYS | UNTRAINED | {"head__init": trained / "head", "data__validation": 0.25}
    alone = run(recipe, "alone", **keys)
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    run_python(*launcher, f"--master_port={free_port()}", "-m", "specdec.train", *command(recipe, **keys)[1:])
    torch.testing.assert_close(weights(tmp_path / "run")["fc.weight"], weights(alone)["fc.weight"], atol=2e-3, rtol=0)


@pytest.mark.parametrize(("target", "words"), [(None, "does not say which"), ("/gone", "must be run once")])
def test_a_head_whose_target_is_unknown_is_refused_before_any_work(trained, target_folder, tmp_path, target, words):
    recipe = recipe_for_disguise(tmp_path, target_folder())
    config = shutil.copytree(trained / "head", tmp_path / "head") / "config.json"
    fields = json.loads(config.read_text())
    fields["specdec"]["target"] = target
    config.write_text(json.dumps(fields))
    with pytest.raises(SpecdecError, match=f"{words}.*--head.init_target"):
        run(recipe, head__init=config.parent)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ([], "Starting from the head of an earlier run"),
        (["--target.dtype=bfloat16"], "Starting from the head of an earlier run"),
        (["--head.layers=2"], "Its shape differs from your head.layers"),
        (["--head.kind=dspark"], "Starting from random weights"),
    ],
)
def test_train_model_starts_from_its_bases_head_unless_the_users_keys_differ(
    cli, trained, target_folder, tmp_path, keys, words
):
    shutil.copytree(trained / "head", tmp_path / "earlier" / "head")
    tuned = disguise(target_folder(), tmp_path / "tuned")
    (tuned / "README.md").write_text(f"---\nbase_model: {target_folder()}\n---\n")
    keys = [*keys, f"--data.prompts={trained.parent / 'prompts.jsonl'}", "--data.max_new_tokens=33", "--dry-run"]
    status, output, error = cli("train", tuned, "--minutes=0.01", *keys, "--output", tmp_path / "run")
    assert (status, words in output, "to map the head" in output) == (0, True, "earlier run" in words), output + error


def test_prompts_that_an_ancestor_was_trained_on_never_judge_a_head(recipe, trained, tmp_path):
    def indices(folder):
        index = Corpus(folder).index()
        return set(index["prompt"][~index["held_out"]]), set(index["prompt"][index["held_out"]])

    keys = {"train__max_steps": 1, "data__validation": 0.2}
    first = run(recipe, "first", head__init=trained / "head", **keys)
    second = run(recipe, "second", head__init=first / "head", **keys | {"data__validation": 0.9, "data__seed": 1})
    assert indices(first)[1] and indices(first)[1].isdisjoint(indices(trained)[0])
    assert indices(second)[1] == indices(first)[1]
    assert any(result["prompts"].startswith("held-out") for result in report(second)["results"])
    # With no other prompts, seen ones still validate, but give no figure.
    third = run(recipe, "third", head__init=trained / "head", data__prompts=trained.parent / "prompts.jsonl", **keys)
    assert indices(third)[1] and {result["prompts"] for result in report(third)["results"]} == {"builtin"}


def test_a_narrow_head_wins_a_short_budget_and_loses_a_long_one():
    narrow = Trial(None, 2.3, relative_size=576 / 4096)
    assert expected_end(narrow, 1e5, 4096) > 2.3 > new_head_accept_length(1e5, 4096)
    assert 2.3 < expected_end(narrow, 1e9, 4096) < new_head_accept_length(1e9, 4096)
    assert expected_end(Trial(None, 2.3, relative_size=1), 1e9, 4096) > new_head_accept_length(1e9, 4096)


def test_the_plan_counts_the_old_targets_pass():
    cost = SampleCost(
        PromptSurvey(10**6, 60, 20, 200), 100, Throughput(400, 100), 25, 1, 0, MappingCost(0.001, 5, 10**4)
    )
    split = TimeSplit.of(600, cost, stored=True, may_add_self=False, limit=None, continued=True)
    assert split.mapping_seconds == pytest.approx(5 + 100 * 140 * 0.001)
    assert split.generation_seconds + split.mapping_seconds + split.training_seconds == pytest.approx(600)


def test_streamed_ridge_equals_least_squares_and_noise_raises_its_penalty():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(120, 40, generator=generator) * torch.logspace(-2, 2, 40)
    exact = x @ (torch.randn(40, 3, generator=generator) / x.std(0)[:, None])
    penalties = []
    for y in (exact, exact + 10 * torch.randn(120, 3, generator=generator)):
        ridge = Ridge(40, 3, CPU)
        for rows in torch.arange(60).split(7):
            ridge.add(x[rows], y[rows])
        weight, penalty = ridge.solve_best(lambda weight, y=y: float((x[60:] @ weight.T - y[60:]).square().sum()))
        padded = torch.cat([x[:60], torch.diag(penalty**0.5 * x[:60].norm(dim=0))]).double()
        expected = torch.linalg.lstsq(padded, torch.cat([y[:60], torch.zeros(40, 3)]).double()).solution
        torch.testing.assert_close(weight.T.double(), expected, atol=1e-3, rtol=1e-2)
        penalties.append(penalty)
    assert penalties[0] == 0.001 and penalties[1] >= 0.2


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ({0.01: 1.06, 0.03: 1.04, 0.1: 1, 0.2: 1.01}, 0.03),
        ({0.4: 1.2, 0.8: 1.02, 1.6: 1, 0.2: 1.4, 0.1: 1.5}, 0.8),
        ({0.003: 1.06, 0.01: 1, 0.03: 1.03, 0.1: 1.08}, 0.01),
    ],
)
def test_the_penalty_is_the_lowest_whose_error_is_within_a_twentieth_of_the_least(monkeypatch, errors, expected):
    monkeypatch.setattr(Ridge, "solve", lambda self, penalty: penalty)
    assert Ridge(1, 1, CPU).solve_best(lambda penalty: errors.get(penalty, 9)) == (expected, expected)


def test_a_token_that_the_old_vocabulary_lacks_is_spelt_in_its_pieces():
    new, old = byte_tokenizer(merges=[("t", "e"), ("te", "a")]), byte_tokenizer(merges=[("e", "a")])
    new.add_special_tokens({"eos_token": "<stop>", "pad_token": "<pad>"})
    bridge = TokenBridge(new, len(new) + 2, [new.eos_token_id], old, len(old))
    tokens = new.encode("<turn>teas π<pad>tea<stop>")
    assert [new.decode(token) for token in tokens[:3]] == ["<turn>", "tea", "s"]
    old_tokens, positions = bridge.align(tokens)
    assert old.decode(old_tokens) == "<turn>teas πtea<end>"
    # The old tokens are <turn>, t, ea, s, a space, two bytes, t, ea and <end>.
    assert positions.tolist() == [0, 2, 3, 4, 5, 6, MISSING, 8, 9]
    first, last = bridge.pieces(0), bridge.pieces(-1)
    assert (old.decode(first[tokens[1]]), old.decode(last[tokens[1]])) == ("t", "ea")
    assert (bridge.is_shared()[tokens[:3]].tolist(), last[-1]) == ([True, False, True], MISSING)
    assert TokenBridge(tokenizer(), VOCAB, [], tokenizer(), VOCAB).align([5, 7]).old_tokens == [5, 7]
