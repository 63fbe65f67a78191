"""`forebay pipe` when the destination is broken or down."""

import json
import signal
from dataclasses import replace

import pytest

from forebay import DeadLetters, Stats
from forebay.cli.supervisor import TimeLimits
from tests.cli.piping import (
    DB,
    finish,
    function,
    ids,
    lines,
    load,
    noted,
    pipe,
    piping,
    query,
    send,
    until,
    write,
)

pytestmark = pytest.mark.usefixtures("in_tmp_path")

DOWN = Stats(accepted=1, pending=1, in_flight=1, health="retrying", last_error="refused")


@pytest.fixture
def a_second_per_retry(monkeypatch):
    """The clock for --max-outage, so that it cannot run out before the first call has failed."""
    failure = TimeLimits.failure
    monkeypatch.setattr(
        TimeLimits, "failure", lambda self, stats, now, **rest: failure(self, stats, stats.retries, **rest)
    )


def test_a_broken_destination_leaves_the_lines_in_the_file(forebay_home):
    write(lines(range(30_000)))
    write("this is not a database, and never was" * 50, "events.db")
    result = pipe("in.jsonl", *DB, "--json")
    figures = json.loads(result.stdout)
    assert result.exit_code == 1
    closing, error = result.stderr.splitlines()
    assert "The unwritten lines stay in in.jsonl" in closing
    assert "not a database" in error
    assert (figures["written"], figures["dead"], figures["pending"]) == (0, 0, figures["read"])
    assert not list(forebay_home.iterdir())


def test_after_a_failure_a_function_gets_the_rest(tmp_path):
    write(lines(range(100)))
    dest = function(
        "if rows[0]['id'] >= 40 and os.path.exists('broken'): raise forebay.Broken('no')\nnote(rows)"
    )
    (tmp_path / "broken").touch()
    assert pipe("in.jsonl", dest, "--dir", "state", "--batch-size", 10).exit_code == 1
    (tmp_path / "broken").unlink()
    assert pipe("in.jsonl", dest, "--dir", "state").exit_code == 0
    assert [id for batch in noted() for id in batch] == list(range(100))


@pytest.mark.parametrize("keep_going", [False, True])
def test_a_destination_that_refuses_everything_stops_the_run(keep_going):
    query("CREATE TABLE events (id, plan NOT NULL)")
    write(lines(range(150)))
    if keep_going:
        assert "150 dead letters" in load("in.jsonl", "--keep-going", status=3)
        return
    closing, error = load("in.jsonl", status=1).splitlines()
    assert "0 dead letters, 150 unwritten. The unwritten lines stay in in.jsonl" in closing
    assert "plan" in error
    assert "--keep-going" in error
    query("ALTER TABLE events DROP COLUMN plan")
    load("in.jsonl")
    assert ids() == list(range(150))


def test_a_followed_file_waits_until_a_refusing_destination_is_mended():
    query("CREATE TABLE events (id, plan NOT NULL)")
    write(lines(range(150)))
    with piping("in.jsonl", *DB, "--follow", "--json") as process:
        assert "refus" in process.stderr.readline()
        query("ALTER TABLE events DROP COLUMN plan")
        until(lambda: len(ids()) == 150)
        status, figures, _ = finish(process, signal.SIGTERM)
    assert (status, figures["dead"]) == (0, 0)


def test_only_the_last_line_quotes_what_the_destination_said(a_second_per_retry):
    write(lines([1]))
    result = pipe("in.jsonl", function("raise ConnectionError('hunter2')"), "--max-outage", 0.3)
    *logged, last = result.stderr.splitlines()
    assert "ConnectionError" in logged[0]
    assert "hunter2" not in "".join(logged)
    assert "hunter2" in last


def test_a_full_dead_letter_store_fails_the_run_and_skips_no_line():
    write(lines([1]) + "x" * 5000 + "\n" + lines([2]))
    result = pipe("in.jsonl", *DB, "--dir", "state", "--max-dead", 100)
    assert result.exit_code == 1
    assert "max_dead" in result.stderr.splitlines()[-1]
    assert pipe("in.jsonl", *DB, "--dir", "state").exit_code == 3
    assert (ids(), len(DeadLetters("state"))) == ([1, 2], 1)


def test_only_the_log_lines_that_the_end_repeats_are_hidden():
    write(lines([1]) + "bad\n")
    dest = function("if rows.attempt < 2: raise OSError('the sink is broken, with more dead letters')")
    failing, recovered, closing = pipe("in.jsonl", dest).stderr.splitlines()
    assert ("failed" in failing, "resumed" in recovered, "1 dead letter." in closing) == (True,) * 3


def test_a_short_outage_is_waited_out():
    write(lines(range(3)))
    assert pipe("in.jsonl", function("if rows.attempt < 3: raise OSError('down')\nnote(rows)")).exit_code == 0
    assert noted() == [[0, 1, 2]]


