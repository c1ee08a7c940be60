import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from specdec.decoder.loop import Decoder
from specdec.decoder.requests import Settings
from specdec.drafters.sequential import SequentialDrafter
from specdec.heads.io import load_head, save_head
from specdec.train.batches import make_pack
from specdec.train.objectives import unrolled
from specdec.train.objectives.unrolled import UnrolledObjective
from specdec.train.shards import new_sample, read_samples
from tests.tiny import open_target, random_head, random_prompts, recipe_for, stock_model

DEPTH = 4
VARIANTS = [{}, {"fc_norm": False, "norm_output": False}, {"layers": 2, "taps": (1, 3)}]


@torch.no_grad()
def stock_states(model, sample, taps):
    hidden = model(sample.tokens[None, :-1].long(), output_hidden_states=True).hidden_states
    return torch.cat([hidden[layer][0] for layer in (*taps, -1)], -1)


@torch.no_grad()
def training_logits(head, target, model, samples):
    """[depth, anchors, V] for each sample, all packed together."""
    states = [stock_states(model, sample, head.config.taps) for sample in samples]
    pack = make_pack(samples, states, target.info.width, target.device)
    objective = UnrolledObjective(head, target, recipe_for(target, DEPTH))
    return head.lm_head(objective.unroll(pack)).split(pack.anchor_counts, 1)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("keys", VARIANTS, ids=str)
def test_training_logits_equal_drafting_logits_at_every_depth(target_folder, family, keys, monkeypatch):
    target = open_target(target_folder(family))
    check_parity(
        random_head(target, **keys), target, stock_model(target_folder(family)), random_prompts([7])[0], monkeypatch
    )


def test_they_stay_equal_after_accepted_drafts(trained, target_folder, monkeypatch):
    sample = read_samples(trained / "samples" / "00000.safetensors")[0]
    target, prompt = open_target(target_folder()), sample.tokens[~sample.loss_mask].tolist()
    answer = check_parity(load_head(trained / "head"), target, stock_model(target_folder()), prompt, monkeypatch)
    assert all(round_.accepted for round_ in answer.rounds)


def check_parity(head, target, model, prompt, monkeypatch):
    """Each round of a real decode, against a training sample that holds the text so far and that round's draft."""
    monkeypatch.setattr(unrolled, "QUERY_BLOCK", 3)
    drafter, logits = SequentialDrafter(copy.deepcopy(head), target), []
    drafter.head.lm_head.register_forward_hook(lambda module, args, output: logits.append(output[0, 0]))
    (answer,) = Decoder(target, drafter).generate([prompt], Settings(14, DEPTH, stop_tokens=()))
    drafting = torch.stack(logits).view(len(answer.rounds), DEPTH, -1)
    samples, roots, emitted = [], [], 1
    for round_, own in zip(answer.rounds, drafting, strict=True):
        samples.append(new_sample(prompt, answer.token_ids[:emitted] + head.target_ids()[own.argmax(-1)].tolist()))
        roots.append(emitted - 1)
        emitted += round_.accepted + 1
    for own, training, root in zip(drafting, training_logits(head, target, model, samples), roots, strict=True):
        torch.testing.assert_close(training[:, root], own, atol=3e-4, rtol=1e-4)
    return answer


def engine_logits(folder, embedding, features, tokens, drafts):
    """What an engine computes from the saved files alone, written out with transformers' RoPE and no cache."""
    config, w = LlamaConfig.from_pretrained(folder), load_file(folder / "model.safetensors")

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], config.rms_norm_eps)

    def linear(x, name):
        return x @ w[f"{name}.weight"].T

    taps = features.chunk(config.num_aux_hidden_states, -1)
    states = linear(torch.cat([norm(t, f"fc_norm.{i}") if config.fc_norm else t for i, t in enumerate(taps)], -1), "fc")
    logits = []
    for draft in drafts:
        x = torch.cat([norm(embedding[tokens], "layers.0.input_layernorm"), norm(states, "layers.0.hidden_norm")], -1)
        q, k, v = (
            linear(x, f"layers.0.self_attn.{name}_proj").view(1, len(x), -1, config.head_dim).transpose(1, 2)
            for name in "qkv"
        )
        q, k = apply_rotary_pos_emb(q, k, *LlamaRotaryEmbedding(config)(q, torch.arange(len(x))[None]))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0, :, -1].flatten()
        z = states[-1] + linear(mixed, "layers.0.self_attn.o_proj")
        y = norm(z, "layers.0.post_attention_layernorm")
        z = z + linear(
            F.silu(linear(y, "layers.0.mlp.gate_proj")) * linear(y, "layers.0.mlp.up_proj"), "layers.0.mlp.down_proj"
        )
        logits.append(linear(norm(z, "norm"), "lm_head"))
        states, tokens = torch.cat([states, (norm(z, "norm") if config.norm_output else z)[None]]), [*tokens, draft]
    return torch.stack(logits)


@pytest.mark.parametrize("keys", VARIANTS[:2], ids=str)
def test_the_saved_head_computes_what_engines_expect_of_its_layout(target_folder, tmp_path, keys):
    target, model = open_target(target_folder()), stock_model(target_folder())
    head, (prompt, answer) = random_head(target, **keys), random_prompts([40, DEPTH + 1])
    save_head(head, tmp_path, torch.float32)
    sample = new_sample(prompt, answer)
    features = stock_states(model, sample, (2, 4, 5))[: len(prompt), : -target.info.width]
    expected = engine_logits(tmp_path, target.embedding, features, prompt[1:] + answer[:1], answer[1:])
    torch.testing.assert_close(training_logits(head, target, model, [sample])[0][:, 0], expected, atol=3e-4, rtol=1e-4)


def test_the_drafts_of_a_trained_head_depend_on_every_tap(trained, target_folder):
    target, samples = open_target(target_folder()), read_samples(trained / "samples" / "00000.safetensors")
    prompts = [sample.tokens[~sample.loss_mask].tolist() for sample in samples]

    def accepted(blind_to):
        head = load_head(trained / "head")
        if blind_to is not None:
            head.fc_norm[blind_to].weight.data.zero_()
        answers = Decoder(target, SequentialDrafter(head, target)).generate(prompts, Settings(33, 3, batch_size=8))
        return torch.tensor([round_.accepted for answer in answers for round_ in answer.rounds]).float().mean()

    whole = accepted(None)
    assert all(accepted(tap) < 0.9 * whole for tap in range(3))
