"""Encode a prefill's images with the Hugging Face vision tower, as inputs for the text decoder.

Shapes: T tokens in the call, N image tokens among them, H hidden size.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import logging as hf_logging

from specdec.errors import SpecdecError
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.two_way_attention import TwoWayAttention
from specdec.support.hardware import copy_to_device
from specdec.support.images import PlacedImage
from specdec.support.tensor_files import open_safetensors
from specdec.target import lora
from specdec.target.hf_model import load_hf_model
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo

MAX_CACHE_BYTES = 2**30
"""The size of the CPU cache of encoded images. The least recently used are evicted first."""
SLOW_IMAGE_SECONDS = 10
"""An image that takes longer is timed only once, as a warm-up matters little beside that."""
Images = Sequence[PlacedImage]
"""The images of one prompt, in order."""


class ImageInputs(NamedTuple):
    """What the text decoder needs to know of the images in one packed call."""

    token_indices: Tensor
    """[N]: the indices of the image tokens among the T."""
    embeddings: Tensor
    """[1 + layers, N, H]: their embeddings, then what Qwen3-VL adds after each early layer."""
    positions: Tensor | None
    """[3, 1, T]: the positions of all tokens, if the target uses M-RoPE."""


class EncodedImage(NamedTuple):
    """The vision tower's output for one image, on the CPU."""

    offsets: Tensor
    """[N]: each image token's distance from the first. Separator tokens may lie between them."""
    embeddings: Tensor
    """[1 + layers, N, H], as in `ImageInputs`."""
    positions: Tensor | None
    """[3, span]: the M-RoPE positions from the first image token to the last, counted from 0."""

    @property
    def shift(self) -> int:
        """What the image adds to each later token's RoPE position, beyond its token count."""
        if self.positions is None:
            return 0
        return int(self.positions.max()) + 1 - self.positions.shape[1]


class _DecoderCalled(Exception):
    """Carries the keyword arguments that the multimodal model prepared for its text decoder."""