@pytest.mark.parametrize("body", ["raise ConnectionError('down')", "down"])
def test_a_long_outage_fails_the_run_without_dead_letters(body, a_second_per_retry):
    write(lines(range(3)))
    result = pipe("in.jsonl", function(body), "--max-outage", 0.3, "--json")
    assert (result.exit_code, json.loads(result.stdout)["dead"]) == (1, 0)
    assert "down" in result.stderr.splitlines()[-1]


def test_all_that_was_taken_from_stdin_is_saved_even_if_it_never_fitted(forebay_home):
    with piping("-", function("raise forebay.Broken('no table')"), "--capacity", 10, "--json") as process:
        send(process, lines(range(100)))
        status, figures, stderr = finish(process)
    assert (status, figures["read"], figures["dead"]) == (1, 100, 100)
    assert "no table" in stderr
    letters = list(DeadLetters(forebay_home / "save"))
    assert [(x.item, x.origin) for x in letters] == [({"id": id}, f"stdin:{id + 1}") for id in range(100)]


@pytest.mark.parametrize("flags", [(), ("--capacity", 10), ("--capacity", 10, "--fsync")])
def test_with_a_dir_stdin_waits_in_the_spool_for_the_next_run(tmp_path, flags):
    dest = function("if not os.path.exists('mended'): raise forebay.Broken('no table')\nnote(rows)")
    with piping("-", dest, "--dir", "state", "--json", *flags) as process:
        send(process, lines(range(100)))
        status, figures, stderr = finish(process)
    assert (status, figures["pending"], figures["dead"]) == (1, 100, 0)
    assert f"forebay spool drain {tmp_path / 'state'} --to DEST" in stderr
    (tmp_path / "mended").touch()
    write(lines([100]))
    assert "Read 1 and recovered 100" in pipe("in.jsonl", dest, "--dir", "state").stderr
    assert [id for batch in noted() for id in batch] == list(range(101))


def test_what_stdin_leaves_is_a_dead_letter_only_if_it_is_bad_or_the_spool_is_full():
    rows = "".join(json.dumps({"id": id, "pad": "x" * 500}) + "\n" for id in range(1, 100))
    flags = "--dir", "state", "--capacity", 2, "--max-disk", 30_000, "--json"
    with piping("-", function("raise forebay.Broken('no table')"), *flags) as process:
        send(process, lines([0]) + rows + "bad\n")
        _, figures, _ = finish(process)
    kept = figures["pending"]
    assert (figures["read"], figures["on_disk"], figures["dead"]) == (101, kept, 101 - kept)
    assert 2 < kept < 60
    assert [x.origin for x in DeadLetters("state")] == [f"stdin:{n}" for n in range(kept + 1, 102)]
    write("")
    assert pipe("in.jsonl", function("note(rows)"), "--dir", "state").exit_code == 0
    assert [id for batch in noted() for id in batch] == list(range(kept))


@pytest.mark.parametrize(
    ("settings", "stats", "stopping", "seconds"),
    [
        ({}, DOWN, False, 15),
        ({}, replace(DOWN, written=1), False, 900),
        ({}, replace(DOWN, health="ok"), False, 900),
        ({"max_outage": 60}, DOWN, False, 60),
        ({"max_outage": 60, "endless": True}, DOWN, False, 60),
        ({"endless": True}, DOWN, True, 5),
        ({"endless": True}, replace(DOWN, health="ok"), True, 30),
    ],
)
def test_how_long_an_outage_is_borne(settings, stats, stopping, seconds):
    limits = TimeLimits(**settings)
    assert limits.failure(stats, 100, stopping=stopping) is None
    assert limits.failure(stats, 99.9 + seconds, stopping=stopping) is None
    assert f"{seconds} s" in limits.failure(stats, 100 + seconds, stopping=stopping)


def test_idleness_progress_and_endless_input_never_time_out():
    idle, moving, endless = TimeLimits(1), TimeLimits(1), TimeLimits(endless=True)
    for hour in range(3):
        assert idle.failure(Stats(pending=1, queued=1), hour * 3600, stopping=False) is None
        assert moving.failure(replace(DOWN, written=hour), hour * 3600, stopping=False) is None
        assert endless.failure(DOWN, hour * 3600, stopping=False) is None


def test_put_timeout_is_for_one_line_and_not_for_the_whole_run():
    limits = TimeLimits(put_timeout=2)
    for second in range(10):
        assert limits.out_of_room(Stats(accepted=second, blocked_producers=1), second) is None
    assert limits.out_of_room(Stats(accepted=9), 100) is None
    assert limits.out_of_room(Stats(accepted=9, blocked_producers=1), 200) is None
    assert "--put-timeout" in limits.out_of_room(Stats(accepted=9, blocked_producers=1), 202)
