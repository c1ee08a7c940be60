"""Survey what is known before any weights load: the first prompts, the memory and the disk."""

import math
import os
import shutil
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil

from specdec.prompts.chat import Chat
from specdec.prompts.self_conversations import mean_length
from specdec.prompts.sources import SELF, PromptStream
from specdec.support.images import PlacedImage, images_of, largest_image
from specdec.support.terminal import suppress_logs
from specdec.target.info import TargetInfo
from specdec.train.checks.machine import Machine
from specdec.train.checks.run_sizes import MEAN_SELF_PROMPT_TOKENS
from specdec.train.recipe import DataKeys, Recipe

MAX_SURVEYED_PROMPTS = 4096
MAX_EXAMPLES = 12
USABLE_GPU_FRACTION = 0.82
"""The fraction of a GPU's memory that tensors may use, as the allocator holds some back."""
USABLE_RAM_FRACTION = 0.6
"""The fraction of the host's memory that tensors may use, since the system needs some too."""
ASSUMED_DISK_BYTES = 200e9
"""The free disk space of a machine that a run is planned for from elsewhere."""


class PromptSurvey(NamedTuple):
    """Statistics of the first prompts of a run. Lengths are in tokens."""

    user_count: float
    """How many prompts the user has. It is infinite if there are more than were surveyed."""
    mean_length: float
    prefix_length: int
    """The length of the prefix that all prompts share, which is prefilled only once."""
    max_length: int
    mean_kept_completion: float | None = None
    """The mean length of the rows' own completions, with `data.keep_answers`."""
    mean_images: float = 0.0
    """Images per prompt."""
    mean_distinct_images: float = 0.0
    """Distinct images per prompt. An image that occurs again is not encoded again."""
    typical_image: PlacedImage | None = None
    """An image with the median number of tokens."""
    largest_image: PlacedImage | None = None
    examples: Sequence[list[int]] = ()
    """A few of the user's prompts, evenly spaced."""


def survey_prompts(recipe: Recipe, info: TargetInfo) -> PromptSurvey:
    """Tokenise the recipe's first prompts and return their statistics, or estimates for `self`."""
    data = recipe.data
    chat = Chat(info, data.chat_options).with_tools(data.tools)
    sources = [name for name in data.prompts if name != SELF]
    if not sources:
        return _estimate_self_prompts(data, chat, info.max_model_len)
    rows = PromptStream(
        sources, None, True, recipe.reading, True, None, data.as_served is not False
    )
    prompts = []
    completion_lengths = []
    # The run reads the prompts again, and logs any warnings then.
    with suppress_logs():
        stream = chat.stream(rows, data.longest_prompt(info.max_model_len), "Give shorter prompts.")
        for prompt in islice(stream, MAX_SURVEYED_PROMPTS):
            prompts.append(prompt.ids)
            completion_lengths.append(len(prompt.answer or ()))
    lengths = [len(token_ids) for token_ids in prompts]
    images = [placed for token_ids in prompts for placed in images_of(token_ids)]
    images.sort(key=lambda placed: placed.end - placed.start)
    distinct_images = {(placed.image, placed.options) for placed in images}
    return PromptSurvey(
        user_count=len(prompts) if len(prompts) < MAX_SURVEYED_PROMPTS else math.inf,
        mean_length=fmean(lengths),
        prefix_length=common_prefix_length(prompts),
        max_length=max(lengths),
        mean_kept_completion=fmean(completion_lengths) if data.keep_answers else None,
        mean_images=len(images) / len(prompts),
        mean_distinct_images=len(distinct_images) / len(prompts),
        typical_image=images[len(images) // 2] if images else None,
        largest_image=largest_image(images),
        examples=prompts[:: math.ceil(len(prompts) / MAX_EXAMPLES)],
    )


def _estimate_self_prompts(data: DataKeys, chat: Chat, max_model_len: int) -> PromptSurvey:
    """Return the expected statistics of prompts that the target has yet to write for itself."""
    template_tokens = chat.template_tokens()
    if data.conversations:
        longest = data.longest_conversation(max_model_len)
    else:
        longest = template_tokens + 4 * MEAN_SELF_PROMPT_TOKENS
    mean = template_tokens + MEAN_SELF_PROMPT_TOKENS + data.conversations * mean_length(longest)
    return PromptSurvey(0, mean, template_tokens, longest)


def common_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """Return how many leading tokens all the sequences have in common."""
    length = 0
    for tokens in zip(*sequences, strict=False):
        if len(set(tokens)) > 1:
            break
        length += 1
    return length


class Resources(NamedTuple):
    """What this machine offers a run."""

    memory: float
    """The bytes that one process's tensors may use on one device."""
    disk: float
    """The free bytes where the run folder will be."""
    gpus: int
    """How many GPUs each process could have."""


def survey_resources(machine: Machine, output: Path) -> Resources:
    """Return the memory and GPUs per process, and the free disk space for the folder `output`."""
    output = output.resolve()
    existing_folder = next(path for path in (output, *output.parents) if path.exists())
    disk = shutil.disk_usage(existing_folder).free if machine.is_local else ASSUMED_DISK_BYTES
    if machine.device_type == "cuda":
        gpus = machine.devices // machine.processes
        return Resources(USABLE_GPU_FRACTION * machine.memory, disk, gpus)
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    share = USABLE_RAM_FRACTION * psutil.virtual_memory().total / local_processes
    return Resources(min(share, machine.memory), disk, 1)
