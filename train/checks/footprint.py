"""The memory that a process needs, worked out from shapes. benchmarks/null.py compares it with the allocator's."""

import copy
from typing import NamedTuple

import torch
from transformers import AutoModelForImageTextToText

from specdec.heads.config import HeadConfig
from specdec.heads.dflash2 import DFlash2Config
from specdec.heads.io import new_head
from specdec.support.images import PlacedImage
from specdec.target.device_map import device_map, empty_model
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import RECURRENT_LAYERS, TargetInfo
from specdec.target.meta import MetaTarget
from specdec.target.model import FINAL
from specdec.train.data.generate import answering_size
from specdec.train.data.limits import Limits, PromptStats
from specdec.train.distributed import Distributed
from specdec.train.objectives.loss import chunks
from specdec.train.recipe import Recipe

LOSS_BYTES = {"fused": 10, "plain": 20}
"""For each logit of a chunk: the labels, the logits, their gradient, and the temporaries of an uncompiled loss."""


class Shapes(NamedTuple):
    info: TargetInfo
    head: HeadConfig
    dtype: torch.dtype
    devices: str
    image: PlacedImage | None = None
    """The largest image of the prompts."""


class HeadSize(NamedTuple):
    total: int
    """Parameters, with its own copy of the target's output rows."""
    trained: int
    moment_bytes: int

    @classmethod
    def of(cls, config: HeadConfig, info: TargetInfo, recipe: Recipe) -> "HeadSize":
        target = MetaTarget(info)
        with torch.device("meta"):
            head = new_head(config, target)
        total = sum(parameter.numel() for parameter in head.parameters())
        output = sum(part.numel() for part in head.output_weights()[:1])
        layers, own = total - output, output * recipe.head.train_output
        return cls(total, layers + own, (4 if recipe.train.optimizer == "muon" else 8) * layers + 8 * own)


class Footprint(NamedTuple):
    """Bytes in tensors on a process's first device. Writing answers and training each come on top of the target."""

    target: int
    answering: int
    training: int
    further: int
    """On the fullest of a spread target's other GPUs, while it reads a pack."""
    head: HeadSize

    @property
    def training_peak(self) -> int:
        return max(self.target + self.training, self.further)


def footprint(recipe: Recipe, shapes: Shapes, stats: PromptStats, limits: Limits, dist: Distributed) -> Footprint:
    info, served = shapes.info, recipe.data.features == "server"
    tables = 1 if getattr(info.config, "tie_word_embeddings", False) else 2
    first, *others = [tables * info.vocab_size * info.width * shapes.dtype.itemsize] if served else _weights(shapes)
    reading = limits.slots * shapes.dtype.itemsize * (3 * shapes.head.intermediate_size + 4 * shapes.info.width)
    further = max(others) + reading if others else 0
    head = HeadSize.of(shapes.head, shapes.info, recipe)
    training = _training(recipe, shapes, head, limits, dist)
    tower, encoding = _vision(shapes, shapes.image) if shapes.image else (0, 0)
    return Footprint(first + tower, _answering(recipe, shapes, stats) + encoding, training + encoding, further, head)


def _vision(shapes: Shapes, image: PlacedImage) -> tuple[int, int]:
    """Return the bytes of the vision tower, unless `_weights` has counted them, and those of encoding an image."""
    info, config = shapes.info, shapes.info.whole_config.vision_config
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(copy.deepcopy(info.whole_config))
    uncounted = max(0, whole.num_parameters() - empty_model(info).num_parameters())
    pixels = ImageProcessor(info).inputs(image.image, image.options)["pixel_values"].numel()
    patches = pixels // (3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1))
    # A layer's peak is in its MLP, beside the stream and its norm. Nothing is kept for a backward pass.
    activations = pixels + patches * (4 * config.hidden_size + 3 * config.intermediate_size)
    return uncounted * shapes.dtype.itemsize, activations * shapes.dtype.itemsize


