"""Files as pandas, datasets, spreadsheets and archivers write them with their defaults."""

import gzip
import io
import json
import random
import tarfile
import zipfile

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from specdec import SpecdecError
from specdec.prompts.reading import Reading
from specdec.prompts.sources import read_prompts
from tests.prompts.samples import CALL, RESULT, SYSTEM, TEXT, USER, texts

PROMPTS = [TEXT, 'It\'s "a, b"\n] [ {x}', "NA"]
CHATS = [[SYSTEM, USER | {"content": prompt}] for prompt in PROMPTS]
LINES = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS).encode()
PANDAS = {
    "p.csv": "to_csv",
    "p.csv.zip": "to_csv",
    "p.csv.tar.gz": "to_csv",
    "p.json": "to_json",
    "p.json.xz": "to_json",
    "p.parquet": "to_parquet",
    "p.feather": "to_feather",
    "p.xlsx": "to_excel",
}
DATASETS = {"d.csv": "to_csv", "d.json": "to_json", "d.parquet": "to_parquet", "saved": "save_to_disk"}


def read(path, **options):
    return read_prompts(str(path), reading=Reading(**options))


def chats(path):
    return [prompt.messages for prompt in read(path).prompts]


@pytest.mark.parametrize("name", PANDAS)
def test_what_pandas_writes_reads_back(tmp_path, name):
    getattr(pandas.DataFrame({"prompt": PROMPTS, "score": [1, None, 2]}), PANDAS[name])(tmp_path / name)
    assert texts(read(tmp_path / name)) == PROMPTS
    getattr(pandas.DataFrame({"messages": CHATS}), PANDAS[name])(tmp_path / name)
    assert chats(tmp_path / name) == CHATS


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
def test_every_orientation_of_a_table_in_json_reads_back(tmp_path, orient):
    pandas.DataFrame({"id": [7, 8, 9], "prompt": PROMPTS}).to_json(tmp_path / "p.json", orient=orient, indent=1)
    assert texts(read(tmp_path / "p.json")) == PROMPTS


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("column", ["messages", "prompt"])
def test_what_datasets_writes_reads_back(tmp_path, name, column):
    conversations = [*CHATS, [USER, CALL, RESULT]]
    getattr(datasets.Dataset.from_dict({column: conversations}), DATASETS[name])(str(tmp_path / name))
    assert chats(tmp_path / name) == conversations
    assert name != "saved" or chats(next(tmp_path.glob("saved/*.arrow"))) == conversations


def test_saved_splits_give_the_training_one_or_ask(tmp_path):
    first, second = (datasets.Dataset.from_dict({"prompt": [prompt]}) for prompt in PROMPTS[:2])
    datasets.DatasetDict(test=first, train=second).save_to_disk(str(tmp_path / "a"))
    datasets.DatasetDict(test=first, other=second).save_to_disk(str(tmp_path / "b"))
    assert texts(read(tmp_path / "a")) == PROMPTS[1:2]
    with pytest.raises(SpecdecError, match="has the splits other, test"):
        read(tmp_path / "b")


def test_text_stored_as_bytes_maps_or_json_is_text(tmp_path):
    pairs = pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.binary()))
    for column in (
        pyarrow.array([prompt.encode() for prompt in PROMPTS]),
        pyarrow.array([[list(message.items()) for message in chat] for chat in CHATS], pairs),
        pyarrow.array(list(map(json.dumps, PROMPTS)), pyarrow.json_()),
    ):
        pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), tmp_path / "p.parquet")
        assert texts(read(tmp_path / "p.parquet")) == PROMPTS


def test_json_with_nan_or_with_a_list_for_each_column_reads(tmp_path):
    for document in ([{"prompt": each, "score": float("nan")} for each in PROMPTS], {"prompt": PROMPTS, "id": [1] * 3}):
        (tmp_path / "p.json").write_text(json.dumps(document))
        assert texts(read(tmp_path / "p.json")) == PROMPTS


def packed_files():
    zipped, tarred, parquet, book, arrow = (io.BytesIO() for _ in range(5))
    with zipfile.ZipFile(zipped, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"a/p.jsonl.gz": gzip.compress(LINES), "README.txt": "x", "__MACOSX/._p.csv": "x"}.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    with tarfile.open(fileobj=tarred, mode="w") as archive:
        entry = tarfile.TarInfo("./p.jsonl")
        entry.size = len(LINES)
        archive.addfile(entry, io.BytesIO(LINES))
    table = pandas.DataFrame({"prompt": PROMPTS})
    table.to_parquet(parquet), table.to_excel(book), table.to_feather(arrow)
    return {
        "p.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
        "p.jsonl.lz4": pyarrow.compress(LINES, "lz4", asbytes=True),
        "p.zip": zipped.getvalue(),
        "p.tgz": gzip.compress(tarred.getvalue(), mtime=0),
        "p.parquet": parquet.getvalue(),
        "p.parquet.zst": pyarrow.compress(parquet.getvalue(), "zstd", asbytes=True),
        "p.xlsx": book.getvalue(),
        "p.arrow": arrow.getvalue(),
    }


@pytest.mark.parametrize("name", list(packed_files()))
def test_a_packed_file_reads_whole_and_any_damage_gives_prompts_or_a_message(tmp_path, name):
    path, whole, rng = tmp_path / name, packed_files()[name], random.Random(0)
    path.write_bytes(whole)
    assert texts(read(path)) == PROMPTS
    for end in (1, len(whole) // 2, len(whole) - 3):
        path.write_bytes(whole[:end])
        with pytest.raises(SpecdecError, match="cut short"):
            read(path)
    for _ in range(60):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            assert read(path).prompts
        except SpecdecError as error:
            assert name in str(error)


@pytest.mark.parametrize(
    "content",
    [
        "id,user_msg,kind\n1,Why?,chat\n2,What is tea,question\n",
        "user_msg,kind\nWhat is tea,text\nWhy?,chat\n",
        "user_msg;kind\n\nWhat is tea;question\n",
        "1,What is tea,question\n2,Why?,chat\n",
        "What is tea,question\nWhy?,chat\n",
        "user_msg\nWhy?\nquestion\nWhat is tea\n",
        'id,user_msg\n1,"Read this\ninput\nand answer"\n',
    ],
)
def test_a_row_that_holds_a_columns_name_is_not_taken_for_the_header(tmp_path, content):
    (tmp_path / "p.csv").write_text(content)
    with pytest.raises(SpecdecError, match="--column"):
        read(tmp_path / "p.csv")


def test_a_list_that_numpy_shortened_is_an_error(tmp_path):
    datasets.Dataset.from_dict({"prompt": [[USER] * 1001]}).to_csv(str(tmp_path / "p.csv"))
    with pytest.raises(SpecdecError, match="line 2, has a field that is not valid"):
        read(tmp_path / "p.csv")
