"""Compare our prefill of an image, and a step after it, with the stock multimodal model and its processor."""

import io
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from specdec.ops.attention import chain_mask
from specdec.ops.cached_attention import CachedAttention
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.support.images import Image, PlacedImage
from specdec.target.check import Check, distance, tolerance
from specdec.target.hf_model import load_hf_model
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.target.vision import on_device

STEPPED = 2
"""The last tokens, which are read as a round reads them."""


class ImageReference(NamedTuple):
    tokens: Tensor
    image: PlacedImage
    logits: Tensor
    """Of the tokens after the image."""


@torch.no_grad()
def record_image_reference(info: TargetInfo, dtype: torch.dtype, device: torch.device) -> ImageReference:
    """It loads the whole stock model, and lets it go again."""
    noise = np.random.default_rng(0).integers(256, size=(8, 32, 3), dtype=np.uint8)
    PIL.Image.fromarray(noise).resize((256, 64)).save(file := io.BytesIO(), "PNG")
    image, processor = Image.of(file.getvalue()), ImageProcessor(info)
    inputs = processor.inputs(image, "{}", f"Look: {processor.placeholder} What is in this picture?")
    logits = load_hf_model(info, dtype, device, info.whole_config)(**on_device(inputs, device, dtype)).logits[0]
    slots = (inputs["input_ids"][0] == processor.token).nonzero()
    placed = PlacedImage(image, "{}", int(slots[0]), int(slots[-1]) + 1)
    return ImageReference(inputs["input_ids"], placed, logits[placed.end :].float().cpu())


@torch.inference_mode()
def compare_image(target: Target, reference: ImageReference) -> Check:
    assert target.vision is not None
    tokens, images = reference.tokens.to(target.device), [reference.image]
    cache, length = target.new_cache(1, tokens.shape[1]), tokens.shape[1] - STEPPED
    read = target.prefill(tokens[:, :length], PackedAttention([Segment(length)], target.device, cache), (), [images])
    cache.length.fill_(length)
    if cache.shift is not None:
        cache.shift.fill_(target.vision.shift(images))
    slots = torch.arange(tokens.shape[1], device=target.device)
    attend = CachedAttention(cache, slots, chain_mask(STEPPED, target.device))
    final = torch.cat([read.final, target(tokens[:, length:], attend.rope_positions, attend).final], 1)
    ours = target.logits(final[0, reference.image.end :]).float().cpu()
    return Check("calls with an image", distance(ours, reference.logits), tolerance(target))
