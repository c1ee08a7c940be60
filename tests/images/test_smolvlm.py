"""The real SmolVLM, which takes minutes on a CPU."""

import io
import os

import pytest

import specdec
from benchmarks.images import draw
from tests.images.tiny import Stock, asking

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.skipif(not os.environ.get("SMOLVLM"), reason="needs SMOLVLM=1, and the model")


def picture(seed, size):
    draw(seed).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("split", [False, True])
def test_greedy_tokens_are_the_stock_models(split):
    first, second, options = picture(1, (500, 120)), picture(2, (300, 400)), {"do_image_splitting": split}
    prompts = [(first, "Describe it."), (second, "Describe it."), (first, second, "Compare them.")][: 1 if split else 3]
    model, stock = specdec.load(NAME, "ngram", dtype="float32", device="cpu", chat_options=options), Stock(NAME)
    ours = model.generate_batch(
        [asking(*parts) for parts in prompts], max_new_tokens=16, draft_tokens=3, stop_tokens=[]
    )
    template = model.chat.files.plain_template
    assert [each.token_ids for each in ours] == [
        stock.answer(parts, 16, template=template, **options) for parts in prompts
    ]
