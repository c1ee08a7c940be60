import json
import random
from collections import Counter

import pytest

from specdec import SpecdecError
from specdec.prompts.rows import Unusable, read_row
from specdec.prompts.sources import read_prompts
from tests.tiny import write_jsonl

TEXT = "Grüße\u2028from 007"
USER = {"role": "user", "content": TEXT}
SYSTEM, REPLY = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Hello."}


def texts(found):
    return [prompt.messages[-1]["content"] for prompt in found.prompts]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM, USER, REPLY, USER, REPLY]}, [SYSTEM, USER, REPLY, USER]),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": TEXT}], "name": None}]}, [USER]),
        ({"turns": [TEXT, "Again."]}, [USER]),
        ({"question": TEXT, "answer": "42"}, [USER]),
        ({" Prompt": TEXT, "messages": None}, [USER]),
        ({"prompt": [SYSTEM, USER]}, [SYSTEM, USER]),
    ],
)
def test_the_request_is_found_and_its_answer_left_out(row, messages):
    assert read_row(row).messages == messages


def test_any_json_row_is_a_request_or_a_counted_skip():
    rng, outcomes = random.Random(0), Counter()

    def value(depth):
        kind = rng.randrange(4 if depth else 1)
        if kind == 0:
            return rng.choice([None, 7, True, "", " ", "user", "user", "tool", "assistant", "text"])
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(3))]
        return {key: value(rng.randrange(depth)) for key in rng.sample(["role", "content", "text"], 2)}

    for _ in range(3000):
        try:
            messages = read_row({rng.choice(["messages", "turns", "prompt", "other"]): value(3)}).messages
        except Unusable as reason:
            outcomes[str(reason)] += 1
        else:
            assert messages[-1]["role"] in ("user", "tool")
            assert all(isinstance(message["content"], str) for message in messages)
            outcomes["read"] += 1
    assert len(outcomes) == 6


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n \n"])
def test_a_file_as_people_save_it_gives_the_same_prompts(tmp_path, encoding, newline):
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) for text in (TEXT, "two")]
    (tmp_path / "p.jsonl").write_bytes(newline.join(lines).encode(encoding))
    assert texts(read_prompts(str(tmp_path / "p.jsonl"))) == [TEXT, "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "cut', r"p\.jsonl, line 3, is not valid JSON"),
        ('{"prompt": "é"}'.encode("cp1252"), "Save it as UTF-8"),
        (b"", "no usable prompt: it has no rows"),
        (b'{"text": "a"}', r"keys: text.*Give each row one of the keys messages"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(SpecdecError, match=message):
        read_prompts(str(tmp_path / "p.jsonl"))


def test_a_folder_shares_the_limit_between_its_files_and_counts_skips(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": text} for text in ("a1", " ", "a1", "a2", "a3", "a4")])
    write_jsonl(tmp_path / "b.jsonl", [{"prompt": "b1"}])
    (tmp_path / "._a.jsonl").write_bytes(b"\x00\x05\x16\x07")
    found = read_prompts(str(tmp_path), limit=4, unique=True)
    assert (texts(found), found.skipped) == (["a1", "a2", "a3", "b1"], {"empty": 1, "repeated": 1})


def test_builtin_has_distinct_prompts_in_every_category_at_any_limit():
    categories = {"chat", "math", "code", "editing", "summaries", "creative", "languages"}
    assert len(set(texts(read_prompts("builtin")))) >= 60
    assert {prompt.category for prompt in read_prompts("builtin", 7).prompts} == categories
    assert {prompt.category for prompt in read_prompts("builtin:math+code").prompts} == {"math", "code"}
    with pytest.raises(SpecdecError, match="no category"):
        read_prompts("builtin:maths")


def test_a_hub_data_set_is_read_through_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    write_jsonl(tmp_path / "train.jsonl", [{"messages": [USER, REPLY]}])
    write_jsonl(tmp_path / "test.jsonl", [{"messages": [{"role": "user", "content": "held out"}]}])
    load = datasets.load_dataset
    with pytest.raises(SpecdecError, match="neither a path nor a Hub data set"):
        read_prompts("owner/absent")
    folders = {"owner/set": str(tmp_path)}
    monkeypatch.setattr(datasets, "load_dataset", lambda repo, *args, **keys: load(folders[repo], *args, **keys))
    assert texts(read_prompts("owner/set")) == [TEXT]
    assert texts(read_prompts("owner/set:default@test")) == ["held out"]
    with pytest.raises(SpecdecError, match=r"no split 'dev'.*train, test"):
        read_prompts("owner/set@dev")
