import base64
import io
import json

import datasets
import PIL.Image
import pytest

import specdec
from specdec.prompts.chat import Chat
from specdec.prompts.reading import Reading
from specdec.prompts.sources import PromptStream, read_prompts
from specdec.support.images import Image, digest_of
from specdec.target.describe import inspect_target
from tests.images.tiny import asking, data_url, png
from tests.tiny import write_jsonl

RED = png(0)


def part(source):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}, "Why?"]}]}


def shape(prompt):
    return [
        each["image"].digest if each["type"] == "image" else each["text"]
        for each in prompt.messages[0]["content"].parts
    ]


def test_every_spelling_gives_the_same_prompt(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a b.png").write_bytes(RED)
    anthropic = {"type": "image", "source": {"type": "base64", "data": base64.b64encode(RED).decode()}}
    rows = [
        *map(part, (data_url(RED), data_url(RED).rstrip("="), "in/a b.png", "in\\a b.png")),
        part((tmp_path / "in" / "a b.png").as_uri()),
        {"messages": [{"role": "user", "content": [anthropic, "Why?"]}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, "Why?"]}], "images": ["in/a b.png"]},
        {"conversations": [{"from": "human", "value": "<image>\nWhy?"}], "image": "in/a b.png"},
        {"prompt": "Why?", "Image": "in/a b.png"},
    ]
    table = datasets.Dataset.from_dict({"question": ["Why?"], "image": [{"bytes": RED, "path": None}]})
    table.cast_column("image", datasets.Image()).to_parquet(tmp_path / "table.parquet")
    found = read_prompts([str(write_jsonl(tmp_path / "log.jsonl", rows)), str(tmp_path / "table.parquet")])
    assert list(map(shape, found.prompts)) == [[digest_of(RED), "Why?"]] * (len(rows) + 1)


def test_a_hub_data_sets_decoded_images_are_read(monkeypatch):
    rows = [{"question": "Why?", "image": PIL.Image.open(io.BytesIO(RED))}]
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: {"train": rows})
    (image,) = read_prompts("owner/set").prompts[0].images
    assert image.decoded().tobytes() == Image.of(RED).decoded().tobytes()


def test_what_may_not_or_cannot_be_read_is_skipped_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("httpx.stream", lambda *_, **__: pytest.fail("something was fetched"))
    (folder := tmp_path / "logs").mkdir()
    (tmp_path / "secret.png").write_bytes(RED)
    (folder / "link.png").symlink_to(tmp_path / "secret.png")
    PIL.Image.new("1", (9000, 9000)).save(folder / "huge.png")
    outside = ["../secret.png", str(tmp_path / "secret.png"), "link.png", (tmp_path / "secret.png").as_uri()]
    sources = [*outside, "http://127.0.0.1:9/a.png", "none.png", data_url(RED[:-40]), "data:,text", "huge.png"]
    sound = {"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]}
    path = str(write_jsonl(folder / "log.jsonl", [*map(part, sources), sound, {"prompt": "Hi", "image": "python:3"}]))
    found = read_prompts(path)
    assert [prompt.images for prompt in found.prompts] == [[]]
    assert found.skipped == {
        **{"an image outside the prompts' folder": 4, "a remote image": 1, "a missing image": 1},
        **{"a broken image": 2, "an oversized image": 1, "content is not text": 1},
    }
    assert len(read_prompts(path, reading=Reading(image_folder=str(tmp_path))).prompts) == 5


def test_only_equal_images_are_repeats_and_a_text_target_reads_as_before(cli, target_folder, tmp_path):
    rows = [
        *({"messages": asking(png(seed), "Why?")} for seed in (0, 1, 0)),
        {"prompt": "How?", "image": data_url(RED)},
    ]
    path = write_jsonl(tmp_path / "log.jsonl", rows)
    assert cli("prompts", path, "--json", tmp_path / "list.json")[0] == 0
    listed = json.loads((tmp_path / "list.json").read_text())
    assert (listed["skipped"], listed["options"][1]["images"]) == ({"repeated": 1}, [digest_of(png(1))])
    (encoded,) = Chat(inspect_target(target_folder())).encode_all(found := PromptStream(str(path)), 100, "")
    assert (encoded.prompt.images, found.skipped, found.cut.total()) == ([], {"content is not text": 3}, 1)


def test_a_photo_is_turned_upright_and_what_is_transparent_is_white():
    picture, tags = PIL.Image.new("RGBA", (4, 2)), PIL.Image.Exif()
    tags[0x0112] = 6
    picture.save(file := io.BytesIO(), "PNG", exif=tags)
    decoded = Image.of(file.getvalue()).decoded()
    assert (decoded.size, decoded.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


def test_a_placeholder_in_the_text_cannot_stand_for_an_image(seeing):
    with pytest.raises(specdec.SpecdecError, match="2 places"):
        specdec.load(seeing("idefics3"), device="cpu").generate(asking(RED, "and <image>"))
