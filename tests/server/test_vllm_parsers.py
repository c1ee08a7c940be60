"""Our parsing against that of vLLM's own parsers, but for the differences that docs/serving.md lists."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.server.families import FAMILIES, TOOLS, encode, parse, parsers_for, prompt_for, tokenizer_for, write
from tests.serving_engines.servers import VLLM_ENVIRONMENT

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = [pytest.mark.engine, pytest.mark.skipif(not PYTHON, reason="needs VLLM_PYTHON")]
# vLLM reads gpt-oss's tokens with a vocabulary that it downloads.
NAMES = [name for name in FAMILIES if name != "gpt-oss"]
CALLS = [
    ("edit", {"text": "    x = 1\n", "count": 3, "force": True}),
    ("look_up", {"text": "007", "ratio": 0.5, "tags": ["a"], "where": {"b": "c"}, "limit": None}),
]


def completions(name):
    prose = "" if name == "llama-3" else "Let me look."
    parts = [("\n\nIt is 4 < 5.\n", []), (prose, CALLS[:1]), ("", CALLS), ("", [("edit", {})])]
    return [encode(name, write(name, "\nFirst, think.", content, calls)) for content, calls in parts]


def read(reasoning, content, calls):
    def load(arguments):
        try:
            return json.loads(arguments or "{}")
        except ValueError:
            return arguments

    return reasoning, content, [(name, load(arguments)) for name, arguments in calls]


def trimmed(reasoning, content, calls):
    return reasoning.rstrip(), content.strip() if calls else content, calls


def test_every_completion_is_split_as_vllm_splits_it(tmp_path):
    jobs = {}
    for name in NAMES:
        tokenizer_for(name).save_pretrained(tmp_path / name)
        found = parsers_for(name)[0].output_format
        jobs[name] = {
            "folder": str(tmp_path / name),
            "tool_parser": found.tool_parser,
            "reasoning_parser": found.reasoning_parser,
            "tools": TOOLS,
            "prompt": encode(name, prompt_for(name, "Why?")),
            "completions": completions(name),
        }
    job, out = tmp_path / "job.json", tmp_path / "parsed.json"
    job.write_text(json.dumps(jobs))
    worker = [PYTHON, Path(__file__).with_name("vllm_parsers.py"), job, out]
    subprocess.run(worker, check=True, env=os.environ | VLLM_ENVIRONMENT)
    differences, compared = [], 0
    for name, results in json.loads(out.read_text()).items():
        for tokens, result in zip(completions(name), results, strict=True):
            ours = trimmed(*parse(name, tokens, step=1))
            for how, theirs in (("whole", result["cut"][-1]), ("streamed", result["streamed"])):
                if ours != trimmed(*read(*theirs)):
                    differences.append(f"{name}, {how}: {ours} != {theirs}")
            final_content = ours[1]
            for end, theirs in enumerate(result["cut"], 1):
                ours, theirs = trimmed(*parse(name, tokens[:end])), trimmed(*read(*theirs))
                if name == "gemma-4" and end < len(encode(name, "<|channel>thought")):
                    continue  # The cut is within the marker.
                compared += 1
                if not final_content.startswith(ours[1]):
                    # The cut is within a call, which stays text here.
                    agrees = ours[0] == theirs[0] and (not theirs[2] or ours[2] == theirs[2][: len(ours[2])])
                else:
                    agrees = ours == theirs
                if not agrees:
                    differences.append(f"{name}, cut at {end}: {ours} != {theirs}")
    print(f"Compared {compared} cut completions.", *differences, sep="\n")
    assert not differences
