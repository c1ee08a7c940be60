"""Real engines, on a CPU and on loopback. docs/publishing.md says how to run these tests."""

import json
import sys
from functools import cache, partial

import pytest

from tests.serving_engines.subjects import DRAFTS, GIVEN, LENGTH, PROMPT_COUNT, Subject, save_learnable_target, train

RECIPES = {
    "eagle3": {},
    "peagle": {"head.kind": "peagle", "head.layers": 2, "train.depth_decay": 1, "train.keep_ratio": 1},
    "mtp": {"head.kind": "mtp"},
    "dflash": {"head.kind": "dflash", "head.draft_vocab": "null", "train.max_anchors": 24},
    "dspark": {"head.kind": "dspark", "train.max_anchors": 24},
    "dflash2": {"head.kind": "dflash2", "head.draft_vocab": "null", "train.max_anchors": 24},
    "eagle1": {"head.kind": "eagle1"},
    "window": {"head.sliding_window": 6},
    "plain": {"head.fc_norm": False, "head.norm_output": False, "head.taps": "[1,3,6]"},
}
RECIPES["narrow dflash2"] = RECIPES["dflash2"] | {"head.options.selector_top_k": 8}


@pytest.fixture(scope="session")
def subject(made_once):
    """A name in `RECIPES` to a tiny head trained by it, or `given` to the head in SPECDEC_HEAD."""

    @cache
    def build(name):
        if name == "given":
            return Subject(GIVEN)
        target = made_once("learnable", save_learnable_target)
        return Subject(made_once(f"learned-{name}", partial(train, target, RECIPES[name])) / "run" / "head")

    return build


def evaluate_server(cli, head, folder, *options):
    """`specdec eval` on the packaged prompts: the server's entry of the report, and ours."""
    setting = [f"--limit={PROMPT_COUNT}", f"--max-new-tokens={LENGTH}", f"--draft-tokens={DRAFTS}", "--dtype=float32"]
    status, output, error = cli("eval", "--drafter", head.head, *options, *setting, "--json", folder / "report.json")
    assert (status, "Warning" in error) == (0, False), error
    sys.__stdout__.write(output[output.index(" at http://") :])
    report = json.loads((folder / "report.json").read_text())
    return report["served"][0], report["results"][0]
