import gzip
import json
import sys

import pytest

import specdec
from specdec.heads.io import find_head, save_head
from specdec.prompts.reading import Reading
from specdec.train.data.shards import new_sample
from specdec.train.refresh import job, traffic, trial
from specdec.train.refresh.folder import Exchange, Kept, RefreshFolder
from specdec.train.refresh.logs import NewTraffic
from tests.serving_engines.subjects import save_learnable_target, texts
from tests.tiny import open_target, random_head


def lines(prompts, **fields):
    rows = ({"messages": [{"role": "user", "content": prompt}], "temperature": 0, **fields} for prompt in prompts)
    return "".join(json.dumps(row) + "\n" for row in rows)


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_only_new_lines_are_read_through_rotation_and_half_written_lines(tmp_path):
    log, cursors = tmp_path / "logs" / "requests.jsonl", []
    log.parent.mkdir()

    def new():
        found = NewTraffic([str(log)], Reading(), cursors, tmp_path)
        cursors[:] = found.cursors
        rows = [json.loads(line) for path, _ in found.sources for line in path.read_text().splitlines()]
        return "".join(sorted(row["messages"][0]["content"] for row in rows))

    log.write_text("\ufeff" + lines("ab").replace("\n", "\r\n") + lines("c")[:20])
    assert (new(), new()) == ("ab", "")
    append(log, lines("c")[20:] + "{cut by a crash\n" + lines("d").strip())
    assert new() == "cd"
    append(log, "\n" + lines("e"))
    rotated = log.rename(log.with_name("requests.jsonl.1"))
    log.write_text(lines("f"))
    assert new() == "ef"
    log.with_name("requests.jsonl.2.gz").write_bytes(gzip.compress(rotated.read_bytes()))
    rotated.write_text(log.read_text() + lines("g"))
    log.write_text(lines("hij"))  # It was copied and truncated, and has since grown past the old place.
    assert (new(), new()) == ("ghij", "")


def test_a_new_log_that_starts_like_the_old_one_is_read_from_its_start(tmp_path):
    log, start = tmp_path / "requests.jsonl", lines(["The same long instructions. " * 200])
    log.write_text(start + lines("ab"))
    cursors = NewTraffic([str(log)], Reading(), [], tmp_path).cursors
    log.write_text(start + lines("cde"))
    ((copy, _),) = NewTraffic([str(log)], Reading(), cursors, tmp_path).sources
    assert copy.read_text() == log.read_text()


def test_a_conversation_that_was_trained_on_never_becomes_a_test():
    new = [Exchange(new_sample([number]), number) for number in range(20)]
    tests, training = traffic.divide(new, Kept([], [], trained=[19, 17]))
    assert [each.conversation for each in tests] == [18, *range(16, 9, -1)]
    assert [each.conversation for each in training] == [19, 17, *range(9, -1, -1)]


@pytest.fixture
def refresh(cli, made_once, tmp_path):
    """Adds traffic to the log, refreshes a head that begins random, and returns refresh.json."""
    target = open_target(made_once("learnable", save_learnable_target))
    save_head(random_head(target, draft_vocab=264), tmp_path / "head", target.dtype)

    def run(rows, *options):
        append(tmp_path / "log.jsonl", rows)
        keys = "--target.dtype=float32", "--target.device=cpu", "--data.max_new_tokens=24", "--train.max_steps=25"
        places = tmp_path / "head", "--prompts", tmp_path / "log.jsonl", "--output", tmp_path / "out"
        status, _, error = cli("refresh", *places, *keys, "--train.lr=1e-2", *options)
        assert status == 0, error
        return json.loads((tmp_path / "out" / "refresh.json").read_text())

    return run


@pytest.fixture
def learnt(monkeypatch):
    """What each candidate was trained on."""
    calls, train = [], trial.Trial.train
    monkeypatch.setattr(trial.Trial, "train", lambda self, reads, s: calls.append(reads) or train(self, reads, s))
    return calls


