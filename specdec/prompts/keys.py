"""64-bit hashes of prompts and conversations, which are the same in every process and release."""

import json
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from specdec.prompts.messages import image_parts
from specdec.prompts.rows import Prompt
from specdec.support.images import images_of

KEYS_FILE = "samples/prompt-keys.npy"
"""The file in a run folder that holds every training prompt's `prompt_key`, as sorted uint64."""


def prompt_key(ids: Sequence[int] | np.ndarray) -> int:
    """Return a 64-bit hash of a prompt's token ids and of any images that they carry."""
    images = "".join(image.identity for image in images_of(ids))
    return _hash64(np.asarray(ids, dtype="<i4").tobytes() + images.encode())


def conversation_key(prompt: Prompt) -> int:
    """Return a 64-bit hash of the first user turn, which all requests of a conversation share."""
    user_turns = (message for message in prompt.messages if message["role"] == "user")
    first_turn = next(user_turns, prompt.messages[-1])
    images = "".join(part["image"].digest for part in image_parts(first_turn))
    return _hash64((first_turn["content"] + images).encode(errors="surrogatepass"))


def request_key(prompt: Prompt, with_answer: bool) -> int:
    """Return a 64-bit hash of a request's messages, tools, template options and images.

    `with_answer` includes the row's completion. Tokens are not hashed, because they change with
    the date if the chat template writes it.
    """
    messages = prompt.messages
    if with_answer and prompt.answer:
        messages = [*messages, prompt.answer]
    turns = [(message["role"], message["content"]) for message in messages]
    request = [turns, prompt.tools, prompt.options]
    request += [image.digest for image in prompt.images]
    return _hash64(json.dumps(request, default=str, skipkeys=True).encode())


def _hash64(data: bytes) -> int:
    """Return the 64-bit BLAKE2b hash of `data`, as an unsigned integer."""
    return int.from_bytes(blake2b(data, digest_size=8).digest(), "little")
