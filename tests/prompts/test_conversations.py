from collections import Counter
from types import SimpleNamespace

import pytest

from specdec import SpecdecError
from specdec.engine.requests import RequestOutput
from specdec.prompts.chat import Chat
from specdec.prompts.rows import Prompt
from specdec.prompts.self_conversations import mean_length, with_conversations
from specdec.prompts.sources import PromptSet
from specdec.target.describe import inspect_target
from tests.tiny import TEMPLATE, save_target, tokenizer, training_prompts
from tests.train.runs import run

WITH_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + TEMPLATE.replace(
    "<end>", "{{ m.tool_calls or '' }}<end>"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}" + TEMPLATE
LONGEST = 4000


def conversations(folder, template, share=1.0):
    tokenizer(template).save_pretrained(save_target("llama", folder))
    chat = Chat(inspect_target(folder))

    def generate(prompts, settings):
        return [RequestOutput(ids, chat.tokenize(f"Answer {n}. " + "word " * 30)) for n, ids in enumerate(prompts)]

    found = PromptSet("self", [Prompt([{"role": "user", "content": f"Why {n}?"}], "chat") for n in range(120)])
    return chat, with_conversations(SimpleNamespace(generate=generate), chat, found, share, LONGEST, 0, 10**5).prompts


@pytest.mark.parametrize(
    ("template", "roles"),
    [
        (WITH_TOOLS, {"system", "user", "assistant", "tool"}),
        (TEMPLATE, {"system", "user", "assistant"}),
        (NO_SYSTEM, {"user", "assistant"}),
    ],
    ids=["tools", "plain", "no system prompt"],
)
def test_they_use_what_the_template_shows_and_fill_lengths_up_to_the_limit(tmp_path, caplog, template, roles):
    chat, prompts = conversations(tmp_path, template)
    assert {message["role"] for prompt in prompts for message in prompt.messages} == roles
    lengths = [len(chat.encode(prompt)) for prompt in prompts]
    assert 0.8 * LONGEST < max(lengths) <= LONGEST
    assert sum(lengths) / len(lengths) == pytest.approx(mean_length(LONGEST), rel=0.25)
    assert max(len(prompt.messages) for prompt in prompts) > 10
    assert not any(chat.text(prompt).count(f"Answer {n}.") > 1 for prompt in prompts for n in range(42))
    assert caplog.text == ""


def test_only_the_share_changes_and_a_seed_repeats_it(tmp_path):
    (_, one), (_, other) = (conversations(tmp_path / name, TEMPLATE, 0.25) for name in "ab")
    changed = Counter(each.messages != [{"role": "user", "content": f"Why {n}?"}] for n, each in enumerate(one))
    assert (one == other, 20 < changed[True] <= 30) == (True, True)


def test_a_run_answers_them_and_refuses_to_resume_with_another_share(recipe):
    keys = {"data__prompts": "self", "data__limit": 5, "data__max_length": 480}
    plain, long = (
        sum(map(len, training_prompts(run(recipe, str(share), "sample", data__conversations=share, **keys))))
        for share in (0, 1)
    )
    assert long > plain
    with pytest.raises(SpecdecError, match=r"data\.conversations"):
        run(recipe, "0", "sample", data__conversations=0.5, **keys)
    with pytest.raises(SpecdecError, match="Add `self`"):
        run(recipe, "own", "sample", data__conversations=0.5)
