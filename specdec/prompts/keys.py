"""Short names for prompts and conversations that are the same in every process and release."""

import json
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from specdec.prompts.messages import image_parts
from specdec.prompts.rows import Prompt
from specdec.support.images import images_of

KEYS_FILE = "samples/prompt-keys.npy"
"""In a run folder: the `prompt_key` of every training prompt, as a sorted uint64 array."""


def prompt_key(ids: Sequence[int] | np.ndarray) -> int:
    images = "".join(image.identity for image in images_of(ids))
    return _key(np.asarray(ids, dtype="<i4").tobytes() + images.encode())


def conversation_key(prompt: Prompt) -> int:
    """From the first user turn, which every later request of a conversation repeats."""
    first = next((message for message in prompt.messages if message["role"] == "user"), prompt.messages[-1])
    images = "".join(part["image"].digest for part in image_parts(first))
    return _key((first["content"] + images).encode(errors="surrogatepass"))


def request_key(prompt: Prompt, with_answer: bool) -> int:
    """From what a request says, and not from its tokens, which change with the date if the template writes that."""
    messages = [*prompt.messages, *([prompt.answer] if with_answer and prompt.answer else [])]
    said = [[(each["role"], each["content"]) for each in messages], prompt.tools, prompt.options]
    said += [image.digest for image in prompt.images]
    return _key(json.dumps(said, default=str, skipkeys=True).encode())


def _key(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")
