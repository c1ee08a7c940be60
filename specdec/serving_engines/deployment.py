"""The engine-independent description of what to serve, from which launch commands are built."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from specdec.support.hardware import dtype_name
from specdec.target.image_processor import ImageProcessor
from specdec.target.info import TargetInfo
from specdec.target.output_format import find_output_format

TARGET_GGUF = "TARGET.gguf"
"""The placeholder in commands for the user's GGUF file of the target."""
DRAFT_GGUF = "DRAFT.gguf"
"""The placeholder in commands for the user's GGUF file of a draft model."""
MERGED_TARGET = "TARGET_WITH_ADAPTER_MERGED"
"""The placeholder in commands for a checkpoint of the target with its adapter merged in."""


class TreeShape(NamedTuple):
    """The size of a draft tree: its total number of tokens, and the top-k at each depth."""

    nodes: int
    width: int


class Deployment(NamedTuple):
    """A target, a head and their settings, as a serving engine is to be launched with them."""

    target: str
    """The target as the engine is given it: a Hub id, a folder or a GGUF file."""
    revision: str | None
    """The Hub revision that the target is pinned to."""
    head: str
    """The head's path or Hub id. For a native MTP head, it is the checkpoint that contains it."""
    taps: tuple[int, ...]
    """The target's layers whose input hidden states the head reads."""
    draft_tokens: int
    """The length of a draft chain, or the depth of a draft tree."""
    dtype: str
    """The target's dtype, for engines that would otherwise run the head in another."""
    tree: TreeShape | None = None
    tool_parser: str | None = None
    """vLLM's name for the target's tool-call parser, if the target can call tools."""
    reasoning_parser: str | None = None
    """vLLM's name for the target's reasoning parser, if the target thinks."""
    template_options: Mapping[str, Any] = {}
    """The keyword arguments of the chat template that the head was trained or measured with."""
    image_options: Mapping[str, Any] = {}
    """The keyword arguments of the image processor that it was trained or measured with."""
    head_file: str = ""
    """The name of the head's GGUF file, if `head` is a folder that contains one."""
    head_subfolder: str | None = None
    """The subfolder of the target that holds the head, which vLLM can read in place of `head`."""


def make_deployment(
    info: TargetInfo, head: str, draft_tokens: int, chat_options: Mapping[str, Any]
) -> Deployment:
    """Describe how to serve the target with the head at `head`, leaving `taps` empty.

    `chat_options` is split between the chat template and the image processor. A target with an
    adapter is replaced by the `MERGED_TARGET` placeholder.
    """
    image_options: Mapping[str, Any] = {}
    if chat_options and info.supports_images:
        image_options = ImageProcessor(info).select_options(chat_options)
    template_options = {
        name: value for name, value in chat_options.items() if name not in image_options
    }
    output_format = find_output_format(info)
    return Deployment(
        target=MERGED_TARGET if info.adapter else info.name,
        revision=None if info.adapter or is_local(info.name) else info.revision,
        head=head,
        taps=(),
        draft_tokens=draft_tokens,
        dtype=dtype_name(serving_dtype(info)),
        tool_parser=output_format.tool_parser,
        reasoning_parser=output_format.reasoning_parser,
        template_options=output_format.template_options(template_options),
        image_options=image_options,
    )


def serving_dtype(info: TargetInfo) -> torch.dtype:
    """Return the dtype in which a GPU engine runs the target: float16 if saved so, or bfloat16."""
    saved_dtype = info.whole_config.dtype or info.config.dtype
    return torch.float16 if saved_dtype == torch.float16 else torch.bfloat16


def is_local(name: str) -> bool:
    """Return whether the name of a target or an adapter is an absolute path, and not a Hub id."""
    return Path(name).is_absolute()


def json_flag(flag: str, options: Mapping[str, Any]) -> list[str]:
    """Return `flag` followed by `options` as JSON, or no arguments if `options` is empty."""
    return [flag, json.dumps(options, ensure_ascii=False)] if options else []
