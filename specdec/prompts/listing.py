"""Write a `specdec-prompts` JSON file incrementally, while the prompts are being read."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from specdec.prompts.rows import Prompt
from specdec.prompts.sources import PromptStream
from specdec.support.formats import Format, atomic_write

FORMAT = Format("specdec-prompts", 1)


@contextmanager
def listing(path: Path | None, stream: PromptStream) -> Iterator[Callable[[Prompt], None]]:
    """Open a `specdec-prompts` file at `path`, and yield a function that appends a prompt to it.

    When the block ends, the file gets the counts of the rows that `stream` skipped or cut, and
    replaces any old one. If `path` is None, the function does nothing.
    """
    if path is None:
        yield lambda prompt: None
        return
    with (
        atomic_write(path, private=True) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
        # The options follow all the conversations, so they wait in a file of their own.
        TemporaryFile("w+", encoding="utf-8", dir=path.parent) as options_file,
    ):
        separator = "\n"
        encode = json.JSONEncoder(default=str, check_circular=False).encode

        def write_prompt(prompt: Prompt) -> None:
            """Append a prompt's messages, and those of its other fields that are not empty."""
            nonlocal separator
            options = {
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
            options_json = "{}"
            if any(options.values()):
                options_json = encode({key: value for key, value in options.items() if value})
            options_file.write(separator + options_json)
            separator = ",\n"

        file.write(json.dumps(FORMAT.stamp({})).removesuffix("}") + ', "conversations": [')
        yield write_prompt
        file.write('\n], "options": [')
        options_file.seek(0)
        shutil.copyfileobj(options_file, file)
        counts = {"skipped": stream.skipped}
        if stream.cut:
            counts["cut"] = stream.cut
        file.write("\n], " + json.dumps(counts).removeprefix("{") + "\n")
