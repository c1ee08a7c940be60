import json
import tracemalloc
from collections import Counter

import pytest

from specdec import SpecdecError
from specdec.prompts.reading import Reading
from specdec.prompts.sources import PromptStream, read_prompts
from tests.prompts.samples import REPLY, TEXT, USER, texts
from tests.tiny import write_jsonl


def numbered(path, count):
    return str(write_jsonl(path, [{"prompt": f"{path.stem}{index}"} for index in range(count)]))


def test_a_folder_shares_the_limit_between_its_files_and_counts_skips(tmp_path, caplog):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": text} for text in ("a1", " ", "a1", "a2", "a3", "a4")])
    (tmp_path / "b.csv").write_text("prompt\nb1\n")
    (tmp_path / "._a.jsonl").write_bytes(b"\x00\x05\x16\x07")
    (tmp_path / "LICENSE.txt").write_text("Not a prompt.")
    (tmp_path / "info.json").write_text('{\n"rows": 7\n}')
    found = read_prompts(str(tmp_path), limit=4, unique=True)
    assert texts(found) == ["a1", "b1", "a2", "a3"]
    assert found.skipped == {"empty": 1, "repeated": 1, "no prompt column": 1}
    assert texts(read_prompts(str(tmp_path), unique=True)) == ["a1", "a2", "a3", "a4", "b1"]
    assert "info.json has no usable prompt" in caplog.text


def test_sources_mix_by_weight_and_a_larger_limit_only_adds(tmp_path, caplog):
    sources, reading = [numbered(tmp_path / "a.jsonl", 60), numbered(tmp_path / "b.jsonl", 60)], Reading(weights=(3, 1))
    small, large, whole = (texts(read_prompts(sources, limit, reading=reading)) for limit in (8, 40, None))
    assert (small, large) == (whole[:8], whole[:40])
    assert [Counter(text[0] for text in each) for each in (small, whole)] == [{"a": 6, "b": 2}, {"a": 60, "b": 20}]
    assert "a.jsonl ran out after 60 prompts" in caplog.text
    with pytest.raises(SpecdecError, match="2 weights for 1 prompt sources"):
        read_prompts(sources[0], reading=reading)


@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.csv"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    def peak(count):
        # Even the smaller file must fill Python's read buffer, which is 128 KiB from 3.14 on.
        rows = [f"{index} {'word ' * 200}" for index in range(count)]
        objects = [json.dumps({"prompt": row}) for row in rows]
        content = {
            "p.jsonl": "\n".join(objects),
            "p.json": f"[{','.join(objects)}]",
            "p.csv": "\n".join(["prompt", *rows]),
        }
        (tmp_path / name).write_text(content[name])
        tracemalloc.start()
        read = sum(1 for _ in PromptStream(str(tmp_path / name), unique=True))
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert read == count
        return used

    # A set of their hashes alone would add twice this margin.
    assert peak(1300) < peak(200) + 80_000


def test_the_command_says_how_a_source_was_read_and_lists_it(cli, tmp_path, target_folder):
    tools = [{"type": "function", "function": {"name": "f"}}]
    request = {"messages": [USER, REPLY], "tools": tools, "chat_template_kwargs": {"enable_thinking": False}}
    rows = [{"body": request, "headers": {"authorization": "secret"}}, {"prompt": " "}, {"turns": ["<b>\x1b[2J", "b"]}]
    source, out = write_jsonl(tmp_path / "p.jsonl", rows), tmp_path / "p.json"
    status, output, _ = cli("prompts", source, "--json", out)
    assert status == 0
    assert all(part in output for part in ("2 prompts; skipped: 1 empty", "p.jsonl, line 2", "Read as JSON", TEXT))
    assert json.loads(out.read_text()) == {
        "format": "specdec-prompts",
        "version": 1,
        "conversations": [[USER], [{"role": "user", "content": "<b>\x1b[2J"}]],
        "options": [{"tools": tools, "chat_template_kwargs": {"enable_thinking": False}}, {"follow_ups": ["b"]}],
        "skipped": {"empty": 1},
    }
    _, output, error = cli("prompts", source, "--target", target_folder())
    assert f"{TEXT}<end><turn>assistant\n[brief]" in output
    assert "never reads the prompts' tools" in error
    assert cli("prompts", source, "--json", source)[0] == 2
    source.write_text('{"prompt": "a"}\n{"pro')
    assert cli("prompts", source, "--json", out)[0] == 2
    assert len(json.loads(out.read_text())["conversations"]) == 2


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
