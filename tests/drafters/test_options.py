"""The drafting options that llama.cpp has too."""

import pytest

import specdec
from specdec.drafters.lookup import NO_DRAFT
from specdec.drafters.parse import training_free
from specdec.engine.engine import Engine
from specdec.engine.requests import RequestParams
from specdec.ops.sampling import Sampling
from specdec.report.metrics import Acceptance
from specdec.train.checks.parity import _Recorder
from tests.tiny import open_target, random_prompts, write_jsonl


@pytest.fixture(scope="module")
def target(target_folder):
    return open_target(target_folder())


def build(name, target):
    return training_free(name, target.info)(target)


def guess(name, target, text):
    lookup = build(name, target)
    return lookup.guess(lookup.open(text), 8)


@pytest.mark.parametrize("variant", ["map-k", "map-k4v"])
def test_min_hits_waits_for_so_many_occurrences(target, variant):
    name = f"ngram:{variant},n=2,m=2,min-hits=2"
    assert guess(name, target, [1, 2, 3, 4, 9, 1, 2]) == NO_DRAFT
    assert guess(name, target, [1, 2, 3, 4, 9, 1, 2, 3, 4, 8, 1, 2]).tokens == [3, 4]


def test_n_min_is_the_shortest_chain_that_mod_drafts(target):
    short, long = (build(f"ngram:mod,n=2,m=16,n-min={least}", target) for least in (3, 4))
    for lookup in (short, long):
        lookup.remember([1, 2, 3, 4, 5])
    assert [each.guess(each.open([1, 2]), 8).tokens for each in (short, long)] == [[3, 4, 5], []]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.5)])
def test_p_min_and_n_min_cut_each_rows_draft_and_leave_the_text(target, sampling):
    prompts, recorder = random_prompts([5, 9]), _Recorder(build("skip:1", target))
    shared = {"sampling": sampling, "stop_tokens": (), "batch_size": 2}
    plain = Engine(target).generate(prompts, RequestParams(24, **shared))
    least = 0.04 if sampling.greedy else 0.12
    cut = Engine(target, recorder).generate(prompts, RequestParams(24, 4, draft_p_min=least, draft_n_min=2, **shared))
    assert [each.token_ids for each in cut] == [each.token_ids for each in plain]
    both = min(len(each.rounds) for each in cut)
    for row, answer in enumerate(cut):
        likely = [int((draft.confidence[row] >= least).cumprod(0).sum()) for draft in recorder.drafts[:both]]
        assert [each.drafted for each in answer.rounds[:both]] == [count * (count >= 2) for count in likely]
    assert {0} < {each.drafted for answer in cut for each in answer.rounds}


def test_a_corpus_and_a_saved_cache_draft_from_the_first_request_on(target_folder, tmp_path):
    (tmp_path / "corpus.txt").write_bytes(b"\xef\xbb\xbfalpha\r\nbeta")
    model = specdec.load(target_folder(), f"suffix:corpus={tmp_path / 'corpus.txt'}", dtype="float32")
    (lookup,), encode = model.engine.proposers, model.chat.tokenize
    assert model.chat.decode(lookup.guess(lookup.open(encode("alph")), 4).tokens) == "a\nbe"

    name, options = f"suffix:cache={tmp_path / 'cache'}", {"max_new_tokens": 24, "draft_tokens": 4}
    first, second = (specdec.load(target_folder(), name).generate("Why?", **options) for _ in range(2))
    assert first.accept_length < 1.5 < 3 < second.accept_length
    saved = (tmp_path / "cache").read_bytes()
    specdec.evaluate(target_folder(), name, limit=1, max_new_tokens=4)
    assert (tmp_path / "cache").read_bytes() == saved


@pytest.mark.parametrize(("name", "shares"), [("0.9,0.5,0.4", [0.9, 0.5, 0.4, 0]), ("length=2.5", None)])
def test_synthetic_acceptance_by_position_or_by_length(target, name, shares):
    engine = Engine(target, build(f"synthetic:{name}", target))
    answers = engine.generate(random_prompts([3] * 48), RequestParams(50, 4, stop_tokens=(), batch_size=48))
    rounds = [each for answer in answers for each in answer.rounds]
    found = [sum(each.accepted > at for each in rounds) / len(rounds) for at in range(4)]
    assert found == pytest.approx(shares, abs=0.05) if shares else abs(Acceptance.of(rounds, 4).length - 2.5) < 0.15


@pytest.mark.parametrize(
    "name", ["synthetic:0.5,0.6", "synthetic:0.5,length=2", "ngram:min-hits=2", "ngram:corpus=x", "suffix:corpus=x"]
)
def test_a_wrong_option_is_explained(target, name):
    with pytest.raises(specdec.SpecdecError):
        training_free(name, target.info)


def test_crlf_in_prompts_is_a_finding_for_lookups(target_folder, tmp_path):
    prompts = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a\r\nb\r\nc"}, {"prompt": "a\nb\nc"}])
    (finding,) = specdec.evaluate(target_folder(), "ngram", prompts, max_new_tokens=3, acceptance_only=True).findings
    assert (finding.kind, finding.message[:6]) == ("line_endings", "1 of 2")
