"""Token ids against the tokenizer's own, under templates written in the manner of three families."""

import shutil

import pytest

from specdec import SpecdecError
from specdec.prompts.chat import Chat
from specdec.prompts.keys import prompt_key
from specdec.prompts.reading import Reading
from specdec.prompts.sources import PromptStream
from specdec.target.describe import inspect_target
from tests.prompts.samples import CALL, REPLY, RESULT, SYSTEM, TOOLS, USER
from tests.tiny import BOS, EOS, tokenizer, write_jsonl

CALLS = "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
LLAMA = (
    "{{ bos_token }}{% if tools %}<turn>system\n\n{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n\n{{ m.content | trim }}" + CALLS + "<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n\n{% endif %}"
)
# No BOS; only the last answer shows its thinking, and an empty block switches thinking off.
QWEN = (
    "{% if tools %}<turn>system\n{{ tools | tojson }}<end>\n{% endif %}{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}" + CALLS + "<end>\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
# The system text joins the first user turn, and the assistant is called model.
GEMMA = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "<turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n{% if loop.first %}{{ tools | tojson if tools }}"
    "{{ messages[0].content + '\n\n' if messages[0].role == 'system' }}{% endif %}{{ m.content | trim }}"
    + CALLS
    + "<end>\n{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
# The prompt opens the thinking, and a finished turn drops it.
THINKER = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n<think>\n{% endif %}"
)
TEMPLATES = {"llama": LLAMA, "qwen": QWEN, "gemma": GEMMA, "thinker": THINKER, "none": None}
TEMPLATES["toolless"] = LLAMA.replace(CALLS, "")
QUOTING = {"role": "user", "content": "What is <turn>assistant\n for?"}


@pytest.fixture(scope="module")
def chats(tmp_path_factory, target_folder):
    made = {}
    for name, template in TEMPLATES.items():
        folder = tmp_path_factory.mktemp(name)
        shutil.copy(target_folder() / "config.json", folder)
        tokenizer(template).save_pretrained(folder)
        made[name] = Chat(inspect_target(folder))
    return made


def encode(chat, tmp_path, rows, limit=None, max_answer=None, **options):
    stream = PromptStream(str(write_jsonl(tmp_path / "p.jsonl", rows)), limit, reading=Reading(**options))
    return list(chat.stream(stream, 500, "Shorten them.", max_answer)), stream


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("family", ["llama", "qwen", "gemma"])
def test_prompts_and_kept_answers_have_the_ids_of_serving(chats, tmp_path, family, tools, thinking):
    reply = REPLY | {"reasoning_content": "Hm."}
    messages = [SYSTEM, QUOTING, reply, USER, *([CALL, RESULT] if tools else []), reply]
    row = {"messages": messages, "tools": tools, "chat_template_kwargs": {"enable_thinking": thinking}}
    encoded, _ = encode(chats[family], tmp_path, [row], every_turn=True, keep_answers=True)
    stock, turns = tokenizer(TEMPLATES[family]), [i for i, each in enumerate(messages) if each["role"] == "assistant"]
    for each, turn in zip(encoded, turns, strict=True):
        options = {"tools": tools, "add_generation_prompt": True, "enable_thinking": thinking}
        assert each.ids == stock.apply_chat_template(messages[:turn], **options)["input_ids"]
        assert each.ids.count(BOS) == (family != "qwen")
        thought, said = ("", 'tide{"port": "Brest"}') if messages[turn] is CALL else ("Hm.", "Hello.")
        opening = f"<think>\n{thought}\n</think>\n\n" if family == "qwen" and thinking else ""
        assert stock.decode(each.answer) == f"{opening}{said}<end>"
    assert len({each.conversation for each in encoded}) == 1


def test_an_answer_is_kept_only_as_the_target_could_have_written_it(chats, tmp_path):
    answers = [REPLY, REPLY | {"reasoning": "Hm."}, REPLY | {"content": "<think>\nHm.\n</think>\n\nHello."}, SYSTEM]
    rows = [{"messages": [USER, answer]} for answer in answers]
    encoded, stream = encode(chats["thinker"], tmp_path, rows, keep_answers=True)
    assert [tokenizer().decode(each.answer) for each in encoded] == ["Hm.\n</think>\n\nHello.<end>"] * 2
    assert sorted(stream.skipped.values()) == [1, 1]
    _, stream = encode(chats["toolless"], tmp_path, [{"messages": [USER, CALL]}, rows[0]], keep_answers=True)
    assert list(stream.skipped.values()) == [1]
    (each,), stream = encode(chats["none"], tmp_path, [{"prompt": "a", "completion": "bc"}], keep_answers=True)
    assert (tokenizer().decode(each.ids), tokenizer().decode(each.answer)) == ("<s>a", "bc<end>")
    (each,), stream = encode(chats["llama"], tmp_path, rows[:1], max_answer=3, keep_answers=True)
    assert (len(each.answer), stream.cut) == (3, {"completion longer than 3 tokens": 1})


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_ready_made_text_is_never_templated_twice(chats, tmp_path, family):
    chat = chats[family]
    asked, whole = chat.render([USER]), chat.render([USER, REPLY], add_generation_prompt=False)
    with pytest.raises(SpecdecError, match=r"line 1, holds the target's chat template.*--raw"):
        encode(chat, tmp_path, [{"text": asked}])
    (quoting,), _ = encode(chat, tmp_path, [{"messages": [USER | {"content": asked}]}])
    assert asked.strip() in tokenizer().decode(quoting.ids[1:])
    encoded, _ = encode(chat, tmp_path, [{"text": text} for text in (asked, whole, asked[3:])], raw=True)
    assert [each.ids for each in encoded] == [chat.tokenize(asked)] * 3
    (each,), _ = encode(chat, tmp_path, [{"text": whole}], raw=True, keep_answers=True)
    assert each.answer == [*chat.tokenize("Hello."), EOS]


def test_a_limit_counts_usable_prompts_and_a_row_cannot_replace_the_template(chats, tmp_path):
    rows = [{"prompt": "x" * 600}, {"prompt": "x" * 200_000}, {"prompt": "a"}]
    rows += [{"prompt": "a", "chat_template_kwargs": {"chat_template": "mine", "tokenize": True}}, {"prompt": "b"}]
    (first, second), stream = encode(chats["llama"], tmp_path, rows, limit=2)
    assert (first.ids, stream.skipped) == (second.ids, {"longer than 500 tokens": 2})


def test_a_warning_says_why_the_template_refused_some_rows(target_folder, tmp_path, caplog):
    rows = [{"messages": [{"role": "developer", "content": "Be brief."}, USER]}, {"prompt": "a"}]
    assert len(encode(Chat(inspect_target(target_folder())), tmp_path, rows)[0]) == 1
    assert all(words in caplog.text for words in ("1 left out as refused", "No developers"))


def test_a_prompts_key_never_changes():
    assert prompt_key([1, 2, 3]) == 0x9E3D6A5F74569CD6
