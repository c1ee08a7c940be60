import json
import shutil

import pytest

import specdec
from tests.tiny import BOS, PROMPTS


@pytest.fixture(scope="module")
def model(trained):
    return specdec.load(drafter=trained / "head", dtype="float32", device="cpu")


def test_a_head_finds_its_target_and_leaves_the_text_unchanged(model, target_folder):
    plain = specdec.load(target_folder(), dtype="float32", device="cpu").generate_batch(PROMPTS[:3], max_new_tokens=20)
    for prompt, expected in zip(PROMPTS, plain, strict=False):
        completion = model.generate([{"role": "user", "content": prompt}], max_new_tokens=20, draft_tokens=3)
        assert (completion.text, completion.token_ids) == (expected.text, expected.token_ids)
        assert completion.accept_length > 3 > expected.accept_length == 1


@pytest.mark.parametrize("seed", range(6))
def test_streamed_pieces_add_up_to_the_text_even_when_characters_span_tokens(model, seed):
    options = {"max_new_tokens": 80, "temperature": 1.0, "seed": seed}
    assert "".join(piece.text for piece in model.stream("Hi", **options)) == model.generate("Hi", **options).text


def test_pieces_say_who_proposed_them(model):
    pieces = model.stream(PROMPTS[0], max_new_tokens=33, draft_tokens=3)
    assert {piece.from_draft for piece in pieces} == {True, False}


@pytest.mark.parametrize(("family", "text"), [("llama", "<s><turn>user\nHi<end><turn>assistant\n"), ("gpt2", "<s>Hi")])
def test_a_prompt_has_one_bos_with_or_without_a_template(target_folder, family, text):
    setup = specdec.api.Setup.of(target_folder(family), [])
    ids = specdec.api.encode_conversation(setup.chat(None), "Hi", 100)
    assert (setup.chat(None).tokenizer.decode(ids), ids.count(BOS)) == (text, 1)


def test_a_heads_chat_options_change_no_answer_and_are_measured_and_served(trained, tmp_path):
    head = shutil.copytree(trained / "head", tmp_path / "head")
    config = json.loads((head / "config.json").read_text())
    config["specdec"]["chat_options"] = {"enable_thinking": False}
    (head / "config.json").write_text(json.dumps(config))
    plain, drafted = (specdec.load(config["specdec"]["target"], drafter, device="cpu") for drafter in (None, head))
    assert drafted.generate("Hi", max_new_tokens=8).text == plain.generate("Hi", max_new_tokens=8).text
    for given, thinks in ((None, False), ({"enable_thinking": True}, True)):
        (result,) = specdec.evaluate(None, head, limit=1, max_new_tokens=3, chat_options=given, device="cpu").results
        assert plain.chat.decode(result.outputs[0]["prompt_ids"]).endswith("[brief]") != thinks
        flag = f"--default-chat-template-kwargs '{json.dumps({'enable_thinking': thinks})}'"
        assert (flag in result.commands["vLLM"], flag in result.commands["SGLang"]) == (True, True)
    assert '{"enable_thinking": false}' in specdec.export_head(head, tmp_path / "out")


def test_sampled_answers_repeat_only_under_a_seed(cli, target_folder):
    model, options = specdec.load(target_folder(), device="cpu"), {"temperature": 1, "max_new_tokens": 16}
    options["stop_tokens"] = []
    for seed, distinct in (({}, 2), ({"seed": 0}, 1)):
        assert len({model.generate("Hi", **options, **seed).text for _ in range(2)}) == distinct
        assert len({tuple(model.stream("Hi", **options, **seed)) for _ in range(2)}) == distinct
    words = ["generate", "--target", target_folder(), "--temperature=1", "--max-new-tokens=16", "--device=cpu", "Hi"]
    assert len({cli(*words)[1] for _ in range(3)}) > 1


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ("\ud800", "not valid Unicode"),
        ([{"role": "developer"}, {"role": "user", "content": "a"}], "No developers"),
    ],
)
def test_a_prompt_that_cannot_be_served_says_why(model, prompt, message):
    with pytest.raises(specdec.SpecdecError, match=message):
        model.generate(prompt)


def test_every_option_of_a_model_is_taken(trained):
    model = specdec.load(None, trained / "head", dtype="float32", device="cpu", mode="eager", chat_options={})
    options = {"max_new_tokens": 9, "draft_tokens": 2, "tree_nodes": None, "draft_rule": "best", "stop_tokens": []}
    options |= {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 3}
    whole = model.generate([{"role": "user", "content": PROMPTS[0]}], **options)
    assert (whole.finish, len(whole.token_ids)) == ("length", 9)
    assert "".join(text for text, _ in model.stream(PROMPTS[0], **options)) == whole.text
    with pytest.raises(specdec.SpecdecError) as refusal:
        model.generate(PROMPTS[0], temperature=-1)
    assert isinstance(refusal.value, ValueError)
