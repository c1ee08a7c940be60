import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from specdec.drafters.load import drafter_for
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.heads.io import find_head, save_head
from specdec.train.data.shards import new_sample
from tests.heads.parity import DEPTH, stock_states, training_logits
from tests.tiny import open_target, random_head, random_prompts, stock_model, training_prompts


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


@pytest.mark.parametrize("keys", [{}, {"fc_norm": False, "norm_output": False}], ids=str)
def test_the_saved_head_computes_what_engines_expect_of_its_layout(target_folder, tmp_path, keys):
    target, model = open_target(target_folder()), stock_model(target_folder())
    head, (prompt, answer) = random_head(target, **keys), random_prompts([40, DEPTH + 1])
    save_head(head, tmp_path, torch.float32)
    sample = new_sample(prompt, answer)
    features = stock_states(model, sample, (2, 4, 5))[: len(prompt), : -target.info.hidden_size]
    expected = engine_logits(tmp_path, target.embedding, features, prompt[1:] + answer[:1], answer[1:])
    torch.testing.assert_close(training_logits(head, target, model, [sample])[0][:, 0], expected, atol=3e-4, rtol=1e-4)


def test_the_drafts_of_a_trained_head_depend_on_every_tap(trained, target_folder):
    target, prompts = open_target(target_folder()), training_prompts(trained)

    def accepted(blind_to):
        head = find_head(trained / "head").load(target)
        if blind_to is not None:
            head.fc_norm[blind_to].weight.data.zero_()
        answers = Engine(target, drafter_for(head, target)).generate(prompts, RequestParams(33, 3, batch_size=8))
        return torch.tensor([round_.accepted for answer in answers for round_ in answer.rounds]).float().mean()

    whole = accepted(None)
    assert all(accepted(tap) < 0.9 * whole for tap in range(3))
