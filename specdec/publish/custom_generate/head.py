"""Draft tokens with a saved EAGLE-3 or P-EAGLE head, for one sequence.

Shapes: T positions, H the head's hidden size, V the draft vocabulary's size.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

PREFILL_CHUNK = 512
"""The most positions that the head reads at once, which bounds the size of its attention mask."""

KVCache = dict[int, tuple[Tensor, Tensor]]
"""The keys and values of each of the head's layers, each [1, KV heads, positions, head_dim]."""


class Head:
    """A head's weights and its forward pass. It keeps nothing between calls."""

    def __init__(
        self,
        config: dict[str, Any],
        tensors: dict[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.config = config
        self.device = device
        self.dtype = dtype
        self.aux_layers: list[int] = config["eagle_aux_hidden_state_layer_ids"]
        self.weights = {
            name: tensor.to(device, dtype)
            for name, tensor in tensors.items()
            if tensor.is_floating_point()
        }
        # Draft token i is the target's token i + d2t[i]. A full vocabulary has no such map.
        ids = torch.arange(config["draft_vocab_size"], device="cpu")
        self.target_ids: list[int] = (ids + tensors.get("d2t", 0)).tolist()
        rope_config = LlamaConfig(
            head_dim=config["head_dim"],
            max_position_embeddings=config["max_position_embeddings"],
            rope_parameters=dict(config["rope_parameters"]),
        )
        rotary = LlamaRotaryEmbedding(rope_config)
        self._frequencies = rotary.inv_freq.to(device, torch.float32).repeat(2)
        self._rope_scale = float(rotary.attention_scaling)

    def project(self, aux_states: Tensor) -> Tensor:
        """Fuse the target's concatenated auxiliary hidden states into the head's states, [T, H]."""
        aux_states = aux_states.to(self.device, self.dtype)
        if self.config["norm_before_fc"]:
            aux_states = self._norm("input_norm", aux_states)
        if self.config["fc_norm"]:
            per_layer = enumerate(aux_states.chunk(len(self.aux_layers), -1))
            normed = [self._norm(f"fc_norm.{index}", states) for index, states in per_layer]
            aux_states = torch.cat(normed, -1)
        return self._linear("fc", aux_states)

    def forward(self, embeddings: Tensor, states: Tensor, cache: KVCache, keep: int) -> Tensor:
        """Add new positions to `cache`, and return the output states of the last `keep` of them.

        Each position is one of `states` [T, H], with the embedding of the token that follows it.
        """
        start = cache[0][0].shape[2] if cache else 0
        positions = torch.arange(start, start + len(states), device=self.device)
        angles = positions[:, None] * self._frequencies
        cos = (angles.cos() * self._rope_scale).to(self.dtype)
        sin = (angles.sin() * self._rope_scale).to(self.dtype)
        num_layers = self.config["num_hidden_layers"]
        for index in range(num_layers):
            layer = f"layers.{index}"
            if index == 0:
                normed = self._norm(f"{layer}.hidden_norm", states)
                inputs = torch.cat([self._norm(f"{layer}.input_layernorm", embeddings), normed], -1)
                if self.config["norm_before_residual"]:
                    states = normed
            else:
                inputs = self._norm(f"{layer}.input_layernorm", states)
            if index == num_layers - 1:
                states = states[-keep:]
            states = states + self._attend(index, inputs, len(states), cos, sin, cache)
            normed = self._norm(f"{layer}.post_attention_layernorm", states)
            gate = F.silu(self._linear(f"{layer}.mlp.gate_proj", normed))
            up = self._linear(f"{layer}.mlp.up_proj", normed)
            states = states + self._linear(f"{layer}.mlp.down_proj", gate * up)
        return self._norm("norm", states) if self.config["norm_output"] else states

    def logits(self, output: Tensor) -> Tensor:
        """Return the logits [T, V] over the draft vocabulary, given the `output` of `forward`."""
        normed = output if self.config["norm_output"] else self._norm("norm", output)
        return self._linear("lm_head", normed)

    def _attend(
        self, index: int, inputs: Tensor, num_queries: int, cos: Tensor, sin: Tensor, cache: KVCache
    ) -> Tensor:
        """Cache the keys and values of `inputs`, and return the attention of the last positions."""
        name = f"layers.{index}.self_attn"
        queries = self._split_heads(self._linear(f"{name}.q_proj", inputs[-num_queries:]))
        keys = self._split_heads(self._linear(f"{name}.k_proj", inputs))
        values = self._split_heads(self._linear(f"{name}.v_proj", inputs))
        if self.config["qk_norm"]:
            queries = self._norm(f"{name}.q_norm", queries)
            keys = self._norm(f"{name}.k_norm", keys)
        queries = queries * cos[-num_queries:] + rotate_half(queries) * sin[-num_queries:]
        keys = keys * cos + rotate_half(keys) * sin
        if index in cache:
            keys = torch.cat([cache[index][0], keys], 2)
            values = torch.cat([cache[index][1], values], 2)
        cache[index] = keys, values
        mask = self._attention_mask(index, num_queries, keys.shape[2])
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
        return self._linear(f"{name}.o_proj", attended[0].transpose(0, 1).flatten(1))

    def _attention_mask(self, index: int, num_queries: int, num_keys: int) -> Tensor | None:
        """Return which keys each of a layer's last positions sees, or None if that is all."""
        layer_types = self.config.get("layer_types")
        is_sliding = layer_types and layer_types[index] == "sliding_attention"
        window = self.config.get("sliding_window") if is_sliding else None
        if num_queries == 1 and not window:
            return None
        positions = torch.arange(num_keys, device=self.device)
        distance = positions[-num_queries:, None] - positions
        return (distance >= 0) & (distance < (window or num_keys))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Reshape a projection [T, heads * head_dim] to [1, heads, T, head_dim]."""
        return x.view(1, len(x), -1, self.config["head_dim"]).transpose(1, 2)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        """Apply the linear layer `name`, with its bias if it has one."""
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        """Apply the RMSNorm `name`."""
        weight = self.weights[f"{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])


class Drafter:
    """Drafts a chain of tokens in each round of one `generate` call, and owns the head's cache."""

    def __init__(self, head: Head, target_embedding: Tensor, min_confidence: float) -> None:
        self.head = head
        self.min_confidence = min_confidence
        self._embedding = head.weights.get("embed_tokens.weight", target_embedding)
        self._cache: KVCache = {}

    def draft(self, tokens: Tensor, aux_states: Tensor, limit: int) -> list[int]:
        """Read the newly verified positions, and return at most `limit` tokens to follow them.

        `aux_states` are those of the new positions, and `tokens` [T] has the token after each. The
        draft ends once the head's probability for all of it would fall below `min_confidence`.
        """
        head = self.head
        embeddings = self._embedding[tokens.to(head.device)]
        states = head.project(aux_states)
        while len(states) > PREFILL_CHUNK:
            head.forward(embeddings[:PREFILL_CHUNK], states[:PREFILL_CHUNK], self._cache, keep=1)
            embeddings, states = embeddings[PREFILL_CHUNK:], states[PREFILL_CHUNK:]

        is_parallel = head.config["specdec"]["kind"] == "peagle"
        propose = self._propose_in_parallel if is_parallel else self._propose_in_sequence
        draft = []
        confidence = 1.0
        for token, probability in propose(embeddings, states, limit):
            confidence *= probability
            if confidence < self.min_confidence:
                break
            draft.append(token)
        return draft

    def _propose_in_sequence(
        self, embeddings: Tensor, states: Tensor, limit: int
    ) -> Iterator[tuple[int, float]]:
        """Yield EAGLE-3's tokens with their probabilities, running the head once for each."""
        output = self.head.forward(embeddings, states, self._cache, keep=1)
        # No tensor is changed in place, so a shallow copy keeps the draft out of the real cache.
        draft_cache = dict(self._cache)
        for depth in range(1, limit + 1):
            token, probability = self._most_likely(self.head.logits(output)[0])
            yield token, probability
            if depth < limit:
                output = self.head.forward(self._embedding[token, None], output, draft_cache, 1)

    def _propose_in_parallel(
        self, embeddings: Tensor, states: Tensor, limit: int
    ) -> Iterator[tuple[int, float]]:
        """Yield P-EAGLE's tokens with their probabilities, from one pass over its placeholders."""
        head = self.head
        mask_embeddings = self._embedding[head.config["mask_token_id"]].expand(limit - 1, -1)
        mask_states = head.project(head.weights["mask_hidden"][0]).expand(limit - 1, -1)
        embeddings = torch.cat([embeddings, mask_embeddings])
        output = head.forward(embeddings, torch.cat([states, mask_states]), self._cache, limit)
        for index, (keys, values) in self._cache.items():
            num_verified = keys.shape[2] - (limit - 1)
            self._cache[index] = keys[:, :, :num_verified], values[:, :, :num_verified]
        yield from map(self._most_likely, head.logits(output))

    def _most_likely(self, logits: Tensor) -> tuple[int, float]:
        """Return the target's id of the most likely draft token, and its probability."""
        probability, index = logits.softmax(-1, dtype=torch.float32).max(-1)
        return self.head.target_ids[int(index)], float(probability)