class _DecoderStub(nn.Module):
    """Replaces a multimodal model's text decoder, and raises `_DecoderCalled` with its inputs.

    That way each family's own code merges the image into the prompt and numbers its positions.
    """

    def __init__(self, hidden_size: int, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._zero_embedding = torch.zeros(hidden_size, dtype=dtype, device=device)

    def get_input_embeddings(self) -> Any:
        """Return a function that embeds every token as zeros."""
        return lambda token_ids: self._zero_embedding.repeat(*token_ids.shape, 1)

    def forward(self, **kwargs: Any) -> None:
        """Stop the forward pass, and hand `kwargs` to the caller in the exception."""
        raise _DecoderCalled(kwargs)


class Vision:
    """A target's vision tower, with a cache of the images that it has encoded.

    The tower is loaded with the first image, so text prompts cost neither time nor memory.
    """

    def __init__(self, info: TargetInfo, dtype: torch.dtype, device: torch.device) -> None:
        self.info = info
        self.processor = ImageProcessor(info)
        self._dtype = dtype
        self._device = device
        self._cache: OrderedDict[tuple[str, str], EncodedImage] = OrderedDict()
        self._cache_bytes = 0

    def forget(self) -> None:
        """Empty the cache of encoded images."""
        self._cache.clear()
        self._cache_bytes = 0

    def shift(self, images: Images) -> int:
        """Return the RoPE position minus the sequence index, for any token after these images.

        It is 0 unless the target uses M-RoPE.
        """
        if not self.info.uses_mrope:
            return 0
        return sum(self._encode_cached(image).shift for image in images)

    def inputs(self, segments: Sequence[Segment], images: Sequence[Images]) -> ImageInputs:
        """Encode the images that overlap a packed prefill's `segments`, as the decoder's inputs.

        `images` has those of each segment's whole prompt, of which the segment may be any chunk.
        """
        token_indices = [torch.empty(0, dtype=torch.long)]
        embeddings = []
        segment_start = 0
        for segment, prompt_images in zip(segments, images, strict=False):
            for image in _overlapping(prompt_images, segment):
                encoded = self._encode_cached(image)
                offsets = encoded.offsets + image.start - segment.past
                in_segment = (offsets >= 0) & (offsets < segment.length)
                token_indices.append(segment_start + offsets[in_segment])
                embeddings.append(encoded.embeddings[:, in_segment])
            segment_start += segment.length
        if embeddings:
            all_embeddings = torch.cat(embeddings, 1)
        else:
            all_embeddings = torch.empty(1, 0, self.info.hidden_size, dtype=self._dtype)
        positions = None
        if self.info.uses_mrope:
            segment_positions = list(map(self._mrope_positions, segments, images))
            positions = copy_to_device(torch.cat(segment_positions, 1)[:, None], self._device)
        all_indices = copy_to_device(torch.cat(token_indices), self._device)
        return ImageInputs(all_indices, copy_to_device(all_embeddings, self._device), positions)

    def attention(self, attend: PackedAttention, images: Sequence[Images]) -> PackedAttention:
        """Wrap `attend` so that each image's tokens all attend to each other, as in Gemma.

        For a target whose attention is causal over images too, return `attend` unchanged.
        """
        in_all_layers = self.info.whole_family.bidirectional_images
        config_setting = getattr(self.info.config, "use_bidirectional_attention", None)
        if not in_all_layers and config_setting != "vision":
            return attend
        ranges_by_segment = []
        for segment, prompt_images in zip(attend.segments, images, strict=True):
            ranges: list[range] = []
            for image in _overlapping(prompt_images, segment):
                ranges += self._token_ranges(image)
            ranges_by_segment.append(ranges)
        return TwoWayAttention(attend, ranges_by_segment, only_in_windows=not in_all_layers)

    def seconds_to_encode(self, placed: PlacedImage) -> float:
        """Time the encoding of one image, without the cache, the tower's loading or its warm-up."""
        _ = self._tower  # The first use loads it.
        for _ in range(2):
            start = perf_counter()
            self._encode(placed)
            seconds = perf_counter() - start
            if seconds > SLOW_IMAGE_SECONDS:
                break
        return seconds

    def _token_ranges(self, placed: PlacedImage) -> list[range]:
        """Return the ranges of consecutive prompt indices that an image's tokens occupy."""
        indices = self._encode_cached(placed).offsets + placed.start
        run_starts = (indices.diff() > 1).nonzero()[:, 0] + 1
        return [range(int(run[0]), int(run[-1]) + 1) for run in indices.tensor_split(run_starts)]

    def _mrope_positions(self, segment: Segment, images: Images) -> Tensor:
        """Return the M-RoPE positions [3, length] of one segment of a prompt with these images.

        Text counts up on every axis, and goes on from one past an image's largest position.
        """
        segment_end = segment.past + segment.length
        length = max([segment_end, *(image.end for image in images)])
        positions = torch.arange(length).repeat(3, 1)
        for image in images:
            encoded = self._encode_cached(image)
            assert encoded.positions is not None
            positions[:, image.start : image.end] = positions[0, image.start] + encoded.positions
            positions[:, image.end :] += encoded.shift
        return positions[:, segment.past : segment_end]

    def _encode_cached(self, placed: PlacedImage) -> EncodedImage:
        """Return an image's encoding from the LRU cache, or compute and cache it.

        Raise an error if it spans another number of tokens than the prompt has for it.
        """
        key = (placed.image.digest, placed.options)
        if key not in self._cache:
            while self._cache_bytes > MAX_CACHE_BYTES:
                _, evicted = self._cache.popitem(last=False)
                self._cache_bytes -= evicted.embeddings.nbytes
            self._cache[key] = self._encode(placed)
            self._cache_bytes += self._cache[key].embeddings.nbytes
        self._cache.move_to_end(key)
        encoded = self._cache[key]
        if int(encoded.offsets[-1]) + 1 != placed.end - placed.start:
            raise SpecdecError(
                f"The processor of {self.info.name} has changed since these prompts were stored."
            )
        return encoded

    @torch.no_grad()
    def _encode(self, placed: PlacedImage) -> EncodedImage:
        """Run the processor and the vision tower on one image, bypassing the cache."""
        inputs = self.processor.inputs(placed.image, placed.options)
        token_indices = (inputs["input_ids"][0] == self.processor.token).nonzero()[:, 0]
        try:
            self._tower(**on_device(inputs, self._device, self._dtype), use_cache=False)
        except _DecoderCalled as call:
            decoder_kwargs = call.args[0]
        input_embeddings = decoder_kwargs["inputs_embeds"][0].cpu()[token_indices]
        deepstack = decoder_kwargs.get("deepstack_visual_embeds") or ()
        embeddings = torch.stack([input_embeddings, *(addition.cpu() for addition in deepstack)])
        first, last = token_indices[0], token_indices[-1]
        positions = None
        if self.info.uses_mrope:
            positions = decoder_kwargs["position_ids"][-3:, 0].cpu()[:, first : last + 1] - first
        return EncodedImage(token_indices - first, embeddings, positions)

    @cached_property
    def _tower(self) -> nn.Module:
        """The multimodal model with a stub for its text decoder, whose layers are never loaded."""
        self._require_unadapted_tower()
        config = copy.deepcopy(self.info.whole_config)
        config.text_config.num_hidden_layers = 0
        vars(config.text_config).update(hidden_size_per_layer_input=0, num_kv_shared_layers=0)
        verbosity = hf_logging.get_verbosity()
        hf_logging.set_verbosity_error()  # It would list every tensor of the layers as unexpected.
        try:
            with torch.inference_mode(False):
                cpu = torch.device("cpu")
                model = load_hf_model(self.info, self._dtype, cpu, config).base_model
        finally:
            hf_logging.set_verbosity(verbosity)
        decoder_name = "language_model" if hasattr(model, "language_model") else "text_model"
        setattr(model, decoder_name, _DecoderStub(self.info.hidden_size, self._dtype, self._device))
        return model.to(self._device).eval()

    def _require_unadapted_tower(self) -> None:
        """Raise an error if the target's LoRA has tensors for the vision tower."""
        if not self.info.adapter:
            return
        with open_safetensors(self.info.adapter.folder / lora.ADAPTER_WEIGHTS) as file:
            if any(map(lora.VISION_TOWER.search, file.keys())):
                raise SpecdecError(
                    "The adapter changes the vision tower. For images, merge it into its target."
                )


def _overlapping(images: Images, segment: Segment) -> list[PlacedImage]:
    """Return those of a prompt's images that have tokens in this segment of it."""
    segment_end = segment.past + segment.length
    return [image for image in images if image.start < segment_end and image.end > segment.past]


def on_device(
    inputs: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Move a processor's output tensors to `device`, and cast the floating ones to `dtype`.

    Values that are not tensors are dropped.
    """
    return {
        name: value.to(device, dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
        if isinstance(value, Tensor)
    }
