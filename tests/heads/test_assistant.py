"""Gemma 4's assistants, against the stock class's own forward pass."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

import specdec
from specdec.api import Setup
from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.ops.sampling import Sampling
from specdec.train.checks.parity import decode
from tests.heads.parity import assert_parity
from tests.tiny import (
    FAMILIES,
    PROMPTS,
    SIZES,
    VOCAB,
    open_target,
    random_prompts,
    save_target,
    stock_greedy,
    stock_model,
    write_jsonl,
    write_recipe,
)

WINDOW, BANNED = FAMILIES["gemma4_text"]["sliding_window"], [7, 8]


@torch.no_grad()
def save_assistant(folder, clustered, **changes):
    torch.manual_seed(1)
    text = SIZES | FAMILIES["gemma4_text"] | {"hidden_size": 32, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
    text |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "model_type": "gemma4_text"}
    text |= {"vocab_size_per_layer_input": 0, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True, **changes}
    clusters = {"use_ordered_embeddings": clustered, "num_centroids": 24, "centroid_intermediate_top_k": 6}
    config = AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=64, **clusters)
    model = AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(VOCAB))
        else:
            tensor.add_(torch.randn_like(tensor) * 0.1)
    model.generation_config = GenerationConfig(suppress_tokens=BANNED)
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def stock_logits(model, assistant, text, draft):
    """Each depth's, at the position before the root, and on the keys that the root's target had seen."""
    output = model.model(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
    shared = dict(output.shared_kv_states)
    shared["sliding_attention"] = tuple(each[:, :, -WINDOW:] for each in shared["sliding_attention"])
    state, position, logits = output.last_hidden_state[:, -1:], torch.tensor([[len(text) - 2]]), []
    for token in [text[-1], *draft[:-1]]:
        inputs = torch.cat([model.model.embed_tokens(torch.tensor([[token]])), state], -1)
        step = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
        state = step.last_hidden_state
        logits.append(step.logits[0, 0])
    return torch.stack(logits)


def loaded(folder, target):
    return Setup.of(target.info.name, [folder]).drafters[0].heads[0].load(target)


@pytest.mark.parametrize(("shared_layers", "clustered", "mode"), [(2, True, "tuned"), (0, False, "eager")])
def test_it_gives_the_stock_logits_at_every_depth_and_trains_as_it_drafts(tmp_path, shared_layers, clustered, mode):
    folder = save_target("gemma4_text", tmp_path / "target", num_kv_shared_layers=shared_layers)
    model, target = stock_model(folder), open_target(folder, mode)
    assistant, (prompt,) = stock_model(save_assistant(tmp_path / "head", clustered)), random_prompts([9])
    answer, drafts = decode(loaded(tmp_path / "head", target), target, prompt, 4, Sampling(1.0))
    emitted = 1
    for round_, draft in list(zip(answer.rounds, drafts, strict=True))[:4]:
        theirs = stock_logits(model, assistant, prompt + answer.token_ids[:emitted], draft.tokens[0].tolist())
        if clustered:  # The stock class leaves the other tokens a small chance, and engines none.
            theirs[theirs == theirs.min(-1, keepdim=True).values] = -torch.inf
        theirs[:, BANNED] = -torch.inf
        torch.testing.assert_close(draft.probs[0], theirs.softmax(-1), atol=1e-6, rtol=1e-3)
        emitted += round_.accepted + 1
    assert_parity(loaded(tmp_path / "head", target), target, prompt)

    engine, prompts = Engine(target, drafter_for(loaded(tmp_path / "head", target), target)), random_prompts([1, 11])
    expected = [stock_greedy(model, each, 8) for each in prompts]
    for nodes in (None, 6):
        settings = RequestParams(8, 3, batch_size=2, stop_tokens=(), tree_nodes=nodes)
        assert [each.token_ids for each in engine.generate(prompts, settings)] == expected


def test_fine_tuning_memorises_answers_and_the_export_loads_in_the_stock_class(target_folder, tmp_path):
    recipe = write_recipe(tmp_path, target_folder("gemma4_text"))
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:4]])
    keys = {"head.init": save_assistant(tmp_path / "start", True), "head.train_output": True, "train.max_steps": 150}
    keys |= {"train.greedy_weight": 1}
    keys |= {"data.temperature": 0, "data.validation": 0, "data.max_new_tokens": 21, "data.features": "store"}
    keys |= {"eval.prompts": prompts, "eval.limit": 4, "eval.max_new_tokens": 21, "eval.draft_tokens": 3}
    tuned, start = specdec.run_recipe(recipe, keys | {"train.batch_tokens": 4096, "train.lr": 3e-2}).results
    assert (tuned.accept_length >= 3.5, start.accept_length < 1.5, tuned.identical_outputs) == (True, True, 1)

    command = specdec.export_head(tmp_path / "run" / "head", tmp_path / "out")
    assert '"method": "mtp"' in command
    exported, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(loading.values())
    own = loaded(tmp_path / "run" / "head", open_target(target_folder("gemma4_text")))
    assert torch.equal(exported.lm_head.weight, own.lm_head.weight)
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["suppress_tokens"] == BANNED


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [("llama", {}, "keys of a Gemma 4"), ("gemma4_text", {"head_dim": 8}, "other sizes")],
)
def test_another_target_is_refused(target_folder, tmp_path, family, changes, message):
    with pytest.raises(specdec.SpecdecError, match=message):
        Setup.of(target_folder(family), [save_assistant(tmp_path, False, **changes)])
