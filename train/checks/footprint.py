"""Estimate the memory that a process needs, from tensor shapes alone.

benchmarks/null.py compares the estimate with the allocator's figures.
"""

import copy
from typing import NamedTuple

import torch
from transformers import AutoModelForImageTextToText

from specdec.heads.config import HeadConfig, llama_layer_fields
from specdec.heads.io import new_head
from specdec.heads.kinds import saved_head_class
from specdec.support.images import PlacedImage
from specdec.target.device_map import device_map, empty_model
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import RECURRENT_LAYERS, TargetInfo
from specdec.target.meta import MetaTarget
from specdec.target.model import FINAL
from specdec.train.data.generate import generation_capacity
from specdec.train.data.limits import PackLimits, PromptStats
from specdec.train.distributed import Distributed
from specdec.train.objectives.loss import row_chunks
from specdec.train.recipe import Recipe

FUSED_LOSS_BYTES = 10
"""The bytes per logit of a chunk of the compiled KL loss: labels, logits and their gradient."""
EAGER_LOSS_BYTES = 20
"""The same for any other loss, which also has temporaries."""


class Shapes(NamedTuple):
    """What a run's memory depends on, besides its recipe and its prompts' lengths."""

    info: TargetInfo
    head: HeadConfig
    dtype: torch.dtype
    """The target's dtype."""
    devices: str
    """The target's devices, separated by commas."""
    image: PlacedImage | None = None
    """The largest image of the prompts."""
    old_target: TargetInfo | None = None
    """The target of a head that is to be mapped."""


class HeadSize(NamedTuple):
    """The size of a head and of its optimiser state."""

    total: int
    """The number of parameters, including its own copy of the target's output rows."""
    trained: int
    """The number of parameters that get gradients."""
    moment_bytes: int

    @classmethod
    def of(cls, config: HeadConfig, info: TargetInfo, recipe: Recipe) -> "HeadSize":
        """Count the parameters of a head with this config, by building it on the meta device."""
        target = MetaTarget(info)
        with torch.device("meta"):
            head = new_head(config, target)
        total = sum(parameter.numel() for parameter in head.parameters())
        output_size = sum(weight.numel() for weight in head.output_weights()[:1])
        body_size = total - output_size
        trained_output = output_size if recipe.head.train_output else 0
        # Muon keeps one float32 moment, and AdamW, which always trains the output layer, two.
        body_moment_bytes = 4 if recipe.train.optimizer == "muon" else 8
        moment_bytes = body_moment_bytes * body_size + 8 * trained_output
        return cls(total, body_size + trained_output, moment_bytes)


class Footprint(NamedTuple):
    """The bytes in tensors on a process's first device.

    `generation` and `training` each come on top of `target`, and never occur together.
    """

    target: int
    generation: int
    training: int
    other_gpus: int
    """The bytes on the fullest other GPU of a split target, while it prefills a micro-batch."""
    head: HeadSize

    @property
    def training_peak(self) -> int:
        """The most bytes on any one of the process's devices during training."""
        return max(self.target + self.training, self.other_gpus)


def estimate_footprint(
    recipe: Recipe, shapes: Shapes, stats: PromptStats, limits: PackLimits, dist: Distributed
) -> Footprint:
    """Estimate one process's memory for the target, for generating completions and for training.

    `stats` describes the prompts, and `limits` the largest packed micro-batch.
    """
    info = shapes.info
    dtype_size = shapes.dtype.itemsize
    if recipe.data.features == "server":  # Only the embedding and the output layer are loaded.
        matrices = 1 if getattr(info.config, "tie_word_embeddings", False) else 2
        weight_bytes = [matrices * info.vocab_size * info.hidden_size * dtype_size]
    else:
        weight_bytes = _weight_bytes_per_device(shapes)
    mlp_size = llama_layer_fields(info)["intermediate_size"]
    prefill_bytes = limits.slots * dtype_size * (3 * mlp_size + 4 * info.hidden_size)
    head_size = HeadSize.of(shapes.head, info, recipe)
    tower_bytes, encoding_bytes = _vision_bytes(shapes, shapes.image) if shapes.image else (0, 0)
    training_bytes = _training_bytes(recipe, shapes, head_size, limits, dist) + encoding_bytes
    if shapes.head.target_hidden_size or shapes.head.specdec.own_embedding:
        training_bytes += dtype_size * info.vocab_size * shapes.head.hidden_size
    return Footprint(
        target=weight_bytes[0] + tower_bytes,
        generation=_generation_bytes(recipe, shapes, stats) + encoding_bytes,
        training=max(training_bytes, _mapping_bytes(shapes, head_size)),
        other_gpus=max(weight_bytes[1:]) + prefill_bytes if len(weight_bytes) > 1 else 0,
        head=head_size,
    )