def _weights(shapes: Shapes) -> list[int]:
    """The target's bytes on each device."""
    model, devices = empty_model(shapes.info), [torch.device(name) for name in shapes.devices.split(",")]
    places = device_map(shapes.info, shapes.dtype, devices) if len(devices) > 1 else {}
    sizes = dict.fromkeys(devices, 0)
    for name, parameter in model.named_parameters():
        place = next((device for key, device in places.items() if name.startswith(f"{key}.")), devices[0])
        sizes[place] += shapes.dtype.itemsize * parameter.numel()
    return list(sizes.values())


def _answering(recipe: Recipe, shapes: Shapes, stats: PromptStats) -> int:
    data, (info, head, dtype, *_) = recipe.data, shapes
    if data.server or data.features == "server" or data.samples or data.keep_answers:
        return 0
    recurrent = sum(kind in RECURRENT_LAYERS for kind in info.layer_types)
    tokens, rows = answering_size(
        recipe, min(stats.prompts, data.shard_size), stats.longest, info.context, hybrid=recurrent > 0
    )
    states = 1 + (len(set(head.taps) - {FINAL}) if data.features == "store" else 0)
    cache = 2 * (info.layers - recurrent) * head.num_key_value_heads * head.head_dim + states * info.width
    # Linear attention keeps a float32 matrix for each head of each row.
    sizes = [
        getattr(info.config, f"linear_{name}", 0) for name in ("num_value_heads", "key_head_dim", "value_head_dim")
    ]
    return tokens * cache * dtype.itemsize + (rows + 1) * recurrent * 4 * sizes[0] * sizes[1] * sizes[2]


def _training(recipe: Recipe, shapes: Shapes, size: HeadSize, limits: Limits, dist: Distributed) -> int:
    keys, head, half = recipe.train, shapes.head, shapes.dtype.itemsize
    weights = 4 * size.total + 4 * size.trained + (half * size.trained if half < 4 else 0)
    # FSDP adds a share of the weights and the moments, and a buffer to gather in. DDP's buckets copy the gradients.
    if dist.sharded:
        weights += (4 * size.total + size.moment_bytes) // dist.world_size + 4 * size.total
    else:
        weights += size.moment_bytes + (4 * size.trained if dist.world_size > 1 else 0)
    vocabulary = min(recipe.head.draft_vocab or head.vocab_size, head.vocab_size)
    compiled = keys.compiles_on(dist.device.type)
    logits = vocabulary * min(limits.rows, chunks(limits.rows, vocabulary, dist.device)[0].stop)
    loss = LOSS_BYTES["fused" if compiled and keys.loss == "kl" else "plain"] * logits
    loss += half * vocabulary * head.hidden_size * ((size.total > size.trained) + (vocabulary < head.vocab_size))
    return weights + loss + _activations(recipe, head, limits, half, compiled)


def _activations(recipe: Recipe, head: HeadConfig, limits: Limits, half: int, compiled: bool) -> int:
    """What the backward pass keeps of the largest pack. Norms read float32, and matrix products `half` bytes."""
    width, layers, states = head.hidden_size, head.num_hidden_layers, (len(head.taps) + 1) * head.hidden_size
    queries, keys = head.num_attention_heads * head.head_dim, 2 * head.num_key_value_heads * head.head_dim
    mlp = (
        0
        if recipe.train.checkpoint_activations
        else half * ((3 if compiled else 4) * head.intermediate_size + 2 * width)
    )
    row = 8 * width + half * (3 * width + 2 * queries + keys) + mlp + head.qk_norm * (4 * queries + 2 * keys)
    if isinstance(head, DFlash2Config):
        row += 8 * width + 2 * half * width  # What each of its four convolutions reads.
    # Every slot has its states twice, as fetched and as packed, and gives keys and values in each layer.
    slot = 4 * states + (half + 4 * head.fc_norm) * (states - width) + 4 * width
    if limits.block:
        slot += layers * (half * (2 * width + keys) + 2 * keys)
    else:
        slot += 8 * width + half * (4 * width + (1 + recipe.train.depth) * layers * keys)
        slot += (layers - 1) * row
    last = 16 * width + (0 if limits.block else 4 * width + 3 * half * width)
    return limits.slots * slot + limits.rows * (layers * row + last)
