"""Training for a target that thinks: both modes, thoughts that are closed early, and the plan that chooses them."""

import re
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from specdec.engine.requests import RequestOutput, RequestParams
from specdec.prompts.chat import Chat
from specdec.prompts.thoughts import close_thought
from specdec.target.describe import inspect_target
from specdec.train.auto import probe
from specdec.train.auto.thinking import Modes, choose_modes
from specdec.train.data.closed_thoughts import ThoughtLimit
from specdec.train.data.corpus import Corpus
from specdec.train.data.features import compute_states
from specdec.train.data.generate import engine_generate_fn
from specdec.train.data.packing import whole_chunk
from specdec.train.data.shards import Samples, new_sample
from specdec.train.fit.thinking_split import split_by_thinking
from specdec.train.pipeline import Run
from specdec.train.recipe_io import build_recipe, load_recipe
from specdec.train.resolve import Source, resolve
from tests.tiny import open_target, save_target, tokenizer, write_jsonl, write_recipe
from tests.train.runs import report

# As in SmolLM3's, the system message names the mode, and only the target opens a thought.
TEMPLATE = (
    "{% set off = enable_thinking is false %}<turn>system\n{{ 'Be brief.' if off else 'Think it through.' }}<end>"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% if off %}<think></think>{% endif %}{% endif %}"
)
THOUGHT, ANSWER = "abcdefghijkl", "ABCDEFGH"


def save_thinker(folder, ends_thought, template=TEMPLATE):
    """Each token of this target decides the next. It thinks `THOUGHT`, once or for ever, and answers `ANSWER`."""
    words = tokenizer(template)
    words.add_tokens(["<think>", "</think>"])
    model = AutoModelForCausalLM.from_pretrained(save_target("llama", folder, num_hidden_layers=4))
    last = "</think>" if ends_thought else THOUGHT[0]
    chains = [["\n", "<think>", *THOUGHT, last], ["</think>", *ANSWER, "<end>"]]
    pairs = [pair for chain in chains for pair in pairwise(chain)]
    with torch.no_grad():
        model.lm_head.weight.zero_()
        for axis, pair in enumerate(pairs):
            token, following = (words.encode(each, add_special_tokens=False)[0] for each in pair)
            model.model.embed_tokens.weight[token] = 300 * torch.eye(64)[axis]
            model.lm_head.weight[following, axis] = 10
    model.save_pretrained(folder)
    words.save_pretrained(folder)


@pytest.fixture(scope="module")
def endless(made_once):
    return made_once("endless-thinker", partial(save_thinker, ends_thought=False))


@pytest.fixture(scope="module")
def chat(endless):
    return Chat(inspect_target(endless))


def test_a_slow_machines_head_learns_thoughts_answers_and_both_modes(cli, endless, chat, tmp_path, undrawn_charts):
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"prompt": f"Why {number}?"} for number in range(24)])
    keys = [f"--data.prompts={prompts}", "--data.limit=24", "--data.max_new_tokens=40", "--data.validation=0.3"]
    keys += ["--train.max_steps=40", "--train.batch_tokens=256", "--eval.limit=4", "--eval.max_new_tokens=8"]
    keys += ["--eval.draft_tokens=4", "--head.init=random", "--target.device=cpu", "--target.dtype=float32"]
    status, output, error = cli("train", endless, *keys, "--output", run := tmp_path / "run")
    assert (status, "trained for both modes" in error, "closed after 24 tokens" in error) == (0, True, True), error
    assert ("train.lr" in error, "cut inside their thought" in error) == (False, False)

    samples = Samples(Corpus(run).wanted())
    texts = {chat.tokenizer.decode(sample.tokens[sample.loss_mask]) for sample in samples}
    assert texts == {f"<think>{(THOUGHT * 2)[:23]}\n</think>{ANSWER}<end>", f"{ANSWER}<end>"}
    forced = {chat.tokenizer.decode(sample.tokens[list(sample.forced)]) for sample in samples}
    assert forced == {"\n</think>", ""}
    # The stored states of a completion in two parts are those of one pass over it.
    resumed = Run(load_recipe(run / "recipe.yaml"))
    number = next(number for number, sample in enumerate(samples) if sample.forced)
    (expected,) = compute_states(open_target(endless), [samples[number]], resumed.taps)
    torch.testing.assert_close(resumed.store.source(samples)([number])[0], expected, atol=0.05, rtol=0.02)

    written, output = report(run), " ".join(output.split())
    assert list(written["training"]["thinking"]) == ["inside", "after", "without"]
    assert min(written["training"]["thinking"].values()) > 2
    assert re.search(r"\d inside thoughts, \d\.\d\d after them, \d\.\d\d without thinking", output)
    (timed,) = resumed.final_eval.workload.prompts.values()
    assert [chat.tokenizer.decode(each.ids[-1:]) for each in timed] == ["\n", "</think>"] * 2
    assert "thinking on and off in turn" in output
    assert "chat_options" not in [finding["kind"] for finding in written["findings"]]
    status, output, error = cli("export", run / "head", tmp_path / "out", "--format=vllm")
    assert (status, "--reasoning-parser" in output, "enable_thinking" in output) == (0, True, False), error


def test_a_head_on_reused_completions_of_one_mode_does_not_claim_both(endless, tmp_path):
    path = write_recipe(tmp_path, endless)
    Run(load_recipe(path), ("sample",)).execute()
    keys = {"output": tmp_path / "second", "target.model": str(endless), "data.samples": [tmp_path / "run"]}
    second = Run(resolve({Source.PACKAGED_RECIPE: {"data.thinking_share": 0.67}, Source.OVERRIDE: keys}))
    assert second.head_plan.config.specdec.thinking_share is None


