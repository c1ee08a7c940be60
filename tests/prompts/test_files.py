import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from specdec import SpecdecError
from specdec.prompts.readers import json_text
from specdec.prompts.readers import lines as line_reader
from specdec.prompts.reading import MAX_DEPTH, Reading
from specdec.prompts.sources import read_prompts
from tests.prompts.samples import CALL, RESULT, TEXT, TOOLS, USER, texts

PROMPTS = [TEXT, 'Say "a, b; c"\n\tprompt\n', "NA", "007", "  [x] {y}", "long " * 30_000]
ROWS = [{"id": index, "prompt": prompt} for index, prompt in enumerate(PROMPTS)]


def table(rows=ROWS, header=("id", "prompt"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *(row.values() for row in rows)])
    return out.getvalue()


def lines(indent=None):
    return "".join(json.dumps(row, ensure_ascii=False, indent=indent) + "\n" for row in ROWS)


FILES = {
    "lines.jsonl": lines(),
    "lines.json": "\n \n" + lines().replace("}\n", "}\n\n"),
    "joined.jsonl": lines().replace("}\n{", "}\n\ufeff{"),
    "pretty.jsonl": lines(indent=1),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(PROMPTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "conversations.jsonl": "\n".join(json.dumps([{"role": "user", "content": prompt}]) for prompt in PROMPTS),
    "plain.csv": table(),
    "semicolons.CSV": "sep=;\n" + table(header=(" ID", "Prompt "), delimiter=";"),
    "titled.csv": "Prompt,\n,\n" + table(quoting=csv.QUOTE_ALL) + ",\n\n",
    "joined.csv": "Support questions, May\n\n" + table(ROWS[:2]) + table(ROWS[2:]),
    "single.csv": table([{"prompt": prompt} for prompt in PROMPTS], ["prompt"], delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
}


def read(path, content, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(str(path), reading=Reading(**options))


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_the_same_prompts(tmp_path, name):
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\r")]:
        content = FILES[name].replace("\n", newline).encode(encoding)
        found = read(tmp_path / name, content)
        assert (texts(found), found.skipped) == (PROMPTS, {})
    assert texts(read(tmp_path / f"{name}.gz", gzip.compress(content))) == PROMPTS


def test_tool_calls_read_the_same_from_json_a_table_and_parquet(tmp_path):
    other = {"type": "function", "function": {"name": "tide", "arguments": {"day": 3}}}
    rows = [{"messages": [USER, call, RESULT], "tools": TOOLS} for call in (CALL, CALL | {"tool_calls": [other]})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "p.parquet")
    cells = [{key: json.dumps(value) for key, value in row.items()} for row in rows]
    for found in (
        read(tmp_path / "p.json", json.dumps(rows)),
        read(tmp_path / "p.csv", table(cells, ("prompt", "tools"))),
        read_prompts(str(tmp_path / "p.parquet")),
    ):
        assert [{"messages": prompt.messages, "tools": prompt.tools} for prompt in found.prompts] == rows
    with pytest.raises(SpecdecError, match="cut short"):
        read(tmp_path / "cut.parquet", (tmp_path / "p.parquet").read_bytes()[:-20])


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "expected"),
    [
        ("p.csv", "prompt\né".encode("cp1252"), "line 2.*--encoding cp1252", {"encoding": "cp1252"}, ["é"]),
        ("p.csv", "id;Frage\n1;a, b\n", "line 1, reads 'id;Frage'.*--column NAME", {"column": ("frage",)}, ["a, b"]),
        ("p.csv", "1;a\n2;b\n", "give its number", {"column": ("2",)}, ["a", "b"]),
        ("p.csv", "prompt,question\na,b\n", "line 2, has both", {"column": ("question",)}, ["b"]),
        ("p.tsv", 'id\tprompt\n1\t"a" b\n', "line 2.*--no-quoting", {"quoting": False}, ['"a" b']),
        ("p.log", '{"prompt": "a"}', "--format json", {"format": "json"}, ["a"]),
        ("p.txt", '{"prompt": "a"}', "looks like JSON", {"format": "text"}, ['{"prompt": "a"}']),
        ("p.txt", "id\tprompt\n1\ta\n", "header of a table", {"format": "csv"}, ["a"]),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, name, content, message, options, expected):
    with pytest.raises(SpecdecError, match=message):
        read(tmp_path / name, content)
    assert texts(read(tmp_path / name, content, **options)) == expected


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    found = read(tmp_path / "p.txt", f"Well, question, or not?\r\n\r\n {TEXT} \n".encode("utf-16"))
    assert texts(found) == ["Well, question, or not?", TEXT]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "cut', r"p\.jsonl, line 3, is not valid JSON"),
        ("p.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "line 2, is not valid JSON, in the row that starts on line 1"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": "b"}\n', "line 3, is not valid JSON"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3, is not valid JSON"),
        ("p.jsonl", b'{"prompt": "a"}\n' * 2000 + b'{"prompt": "\xe9"}', "line 2001, is not utf-8"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2,c, d\n', "line 4, has 3 cells"),
        ("p.csv", 'id,prompt\n1,a\n2,"cut\nshort', "line 3, starts a row whose quotation marks"),
        ("p.csv", 'messages\n"[{""role"": "\n', "line 2, has a field that is not valid JSON"),
        ("p.csv", "prompt,Prompt\na,b\n", "two columns named prompt"),
        ("p.jsonl", "", "no usable prompt: it has no rows"),
        ("p.jsonl", '{"ask": "a"}', r"keys: ask.*--column NAME"),
        ("p.jsonl.gz", '{"prompt": "a"}', "not what its name says"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(SpecdecError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("name", ["lines.jsonl", "array.json", "plain.csv"])
def test_a_gzip_file_cut_anywhere_is_an_error(tmp_path, name):
    whole = gzip.compress(FILES[name].encode())
    for end in [1, len(whole) - 1, len(whole) - 8, *random.Random(0).sample(range(2, len(whole)), 12)]:
        with pytest.raises(SpecdecError, match="cut short"):
            read(tmp_path / f"{name}.gz", whole[:end])


@pytest.mark.parametrize("form", ["{}\n", "[{}]", "\n[\n{}\n]"])
def test_rows_past_the_limits_are_refused_and_those_within_are_read(tmp_path, monkeypatch, form):
    def nested(depth):
        return form.format(f'{{"prompt": "a", "x": {"[" * (depth - 1)}{"]" * (depth - 1)}}}')

    assert texts(read(tmp_path / "p.json", nested(MAX_DEPTH))) == ["a"]
    for depth in (MAX_DEPTH + 1, 1_000_000):
        with pytest.raises(SpecdecError, match="nested more than"):
            read(tmp_path / "p.json", nested(depth))
    for module in (line_reader, json_text):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 20_000)
    assert len(read(tmp_path / "p.json", json.dumps([{"prompt": "a" * 9000}] * 9)).prompts) == 9
    with pytest.raises(SpecdecError, match="is a row of more than"):
        read(tmp_path / "p.json", form.format(json.dumps({"prompt": "a" * 30_000})))


def test_a_damaged_file_never_gives_a_traceback(tmp_path):
    rng, refused = random.Random(0), 0
    for name, content in FILES.items():
        for _ in range(25):
            damaged = bytearray(content.replace("long " * 29_999, "").encode())
            for _ in range(rng.randint(1, 3)):
                start = rng.randrange(len(damaged))
                damaged[start : start + rng.randrange(4)] = bytes(rng.choices(b'"[]{},;\n\\\0\xff', k=rng.randrange(3)))
            try:
                assert read(tmp_path / name, bytes(damaged)).prompts
            except SpecdecError as error:
                assert name in str(error)
                refused += 1
    assert 100 < refused < 25 * len(FILES)
