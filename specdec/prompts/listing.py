"""The `specdec-prompts` file, written as the prompts stream by."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from specdec.prompts.rows import Prompt
from specdec.prompts.sources import PromptStream
from specdec.support.formats import Format, replacing

FORMAT = Format("specdec-prompts", 1)


@contextmanager
def listing(path: Path | None, stream: PromptStream) -> Iterator[Callable[[Prompt], None]]:
    """Yield the function that adds a prompt. Without a path, it does nothing."""
    if path is None:
        yield lambda prompt: None
        return
    with (
        replacing(path, private=True) as scratch,
        scratch.open("w", encoding="utf-8") as file,
        TemporaryFile("w+", encoding="utf-8", dir=path.parent) as options,
    ):
        separator, encode = "\n", json.JSONEncoder(default=str, check_circular=False).encode

        def write(prompt: Prompt) -> None:
            nonlocal separator
            extras = {
                "tools": prompt.tools,
                "chat_template_kwargs": prompt.options,
                "category": prompt.category,
                "follow_ups": prompt.follow_ups,
                "raw": prompt.raw,
                "images": [image.digest for image in prompt.images],
                "request": prompt.request,
                "answer": stream.reading.keep_answers and prompt.answer,
            }
            file.write(separator + encode(prompt.messages))
            given = any(extras.values()) and {key: value for key, value in extras.items() if value}
            options.write(separator + (encode(given) if given else "{}"))
            separator = ",\n"

        file.write(json.dumps(FORMAT.stamp({})).removesuffix("}") + ', "conversations": [')
        yield write
        file.write('\n], "options": [')
        options.seek(0)
        shutil.copyfileobj(options, file)
        counts = {"skipped": stream.skipped} | ({"cut": stream.cut} if stream.cut else {})
        file.write("\n], " + json.dumps(counts).removeprefix("{") + "\n")
