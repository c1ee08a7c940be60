"""What vLLM does to a request before its template. tests/serving_engines compares with vLLM itself."""

import shutil

import pytest
from transformers import GptOssConfig

from specdec.prompts.chat import Chat
from specdec.prompts.content_format import takes_parts
from specdec.prompts.rows import read_row
from specdec.prompts.sources import PromptSet
from specdec.support.detokenizer import Detokenizer, decode
from specdec.target.describe import inspect_target
from tests.prompts.samples import CALL, RESULT
from tests.serving_engines.chat_requests import REQUESTS
from tests.tiny import tokenizer

ECHO = (
    "{{ enable_thinking }}{% for m in messages %}[{{ m.role }} {{ m.content }}{{ m.reasoning_content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}]{% endfor %}{{ '>' if add_generation_prompt }}"
)
ASKED = "[user When is high tide?]"


@pytest.fixture
def chat_with(tmp_path, target_folder):
    def make(template, *special):
        shutil.copy(target_folder() / "config.json", tmp_path)
        made = tokenizer(template)
        made.add_tokens(list(special), special_tokens=True)
        made.save_pretrained(tmp_path)
        return Chat(inspect_target(tmp_path))

    return make


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("developer", f"[system Answer in French.]{ASKED}>"),
        ("late developer", f"[system Answer in French.\n\nBe brief.]{ASKED}[assistant At nine.][user And tomorrow?]>"),
        ("billing header", f"[system Be brief.]{ASKED}>"),
        ("parts", "[system A.\nB.][user One\ntwo]>"),
        ("reasoning", f"{ASKED}[assistant At nine.Hm.][user And tomorrow?]>"),
        (
            "broken arguments",
            f'[system Be brief.]{ASKED}[assistant {{"arguments": {{}}, "name": "tide"}}][tool High at 9.]>',
        ),
        ("effort", f"True{ASKED}>"),
        ("no effort", f"False{ASKED}>"),
        ("effort and options", f"False{ASKED}>"),
        ("unset options", f"{ASKED}>"),
        ("prefill", f"{ASKED}[assistant At nine."),
        ("no opening", ASKED),
        ("special tokens", f"<s>{ASKED}>"),
        ("truncated", "high tide?]>"),
        ("truncated right", "[user When i"),
    ],
)
def test_a_requests_fields_are_honoured(chat_with, name, text):
    chat = chat_with(ECHO)
    assert chat.tokenizer.decode(chat.encode(read_row(REQUESTS[name]))) == text


def test_tools_have_the_keys_and_the_order_of_vllm_and_a_known_developer_stays(chat_with):
    chat = chat_with("{{ tools | tojson }}{{ messages[0].role }}{# 'developer' #}")
    function = '{"name": "now", "description": null, "parameters": null}'
    assert chat.text(read_row(REQUESTS["bare tool"])) == f'[{{"type": "function", "function": {function}}}]user'
    assert chat.text(read_row(REQUESTS["developer"])) == "nulldeveloper"


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", False),
        ("{% for m in messages %}{% for c in m.tool_calls %}{% endfor %}{% endfor %}", False),
        ("{% for m in messages %}{% for p in m['content'] | list %}{% endfor %}{% endfor %}", True),
        (
            "{% set n = namespace(a=messages[1:]) %}{% for m in n.a %}{% for p in m.content %}{% endfor %}{% endfor %}",
            True,
        ),
        (
            "{% macro f(x) %}{% for p in x %}{% endfor %}{% endmacro %}"
            "{% for m in messages %}{{ f(m.content) }}{% endfor %}",
            True,
        ),
        ("{% macro f(content) %}{% for p in content %}{% endfor %}{% endmacro %}{{ f(tools) }}", False),
        ("{% generation %}{% for p in content %}{% endfor %}{% endgeneration %}", True),
    ],
)
def test_a_template_that_loops_over_content_takes_parts(template, parts):
    assert takes_parts(template) == parts


def test_what_a_template_drops_is_counted_and_warned_of_once(chat_with, caplog):
    chat = chat_with("{% for m in messages if m.role != 'system' %}{{ m.content | tojson }}{% endfor %}")
    rows = [REQUESTS["system"], REQUESTS["turns"], REQUESTS["user"], [REQUESTS["user"]["messages"][0], CALL, RESULT]]
    found = PromptSet("log", list(map(read_row, rows)))
    assert len(chat.encode_all(found, 500, "")) == 4
    assert [(reason.split()[-1], count) for reason, count in found.cut.items()] == [("system", 2), ("call", 1)]
    assert caplog.text.count("leaves out the text of a message from the system") == 1


@pytest.mark.parametrize(
    ("channel", "written", "kept"),
    [
        ("<|c|>final<|m|>", "<|c|>analysis<|m|>Easy.<turn>assistant<|c|>final<|m|>Four.<end>", "Four."),
        ("<|c|>final<|m|>", "<|c|>analysis<|m|>Easy, but", ""),
        ("", "<|c|>thought\nEasy.<|m|>Four.<end>", "Four."),
        ("", "<think>Easy.</think>\n\nFour.<end>", "Four."),
        ("", "Four<|m|>.<end>", "Four."),
    ],
)
def test_a_later_turn_sees_only_the_final_answer(chat_with, channel, written, kept):
    template = (
        "{% for m in messages %}<turn>{{ m.role }}{{ '" + channel + "' if m.role == 'assistant' }}{{ m.content }}<end>"
        "{% endfor %}{{ '<turn>assistant' if add_generation_prompt }}"
    )
    chat = chat_with(template, "<|c|>", "<|m|>")
    assert chat.final_text(chat.tokenize(written)) == kept


def test_a_limit_inside_a_character_keeps_the_whole_ones_before_it():
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    stock, ids = PreTrainedTokenizerFast(tokenizer_object=core), list("猫は😀".encode())
    for limit in range(1, len(ids) + 1):
        text, detokenizer = decode(stock, ids[:limit], [10]), Detokenizer(stock, [10])
        assert text.rstrip("\ufffd") == bytes(ids[:limit]).decode(errors="ignore")
        assert "".join(detokenizer.add([token], n == limit) for n, token in enumerate(ids[:limit], 1)) == text


@pytest.mark.parametrize(("name", "shown"), [("reasoning", "Hm."), ("call with text", "")])
def test_gpt_oss_gets_reasoning_as_thinking_except_beside_the_text_of_a_call(tmp_path, name, shown):
    GptOssConfig(architectures=["GptOssForCausalLM"], vocab_size=300).save_pretrained(tmp_path)
    tokenizer("<{% for m in messages %}{{ m.thinking }}{% endfor %}>").save_pretrained(tmp_path)
    chat = Chat(inspect_target(str(tmp_path)))
    assert chat.tokenizer.decode(chat.encode(read_row(REQUESTS[name]))) == f"<{shown}>"
