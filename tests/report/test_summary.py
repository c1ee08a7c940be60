"""The short form of a report, and what it shares with the page: short names and honest intervals."""

import shlex
from dataclasses import replace

import pytest

from specdec.cli import parse_arguments
from specdec.report.names import short_names
from specdec.report.next_steps import after_training
from specdec.report.results import Finding, Reasoning
from specdec.report.summary import screen_rows, summary_lines
from specdec.report.text import report_lines
from specdec.report.verdict import decide
from tests.report.test_page import Page

HEAD = "checkpoints/smollm2-360m-instruct/head"


@pytest.fixture
def report_of(measured):
    """A report whose results are the measured one, made to pay, with each of the given changes."""

    def make(*changes, **fields):
        paying = {"drafter": HEAD, "prompts": "builtin", "prompt_count": 24, "timings": 24, "cpu_share": 1.0}
        paying |= {"end_to_end_speedup": 1.81, "end_to_end_interval": [1.57, 2.03], "speed_drift": 0.0}
        paying["samples"] = []
        paying["commands"] = {"vLLM": f"specdec export {HEAD} served-head --format vllm && vllm serve 'a && b'"}
        results = [replace(measured.results[0], **paying | change) for change in changes]
        return replace(
            measured, target="a/b", results=results, verdicts=decide(results, []), **{"findings": []} | fields
        )

    return make


def test_a_run_with_two_heads_two_sources_and_cut_thoughts_ends_within_a_screen(report_of):
    thinking = {"reasoning": Reasoning(2.25, 2.75, 0.5), "cut_share": 0.5}
    changes = [
        {"drafter": drafter, "prompts": source, **thinking}
        for source in ("builtin", "held-out")
        for drafter in (HEAD, "reference")
    ]
    findings = [Finding(HEAD, "builtin", "vocabulary", "It is small. " * 9, "Mend it.")] * 3
    report = report_of(*changes, findings=findings, training={"tokens": 1000})
    lines = summary_lines(report, [f"The head is in {HEAD}.", *after_training(report, HEAD)], "See the page.")
    text = " ".join(lines)
    assert screen_rows(lines) == len(lines) <= 24
    assert all(
        part in text
        for part in ("2.25 inside, 2.75 after", "50% of completions", "Left out here: 1 note on training, 3 findings.")
    )
    assert (text.count("rests on cut thoughts: 50%"), text.count("Raise --max-new-tokens")) == (2, 1)
    assert lines[-1] == f"  specdec export {HEAD} served-head --format vllm"


def test_advice_is_printed_where_there_is_room_and_flattery_always(report_of):
    findings = [Finding(HEAD, "builtin", kind, f"Found {kind}.", "Mend it.") for kind in ("length", "overlap")]
    report = report_of({}, findings=findings)
    roomy, full = (" ".join(summary_lines(report, ["x"] * count, "")) for count in (0, 24))
    assert [f"Found {kind}" in text for text in (roomy, full) for kind in ("length", "overlap")] == [1, 1, 0, 1]


def test_a_sweep_is_one_table_with_a_column_for_what_varies(report_of):
    sizes = [
        {"draft_tokens": drafts, "batch_size": size, "largest_batch": size} for size in (1, 8) for drafts in (2, 4)
    ]
    _, caption, header, *rows = summary_lines(report_of(*sizes), [], "")[:7]
    assert caption == "smollm2-360m-instruct/head, 24 prompts of builtin, greedy"
    assert header.split()[:3] == ["batch", "drafts", "accept"]
    assert [row.split()[:2] + row.split()[-2:] for row in rows] == [
        [size, drafts, "1.81x", "1.57-2.03"] for size in "18" for drafts in "24"
    ]


@pytest.mark.parametrize(("change", "is_shown"), [({}, True), ({"prompt_count": 4}, False), ({"timings": 3}, False)])
def test_an_interval_is_shown_only_with_enough_prompts_and_timings(
    report_of, tmp_path, undrawn_charts, change, is_shown
):
    report = report_of(change | {"end_to_end_interval": [1.14, 83.83], "speedup_interval": [1.14, 83.83]})
    report.save_page(tmp_path / "r.html")
    texts = [" ".join(summary_lines(report, [], "")), " ".join(report_lines(report)), Page(tmp_path / "r.html").text]
    assert ["83.83" in text for text in texts] == [is_shown] * 3
    assert (report.verdicts[0].outcome == "pays") == is_shown


@pytest.mark.parametrize(
    ("change", "commands"),
    [
        ({}, ["serve", "export"]),
        ({"prompt_count": 2}, ["eval"]),
        ({"end_to_end_interval": [0.5, 0.6]}, ["eval"]),
        ({"engines": {"vLLM": "It cannot."}}, ["serve"]),
    ],
)
def test_every_outcome_leads_to_a_real_command(report_of, change, commands):
    lines = [shlex.split(line) for line in after_training(report_of(change), HEAD) if line.startswith("  specdec")]
    assert [parse_arguments(words[1:]).command for words in lines] == commands
    assert all(HEAD in words for words in lines)


def test_a_few_held_out_prompts_do_not_overrule_a_clear_verdict(report_of):
    report = report_of({}, {"prompts": "held-out", "prompt_count": 2})
    assert after_training(report, HEAD)[0].startswith("Next, serve it")


def test_the_next_step_names_the_release_that_runs_the_head(report_of):
    assert "for vLLM up to 0.33" in after_training(report_of({"releases": {"vLLM": "vLLM up to 0.33"}}), HEAD)[0]


def test_the_page_has_short_names_the_adapter_and_a_command_to_copy(report_of, tmp_path, undrawn_charts):
    report = report_of({}, adapter="me/lora")
    report.save_page(tmp_path / "r.html")
    html = (tmp_path / "r.html").read_text()
    assert f"<pre><code>specdec export {HEAD} served-head --format vllm &amp;&amp; vllm serve" in html
    assert (html.count(HEAD), report.verdicts[0].drafter) == (2, HEAD)  # In the command, and where it is spelt out.
    assert all("a/b with the adapter me/lora" in text for text in (html, summary_lines(report, [], "")[0]))


def test_short_names_are_the_ends_of_paths_and_never_alike():
    expected = {
        "runs/a/head": "runs/a/head",
        "/home/ada/monday/llama/head": "monday/llama/head",
        "/home/ada/friday/llama/head": "friday/llama/head",
        "/home/ada/friday/qwen/head/+suffix": "qwen/head+suffix",
        "model:HuggingFaceTB/SmolLM2-135M,cross": "model:SmolLM2-135M,cross",
        "RedHatAI/Qwen3-8B-speculator.eagle3": "Qwen3-8B-speculator.eagle3",
    }
    assert short_names(expected) == expected
    alike = ["checkpoints/some-long-name/head", "checkpoints/some-long-name/head/"]
    assert len(set(short_names(alike).values())) == 2
