"""Our token ids against those of vLLM's own rendering code, under public chat templates.

CHAT_TEMPLATES lists folders of .jinja files, such as llama.cpp's models/templates and vLLM's examples.
"""

import json
import os
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest
from transformers import LlamaConfig

from specdec import SpecdecError
from specdec.prompts.chat import Chat
from specdec.prompts.rows import read_row
from specdec.target.describe import inspect_target
from tests.serving_engines.chat_requests import REQUESTS
from tests.serving_engines.servers import VLLM_ENVIRONMENT
from tests.tiny import tokenizer

PYTHON, FOLDERS = os.environ.get("VLLM_PYTHON"), os.environ.get("CHAT_TEMPLATES")
pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not (PYTHON and FOLDERS), reason="needs VLLM_PYTHON and CHAT_TEMPLATES"),
]
CONFIG = LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=300, max_position_embeddings=16384)


def test_every_request_has_the_ids_that_vllm_gives_it(tmp_path):
    folders = []
    for number, folder in enumerate(FOLDERS.split(os.pathsep)):
        for path in sorted(Path(folder).rglob("*.jinja")):
            # The two renderings happen at different times, so the clock is taken out.
            template = "{%- macro strftime_now(format) %}2026-01-01{% endmacro -%}" + path.read_text(encoding="utf-8")
            folders.append(str(tmp_path / f"{number}-{path.stem}"))
            CONFIG.save_pretrained(folders[-1])
            tokenizer(template).save_pretrained(folders[-1])
    job, out = tmp_path / "job.json", tmp_path / "ids.json"
    job.write_text(json.dumps({"model": folders[0], "folders": folders, "requests": REQUESTS}))
    worker = [PYTHON, Path(__file__).with_name("vllm_renderer.py"), job, out]
    subprocess.run(worker, check=True, env=os.environ | VLLM_ENVIRONMENT)
    differences, rendered = [], 0
    for folder, theirs in json.loads(out.read_text()).items():
        chat = Chat(inspect_target(folder))
        for name, request in REQUESTS.items():
            try:
                ours = chat.encode(read_row(request))
            except SpecdecError as error:
                ours = str(error)
            rendered += isinstance(theirs[name], list)
            if ours != theirs[name] and not (isinstance(ours, str) and isinstance(theirs[name], str)):
                shown = [
                    each if isinstance(each, str) else chat.tokenizer.decode(each) for each in (ours, theirs[name])
                ]
                agreeing = takewhile(lambda pair: pair[0] == pair[1], zip(*shown, strict=False))
                same = max(0, len(list(agreeing)) - 30)
                differences.append(f"{Path(folder).name}, {name}: {[each[same : same + 130] for each in shown]}")
    print(f"vLLM rendered {rendered} of {len(folders)} x {len(REQUESTS)} requests.", *differences, sep="\n")
    assert rendered > len(folders) * len(REQUESTS) / 2
    assert not differences
