import json
import re
from dataclasses import replace
from html.parser import HTMLParser

from specdec.report.results import Finding, Group, QuotedOutput
from specdec.report.tables import INEXACT_NOTE
from specdec.report.text import report_lines
from specdec.report.verdict import decide
from specdec.support.terminal import show_lines
from tests.tiny import tokenizer

HOSTILE = '</style></svg>"><script>alert(1)</script><img src=x>{{ 7*7 }}$x^$[red]\x1b[2J\ud800'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_opens_with_the_verdict_and_needs_nothing_else(measured, trained, tmp_path):
    metrics = tmp_path / "metrics.jsonl"
    validation = json.dumps({"step": 200, "validation/accept_length": 2.0})
    metrics.write_text(f'{(trained / "metrics.jsonl").read_text()}{validation}\n{{"step": 2')
    measured.save_page(tmp_path / "r.html", metrics)
    page = Page(tmp_path / "r.html")
    order = [measured.verdicts[0].headline, "Acceptance by position", "By prompt length", "Sample", "Training loss"]
    assert sorted(order, key=page.text.index) == order
    assert page.tags.count("svg") == 4
    assert re.search(r"of the target's tokens\.\s+Cut", page.text)
    assert all(link.startswith("#") for link in page.links)
    assert not {"script", "link", "img"} & set(page.tags)


def test_the_terminal_and_the_page_say_what_a_run_started_from(measured, tmp_path, undrawn_charts):
    start = "It started from <b>a/b</b>."
    report = replace(measured, training={"steps": 1, "tokens": 10**7, "start": start})
    report.save_page(tmp_path / "r.html")
    assert (start in report_lines(report), start in Page(tmp_path / "r.html").text) == (True, True)


def test_a_sample_is_its_answer_split_by_proposer(measured):
    (result,) = measured.results
    for sample, output in zip(result.samples, result.outputs, strict=True):
        answer = tokenizer().decode(output["token_ids"], skip_special_tokens=True)
        assert "".join(text for text, _ in sample.pieces) == answer
        assert {proposer for _, proposer in sample.pieces} <= {None, result.drafter}
    assert any(proposer for sample in result.samples for _, proposer in sample.pieces)


def test_users_text_stays_text_and_a_synthetic_drafter_is_marked(measured, tmp_path, capsys):
    samples = [QuotedOutput(HOSTILE, HOSTILE, [(HOSTILE, None), (HOSTILE, HOSTILE)])]
    names = {"drafter": HOSTILE, "prompts": HOSTILE, "by_category": {HOSTILE: Group(1, 2.0, 1.0)}, "samples": samples}
    results = [replace(measured.results[0], **names, exact=False)]
    for count in (1, 7):
        report = replace(measured, target=HOSTILE, results=results * count, sources={HOSTILE: {"cut": {HOSTILE: 1}}})
        report.verdicts, report.findings = decide(results, []), [Finding(*[HOSTILE] * 5)]
        show_lines(report_lines(report))
        output = capsys.readouterr().out
        assert ("\x1b" in output, INEXACT_NOTE in output) == (False, True)
    report.save_page(tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(HOSTILE.encode("unicode_escape").decode()) > 15
    assert INEXACT_NOTE in page.text
