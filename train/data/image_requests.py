"""Find the chat request behind a stored prompt with images, since a server cannot be shown an image by token ids."""

import json
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

from specdec.clients.timed import chat_request
from specdec.errors import SpecdecError
from specdec.prompts.chat import Chat
from specdec.prompts.keys import prompt_key
from specdec.prompts.messages import Parts, image_parts
from specdec.prompts.rows import Prompt
from specdec.prompts.sources import SELF, PromptStream
from specdec.support.images import images_of
from specdec.support.terminal import quietly
from specdec.target.info import TargetInfo
from specdec.train.data import image_files
from specdec.train.data.corpus import Corpus
from specdec.train.recipe import Recipe


class ImageRequests:
    """A run stores only tokens and images, so the first call reads its sources again. Threads may share it."""

    def __init__(self, recipe: Recipe, info: TargetInfo) -> None:
        self._recipe, self._info, self._lock = recipe, info, Lock()

    def __call__(self, ids: list[int]) -> dict[str, Any]:
        with self._lock:
            prompt = self._prompts.get(prompt_key(ids))
        if prompt is None:
            raise SpecdecError(
                "A stored prompt with images now renders to other tokens, so no server can be asked for it. Leave out "
                "data.server, or start a new run with another --output."
            )
        request = chat_request(prompt, self._recipe.data.chat_options)
        return request | {"mm_processor_kwargs": json.loads(images_of(ids)[0].options)}

    @cached_property
    def _prompts(self) -> dict[int, Prompt]:
        data, corpus = self._recipe.data, Corpus(self._recipe.output)
        chat, found = Chat(self._info, data.chat_options).with_tools(data.tools), dict[int, Prompt]()
        stream = PromptStream([name for name in data.prompts if name != SELF], reading=self._recipe.reading, mixed=True)
        index = corpus.index()
        missing = set(index["prompt"][index["request"] != 0].tolist())
        with quietly():
            for each in chat.stream(stream, data.longest_prompt(self._info.context), ""):
                key = prompt_key(each.ids)
                if key in missing and images_of(each.ids):
                    found[key] = _with_stored_images(each.prompt, corpus.folder / image_files.FOLDER)
                missing.discard(key)
                if not missing:
                    break
        return found


def _with_stored_images(prompt: Prompt, folder: Path) -> Prompt:
    """Refer to the run's own image files, since the bytes of all images would fill the memory."""
    messages = []
    for message in prompt.messages:
        if image_parts(message):
            parts = [
                part | {"image": image_files.kept(part["image"], folder)} if part["type"] == "image" else part
                for part in message["content"].parts
            ]
            message = message | {"content": Parts.of(parts)}
        messages.append(message)
    return replace(prompt, messages=messages)
