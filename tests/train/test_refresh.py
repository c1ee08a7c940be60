import gzip
import json
import sys
from contextlib import ExitStack

import pytest

import specdec
from specdec.commands import refresh as command
from specdec.heads.io import find_head, save_head
from specdec.prompts.reading import Reading
from specdec.train.data.shards import new_sample
from specdec.train.guards import lock_folder
from specdec.train.refresh import job, logs, traffic, trial
from specdec.train.refresh.folder import KeptTraffic, LoggedRequest, RefreshFolder
from specdec.train.refresh.logs import NewTraffic
from tests.bad_schemas import FAILS_LATE
from tests.serving_engines.subjects import save_learnable_target, texts
from tests.tiny import open_target, random_head


def lines(prompts, **fields):
    rows = ({"messages": [{"role": "user", "content": prompt}], "temperature": 0, **fields} for prompt in prompts)
    return "".join(json.dumps(row) + "\n" for row in rows)


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def new_prompts(log, cursors):
    """Newest first. The `cursors` move on."""
    found = NewTraffic([str(log)], Reading(), cursors, 100)
    prompts = [row["messages"][0]["content"] for part in found.parts() for _, row in part.rows]
    cursors[:] = found.cursors()
    return prompts


def test_only_new_lines_are_read_through_rotation_and_half_written_lines(tmp_path):
    log, cursors = tmp_path / "logs" / "requests.jsonl", []
    log.parent.mkdir()

    def new():
        return "".join(sorted(new_prompts(log, cursors)))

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
    new_prompts(log, cursors := [])
    log.write_text(start + lines("cde"))
    assert len(new_prompts(log, cursors)) == 4


@pytest.mark.parametrize("block", [1, 7, 100, 2**20])
def test_a_log_is_read_from_its_end_in_blocks_of_any_size(tmp_path, monkeypatch, block):
    monkeypatch.setattr(logs, "BLOCK_BYTES", block)
    prompts, log = [f"{number} " + "é" * (number * 7 % 90) for number in range(40)], tmp_path / "log.jsonl"
    log.write_text(lines(prompts))
    (rows,) = (list(part.rows) for part in NewTraffic([str(log)], Reading(), [], 100).parts())
    assert [row["messages"][0]["content"] for _, row in rows] == prompts[::-1]
    assert [json.loads(log.read_bytes()[offset:].partition(b"\n")[0]) for offset, _ in rows] == [row for _, row in rows]


def test_an_unchanged_log_is_not_opened_again(tmp_path, monkeypatch):
    (log := tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(lines("ab").encode()))
    assert new_prompts(log, cursors := []) == ["b", "a"]
    monkeypatch.setattr(logs.File, "opened", lambda *_, **__: pytest.fail("opened again"))
    assert (new_prompts(log, cursors), len(cursors)) == ([], 1)


def test_a_conversation_that_was_trained_on_never_becomes_a_test():
    new = [LoggedRequest(new_sample([number]), number) for number in range(20)]
    tests, training = traffic.split_requests(new, KeptTraffic([], [], trained=[19, 17]))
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
    assert find_head(current).config.specdec.user_prompts
    model = specdec.load(drafter=current, device="cpu", dtype="float32")
    answers = model.engine.generate(
        [specdec.api.encode_conversation(model.chat, prompt, 99) for prompt in newer[-12:]],
        specdec.api.make_params(24, draft_tokens=3, batch_size=12),
    )
    rounds = [each.accepted + 1 for answer in answers for each in answer.rounds]
    assert first["candidate_accept_length"] == pytest.approx(sum(rounds) / len(rounds), rel=0.05)

    promoted = find_head(current).digest
    spoiled = refresh(lines(texts(20, seed=2) + newer[-12:] + texts(10, seed=3)), "--train.lr=3", "--train.max_steps=3")
    assert (spoiled["promoted"], spoiled["new_requests"], spoiled["accept_length_gain"] < 0) == (False, 42, True)
    trained = [{tuple(each.request.sample.prompt()) for each in reads} for reads in learnt]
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


