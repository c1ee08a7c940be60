"""Tiny random targets, heads and recipes."""

import json
import subprocess
import sys
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from specdec.target.describe import inspect_target
from specdec.target.load import load_target
from specdec.train.data.shards import read_samples
from specdec.train.fit.head_init import HeadPlan
from specdec.train.recipe_io import build_recipe

ROOT = Path(__file__).parent.parent
VOCAB, BOS, EOS = 264, 0, 1
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.12,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "tie_word_embeddings": False,  # A tied random model mostly repeats its input.
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# Windows are short and caps low, so that each changes the output of a short prompt.
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "num_hidden_layers": 8},
    "mistral": {"sliding_window": 6},
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gemma2": {"head_dim": 16, "sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 4.0},
    "gemma3_text": {"head_dim": 16, "sliding_window": 6, "layer_types": ALTERNATING, "query_pre_attn_scalar": 9},
    "phi": {"partial_rotary_factor": 0.5},
    "phi3": {"sliding_window": 6, "original_max_position_embeddings": 1024},
    "gpt_oss": {"head_dim": 16, "sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma4_text": {
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 6,
        "layer_types": ALTERNATING,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
    },
    "deepseek_v3": {
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
        "moe_intermediate_size": 32,
        "num_key_value_heads": 4,
    },
    "llama4_text": {
        **{"head_dim": 16, "attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5, "no_rope_layer_interval": 2},
        **{"num_local_experts": 4, "intermediate_size_mlp": 96, "interleave_moe_layer_step": 2},
    },
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | EXPERTS,
    "qwen3_next": DELTA_NET | EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "conv_bias": True},
}
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2")
KINDS = ("eagle3", "peagle", "mtp", "dflash", "dspark", "dflash2", "eagle1")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'developer' %}{{ raise_exception('No developers') }}"
    "{% endif %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% if enable_thinking is false %}[brief]{% endif %}{% endif %}"
)
PROMPTS = [f"{start} {topic}?" for start in ("Why", "What about", "And") for topic in ("tea", "owls", "the sea", "π")]


def tokenizer(template=TEMPLATE):
    """One token for each byte."""
    names = ["<s>", "<end>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "<end>", "extra_special_tokens": ["<turn>"]}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def save_target(family, folder, seed=0, **changes):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms start at 1 and biases at 0, which would hide one that is left out.
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * (1.0 if "sinks" in name else 0.2))
            if "A_log" in name:
                parameter.sub_(4)  # A long memory, so that a leak into it shows.
    model.save_pretrained(folder)
    tokenizer(None if family == "gpt2" else TEMPLATE).save_pretrained(folder)
    return folder


def open_target(folder, mode="tuned", dtype="float32", device="cpu"):
    return load_target(inspect_target(folder), dtype, device, mode)


def stock_model(folder):
    """A separate copy that specdec has never touched."""
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", use_kernels=False).eval()


@torch.no_grad()
def stock_greedy(model, prompt, count, stops=()):
    """By whole forward passes, so that no cache takes part."""
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and (len(tokens) == len(prompt) or tokens[-1] not in stops):
        tokens.append(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax().item())
    return tokens[len(prompt) :]


def random_prompts(lengths, seed=0, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


def recipe_for(target, depth=3, **head):
    keys = {"output": "unused", "target": {"model": target.info.name}, "head": head, "train": {"depth": depth}}
    return build_recipe(keys, None)


def random_head(target, depth=3, seed=0, **keys):
    """Its vocabulary is a random part of the target's, and no norm is the identity."""
    torch.manual_seed(seed)
    recipe = recipe_for(target, depth, **{"draft_vocab": 100, "init": "random"} | keys)
    counts = torch.randperm(target.info.vocab_size)[:90].bincount(minlength=target.info.vocab_size).double()
    head, _ = HeadPlan(recipe, target.info).build(target, counts)
    with torch.no_grad():
        for name, parameter in head.named_parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
            elif any(part in name for part in ("markov_w2", "kernel_projection", "hidden_projection")):
                parameter.normal_(std=0.1)  # These start at zero.
            elif "base_kernel" in name:
                parameter.add_(torch.randn_like(parameter) * 0.2)
            elif "q_proj" in name:
                parameter.mul_(4)  # Sharp attention, so that positions matter.
    return head.requires_grad_()


def training_prompts(run):
    return [sample.tokens[~sample.loss_mask].tolist() for sample in read_samples(run / "samples" / "00000.safetensors")]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def write_recipe(folder, target):
    prompts = write_jsonl(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    recipe = {
        "output": str(folder / "run"),
        "target": {"model": str(target), "dtype": "float32", "device": "cpu"},
        "data": {"prompts": str(prompts), "max_new_tokens": 12, "validation": 0.2, "shard_size": 5},
        "head": {"draft_vocab": 100},
        "train": {"max_steps": 6, "batch_tokens": 128, "lr": 5e-3},
        "eval": {"limit": 2, "max_new_tokens": 6},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-8")
    return folder / "recipe.yaml"


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300, check=False)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished


def tokens_read(module, work):
    """The number of tokens in each of the module's calls."""
    counts = []
    with module.register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())):
        work()
    return counts
