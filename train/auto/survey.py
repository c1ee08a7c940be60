"""What is known before any weights load: the first prompts of the data, and the machine's memory and disk."""

import os
import shutil
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil
import torch

from specdec.prompts.chat import Chat
from specdec.prompts.self_conversations import mean_length
from specdec.prompts.sources import SELF, PromptStream
from specdec.support.images import PlacedImage, images_of, largest_image
from specdec.support.terminal import quietly
from specdec.target.info import TargetInfo
from specdec.train.recipe import Recipe

SURVEYED = 4096
SELF_TOKENS = 24
"""What the target writes of a `self` prompt, on average."""
USABLE_SHARE = {"cuda": 0.82, "other": 0.6}
"""Of the memory. A GPU's allocator holds some in reserve, and a CPU shares its own with the system."""


class Prompts(NamedTuple):
    """Lengths are in tokens."""

    own: float
    """How many the user has. It is infinite if there are more than were surveyed."""
    mean: float
    shared: int
    """The start that all have in common, which the target reads only once."""
    longest: int
    kept_answer: float | None = None
    """The mean length of the rows' own answers, if those are kept."""
    images: float = 0.0
    distinct_images: float = 0.0
    """Both are means over the prompts. An image that comes again is not encoded again."""
    typical_image: PlacedImage | None = None
    """One with the median number of tokens."""
    largest_image: PlacedImage | None = None


def survey_prompts(recipe: Recipe, info: TargetInfo) -> Prompts:
    data, chat = recipe.data, Chat(info, recipe.data.chat_options).with_tools(recipe.data.tools)
    if not (sources := [name for name in data.prompts if name != SELF]):
        frame = len(chat.tokenize(chat.render([{"role": "user", "content": "?"}])))
        longest = data.longest_conversation(info.context) if data.conversations else frame + 4 * SELF_TOKENS
        return Prompts(0, frame + SELF_TOKENS + data.conversations * mean_length(longest), frame, longest)
    longest = data.longest_prompt(info.context)
    found = PromptStream(sources, None, True, recipe.reading, True, None, data.as_served is not False)
    # The run reads them again, and says then what there is to say.
    with quietly():
        stream = chat.stream(found, longest, "Give shorter prompts.")
        first = [(each.ids, len(each.answer or ())) for each in islice(stream, SURVEYED)]
    prompts, answers = zip(*first, strict=True)
    lengths, count = list(map(len, prompts)), len(first) if len(first) < SURVEYED else float("inf")
    kept = fmean(answers) if data.keep_answers else None
    shared = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False)))
    images = sorted((each for ids in prompts for each in images_of(ids)), key=lambda each: each.end - each.start)
    distinct, typical = {(each.image, each.options) for each in images}, images[len(images) // 2] if images else None
    return Prompts(
        count,
        fmean(lengths),
        shared,
        max(lengths),
        kept,
        len(images) / len(first),
        len(distinct) / len(first),
        typical,
        largest_image(images),
    )


class Room(NamedTuple):
    """In bytes."""

    memory: float
    """For one process's tensors, on one device."""
    disk: float
    gpus: int
    """How many each process could have."""


def survey_room(device: torch.device, output: Path) -> Room:
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    disk = shutil.disk_usage(next(filter(Path.exists, (output.resolve(), *output.resolve().parents)))).free
    if device.type != "cuda":
        return Room(USABLE_SHARE["other"] * psutil.virtual_memory().total / processes, disk, 1)
    memory = torch.cuda.get_device_properties(device).total_memory
    return Room(USABLE_SHARE["cuda"] * memory, disk, max(1, torch.cuda.device_count() // processes))
