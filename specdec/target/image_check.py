"""Check our prefill of an image, and a decode step after it, against the Hugging Face model."""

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
from specdec.target.check import Check, relative_error, tolerance
from specdec.target.hf_model import load_hf_model
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.target.vision import on_device

DECODED_TOKENS = 2
"""How many of the prompt's last tokens are run as a decode step, and not in the prefill."""


class ImageReference(NamedTuple):
    """A prompt with one image, and the Hugging Face model's logits for it."""

    tokens: Tensor
    image: PlacedImage
    logits: Tensor
    """The logits of the tokens after the image."""


@torch.no_grad()
def record_image_reference(
    info: TargetInfo, dtype: torch.dtype, device: torch.device
) -> ImageReference:
    """Record the Hugging Face model's logits for a fixed prompt with an image of noise.

    This loads the whole multimodal model, and frees it again.
    """
    noise = np.random.default_rng(0).integers(256, size=(8, 32, 3), dtype=np.uint8)
    png = io.BytesIO()
    PIL.Image.fromarray(noise).resize((256, 64)).save(png, "PNG")
    image = Image.of(png.getvalue())
    processor = ImageProcessor(info)
    text = f"Look: {processor.placeholder} What is in this picture?"
    inputs = processor.inputs(image, "{}", text)
    hf_model = load_hf_model(info, dtype, device, info.whole_config)
    logits = hf_model(**on_device(inputs, device, dtype)).logits[0]
    token_indices = (inputs["input_ids"][0] == processor.token).nonzero()
    placed = PlacedImage(image, "{}", int(token_indices[0]), int(token_indices[-1]) + 1)
    return ImageReference(inputs["input_ids"], placed, logits[placed.end :].float().cpu())


@torch.inference_mode()
def compare_image(target: Target, reference: ImageReference) -> Check:
    """Run the reference prompt as a prefill and a decode step, and compare the logits."""
    assert target.vision is not None
    tokens = reference.tokens.to(target.device)
    images = [reference.image]
    cache = target.new_cache(1, tokens.shape[1])

    prefill_length = tokens.shape[1] - DECODED_TOKENS
    prefill_attend = PackedAttention([Segment(prefill_length)], target.device, cache)
    prefilled = target.prefill(tokens[:, :prefill_length], prefill_attend, (), [images])
    cache.length.fill_(prefill_length)
    if cache.shift is not None:
        cache.shift.fill_(target.vision.shift(images))

    slots = torch.arange(tokens.shape[1], device=target.device)
    decode_attend = CachedAttention(cache, slots, chain_mask(DECODED_TOKENS, target.device))
    decoded = target(tokens[:, prefill_length:], decode_attend.rope_positions, decode_attend)

    final = torch.cat([prefilled.final, decoded.final], 1)
    logits = target.logits(final[0, reference.image.end :]).float().cpu()
    return Check("calls with an image", relative_error(logits, reference.logits), tolerance(target))
