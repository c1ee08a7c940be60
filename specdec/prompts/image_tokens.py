"""Tokenize a rendered prompt that has images, as the target's own processor does."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from specdec.errors import SpecdecError
from specdec.prompts.messages import object_fields
from specdec.prompts.rows import Prompt
from specdec.support.images import ImagePrompt, PlacedImage
from specdec.target.image_processor import ImageProcessor


def tokenize_with_images(
    prompt: Prompt,
    text: str,
    processor: ImageProcessor,
    chat_options: Mapping[str, Any],
    tokenize: Callable[[str], list[int]],
) -> ImagePrompt:
    """Expand the image placeholders in a prompt's rendered `text`, and tokenize the result.

    Returns the token ids with the span of each image. The processor gets those of `chat_options`
    and of the request's `mm_processor_kwargs` that it knows.
    """
    if not processor.info.supports_images:
        raise SpecdecError(
            f"{processor.info.name} reads no images. Use a vision-language target, or leave them "
            "out."
        )
    if "truncate_prompt_tokens" in prompt.request:
        raise SpecdecError(
            "A prompt with images cannot be truncated. Leave out truncate_prompt_tokens."
        )
    request_options = object_fields(prompt.request.get("mm_processor_kwargs"))
    options_json = json.dumps(processor.select_options({**chat_options, **request_options}))
    images = prompt.images
    expanded_text, *texts_after = text.split(processor.placeholder)
    if len(texts_after) != len(images):
        raise SpecdecError(
            f"The prompt has {len(images)} images, and its rendered text has {len(texts_after)} "
            "places for one. Put images in the user's messages, and keep "
            f"{processor.placeholder} out of their text."
        )

    token_counts = []
    for image, text_after in zip(images, texts_after, strict=True):
        expansion, num_tokens = processor.expansion(image, options_json)
        expanded_text += expansion + text_after
        token_counts.append(num_tokens)
    ids = tokenize(expanded_text)
    positions = [position for position, token in enumerate(ids) if token == processor.token]
    if len(positions) != sum(token_counts) or not all(token_counts):
        raise SpecdecError(
            "The prompt's image tokens are not those of its images. Keep that token out of the "
            "text."
        )

    placed_images = []
    for image, num_tokens in zip(images, token_counts, strict=True):
        end = positions[num_tokens - 1] + 1
        placed_images.append(PlacedImage(image, options_json, positions[0], end))
        del positions[:num_tokens]
    return ImagePrompt(ids, placed_images)
