"""A rendered prompt with images to token ids, as the target's own processor makes them."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.messages import object_fields
from specdec.prompts.rows import Prompt
from specdec.support.images import ImagePrompt, PlacedImage
from specdec.target.image_processor import ImageProcessor


def image_prompt(
    prompt: Prompt,
    text: str,
    processor: ImageProcessor,
    options: Mapping[str, Any],
    tokenize: Callable[[str], list[int]],
) -> ImagePrompt:
    """`text` has a placeholder for each image. Those of the chat `options` that the processor knows go to it."""
    if not processor.info.sees_images:
        raise SpecdecError(f"{processor.info.name} reads no images. Use a vision-language target, or leave them out.")
    if "truncate_prompt_tokens" in prompt.request:
        raise SpecdecError("A prompt with images cannot be truncated. Leave out truncate_prompt_tokens.")
    own = object_fields(prompt.request.get("mm_processor_kwargs"))
    chosen = json.dumps(processor.options_among({**options, **own}))
    first, *pieces = text.split(processor.placeholder)
    if len(pieces) != len(prompt.images):
        raise SpecdecError(
            f"The prompt has {len(prompt.images)} images, and its rendered text has {len(pieces)} places for one. Put "
            f"images in the user's messages, and keep {processor.placeholder} out of their text."
        )
    texts, counts = zip(*(processor.expansion(image, chosen) for image in prompt.images), strict=True)
    ids = tokenize(first + "".join(expansion + piece for expansion, piece in zip(texts, pieces, strict=True)))
    slots = [slot for slot, token in enumerate(ids) if token == processor.token]
    if len(slots) != sum(counts) or not all(counts):
        raise SpecdecError("The prompt's image tokens are not those of its images. Keep that token out of the text.")
    placed = []
    for image, count in zip(prompt.images, counts, strict=True):
        placed.append(PlacedImage(image, chosen, slots[0], slots[count - 1] + 1))
        del slots[:count]
    return ImagePrompt(ids, placed)
