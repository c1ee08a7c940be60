"""Images in a prefill. The stock tower encodes them, and only what the first layer reads is changed.

Shapes: T tokens of the call, N those of them that are an image's, H width.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import logging as hf_logging

from specdec.errors import SpecdecError
from specdec.ops.packed_attention import PackedAttention, Segment
from specdec.ops.two_way_attention import TwoWayAttention
from specdec.support.hardware import send
from specdec.support.images import PlacedImage
from specdec.support.tensor_files import opened
from specdec.target import lora
from specdec.target.hf_model import load_hf_model
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo

KEPT_BYTES = 2**30
"""Of encoded images, on the host. The least recently used go first."""
SLOW_IMAGE = 10
"""In seconds. A warm-up matters little beside that, so such an image is timed only once."""
Images = Sequence[PlacedImage]


class ImageInputs(NamedTuple):
    rows: Tensor
    """[N]: where they are among the T."""
    vectors: Tensor
    """[1 + layers, N, H]: what replaces their embeddings, and what Qwen3-VL adds after each of its first layers."""
    positions: Tensor | None
    """[3, 1, T], for a RoPE of three axes."""


class Encoding(NamedTuple):
    """One image, on the host. Offsets and positions count from its first token."""

    offsets: Tensor
    vectors: Tensor
    positions: Tensor | None

    @property
    def shift(self) -> int:
        """What it adds to the RoPE position of each later token."""
        return 0 if self.positions is None else int(self.positions.max()) + 1 - self.positions.shape[1]


class _Captured(Exception):
    """Carries the keywords that the multimodal model has prepared for its language model."""


class _Capture(nn.Module):
    """Takes the language model's place, so that each family's own code merges the image and numbers its positions."""

    def __init__(self, width: int, like: Tensor) -> None:
        super().__init__()
        self._row = like.new_zeros(width)

    def get_input_embeddings(self) -> Any:
        return lambda ids: self._row.repeat(*ids.shape, 1)

    def forward(self, **keywords: Any) -> None:
        raise _Captured(keywords)


class Vision:
    """The tower is loaded with the first image, so text costs neither time nor memory."""

    def __init__(self, info: TargetInfo, dtype: torch.dtype, device: torch.device) -> None:
        self.info, self._dtype, self._device, self.processor = info, dtype, device, ImageProcessor(info)
        self._kept: OrderedDict[tuple[str, str], Encoding] = OrderedDict()
        self._kept_bytes = 0

    def forget(self) -> None:
        self._kept.clear()
        self._kept_bytes = 0

    def shift(self, images: Images) -> int:
        """How far the RoPE position of a token after these images is from its slot in the cache."""
        return sum(self._encoding(each).shift for each in images) if self.info.has_position_axes else 0

    def inputs(self, segments: Sequence[Segment], images: Sequence[Images]) -> ImageInputs:
        """`images` has those of each segment's whole prompt, of which the segment may be any part."""
        rows, vectors = [torch.empty(0, dtype=torch.long)], []
        firsts = accumulate((segment.length for segment in segments), initial=0)
        for first, (length, _, past), own in zip(firsts, segments, images, strict=False):
            for each in (each for each in own if each.start < past + length and each.end > past):
                encoding = self._encoding(each)
                at = encoding.offsets + each.start - past
                inside = (at >= 0) & (at < length)
                rows.append(first + at[inside])
                vectors.append(encoding.vectors[:, inside])
        joined = torch.cat(vectors, 1) if vectors else torch.empty(1, 0, self.info.width, dtype=self._dtype)
        positions = None
        if self.info.has_position_axes:
            positions = send(torch.cat(list(map(self._positions, segments, images)), 1)[:, None], self._device)
        return ImageInputs(send(torch.cat(rows), self._device), send(joined, self._device), positions)

    def attention(self, attend: PackedAttention, images: Sequence[Images]) -> PackedAttention:
        """In Gemma, the tokens of one image all see each other."""
        family, config = self.info.whole_config.model_type, self.info.config
        if family != "gemma3" and getattr(config, "use_bidirectional_attention", None) != "vision":
            return attend
        runs = [
            [run for each in own if each.start < past + length and each.end > past for run in self._runs(each)]
            for (length, _, past), own in zip(attend.segments, images, strict=True)
        ]
        return TwoWayAttention(attend, runs, only_in_windows=family != "gemma3")

    def seconds_to_encode(self, placed: PlacedImage) -> float:
        """Neither loading the tower nor its warm-up is counted."""
        _ = self._tower  # The first use loads it.
        for _ in range(2):
            start = perf_counter()
            self._encode(placed)
            if (seconds := perf_counter() - start) > SLOW_IMAGE:
                break
        return seconds

    def _runs(self, placed: PlacedImage) -> list[range]:
        slots = self._encoding(placed).offsets + placed.start
        parts = slots.tensor_split((slots.diff() > 1).nonzero()[:, 0] + 1)
        return [range(int(part[0]), int(part[-1]) + 1) for part in parts]

    def _positions(self, segment: Segment, images: Images) -> Tensor:
        """[3, length]. Text counts up on every axis, and goes on from one past an image's largest position."""
        end = segment.past + segment.length
        positions = torch.arange(max([end, *(each.end for each in images)])).repeat(3, 1)
        for each in images:
            encoding = self._encoding(each)
            assert encoding.positions is not None
            positions[:, each.start : each.end] = positions[0, each.start] + encoding.positions
            positions[:, each.end :] += encoding.shift
        return positions[:, segment.past : end]

    def _encoding(self, placed: PlacedImage) -> Encoding:
        if (key := (placed.image.digest, placed.options)) not in self._kept:
            while self._kept_bytes > KEPT_BYTES:
                self._kept_bytes -= self._kept.popitem(last=False)[1].vectors.nbytes
            self._kept[key] = self._encode(placed)
            self._kept_bytes += self._kept[key].vectors.nbytes
        self._kept.move_to_end(key)
        if int(self._kept[key].offsets[-1]) + 1 != placed.end - placed.start:
            raise SpecdecError(f"The processor of {self.info.name} has changed since these prompts were stored.")
        return self._kept[key]

    @torch.no_grad()
    def _encode(self, placed: PlacedImage) -> Encoding:
        inputs = self.processor.inputs(placed.image, placed.options)
        rows = (inputs["input_ids"][0] == self.processor.token).nonzero()[:, 0]
        try:
            self._tower(**on_device(inputs, self._device, self._dtype), use_cache=False)
        except _Captured as captured:
            prepared = captured.args[0]
        vectors = [prepared["inputs_embeds"][0].cpu()[rows], *(prepared.get("deepstack_visual_embeds") or ())]
        positions = None
        if self.info.has_position_axes:
            positions = prepared["position_ids"][-3:, 0].cpu()[:, rows[0] : rows[-1] + 1] - rows[0]
        return Encoding(rows - rows[0], torch.stack([each.cpu() for each in vectors]), positions)

    @cached_property
    def _tower(self) -> nn.Module:
        """The multimodal model without its language model, whose layers are not even read."""
        self._require_unadapted()
        config = copy.deepcopy(self.info.whole_config)
        config.text_config.num_hidden_layers = 0
        vars(config.text_config).update(hidden_size_per_layer_input=0, num_kv_shared_layers=0)
        level = hf_logging.get_verbosity()
        hf_logging.set_verbosity_error()  # It would list every tensor of the layers as unexpected.
        try:
            with torch.inference_mode(False):
                shell = load_hf_model(self.info, self._dtype, torch.device("cpu"), config).base_model
        finally:
            hf_logging.set_verbosity(level)
        name = "language_model" if hasattr(shell, "language_model") else "text_model"
        setattr(shell, name, _Capture(self.info.width, torch.empty(0, dtype=self._dtype, device=self._device)))
        return shell.to(self._device).eval()

    def _require_unadapted(self) -> None:
        if self.info.adapter:
            with opened(self.info.adapter.folder / lora.WEIGHTS) as file:
                if any(map(lora.TOWERS.search, file.keys())):
                    raise SpecdecError("The adapter changes the vision tower. For images, merge it into its target.")


def on_device(inputs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """A processor's outputs, as its model takes them."""
    tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
    return {name: each.to(device, dtype if each.is_floating_point() else None) for name, each in tensors.items()}
