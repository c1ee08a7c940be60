import random
from collections import Counter
from itertools import cycle, islice
from types import SimpleNamespace

import pytest

from specdec.engine.options import make_params
from specdec.engine.requests import RequestOutput
from specdec.errors import SpecdecError
from specdec.limits import MAX_STOP_TOKENS
from specdec.prompts import self_prompts
from specdec.prompts.chat import Chat
from specdec.prompts.self_prompts import sample_self_prompts
from specdec.prompts.sources import read_prompts
from specdec.target.describe import inspect_target


class Scripted:
    """Stands in for an engine, and continues every opening with the next of some endings."""

    target = SimpleNamespace(stop_tokens=())

    def __init__(self, chat, endings):
        self.chat, self.endings, self.asked = chat, cycle(endings), []

    def reserve(self, lengths, settings):
        pass

    def stream(self, prompts, settings):
        for index, prompt in enumerate(prompts):
            self.asked.append(self.chat.tokenizer.decode(prompt))
            text, finish = next(self.endings)
            answer = RequestOutput(prompt, self.chat.tokenize(text), finish=finish)
            yield SimpleNamespace(request=SimpleNamespace(number=index), output=answer, finish=finish)


@pytest.fixture
def chat(target_folder):
    return Chat(inspect_target(target_folder()))


def texts(found):
    return [prompt.messages[0]["content"] for prompt in found.prompts]


def test_the_target_writes_inside_the_users_turn_across_three_categories(chat):
    decoder = Scripted(chat, [(f" number {number}?", "stop") for number in range(30)])
    found = sample_self_prompts(decoder, chat, 30, seed=0)
    assert Counter(prompt.category for prompt in found.prompts) == {"chat": 10, "math": 10, "code": 10}
    assert [f"<s><turn>user\n{text.rpartition(' number')[0]}" for text in texts(found)] == decoder.asked


def test_poor_endings_are_dropped_and_long_ones_cut_at_a_sentence(chat):
    endings = [
        (" it ends. And then it", "length"),
        (" never ends", "length"),
        (" la la la la la?", "stop"),
        (":\n", "stop"),
    ]
    found = sample_self_prompts(Scripted(chat, endings), chat, 3, seed=0)
    assert [text[-9:] for text in texts(found)] == [" it ends."] * 3
    assert found.skipped.keys() == {"unfinished", "garbled"}


def test_repeats_and_evaluation_prompts_are_dropped(chat, monkeypatch, caplog):
    builtin = texts(read_prompts("builtin", 1))[0]
    monkeypatch.setattr(self_prompts, "_sample_openings", lambda rng: cycle([("chat", "Why")]))
    endings = [(" tea?", "stop"), ("  TEA ?", "stop"), (builtin.removeprefix("Why"), "stop")]
    assert texts(sample_self_prompts(Scripted(chat, endings), chat, 2, seed=0)) == ["Why tea?"]
    assert "only 1 distinct prompts" in caplog.text


def test_every_slot_of_every_opening_is_filled():
    openings = [text for _, text in islice(self_prompts._sample_openings(random.Random(0)), 1500)]
    assert not any(self_prompts.SLOT.search(text) or ".." in text for text in openings)
    assert len(set(openings)) > 1100


def test_a_large_vocabulary_has_more_tokens_that_end_a_request_than_a_user_may_name(chat):
    chat.tokenizer.add_tokens([f"{number}?" for number in range(2 * MAX_STOP_TOKENS)])
    assert len(sample_self_prompts(Scripted(chat, [(" then?", "stop")]), chat, 1, seed=0).prompts) == 1
    with pytest.raises(SpecdecError, match="at most 1024"):
        make_params(stop_tokens=range(MAX_STOP_TOKENS + 1))