def _mapping_bytes(shapes: Shapes, head_size: HeadSize) -> int:
    """Return the bytes that mapping a head needs, before training, or 0 if none is mapped.

    They are the old target, both heads, and three copies of the regression's square matrix.
    """
    if shapes.old_target is None:
        return 0
    inputs = len(shapes.head.taps) * shapes.info.hidden_size
    old_weight_bytes = _weight_bytes_per_device(shapes._replace(info=shapes.old_target))[0]
    return old_weight_bytes + 4 * (2 * head_size.total + 3 * inputs**2)


def _vision_bytes(shapes: Shapes, image: PlacedImage) -> tuple[int, int]:
    """Return the bytes of the vision tower's weights, and those of its activations for `image`.

    The first is 0 if `_weight_bytes_per_device` already counts the tower.
    """
    info = shapes.info
    config = info.whole_config.vision_config
    with torch.device("meta"):
        whole_model = AutoModelForImageTextToText.from_config(copy.deepcopy(info.whole_config))
    uncounted = max(0, whole_model.num_parameters() - empty_model(info).num_parameters())
    pixels = ImageProcessor(info).inputs(image.image, image.options)["pixel_values"].numel()
    patches = pixels // (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
    # A layer peaks in its MLP, beside the residual and its norm. There is no backward pass.
    activations = pixels + patches * (4 * config.hidden_size + 3 * config.intermediate_size)
    return uncounted * shapes.dtype.itemsize, activations * shapes.dtype.itemsize


def _weight_bytes_per_device(shapes: Shapes) -> list[int]:
    """Return the bytes of the target's weights on each of its devices, in their order."""
    model = empty_model(shapes.info)
    devices = [torch.device(name) for name in shapes.devices.split(",")]
    module_devices = device_map(shapes.info, shapes.dtype, devices) if len(devices) > 1 else {}
    sizes = dict.fromkeys(devices, 0)
    for name, parameter in model.named_parameters():
        owners = (module for module in module_devices if name.startswith(f"{module}."))
        owner = next(owners, None)
        device = devices[0] if owner is None else module_devices[owner]
        sizes[device] += shapes.dtype.itemsize * parameter.numel()
    return list(sizes.values())


def _generation_bytes(recipe: Recipe, shapes: Shapes, stats: PromptStats) -> int:
    """Return the bytes of the KV cache, hidden states and recurrent states used in generation.

    The result is 0 if the run's own engine generates no completions.
    """
    data = recipe.data
    if data.server or data.features == "server" or data.samples or data.keep_answers:
        return 0
    info = shapes.info
    head = shapes.head
    recurrent_layers = sum(layer_type in RECURRENT_LAYERS for layer_type in info.layer_types)
    shard_prompts = min(stats.prompts, data.shard_size)
    cache_tokens, max_requests = generation_capacity(
        recipe, shard_prompts, stats.longest, info.max_model_len, hybrid=recurrent_layers > 0
    )
    aux_layers = len(set(head.taps) - {FINAL}) if data.features == "store" else 0
    layer = llama_layer_fields(info)
    layer_kv_size = 2 * layer["num_key_value_heads"] * layer["head_dim"]
    kv_size = (info.layers - recurrent_layers) * layer_kv_size
    token_bytes = (kv_size + (1 + aux_layers) * info.hidden_size) * shapes.dtype.itemsize
    # Linear attention keeps a float32 matrix for each attention head of each request.
    recurrent_state_bytes = (
        4
        * getattr(info.config, "linear_num_value_heads", 0)
        * getattr(info.config, "linear_key_head_dim", 0)
        * getattr(info.config, "linear_value_head_dim", 0)
    )
    request_bytes = recurrent_layers * recurrent_state_bytes
    return cache_tokens * token_bytes + (max_requests + 1) * request_bytes


