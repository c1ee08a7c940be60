"""Save a random head with SpecForge's or DeepSpec's own class, and the logits that its code gives for a text.

Arguments: the target's folder, the output folder and the case. The trainer's checkout is on the path.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

LENGTH, BLOCK, MASK, TAPS = 20, 4, 9, [0, 2, 7]
"""The taps are layers' outputs, and the last is the last layer's."""
CAUSAL = torch.full((LENGTH, LENGTH), -torch.inf).triu(1)[None, None]
POSITIONS = torch.arange(LENGTH + BLOCK)[None]


class Arguments(dict):
    __getattr__ = dict.__getitem__


def sizes(target, **more):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    return {name: getattr(target.config, name) for name in names} | {"head_dim": 16, "num_hidden_layers": 2} | more


def randomised(head):
    for parameter in head.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.1)
    head.config._attn_implementation = "eager"
    return head.eval()


def block_of(tokens):
    return torch.tensor([[tokens[0, -1], *[MASK] * (BLOCK - 1)]])


def specforge_dspark(target, tokens, features):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    published = Path(sys.modules["specforge"].__path__[0]).parent / "configs" / "qwen3-8b-dspark.json"
    own = json.loads(published.read_text())["dflash_config"]
    own |= {"markov_rank": 8, "mask_token_id": MASK, "target_layer_ids": TAPS}
    config = Qwen3Config(**sizes(target, block_size=BLOCK, num_target_layers=8, dflash_config=own))
    head, embeddings = randomised(DSparkDraftModel(config)), target.model.embed_tokens(block_of(tokens))
    output = head(position_ids=POSITIONS, noise_embedding=embeddings, target_hidden=features, is_causal=False)
    previous = torch.cat([tokens[:, -1:], FOLLOWING[None, :-1]], 1)
    logits = head.apply_logits_head(target.lm_head(output)[None], prev_token_ids=previous[None], hidden_states=output)
    return head, logits[0, 0]


def deepspec_dflash(target, tokens, features):
    from deepspec.modeling.dspark.qwen3.config import build_draft_config
    from deepspec.modeling.dspark.qwen3.modeling import Qwen3DSparkModel

    own = Arguments(num_draft_layers=2, target_layer_ids=TAPS, confidence_head_alpha=0, markov_rank=0)
    own |= {"block_size": BLOCK, "mask_token_id": MASK, "num_anchors": 4}
    head = randomised(Qwen3DSparkModel(build_draft_config(Qwen3Config(**sizes(target, num_hidden_layers=8)), own)))
    inputs = {"noise_embedding": head.embed_tokens(block_of(tokens)), "target_hidden_states": features}
    return head, head.compute_logits(head._forward_backbone(position_ids=POSITIONS, **inputs))[0]


def deepspec_eagle3(target, tokens, features):
    from deepspec.modeling.eagle3.qwen3.modeling import Qwen3Eagle3Model

    own = {"target_layer_ids": TAPS, "ttt_length": BLOCK, "step_loss_decay": 0.8, "num_hidden_layers": 1}
    head = randomised(Qwen3Eagle3Model(Qwen3Config(**sizes(target, **own))))
    output = head(hidden_states=features, input_ids=tokens[:, 1:], attention_mask=CAUSAL)
    return head, head.compute_logits(output)[0, -1:]


def specforge_eagle3(target, tokens, features, rope):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    own = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": TAPS}, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes(target, draft_vocab_size=target.config.vocab_size, **own))
    config.rope_parameters = {"rope_theta": 100.0, "rope_type": rope["type"], **rope}
    head = randomised(LlamaForCausalLMEagle3(config))
    positions = POSITIONS[:, :LENGTH].expand(3, 1, -1) if "mrope_section" in rope else POSITIONS[:, :LENGTH]
    states = head.project_hidden_states(features)
    output = head.backbone(head.embed_input_ids(tokens[:, 1:]), states, None, CAUSAL, positions)
    return head, head.compute_logits(output)[0, -1:]


def specforge_peagle(target, tokens, features):
    from specforge.modeling.draft import peagle

    # Its kernel options are a GPU's. With one anchor's deeper rows at the end, its mask is the causal one.
    peagle.compile_friendly_flex_attention = lambda query, key, value, **_: (
        torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    )
    own = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": TAPS}, "draft_vocab_size": target.config.vocab_size}
    head, unused = randomised(peagle.PEagleDraftModel(LlamaConfig(**sizes(target, **own)))), 259
    states = head.project_hidden_states(torch.cat([features, head.mask_hidden.expand(1, BLOCK - 1, -1)], 1))
    inputs = torch.cat([tokens[:, 1:], torch.full((1, BLOCK - 1), unused)], 1)
    output = head.backbone(head.embed_input_ids(inputs), states, position_ids=POSITIONS[:, :-1])
    return head, head.compute_logits(output)[0, -BLOCK:]


FOLLOWING = torch.tensor([11, 12, 13, 14])
CASES = {
    **{each.__name__: each for each in (specforge_dspark, specforge_peagle, deepspec_dflash, deepspec_eagle3)},
    "specforge_mrope": lambda *given: specforge_eagle3(*given, {"type": "mrope", "mrope_section": [2, 3, 3]}),
}

if __name__ == "__main__":
    folder, out, case = sys.argv[1:]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    target, outputs = AutoModelForCausalLM.from_pretrained(folder), []
    for tap in TAPS:
        target.model.layers[tap].register_forward_hook(lambda module, args, output: outputs.append(output))
    tokens = torch.randint(20, 200, (1, LENGTH + 1))
    target(tokens[:, :-1])
    head, logits = CASES[case](target, tokens, torch.cat(outputs, -1))
    head.save_pretrained(out)
    save_file({"prompt": tokens[0], "following": FOLLOWING, "logits": logits}, Path(out, "expected.safetensors"))