def test_a_clear_gain_is_promoted_and_a_spoiled_or_equal_candidate_is_not(cli, refresh, learnt, tmp_path):
    current = tmp_path / "out" / "current"
    waiting = refresh(lines("?", prompt="This row is ambiguous, and is skipped.") + lines(texts(10, seed=0)))
    assert (waiting["promoted"], find_head(current).digest) == (False, find_head(tmp_path / "head").digest)

    first = refresh(lines(newer := texts(50, seed=1)))
    assert (first["promoted"], first["new_requests"], first["trained_answers"]) == (True, 60, 48)
    assert first["accept_length_gain_interval"][0] > 0
    model = specdec.load(drafter=current, device="cpu", dtype="float32")
    answers = model.engine.generate(
        [specdec.api.encode_conversation(model.chat, prompt, 99) for prompt in newer[-12:]],
        specdec.api.make_settings(24, draft_tokens=3, batch_size=12),
    )
    rounds = [each.accepted + 1 for answer in answers for each in answer.rounds]
    assert first["candidate_accept_length"] == pytest.approx(sum(rounds) / len(rounds), rel=0.05)

    promoted = find_head(current).digest
    spoiled = refresh(lines(texts(20, seed=2) + newer[-12:] + texts(10, seed=3)), "--train.lr=3", "--train.max_steps=3")
    assert (spoiled["promoted"], spoiled["new_requests"], spoiled["accept_length_gain"] < 0) == (False, 42, True)
    trained = [{tuple(each.exchange.sample.prompt()) for each in reads} for reads in learnt]
    assert trained[0] & trained[1]
    assert (trained[0] | trained[1]).isdisjoint(tuple(answer.prompt_ids) for answer in answers)
    equal = refresh(lines(texts(20, seed=4)), "--train.lr=1e-9", "--train.max_steps=1")
    assert (equal["promoted"], find_head(current).digest) == (False, promoted)
    assert (tmp_path / "out" / "refresh.html").read_text().count("not promoted") == 2

    assert cli("refresh", current, "--output", tmp_path / "out", "--rollback")[0] == 0
    assert find_head(current).digest == find_head(tmp_path / "head").digest


def test_a_gain_that_costs_older_traffic_is_not_promoted(refresh, monkeypatch):
    accepted = iter([5, 0, 9, 0, 5, 5, 9, 2])

    def rounds(self, head, reads):
        count = next(accepted)
        return {str(number): (4, count + number % 2) for number in range(len(reads))}

    monkeypatch.setattr(trial.Trial, "rounds", rounds)
    first, second = (refresh(lines(texts(16, seed)), "--train.max_steps=1") for seed in (0, 1))
    assert (first["promoted"], second["promoted"], second["accept_length_gain"]) == (True, False, 1)


@pytest.mark.parametrize("step", [(RefreshFolder, "keep"), (RefreshFolder, "point_at"), (job, "write_page")])
def test_a_kill_leaves_a_whole_head_and_loses_no_traffic(refresh, tmp_path, monkeypatch, step):
    refresh(lines("a"))
    monkeypatch.setattr(job, "change", lambda interval: job.HIGHER)
    with monkeypatch.context() as dying:
        dying.setattr(*step, lambda *_: sys.exit(137))
        with pytest.raises(SystemExit):
            refresh(lines(texts(16, seed=0)), "--train.max_steps=1")
    assert specdec.load(drafter=tmp_path / "out" / "current", device="cpu").generate("a", max_new_tokens=2).token_ids
    assert refresh("", "--train.max_steps=1")["new_requests"] == (0 if step[0] is job else 17)
    assert len(json.loads((tmp_path / "out" / "state.json").read_text())["history"]) == 1


def test_logged_tokens_are_not_written_again_and_a_narrow_vocabulary_is_named(refresh, tmp_path, monkeypatch, caplog):
    target = open_target(find_head(tmp_path / "head").config.specdec.target)
    save_head(random_head(target, draft_vocab=100), tmp_path / "head", target.dtype)
    monkeypatch.setattr(trial.Engine, "generate", lambda self, prompts, _: prompts and pytest.fail("answered again"))
    response = {
        "model": target.info.name,
        "choices": [{"message": {"content": "x"}, "token_ids": list(range(3, 250, 9))}],
    }
    assert refresh(lines(texts(16, seed=0), response=response), "--train.max_steps=1")["vocabulary_coverage"] < 0.7
    assert "draft vocabulary holds only" in caplog.text


def test_another_models_logged_tokens_are_not_learnt(refresh, learnt):
    response = {"model": "another", "choices": [{"message": {"content": "x"}, "token_ids": [7, 8, 9]}]}
    refresh(lines(texts(16, seed=0), response=response), "--train.max_steps=1")
    (reads,) = learnt
    answers = [each.exchange.sample.tokens[each.exchange.sample.loss_mask].tolist() for each in reads]
    assert len(answers) == 8
    assert [7, 8, 9] not in answers