def _training_bytes(
    recipe: Recipe, shapes: Shapes, size: HeadSize, limits: PackLimits, dist: Distributed
) -> int:
    """Return the bytes of the head's weights, gradients, optimiser state, loss and activations."""
    head = shapes.head
    dtype_size = shapes.dtype.itemsize
    autocast_copy_bytes = dtype_size * size.trained if dtype_size < 4 else 0
    state_bytes = 4 * size.total + 4 * size.trained + autocast_copy_bytes
    if dist.sharded:
        # FSDP adds a shard of the weights and the moments, and a buffer to gather in.
        state_bytes += (4 * size.total + size.moment_bytes) // dist.world_size + 4 * size.total
    else:
        # DDP's buckets copy the gradients.
        state_bytes += size.moment_bytes + (4 * size.trained if dist.world_size > 1 else 0)

    vocab_size = min(recipe.head.draft_vocab or head.vocab_size, head.vocab_size)
    compiled = recipe.train.compiles_on(dist.device.type)
    chunk_rows = min(limits.rows, row_chunks(limits.rows, vocab_size, dist.device)[0].stop)
    logit_bytes = FUSED_LOSS_BYTES if compiled and recipe.train.loss == "kl" else EAGER_LOSS_BYTES
    # A frozen output layer is copied once, and so are the target's rows for a reduced vocabulary.
    output_copies = (size.total > size.trained) + (vocab_size < head.vocab_size)
    loss_bytes = logit_bytes * vocab_size * chunk_rows
    loss_bytes += output_copies * dtype_size * vocab_size * head.hidden_size
    return state_bytes + loss_bytes + _activation_bytes(recipe, head, limits, dtype_size, compiled)


def _activation_bytes(
    recipe: Recipe, head: HeadConfig, limits: PackLimits, dtype_size: int, compiled: bool
) -> int:
    """Return the bytes of activations that the backward pass keeps for the largest micro-batch.

    Norms keep float32 inputs, and matrix products keep inputs of `dtype_size` bytes.
    """
    hidden = head.hidden_size
    layers = head.num_hidden_layers
    q_size = head.num_attention_heads * head.head_dim
    kv_size = 2 * head.num_key_value_heads * head.head_dim
    aux_size = len(head.taps) * head.aux_hidden_size

    # For each row that the head computes, in each of its layers.
    layer_bytes = 8 * hidden + dtype_size * (3 * hidden + 2 * q_size + kv_size)
    if not recipe.train.checkpoint_activations:
        mlp_tensors = 3 if compiled else 4
        layer_bytes += dtype_size * (mlp_tensors * head.intermediate_size + 2 * hidden)
    if head.qk_norm:
        layer_bytes += 4 * q_size + 2 * kv_size
    layer_bytes += saved_head_class(head.specdec.kind).extra_activation_bytes(head, dtype_size)

    # Each token of a sample has its hidden states twice, as fetched and as packed, and gives keys
    # and values in each layer.
    token_bytes = (
        4 * (aux_size + head.aux_hidden_size)
        + (dtype_size + 4 * head.fc_norm) * aux_size
        + 4 * hidden
    )
    readout_bytes = 16 * hidden
    if limits.block:
        token_bytes += layers * (dtype_size * (2 * hidden + kv_size) + 2 * kv_size)
    else:
        unrolled_kv_size = (1 + recipe.train.depth) * layers * kv_size
        token_bytes += 8 * hidden + dtype_size * (4 * hidden + unrolled_kv_size)
        token_bytes += (layers - 1) * layer_bytes
        readout_bytes += 4 * hidden + 3 * dtype_size * hidden
    return limits.slots * token_bytes + limits.rows * (layers * layer_bytes + readout_bytes)