@pytest.mark.parametrize(
    ("owner", "step"),
    [(RefreshFolder, "write_traffic"), (RefreshFolder, "save"), (RefreshFolder, "point_at"), (job, "write_page")],
)
def test_a_kill_loses_no_traffic_and_no_promotion_and_vllm_is_told(refresh, tmp_path, monkeypatch, owner, step):
    current, reloaded, vllm = tmp_path / "out" / "current", [], "--vllm=http://127.0.0.1:1"
    monkeypatch.setattr(command, "reload_vllm", lambda _: not reloaded.append(current.resolve().name))
    refresh(lines("a"), vllm)
    monkeypatch.setattr(job, "classify_change", lambda interval: job.HIGHER)
    with monkeypatch.context() as dying:
        dying.setattr(owner, step, lambda *_: sys.exit(137))
        with pytest.raises(SystemExit):
            refresh(lines(texts(16, seed=0)), "--train.max_steps=1")
    assert specdec.load(drafter=current, device="cpu").generate("a", max_new_tokens=2).token_ids
    assert refresh("", "--train.max_steps=1", vllm)["new_requests"] == (17 if step in ("write_traffic", "save") else 0)
    (decision,) = json.loads((tmp_path / "out" / "state.json").read_text())["history"]
    refresh("", vllm)
    assert (decision["head"], current.resolve().name, reloaded) == ("0001", "0001", ["0001"])


def test_a_vllm_that_was_down_is_told_after_the_next_refresh(refresh, monkeypatch):
    outcomes = [False, True]
    monkeypatch.setattr(command, "reload_vllm", lambda _: outcomes.pop(0))
    monkeypatch.setattr(job, "classify_change", lambda interval: job.HIGHER)
    for rows, calls_left in ((lines(texts(16, seed=0)), 1), ("", 0), ("", 0)):
        refresh(rows, "--train.max_steps=1", "--vllm=http://127.0.0.1:1")
        assert len(outcomes) == calls_left


def test_a_watch_outlives_passing_troubles_and_says_what_it_waits_for(refresh, tmp_path, monkeypatch, caplog):
    log, out, held = tmp_path / "log.jsonl", tmp_path / "out", ExitStack()

    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    def troubles():
        assert "There are 0 new requests" in (out / "refresh.json").read_text()
        held.enter_context(lock_folder(out))
        yield "Another job is using"
        held.close()
        log.unlink()
        yield "does not exist"
        log.write_text(lines(texts(16, seed=0)))
        with monkeypatch.context() as full:
            full.setattr(RefreshFolder, "write_traffic", disk_is_full)
            yield "No space left"
        yield ""
        sys.exit(0)

    coming, awaited = troubles(), [""]

    def pause(_):
        assert awaited[-1] in caplog.text
        awaited.append(next(coming))

    monkeypatch.setattr(command, "time", type("Clock", (), {"sleep": pause}))
    with pytest.raises(SystemExit):
        refresh(lines(texts(30, seed=1), max_tokens=1), "--watch=1", "--train.max_steps=1")
    assert json.loads((out / "refresh.json").read_text())["trained_answers"] == 8


def test_a_watch_ends_on_a_folder_that_is_not_its_own(refresh, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").touch()
    with pytest.raises(AssertionError, match="holds other files"):
        refresh(lines("a"), "--watch=1")


def test_only_the_newest_rows_of_a_long_log_are_parsed_and_all_are_passed(refresh, learnt, monkeypatch):
    parsed, parse = [], logs._parse_line
    monkeypatch.setattr(logs, "_parse_line", lambda line: parsed.append(line) or parse(line))
    result = refresh(lines(["old"] * 20_000 + texts(20, seed=0)), "--data.limit=20", "--train.max_steps=1")
    assert (result["new_requests"], result["trained_answers"], len(parsed) < 30) == (20, 12, True)
    assert refresh("")["new_requests"] == 0


def test_reading_the_logs_ends_with_its_share_of_the_time(refresh):
    result = refresh(lines(map(str, range(2000))), "--minutes=1e-6", "--train.max_steps=1")
    assert result["new_requests"] == traffic.ENOUGH_CONVERSATIONS


def test_a_row_whose_schema_fails_is_skipped_counted_and_named(refresh, tmp_path, caplog):
    good = lines(texts(20, seed=0))
    result = refresh(good + lines(["?"], response_format=FAILS_LATE), "--train.max_steps=1")
    assert (result["failed_requests"], result["paired_prompts"]) == (1, 7)
    assert f"Skipped {tmp_path / 'log.jsonl'}, byte {len(good)}." in caplog.text


def test_logged_tokens_are_not_written_again_and_a_narrow_vocabulary_is_named(refresh, tmp_path, monkeypatch, caplog):
    target = open_target(find_head(tmp_path / "head").config.specdec.target)
    save_head(random_head(target, draft_vocab=100), tmp_path / "head", target.dtype)
    monkeypatch.setattr(
        trial.Engine, "generate", lambda self, prompts, *_, **__: prompts and pytest.fail("answered again")
    )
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
    answers = [each.request.sample.tokens[each.request.sample.loss_mask].tolist() for each in reads]
    assert len(answers) == 8
    assert [7, 8, 9] not in answers
