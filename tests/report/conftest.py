import pytest

import specdec
from tests.tiny import PROMPTS, write_jsonl


@pytest.fixture(scope="package")
def measured(trained, tmp_path_factory):
    """A real report, for tests to change the figures of."""
    source = write_jsonl(tmp_path_factory.mktemp("report") / "p.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:2]])
    return specdec.evaluate(None, trained / "head", source, samples=3, max_new_tokens=24, dtype="float32", device="cpu")