def test_a_closed_thought_goes_on_from_the_kv_cache(endless, chat):
    data = {"max_new_tokens": 90, "max_thought_tokens": 70}
    recipe = build_recipe({"output": "unused", "target": {"model": str(endless)}, "data": data})
    prompts = [chat.tokenize(f"{number}<turn>assistant\n") for number in range(5)]
    shards = [SimpleNamespace(count=len(prompts), longest=len(prompts[0]))]
    target = open_target(endless)
    generate = engine_generate_fn(target, recipe, shards, None, ThoughtLimit(chat, 70, 1000))
    with patch.object(target, "prefill", wraps=target.prefill) as prefill:
        outputs = dict(generate(prompts, [RequestParams(90)] * len(prompts)))
    assert [len(output.forced) for output in outputs.values()] == [2] * 5
    # The second prefill reads only the thought's last token, and the two that close it.
    assert [call.args[0].numel() for call in prefill.call_args_list] == [5 * len(prompts[0]), 5 * 3]


def test_forced_tokens_are_no_label_and_belong_to_no_part(chat):
    prompt = chat.tokenize("<turn>assistant\n")
    sample = new_sample(prompt, chat.tokenize("<think>abc\n</think>ABC"))
    sample = sample._replace(forced=range(len(prompt) + 4, len(prompt) + 6))

    def labels(part):
        chunk = whole_chunk(0, part, 3)
        return [chat.tokenizer.decode(part.tokens[at + 2 : at + 2 + n]) for at, n in zip(*chunk[1:], strict=True)]

    assert labels(sample) == ["abc", "bc", "c", "ABC", "BC", "C"]
    parts = split_by_thinking([sample], [0], chat)
    assert {name: labels(part) for name, ((_, part),) in parts.items()} == {
        "inside": ["abc", "bc", "c"],
        "after": ["ABC", "BC", "C"],
    }


@pytest.mark.parametrize(
    ("thought", "kept", "closing"),
    [
        ("It is one thing or another. So", "It is one thing or another", ".\n</think>"),
        ("Let me see now, so pi is 3.14", "Let me see now, so pi is 3.14", "\n</think>"),
        ("No. Then a long way with no end", "No. Then a long way with no end", "\n</think>"),
    ],
)
def test_a_thought_is_closed_at_the_end_of_a_near_sentence(chat, thought, kept, closing):
    assert [chat.tokenizer.decode(ids) for ids in close_thought(chat, chat.tokenize(thought))] == [kept, closing]


def test_only_plain_requests_with_room_left_are_continued(chat):
    calls = []

    def generate(prompts, params):
        calls.append([each.max_new_tokens for each in params])
        for index, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
            yield index, RequestOutput(prompt, chat.tokenize("x" * each.max_new_tokens), finish="length")

    short, long = (chat.tokenize(f"{text}<turn>assistant\n<think>") for text in ("", "?" * 90))
    params = [RequestParams(20), RequestParams(20, stop=("y",)), RequestParams(9), RequestParams(20)]
    outputs = dict(ThoughtLimit(chat, 8, 100).generate(generate, [short, short, short, long], params))
    assert calls == [[8, 20, 8, 8], [10]]
    assert [len(outputs[index].token_ids) for index in range(4)] == [20, 20, 8, 8]


@pytest.mark.parametrize(
    ("rows", "data", "modes"),
    [
        ([{"prompt": "Why?"}], {}, Modes(0.67, 0.67)),
        ([{"prompt": "Why?"}], {"chat_options": {"enable_thinking": False}}, Modes(0)),
        ([{"prompt": "Why?"}], {"thinking_share": 0.2}, Modes(0.2, 0.2)),
        ([{"prompt": "Why?", "model": "m"}], {}, Modes(1, None, True)),
        (
            [{"prompt": "A", "enable_thinking": False}] * 3 + [{"prompt": "B", "model": "m"}],
            {},
            Modes(0.25, 0.25, True),
        ),
    ],
)
def test_the_modes_follow_the_users_keys_and_traffic(endless, tmp_path, rows, data, modes):
    data = data | {"prompts": str(write_jsonl(tmp_path / "p.jsonl", rows))}
    recipe = build_recipe({"output": "unused", "target": {"model": str(endless)}, "data": data})
    info = inspect_target(endless)
    assert choose_modes(recipe, info, Chat(info, recipe.data.chat_options)) == modes


@pytest.mark.parametrize(("speed", "thought", "said"), [(2000, 32, "12 thoughts, 12 ended"), (20, 192, "")])
def test_thoughts_are_sized_from_the_first_ones_if_there_is_time(cli, tmp_path, monkeypatch, speed, thought, said):
    save_thinker(tmp_path / "target", ends_thought=True)
    monkeypatch.setattr(probe, "measure_throughput", lambda *_: probe.Throughput(speed, speed))
    monkeypatch.setattr(probe, "time_training", lambda *_: 100.0)
    keys = ["--head.init=random", "--target.device=cpu", "--minutes=10", "--dry-run", "--verbose"]
    status, output, error = cli("train", tmp_path / "target", *keys, "--output", tmp_path / "run")
    assert status == 0, error
    assert f"data.max_thought_tokens: {thought}\n" in output
    assert f"data.max_new_tokens: {thought + 128}\n" in output
    assert (said in output, "Of its first" in output) == (True, bool(said))
